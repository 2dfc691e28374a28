"""Opening a pack. Nothing in the file is trusted until it has been checked."""

import hashlib
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple
from math import isfinite
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from vllm_hybrid_moe.checkpoint.files import Files
from vllm_hybrid_moe.checkpoint.gguf_header import Header, read_header
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.formats import FORMATS, NESTED
from vllm_hybrid_moe.formats.base import RowTables
from vllm_hybrid_moe.layout import SWIGLU, ActivationSpec
from vllm_hybrid_moe.machine import usable_cores
from vllm_hybrid_moe.native.memory import forget_spans, leave_holes, map_file
from vllm_hybrid_moe.pack import container
from vllm_hybrid_moe.pack.container import FORMAT_VERSION, Origin
from vllm_hybrid_moe.pack.layer import LayerShape, PackedLayer, Plane

# The expert pass sorts pairs by a key with this much room.
_MAX_EXPERTS, _LARGEST_SIZE = 2**16, 2**18
# Enough reads in flight to keep a disk busy.
_MIN_READERS = 4
_KEYS = {"format_version", "hidden", "intermediate", "header_checksum", *Origin._fields}
_PARTS = {*container.TABLES, *map(container.part_name, Plane)}
_DTYPES = {"I8": np.int8, "I32": np.int32, "F32": np.float32, "F64": np.float64}
_TENSOR_NAME = re.compile(r"blk\.(0|[1-9][0-9]{0,3})\.(\w+)")


class Pack:
    """A mapped pack. Opening reads the header alone; `verify` reads the weights."""

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self.layers: dict[int, PackedLayer] = {}
        self.checksums: dict[int, np.ndarray] = {}
        # Whether some of the experts in use are meant to be out of RAM.
        self.has_holes = False
        try:
            self._parse(read_header(Files(self.path.parent), self.path, self.path.stat().st_size))
        except OSError as error:
            raise HybridMoEError(f"Cannot read the pack {self.path}: {error.strerror}.") from None
        except KeyError as error:
            raise self._damaged(f"it lacks {error}") from None
        except ValueError as error:
            raise self._damaged(str(error)) from None

    def _damaged(self, how: str) -> HybridMoEError:
        return HybridMoEError(
            f"The pack {self.path} is damaged: {how}. Copy or prepare it again; if it is in the "
            "cache, delete it and the next start will convert the model afresh."
        )

    def _newer(self, what: str) -> HybridMoEError:
        return HybridMoEError(
            f"The pack {self.path} has {what}, which this release cannot read. Upgrade "
            "vllm-hybrid-moe; if no newer release wrote the pack, it is damaged."
        )

    def _parse(self, header: Header) -> None:
        prefix = container.key("")
        fields = {
            name.removeprefix(prefix): value
            for name, value in header.fields.items()
            if not name.startswith("general.")
        }
        if header.fields.get("general.architecture") != container.ARCHITECTURE:
            raise ValueError("it is some other kind of GGUF")
        if (version := fields["format_version"]) != FORMAT_VERSION:
            raise self._newer(f"format {version}")
        if unknown := fields.keys() - _KEYS:
            raise self._newer(f"the key {min(unknown)!r}")
        self.origin = Origin(*(str(fields[name]) for name in Origin._fields))
        self.data = map_file(self.path)
        by_layer: dict[int, dict[str, np.ndarray]] = defaultdict(dict)
        for tensor in header.tensors:
            match = _TENSOR_NAME.fullmatch(tensor.name)
            if not match or match[2] not in _PARTS:
                raise self._newer(f"the tensor {tensor.name!r}")
            if tensor.type not in _DTYPES or tensor.start % container.ALIGNMENT:
                raise ValueError(f"{tensor.name} has the wrong type or place")
            if max(tensor.shape) > len(self.data):
                raise ValueError(f"{tensor.name} claims the shape {list(tensor.shape)}")
            data = self.data[tensor.start : tensor.start + tensor.size].view(_DTYPES[tensor.type])
            by_layer[int(match[1])][match[2]] = data.reshape(tensor.shape)
        sizes = fields["hidden"], fields["intermediate"]
        for index, parts in sorted(by_layer.items()):
            try:
                shape = self._shape(index, *sizes, parts)
                self._add_layer(index, shape, parts)
            except KeyError as error:
                raise ValueError(f"it lacks {container.tensor_name(index, *error.args)}") from None
        if not self.layers:
            raise ValueError("its layers are missing")
        checksum = container.header_checksum(self.origin, self.layers)
        if fields.get("header_checksum", checksum) != checksum:
            raise ValueError("its header does not match its checksum")

    def _shape(
        self, index: int, hidden: Any, intermediate: Any, parts: dict[str, np.ndarray]
    ) -> LayerShape:
        def described(name: str, default: tuple[Any, ...]) -> list[Any]:
            """The values in a tensor, with the types of those that its absence stands for."""
            values = parts[name].ravel()[: len(default) + 1].tolist() if name in parts else default
            try:
                return [type(like)(value) for like, value in zip(default, values, strict=True)]
            except (ValueError, OverflowError):
                raise self._newer(f"the values {values} in blk.{index}.{name}") from None

        sizes = hidden, intermediate
        if not all(isinstance(size, int) and 0 < size <= _LARGEST_SIZE for size in sizes):
            raise ValueError(f"it claims experts of {hidden} by {intermediate}")
        bits = parts["bits"].view(np.uint8)
        if bits.shape[1:] != (2, 2) or not 0 < len(bits) < _MAX_EXPERTS:
            raise ValueError(f"blk.{index}.bits claims the shape {list(bits.shape)}")
        spec = ActivationSpec(*described("mathematics", SWIGLU))
        number, *fields = described("code", (NESTED.number, *astuple(NESTED)))
        if number not in FORMATS:
            raise self._newer(f"the weight format {number} in blk.{index}.code")
        format = FORMATS[number](*fields)
        if not (spec.limit > 0 and isfinite(spec.alpha + spec.beta)):
            raise ValueError(f"blk.{index}.mathematics holds impossible values")
        if not format.is_valid(bits):
            raise ValueError(f"blk.{index}.bits or blk.{index}.code holds impossible values")
        return LayerShape(hidden, intermediate, bits.copy(), spec, format)

    def _add_layer(self, index: int, shape: LayerShape, parts: dict[str, np.ndarray]) -> None:
        expected = container.layer_tensors(shape)
        for part, form in expected.items():
            data = parts[container.part_name(part)]
            if (data.shape, data.dtype) != form:
                raise ValueError(
                    f"{container.tensor_name(index, part)} is {data.dtype} {list(data.shape)}, "
                    f"where blk.{index}.{{bits,code,mathematics}} and the experts' sizes "
                    f"imply {form[1]} {list(form[0])}"
                )
        # Copies, so that nothing but the planes is ever read through the mapping.
        tables = {name: parts[name].copy() for name in expected if isinstance(name, str)}
        if len(parts) != len(expected) or not container.is_sealed(shape, tables):
            names = ", ".join(container.tensor_name(index, name) for name in tables)
            raise ValueError(f"one of the tables {names} does not match their checksum")
        self.checksums[index] = tables["checksums"].view(np.uint32)
        with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors
            planes = tuple(
                torch.from_numpy(parts[container.part_name(plane)].view(np.uint8))
                for plane in Plane
            )
        tensors = {name: torch.from_numpy(table) for name, table in tables.items()}
        rows = (
            RowTables(*(tensors[n] for n in RowTables._fields)) if shape.format.by_neuron else None
        )
        self.layers[index] = PackedLayer(
            shape,
            tensors["input_scale"],
            planes,
            tensors.get("biases"),
            tensors.get("codebook"),
            rows,
        )

    @property
    def nbytes(self) -> int:
        return sum(layer.shape.nbytes for layer in self.layers.values())

    @property
    def fingerprint(self) -> str:
        """Names these very weights, wherever the file is."""
        return hashlib.sha256(np.concatenate(list(self.checksums.values())).data).hexdigest()[:32]

    def forget(self, spans: np.ndarray) -> None:
        """Drop from RAM the pages that lie within these spans of addresses."""
        forget_spans(self.path, self.data, (spans - self.data.ctypes.data).tolist())

    def _read_exactly(self, part: np.ndarray) -> None:
        """Into the page cache. Reading ahead would use large pages, which can only leave whole."""
        with self.path.open("rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            os.pread(file.fileno(), len(part), part.ctypes.data - self.data.ctypes.data)

    def verify(
        self, layers: Iterable[int] | None = None, leaving: np.ndarray | None = None
    ) -> None:
        """Check every expert against its checksum, which also brings it into memory.

        Those `leaving` it again, bool [layer, expert], go first, so that they push no other out.
        """

        def check(task: tuple[int, int]) -> None:
            index, expert = task
            planes = [self.layers[index].expert_bytes(plane, expert).numpy() for plane in Plane]
            for plane in planes if self.has_holes else ():
                self._read_exactly(plane)
            if container.checksum(planes) != self.checksums[index][expert]:
                raise self._damaged(
                    f"expert {expert} of blk.{index}.{{base,residual,scales}} does not match "
                    f"blk.{index}.checksums"
                )

        chosen = list(self.layers if layers is None else layers)
        tasks = [(n, expert) for n in chosen for expert in range(self.layers[n].shape.experts)]
        if leaving is not None and leaving.any():
            rows = dict(zip(chosen, leaving, strict=True))
            tasks.sort(key=lambda task: not rows[task[0]][task[1]])
            self.has_holes = True
            leave_holes(self.data)
            self.forget(np.array([[0, len(self.data)]]) + self.data.ctypes.data)  # to read it anew
        with ThreadPoolExecutor(max(_MIN_READERS, usable_cores())) as readers:
            for _ in tqdm(readers.map(check, tasks), "Loading experts", len(tasks), delay=5):
                pass
