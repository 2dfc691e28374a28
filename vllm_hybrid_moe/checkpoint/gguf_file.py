"""The headers of a GGUF model, split or not."""

from pathlib import Path

from vllm_hybrid_moe.checkpoint.files import Files, split_files
from vllm_hybrid_moe.checkpoint.gguf_header import Header, UnknownTypeError, read_header
from vllm_hybrid_moe.checkpoint.gguf_names import ARCHITECTURES
from vllm_hybrid_moe.checkpoint.gguf_paths import NAME_THE_ORIGINAL
from vllm_hybrid_moe.checkpoint.gguf_weights import can_dequantise
from vllm_hybrid_moe.checkpoint.stored import unreadable
from vllm_hybrid_moe.errors import HybridMoEError


def _header(files: Files, shard: Path) -> Header:
    if (size := files.size(shard)) is None:
        raise HybridMoEError(f"The file {shard} is missing. Fetch the model again.")
    try:
        return read_header(files, shard, size)
    except UnknownTypeError as error:
        raise HybridMoEError(
            f"Cannot read {shard}: {error}. Forks such as ik_llama.cpp have types of their own, "
            "which the package `gguf` cannot decode. Use a file in a usual type, such as Q4_K_M."
        ) from None
    except ValueError as error:
        raise unreadable(shard, error) from None


class GgufFile:
    """`header` is the first part's, which has the keys."""

    def __init__(self, files: Files, file: Path) -> None:
        self.shards = split_files(file)
        headers = [_header(files, shard) for shard in self.shards]
        self.header = headers[0]
        self.tensors = {stored.name: stored for header in headers for stored in header.tensors}
        self.architecture = str(self.header.fields.get("general.architecture"))
        self._check_whole()
        if self.architecture not in (known := {known.name for known in ARCHITECTURES.values()}):
            raise HybridMoEError(
                f"{file} has the architecture {self.architecture!r}, which is not supported as "
                f"GGUF. Use the model's safetensors. Supported are {', '.join(sorted(known))}."
            )
        for stored in {stored.type: stored for stored in self.tensors.values()}.values():
            if not can_dequantise(stored.type):
                raise stored.unsupported()

    def _check_whole(self) -> None:
        fields, tensors = self.header.fields, len(self.tensors)
        parts = fields.get("split.count") or 1
        if parts != len(self.shards):
            raise HybridMoEError(
                f"{self.shards[0]} says that the model has {parts} files, and its name that it has "
                f"{len(self.shards)}. Keep the names that llama-gguf-split gave them."
            )
        if (expected := fields.get("split.tensors.count", tensors)) != tensors:
            raise unreadable(self.shards[0], f"its parts hold {tensors} of {expected} tensors")

    def underivable(self, part: str, cause: str) -> HybridMoEError:
        return HybridMoEError(
            f"The {part} cannot be taken from {self.shards[0].name}, which {cause}. "
            f"{NAME_THE_ORIGINAL}"
        )
