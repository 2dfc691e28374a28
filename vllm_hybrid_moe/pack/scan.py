"""Checking a pack that will be streamed, without keeping any of it in memory."""

import logging
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from tqdm import tqdm

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.native.disk import DirectFile, Disk, Policy, cut_into_pieces, digest
from vllm_hybrid_moe.native.memory import forget_file
from vllm_hybrid_moe.native.unit import WHOLE, Shard
from vllm_hybrid_moe.native.weights import require_room
from vllm_hybrid_moe.pack.reader import Pack

logger = logging.getLogger(__name__)


def _pieces(pack: Pack, index: int) -> np.ndarray:
    layer = pack.layers[index]
    planes = np.array([plane.data_ptr() - pack.data.ctypes.data for plane in layer.planes])
    shape = layer.shape
    return cut_into_pieces(shape.offsets[:, :-1].T + planes, shape.block_bytes.T, shape.blocks)


def scan(pack: Pack, layers: Iterable[int], budget: int, shard: Shard = WHOLE) -> Disk:
    """The pack has a checksum for each expert, but experts are streamed in pieces. So this checks
    every expert, and from the same bytes takes a digest of each piece, for every later read.
    """
    disk = Disk(str(pack.path.resolve()), budget, {n: _pieces(pack, n) for n in layers})
    require_room(disk, shard)
    file = DirectFile(disk.path)
    if not file.is_direct:
        logger.warning(
            "The file system of %s has no direct I/O. Experts will pass through the page cache, "
            "which is slower, and be dropped from it once read.",
            pack.path,
        )

    def check(task: tuple[int, int]) -> None:
        index, expert = task
        pieces, checksum = disk.pieces[index][expert].reshape(-1), 0
        for number, (offset, _, block_bytes, blocks, _) in enumerate(pieces.tolist()):
            if blocks:
                data = file.read(offset, blocks * block_bytes)
                pieces["digest"][number], checksum = digest(data), zlib.crc32(data.data, checksum)
        if checksum != pack.checksums[index][expert]:
            raise HybridMoEError(
                f"The pack {pack.path} is damaged: expert {expert} of blk.{index} does not match "
                "its checksum. Copy or prepare it again, or if it is in the cache, delete it."
            )

    forget_file(pack.path, pack.data)
    tasks = [(n, expert) for n, pieces in disk.pieces.items() for expert in range(len(pieces))]
    with ThreadPoolExecutor(2 * Policy().readers) as readers:
        for _ in tqdm(readers.map(check, tasks), "Checking experts", len(tasks), delay=5):
            pass
    return disk
