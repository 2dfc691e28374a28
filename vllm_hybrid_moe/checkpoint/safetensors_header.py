"""Where the tensors of a safetensors checkpoint lie, from its headers alone."""

import json
from math import prod
from pathlib import Path
from typing import Any

from vllm_hybrid_moe.checkpoint.files import Files, read_json, split_files
from vllm_hybrid_moe.checkpoint.stored import DTYPES, Stored, unreadable
from vllm_hybrid_moe.errors import HybridMoEError

INDEX = "model.safetensors.index.json"
_LENGTH_BYTES = 8
# The format's own limit.
_LARGEST_HEADER = 100_000_000


def read_tensors(files: Files, model: str) -> dict[str, Stored]:
    """Of every shard, in the order of the shards."""
    listed = _read_index(files.folder / INDEX)
    shards = sorted(set(listed.values())) or _unlisted_shards(files)
    if not shards:
        cure = "Save it again with Transformers' save_pretrained."
        if others := files.matching("*.gguf"):
            cure = f"To use a GGUF file, give its name: {others[0].name}."
        raise HybridMoEError(f"{model} has no .safetensors file. {cure}")

    tensors: dict[str, Stored] = {}
    for shard in shards:
        if (size := files.size(shard)) is None:
            held = next((name for name, file in listed.items() if file == shard), "weights")
            raise HybridMoEError(
                f"The shard {shard}, which holds {held}, is missing. Fetch the model again."
            )
        tensors |= {stored.name: stored for stored in _read_header(files, shard, size)}
    return tensors


def _unlisted_shards(files: Files) -> list[Path]:
    found = files.matching("*.safetensors")
    # Some publishers count from 0, and then the names do not tell how many there are.
    if not found or "-00000-of-" in found[0].name:
        return found
    return sorted({*found, *split_files(found[0])})


def _read_index(path: Path) -> dict[str, Path]:
    listed = read_json(path).get("weight_map", {}) if path.exists() else {}
    if not isinstance(listed, dict) or not all(isinstance(file, str) for file in listed.values()):
        raise unreadable(path, "its weight_map does not name files")
    shards = {file: path.parent / file for file in set(listed.values())}
    return {name: shards[file] for name, file in listed.items()}


def _read_header(files: Files, file: Path, size: int) -> list[Stored]:
    length = int.from_bytes(files.read(file, 0, _LENGTH_BYTES), "little")
    if not 0 < length <= min(size - _LENGTH_BYTES, _LARGEST_HEADER):
        raise unreadable(file, f"it has {size} bytes, and claims a header of {length}")
    try:
        entries = dict(json.loads(files.read(file, _LENGTH_BYTES, length)))
    except (ValueError, TypeError, RecursionError):
        raise unreadable(file, "its header is damaged") from None
    entries.pop("__metadata__", None)
    return [_entry(file, name, entries[name], _LENGTH_BYTES + length, size) for name in entries]


def _entry(file: Path, name: str, entry: Any, data_start: int, file_size: int) -> Stored:
    try:
        kind, shape, (start, end) = str(entry["dtype"]), [*entry["shape"]], entry["data_offsets"]
        if not all(type(number) is int and number >= 0 for number in (*shape, start, end)):
            raise ValueError
        if kind == "F4":
            shape[-1] //= 2
    except (LookupError, ValueError, TypeError):
        raise unreadable(file, f"the entry of the tensor {name} is damaged") from None
    stored = Stored(file, name, kind, tuple(shape), data_start + start, end - start)
    if kind not in DTYPES:
        raise stored.unsupported()
    if prod(shape) * DTYPES[kind].itemsize != stored.size:
        raise unreadable(file, f"the tensor {name} claims the shape {shape} in {stored.size} bytes")
    if data_start + end > file_size:
        raise unreadable(file, f"the tensor {name} ends at byte {data_start + end} of {file_size}")
    return stored
