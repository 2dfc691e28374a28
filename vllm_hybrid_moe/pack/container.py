"""What a pack's GGUF file holds: its keys, its tensors and their checksums."""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import astuple
from typing import NamedTuple

import numpy as np

from vllm_hybrid_moe.formats import NESTED
from vllm_hybrid_moe.formats.base import RowTables
from vllm_hybrid_moe.layout import SWIGLU
from vllm_hybrid_moe.pack.layer import LayerShape, Plane

ARCHITECTURE = "hybrid-moe"
FORMAT_VERSION = 1
# Tensors start on a page, as direct I/O and pinning need.
ALIGNMENT = 4096
# A layer's tensors other than its planes, in the order in which its seal covers them.
TABLES: tuple[str, ...] = (
    "bits",
    "input_scale",
    "checksums",
    "mathematics",
    "code",
    "biases",
    "codebook",
)
TABLES += RowTables._fields


class Origin(NamedTuple):
    """Where a pack's weights came from."""

    source: str  # the model's name
    identity: str  # Checkpoint.identity
    recipe: str


def key(name: str) -> str:
    return f"{ARCHITECTURE}.{name}"


def part_name(part: str | Plane) -> str:
    return part.name.lower() if isinstance(part, Plane) else part


def tensor_name(layer: int, part: str | Plane) -> str:
    return f"blk.{layer}.{part_name(part)}"


def shape_tables(shape: LayerShape) -> dict[str, np.ndarray]:
    """What has its default value is left out."""
    tables = {"bits": shape.bits.view(np.int8)}
    if shape.activation_spec != SWIGLU:
        tables["mathematics"] = np.array(shape.activation_spec, np.float64)
    if shape.format != NESTED:
        tables["code"] = np.array([shape.format.number, *astuple(shape.format)], np.int32)
    return tables


def layer_tensors(shape: LayerShape) -> dict[str | Plane, tuple[tuple[int, ...], np.dtype]]:
    """GGUF has no unsigned tensor types, so bytes and checksums are stored as signed."""
    tensors: dict[str | Plane, tuple[tuple[int, ...], np.dtype]] = {
        **{name: (table.shape, table.dtype) for name, table in shape_tables(shape).items()},
        "input_scale": ((shape.hidden,), np.dtype(np.float32)),
        # One for each expert, then the layer's seal.
        "checksums": ((shape.experts + 1,), np.dtype(np.int32)),
    }
    if shape.activation_spec.biased:
        tensors["biases"] = (shape.experts, shape.bias_floats), np.dtype(np.float32)
    if shape.format.codebook_shape:
        tensors["codebook"] = shape.format.codebook_shape, np.dtype(np.int8)
    if shape.format.by_neuron:
        for name, size in zip(RowTables._fields, (shape.hidden, 1, 1), strict=True):
            tensors[name] = (size,), np.dtype(np.float32)
    for plane in Plane:
        tensors[plane] = (int(shape.offsets[plane, -1]),), np.dtype(np.int8)
    return tensors


def checksum(arrays: Iterable[np.ndarray]) -> int:
    crc = 0
    for array in arrays:
        crc = zlib.crc32(np.ascontiguousarray(array).data, crc)
    return crc


def seal(shape: LayerShape, tables: Mapping[str, np.ndarray]) -> int:
    """Written last, so a layer whose seal is right is whole. `tables` are as the file has them."""
    covered = {**tables, "checksums": tables["checksums"][: shape.experts]}
    sizes = np.array([shape.hidden, shape.intermediate], np.int64)
    return checksum([sizes, *(covered[name] for name in TABLES if name in covered)])


def is_sealed(shape: LayerShape, tables: Mapping[str, np.ndarray]) -> bool:
    return tables["checksums"].view(np.uint32)[-1] == seal(shape, tables)


def header_checksum(origin: Origin, layers: Iterable[int]) -> int:
    """Of what no seal covers."""
    return zlib.crc32("\0".join([*origin, *map(str, sorted(layers))]).encode())
