"""A GGUF file's header. The stock reader believes any count, and is slow on a vocabulary."""

import struct
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from vllm_hybrid_moe.checkpoint.files import Files
from vllm_hybrid_moe.checkpoint.stored import Stored

_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_VERSIONS = (2, 3)
_DEFAULT_ALIGNMENT = 32
_MAX_DIMENSIONS = 4
# Several times what the largest vocabularies and models need.
_LARGEST_HEADER, _MAX_STRINGS, _MAX_ENTRIES = 2**27, 2**22, 2**17
_FIRST_READ = 2**20


class UnknownTypeError(ValueError):
    """The file may well be sound."""


class Header(NamedTuple):
    # An array is given as its length.
    fields: dict[str, Any]
    tensors: list[Stored]
    # The arrays as they are stored, since few readers want a vocabulary.
    arrays: dict[str, bytes]

    def array(self, key: str) -> list[Any]:
        """Empty if there is none."""
        if not (data := self.arrays.get(key)):
            return []
        (kind, count), position = struct.unpack_from("<IQ", data), struct.calcsize("<IQ")
        if kind in _SCALARS:
            return list(struct.unpack_from(f"<{count}{_SCALARS[kind]}", data, position))
        strings = []
        for _ in range(count):
            start = position + struct.calcsize("<Q")
            position = start + int.from_bytes(data[position:start], "little")
            strings.append(data[start:position].decode(errors="replace"))
        return strings


class _Cursor:
    def __init__(self, files: Files, file: Path, size: int) -> None:
        self._files, self._file, self._end = files, file, min(size, _LARGEST_HEADER)
        self._data, self.position = b"", 0
        self.subject = "the start of the header"

    def skip(self, size: int) -> int:
        """Returns where the skipped bytes start."""
        start, self.position = self.position, self.position + size
        if self.position > len(self._data):
            if self.position > self._end:
                raise ValueError(f"{self.subject} claims {size} bytes, more than there can be")
            have = len(self._data)
            wanted = min(self._end, max(self.position, 2 * have, _FIRST_READ))
            self._data += self._files.read(self._file, have, wanted - have)
            if len(self._data) < wanted:
                raise ValueError("it is truncated")
        return start

    def numbers(self, layout: str) -> tuple[Any, ...]:
        start = self.skip(struct.calcsize(f"<{layout}"))
        return struct.unpack_from(f"<{layout}", self._data, start)

    def since(self, start: int) -> bytes:
        return self._data[start : self.position]

    def string(self) -> str:
        return self.since(self.skip(*self.numbers("Q"))).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind in _SCALARS:
            return self.numbers(_SCALARS[kind])[0]
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            raise ValueError(f"{self.subject} has the unknown type {kind}")
        kind, count = self.numbers("IQ")
        if kind in _SCALARS:
            self.skip(count * struct.calcsize(_SCALARS[kind]))
        elif kind == _STRING and count <= _MAX_STRINGS:
            for _ in range(count):
                self.skip(*self.numbers("Q"))
        else:
            raise ValueError(f"{self.subject} claims {count} entries of type {kind}")
        return count


def read_header(files: Files, file: Path, size: int) -> Header:
    """Raises ValueError, with what is wrong."""
    cursor = _Cursor(files, file, size)
    magic, version, tensor_count, field_count = cursor.numbers("4sIQQ")
    if magic != b"GGUF" or version not in _VERSIONS:
        raise ValueError("it is not a little-endian GGUF file of version 2 or 3")
    if max(tensor_count, field_count) > _MAX_ENTRIES:
        raise ValueError(f"its header claims {tensor_count} tensors and {field_count} keys")

    fields, arrays = {}, {}
    for _ in range(field_count):
        key = cursor.string()
        cursor.subject = f"the key {key[:80]}"
        (kind,), start = cursor.numbers("I"), cursor.position
        fields[key] = cursor.value(kind)
        if kind == _ARRAY:
            arrays[key] = cursor.since(start)
        cursor.subject = f"the entry after {key[:80]}"
    tensors = [_tensor(cursor, file) for _ in range(tensor_count)]

    alignment = fields.get("general.alignment", _DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment <= 0:
        raise ValueError(f"it claims the alignment {alignment}")
    data_start = cursor.position + -cursor.position % alignment
    tensors = [stored._replace(start=data_start + stored.start) for stored in tensors]
    for stored in tensors:
        if (end := stored.start + stored.size) > size:
            raise ValueError(
                f"it is truncated, or its header is wrong: the tensor {stored.name} ends at byte "
                f"{end} of {size}"
            )
    return Header(fields, tensors, arrays)


def _tensor(cursor: _Cursor, file: Path) -> Stored:
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

    name = cursor.string()[:200]
    cursor.subject = f"the tensor {name}"
    if not 0 < (rank := cursor.numbers("I")[0]) <= _MAX_DIMENSIONS:
        raise ValueError(f"the tensor {name} claims {rank} dimensions")
    *reversed_shape, kind, offset = cursor.numbers(f"{rank}QIQ")
    shape = tuple(reversed(reversed_shape))
    if kind not in GGML_QUANT_SIZES:
        raise UnknownTypeError(f"the tensor {name} has the unknown type {kind}")
    block, block_bytes = GGML_QUANT_SIZES[kind]
    if shape[-1] % block:
        raise ValueError(f"the tensor {name} claims the shape {list(shape)}")
    size = prod(shape) // block * block_bytes
    cursor.subject = f"the entry after {name}"
    return Stored(file, name, GGMLQuantizationType(kind).name, shape, offset, size)
