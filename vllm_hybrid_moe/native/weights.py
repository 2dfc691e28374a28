"""The three ways in which a unit gets at its weights. Tables count from the start of the pack."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.native.disk import DirectFile, Disk
from vllm_hybrid_moe.native.library import cpu_ext
from vllm_hybrid_moe.native.memory import allocate, leave_holes, map_file
from vllm_hybrid_moe.native.tables import LayerTable
from vllm_hybrid_moe.native.unit import Shard, Weights

# Fills an array of bytes from that offset in the pack.
Read = Callable[[int, np.ndarray], None]
_CACHE_LINE = 64


def map_weights(path: Path | str, has_holes: bool = False) -> Weights:
    """One copy, the page cache's, for all the units of a machine."""
    data = map_file(path)
    if has_holes:
        leave_holes(data)
    return Weights(len(data), origin=data.ctypes.data, kept=data)


def _own_blocks(table: LayerTable, shard: Shard) -> tuple[np.ndarray, np.ndarray]:
    """Offsets and sizes [plane, expert, block], in the pack's order. Others' have no size."""
    sizes, block = table.block_bytes[..., None], np.arange(table.blocks)
    is_own = block % shard.shards == shard.first_block(np.arange(len(table.experts)))[:, None]
    return table.experts["planes"].T[..., None] + block * sizes, sizes * is_own


def shard_runs(tables: Mapping[int, LayerTable], shard: Shard) -> np.ndarray:
    """int64 [runs, offset or size]: what `hold_shard` reads, in its order."""
    layers = (np.stack(_own_blocks(table, shard), -1).reshape(-1, 2) for table in tables.values())
    return np.concatenate([runs[runs[:, 1] > 0] for runs in layers])


def hold_shard(tables: Mapping[int, LayerTable], shard: Shard, read: Read) -> Weights:
    """The shard's blocks and no others, in private memory that the calling thread touches first."""
    blocks = {index: _own_blocks(table, shard) for index, table in tables.items()}
    rooms = {index: sizes + -sizes % _CACHE_LINE for index, (_, sizes) in blocks.items()}
    total = sum(int(room.sum()) for room in rooms.values())
    try:
        memory = allocate(total + _CACHE_LINE)
    except OSError:
        raise HybridMoEError(
            f"A unit has no room for its {total / 1e9:.2f} GB of experts. Add memory or units."
        ) from None
    places, end = {}, 0
    for index, (offsets, sizes) in blocks.items():
        starts = end + rooms[index].cumsum().reshape(sizes.shape) - rooms[index]
        for offset, start, size in np.stack([offsets, starts, sizes], -1)[sizes > 0].tolist():
            read(offset, memory[start : start + size])
        places[index] = np.ascontiguousarray(starts.transpose(1, 2, 0) + memory.ctypes.data)
        end += int(rooms[index].sum())
    return Weights(total, places=places, kept=memory)


def file_reader(path: Path | str) -> Read:
    """It leaves no second copy in the page cache."""
    file = DirectFile(str(path))
    return lambda offset, target: np.copyto(target, file.read(offset, len(target)))


def require_room(disk: Disk, shard: Shard) -> None:
    """The scheduler holds all of an expert's pieces while it runs that expert."""

    def largest_expert(pieces: np.ndarray) -> int:
        experts, _, blocks = pieces.shape
        first = shard.first_block(np.arange(experts))[:, None, None]
        is_own = (np.arange(blocks) % shard.shards == first) | (pieces["blocks"] > 1)
        return int((pieces["room"] * is_own).sum((1, 2)).max())

    if disk.budget < (least := max(map(largest_expert, disk.pieces.values()))):
        raise HybridMoEError(
            f"`host_budget` leaves a unit {disk.budget / 1e6:.2f} MB, and one expert takes "
            f"{least / 1e6:.2f} MB there. Raise it."
        )


def stream_weights(disk: Disk, tables: Mapping[int, LayerTable], shard: Shard) -> Weights:
    """Whatever a round needs is read from the pack, into a cache of `disk.budget` bytes."""
    require_room(disk, shard)
    file = DirectFile(disk.path)
    pieces = np.concatenate([disk.pieces[index].ravel() for index in sorted(tables)])
    stream = cpu_ext.Stream(
        disk, file=file.native, pieces=pieces, policy=cpu_ext.Policy(disk.policy)
    )
    return Weights(disk.budget, stream=stream, kept=file)
