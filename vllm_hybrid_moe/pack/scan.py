"""Checking a pack that will be streamed, without keeping any of it in memory."""

import logging
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from tqdm import tqdm

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.machine import usable_cores
from vllm_hybrid_moe.native.disk import DirectFile, Disk, Policy, cut_into_pieces, digest
from vllm_hybrid_moe.native.memory import forget_file
from vllm_hybrid_moe.native.unit import WHOLE, Shard
from vllm_hybrid_moe.native.weights import require_room
from vllm_hybrid_moe.pack.reader import Pack

logger = logging.getLogger(__name__)


def scan(pack: Pack, layers: Iterable[int], budget: int, shard: Shard = WHOLE) -> Disk:
    """The pack has a checksum for each expert, but experts are streamed in pieces. So this checks
    every expert, and from the same bytes takes a digest of each piece, for every later read.
    """
    pieces = {n: cut_into_pieces(pack.layers[n].table(pack.data.ctypes.data)) for n in layers}
    disk = Disk(str(pack.path.resolve()), budget, pieces)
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
        own, checksum = pieces[index][expert].reshape(-1), 0
        for number, (offset, _, block_bytes, blocks, _) in enumerate(own.tolist()):
            if blocks:
                data = file.read(offset, blocks * block_bytes)
                own["digest"][number], checksum = digest(data), zlib.crc32(data.data, checksum)
        if checksum != pack.checksums[index][expert]:
            raise HybridMoEError(
                f"The pack {pack.path} is damaged: expert {expert} of blk.{index} does not match "
                "its checksum. Copy or prepare it again, or if it is in the cache, delete it."
            )

    forget_file(pack.path, pack.data)
    tasks = [(n, expert) for n in pieces for expert in range(len(pieces[n]))]
    with ThreadPoolExecutor(max(Policy().readers, usable_cores())) as readers:
        for _ in tqdm(readers.map(check, tasks), "Checking experts", len(tasks), delay=5):
            pass
    return disk
