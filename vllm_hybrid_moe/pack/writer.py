"""Writing a pack: expert by expert, resumably, and so that it appears whole or not at all."""

import errno
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import numpy as np
from torch import Tensor

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.formats.base import RowTables
from vllm_hybrid_moe.formats.blocks import ExpertPlanes, encode_biases
from vllm_hybrid_moe.formats.expert import Biases
from vllm_hybrid_moe.pack import container
from vllm_hybrid_moe.pack.container import ALIGNMENT, Origin
from vllm_hybrid_moe.pack.layer import LayerShape, PackedLayer, Plane
from vllm_hybrid_moe.pack.reader import Pack


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT


class PackWriter:
    """In a `with` block, write the experts of each of `missing_layers()`, and finish each layer.

    An interrupted run with the same origin and shapes is picked up. The caller keeps other
    writers of the same path out.
    """

    def __init__(self, path: Path, origin: Origin, shapes: Mapping[int, LayerShape]) -> None:
        self._path, self._origin, self._shapes = path, origin, dict(sorted(shapes.items()))
        self._partial = path.with_name(path.name + ".partial")
        self._spans: dict[tuple[int, str | Plane], tuple[int, int]] = {}
        self._size = 0
        self._checksums = {n: np.zeros(shape.experts, np.uint32) for n, shape in shapes.items()}

    def __enter__(self) -> Self:
        with self._explaining_errors():
            header = self._lay_out()
            self._file = os.open(self._partial, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                if os.pread(self._file, len(header), 0) != header:
                    os.ftruncate(self._file, 0)
                    # Claiming the space now finds a full disk before hours of work, not after.
                    os.posix_fallocate(self._file, 0, self._size)
                    os.pwrite(self._file, header, 0)
            except OSError:
                os.close(self._file)
                self._partial.unlink()
                raise
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        try:
            if error_type is None and not self.missing_layers():
                with self._explaining_errors():
                    os.fsync(self._file)
                    self._partial.replace(self._path)
        finally:
            os.close(self._file)

    def _lay_out(self) -> bytes:
        """Place every tensor, and return the header."""
        from gguf import GGUFValueType, GGUFWriter

        header_path = self._path.with_name(self._path.name + ".header")
        writer = GGUFWriter(header_path, container.ARCHITECTURE)
        writer.add_custom_alignment(ALIGNMENT)
        first = next(iter(self._shapes.values()))
        writer.add_uint32(container.key("format_version"), container.FORMAT_VERSION)
        writer.add_uint32(container.key("hidden"), first.hidden)
        writer.add_uint32(container.key("intermediate"), first.intermediate)
        for name, value in self._origin._asdict().items():
            writer.add_key_value(container.key(name), value, GGUFValueType.STRING)
        checksum = container.header_checksum(self._origin, self._shapes)
        writer.add_uint32(container.key("header_checksum"), checksum)
        for layer, shape in self._shapes.items():
            for part, (dimensions, dtype) in container.layer_tensors(shape).items():
                size = int(np.prod(dimensions)) * dtype.itemsize
                writer.add_tensor_info(container.tensor_name(layer, part), dimensions, dtype, size)
                self._spans[layer, part] = self._size, size
                self._size += _aligned(size)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            writer.close()
            header = header_path.read_bytes()
        finally:
            header_path.unlink(missing_ok=True)
        self._data_start = _aligned(len(header))
        self._size += self._data_start
        return header

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            folder = self._path.parent
            cause = str(error)
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                free = shutil.disk_usage(folder).free
                cause = (
                    f"the disk is full. The pack needs {self._size / 1e9:.2f} GB, and "
                    f"{free / 1e9:.2f} GB are free ({error.strerror})"
                )
            raise HybridMoEError(
                f"Cannot write a pack in {folder}: {cause}. Make room, or choose another folder "
                "(HYBRID_MOE_CACHE moves the cache)."
            ) from None

    def _write(self, layer: int, part: str | Plane, array: np.ndarray, offset: int = 0) -> None:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        position = self._data_start + self._spans[layer, part][0] + offset
        with self._explaining_errors():
            while len(data):
                written = os.pwrite(self._file, data.data, position)
                data, position = data[written:], position + written

    def _read_tables(self, layer: int) -> dict[str, np.ndarray]:
        tables = {}
        for part, (_, dtype) in container.layer_tensors(self._shapes[layer]).items():
            if isinstance(part, str):
                start, size = self._spans[layer, part]
                with self._explaining_errors():
                    data = os.pread(self._file, size, self._data_start + start)
                tables[part] = np.frombuffer(data, dtype)
        return tables

    def missing_layers(self) -> list[int]:
        def is_whole(layer: int, shape: LayerShape) -> bool:
            return container.is_sealed(
                shape, self._read_tables(layer) | container.shape_tables(shape)
            )

        return [layer for layer, shape in self._shapes.items() if not is_whole(layer, shape)]

    def write_expert(
        self, layer: int, expert: int, planes: ExpertPlanes, biases: Biases | Tensor | None = None
    ) -> None:
        """Safe to call from several threads. `biases` may be a row of PackedLayer.biases."""
        shape, arrays = self._shapes[layer], [plane.cpu().numpy() for plane in planes]
        if (biases is not None) != shape.activation_spec.biased:
            raise ValueError(f"the biases of layer {layer} do not match its activation")
        for plane, array in zip(Plane, arrays, strict=True):
            start, end = shape.offsets[plane, expert : expert + 2].tolist()
            if len(array) != end - start:
                raise ValueError(f"expert {expert} of layer {layer} does not have the layer's bits")
            self._write(layer, plane, array, start)
        if biases is not None:
            row = encode_biases(biases) if isinstance(biases, Biases) else biases
            self._write(
                layer, "biases", row.view(shape.bias_floats).cpu().numpy(), expert * row.nbytes
            )
        self._checksums[layer][expert] = container.checksum(arrays)

    def finish_layer(
        self,
        layer: int,
        input_scale: Tensor,
        codebook: Tensor | None = None,
        row_tables: RowTables | None = None,
    ) -> None:
        shape, checksums = self._shapes[layer], self._checksums[layer]
        given = codebook is not None, row_tables is not None
        if given != (shape.format.codebook_shape is not None, shape.format.by_neuron):
            raise ValueError(f"the codebook or row tables of layer {layer} do not match its format")
        for name, table in container.shape_tables(shape).items():
            self._write(layer, name, table)
        floats = {"input_scale": input_scale} | (row_tables._asdict() if row_tables else {})
        for name, values in floats.items():
            self._write(layer, name, values.float().cpu().numpy())
        if codebook is not None:
            self._write(layer, "codebook", codebook.numpy())
        with self._explaining_errors():
            os.fdatasync(self._file)
        seal = container.seal(shape, self._read_tables(layer) | {"checksums": checksums})
        self._write(layer, "checksums", np.append(checksums, np.uint32(seal)))


def write_pack(path: Path, origin: Origin, layers: Mapping[int, PackedLayer]) -> None:
    """Store layers that are whole in memory."""
    with PackWriter(path, origin, {n: layer.shape for n, layer in layers.items()}) as writer:
        for index, layer in layers.items():
            for expert in range(layer.shape.experts):
                planes = tuple(layer.expert_bytes(plane, expert) for plane in Plane)
                biases = None if layer.biases is None else layer.biases[expert]
                writer.write_expert(index, expert, planes, biases)
            writer.finish_layer(index, layer.input_scale, layer.codebook, layer.row_tables)


def relabel(path: Path, identity: str) -> None:
    """Give a finished pack an identity that was not known at the start, of the same length."""
    pack = Pack(path)
    if len(identity) != len(pack.origin.identity):
        raise ValueError("the new identity would move the rest of the header")
    shapes = {index: layer.shape for index, layer in pack.layers.items()}
    writer = PackWriter(path, pack.origin._replace(identity=identity), shapes)
    with writer._explaining_errors(), path.open("r+b") as file:
        file.write(writer._lay_out())
        file.flush()
        os.fsync(file.fileno())
