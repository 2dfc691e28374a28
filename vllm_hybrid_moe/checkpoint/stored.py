"""A tensor as it lies in a file."""

from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor

from vllm_hybrid_moe.errors import HybridMoEError

# By safetensors' names. ggml has the same ones for its plain types.
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
    "C64": torch.complex64,
    # Two to a byte, and given the shape of the bytes.
    "F4": torch.uint8,
}
FLOATS = ("BF16", "F16", "F32")
USE_ANOTHER = (
    "Use a checkpoint in bf16, fp16, FP8, MXFP4, NVFP4, GPTQ, AWQ, compressed-tensors or GGUF."
)


def unreadable(file: Path, cause: object) -> HybridMoEError:
    return HybridMoEError(f"Cannot read {file}: {cause}. Fetch the model again.")


class Entry(NamedTuple):
    """A tensor that is handed on: the files that it is made from, and its size in bytes."""

    files: frozenset[Path]
    size: int


class Stored(NamedTuple):
    file: Path
    name: str
    type: str
    shape: tuple[int, ...]
    start: int
    size: int

    def __str__(self) -> str:
        return f"the tensor {self.name} in {self.file}"

    def at(self, index: int | None) -> Self:
        """One entry of the first dimension, or for None the whole."""
        if index is None:
            return self
        step = self.size // self.shape[0]
        return self._replace(shape=self.shape[1:], start=self.start + index * step, size=step)

    def first(self, rows: int) -> Self:
        rows = min(rows, self.shape[0])
        return self._replace(shape=(rows, *self.shape[1:]), size=self.size // self.shape[0] * rows)

    def data(self) -> Tensor:
        """A copy: mapping a file of tens of gigabytes for each expert would cost more."""
        data = torch.empty(self.size, dtype=torch.uint8, device="cpu")
        try:
            with self.file.open("rb") as file:
                file.seek(self.start)
                if file.readinto(data.numpy().data) < self.size:
                    raise unreadable(self.file, f"it ends inside the tensor {self.name}")
        except OSError as error:
            raise unreadable(self.file, error.strerror) from None
        return data

    def read(self) -> Tensor:
        return self.data().view(DTYPES[self.type]).view(self.shape)

    def unsupported(self, why: str = "") -> HybridMoEError:
        return HybridMoEError(
            f"{self.file} has the tensor {self.name} of type {self.type} and shape "
            f"{list(self.shape)}{why and ', ' + why}, which is not supported. {USE_ANOTHER}"
        )

    def require_finite(self, values: Tensor) -> Tensor:
        """`values` were decoded from this tensor."""
        if values.numel() and not all(bound.isfinite() for bound in values.aminmax()):
            raise HybridMoEError(
                f"There is a NaN or infinite value in {self}. Fetch the model again."
            )
        return values
