"""A unit on another Ray node, as its pool sees it: placing it, loading it, and replacing it."""

import logging
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from typing import Any

import numpy as np

from vllm_hybrid_moe import __version__
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.native.library import cpu_ext
from vllm_hybrid_moe.native.memory import guarded
from vllm_hybrid_moe.native.weights import Read, file_reader, shard_runs
from vllm_hybrid_moe.pack.reader import Pack
from vllm_hybrid_moe.pool.local_actor import START_SECONDS, LocalActor
from vllm_hybrid_moe.pool.member import DiedStarting, UnitSpec
from vllm_hybrid_moe.pool.remote.client import Client
from vllm_hybrid_moe.pool.remote.link import Address, new_keys
from vllm_hybrid_moe.pool.remote.relay import Relay, RelayJob
from vllm_hybrid_moe.pool.remote.server import RemoteJob, UnitServer
from vllm_hybrid_moe.pool.remote.wire import PIECE_BYTES, Kind, Message

logger = logging.getLogger(__name__)

# For a unit that still holds its shard to say so.
ROLL_CALL_SECONDS = 5.0


def pack_reader(pack: Pack) -> Read:
    """It keeps to this file if another takes its name, and refuses it once it has changed."""
    read, guard = file_reader(pack.path), cpu_ext.Guard.of(pack.data.ctypes.data)

    def read_unchanged(offset: int, target: np.ndarray) -> None:
        with guarded(guard):
            read(offset, target)

    return read_unchanged


def shard_pieces(runs: np.ndarray, read: Read) -> Iterator[np.ndarray]:
    """The bytes of all runs, each piece valid until the next."""
    buffer, used = np.empty(PIECE_BYTES, np.uint8), 0
    for offset, size in runs.tolist():
        while size:
            step = min(size, PIECE_BYTES - used)
            read(offset, buffer[used : used + step])
            offset, size, used = offset + step, size - step, (used + step) % PIECE_BYTES
            if not used:
                yield buffer
    if used:
        yield buffer[:used]


class RemoteUnit(LocalActor):
    """Number `number` of the engine's `count`. Fencing ends its relay, and leaves it its shard."""

    def __init__(self, number: int, count: int) -> None:
        super().__init__(f"remote unit {number}")
        self._number, self._count = number, count
        self._suspects: set[str] = set()
        self._read: Read | None = None
        self.unit: Any = None
        self.address: Address

    def start(self, spec: UnitSpec) -> None:
        ray = self._ray
        try:
            if not self._is_loaded():
                self._replace(spec)
        except ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), HybridMoEError):
                raise cause from None
            has_died = isinstance(error, ray.exceptions.RayActorError)
            raise (DiedStarting if has_died else HybridMoEError)(
                f"Ray could not start {self.name} on {self._host}: {error}\nThat node must be "
                "reachable, and have this package."
            ) from None
        channel = spec.channel
        job = RelayJob(self.unit, self.address, channel.path, channel.shape, spec.mailbox)
        self.launch(Relay, job, spec.waiting)

    def _is_loaded(self) -> bool:
        if self.unit is None:
            return False
        with suppress(self._ray.exceptions.RayError):
            if self._ray.get(self.unit.admit.remote(b""), timeout=ROLL_CALL_SECONDS):
                return True
        self._ray.kill(self.unit)
        self.unit = None
        self._suspects.add(self._host)
        return False

    def _choose_node(self) -> tuple[dict[str, Any], int, int]:
        """Units are dealt to the nodes in turn. Also returns a slot, and the slots there."""
        here = self._ray.get_runtime_context().get_node_id()
        nodes = [
            node
            for node in self._ray.nodes()
            if node["Alive"] and node["NodeID"] != here and not node["Resources"].get("GPU")
        ]
        if not nodes:
            raise HybridMoEError(
                "`remote_units` needs another Ray node that has no GPU, and none is up. Run `ray "
                "start --address HEAD:PORT --num-gpus 0` on one, and set RAY_ADDRESS here."
            )
        # Ray takes half a minute to call a node dead.
        nodes = [n for n in nodes if n["NodeManagerAddress"] not in self._suspects] or nodes
        nodes.sort(key=lambda node: (node["NodeManagerAddress"], node["NodeID"]))
        slot, place = divmod(self._number, len(nodes))
        return nodes[place], slot, len(range(place, self._count, len(nodes)))

    def _replace(self, spec: UnitSpec) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        ray, origin = self._ray, spec.pack.data.ctypes.data
        node, slot, slots = self._choose_node()
        self._host: str = node["NodeManagerAddress"]
        tables = {index: layer.table(origin) for index, layer in spec.layers.items()}
        job = RemoteJob(
            __version__, self._host, tables, spec.channel.shape, spec.shard, slot, slots
        )
        there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        self.unit = ray.remote(num_cpus=0, scheduling_strategy=there)(UnitServer).remote()
        self.address, warnings = ray.get(self.unit.open.remote(job), timeout=START_SECONDS)
        for warning in warnings:
            logger.warning("In the CPU pool, %s may be slow. %s", self.name, warning)
        try:
            self._send_shard(spec, shard_runs(tables, spec.shard))
        except HybridMoEError:
            # The link cannot tell that the unit has died, and Ray can.
            with suppress(ray.exceptions.GetTimeoutError):
                ray.get(self.unit.admit.remote(b""), timeout=ROLL_CALL_SECONDS)
            raise

    def _send_shard(self, spec: UnitSpec, runs: np.ndarray) -> None:
        self._read = self._read or pack_reader(spec.pack)
        size, keys, sent = runs[:, 1].sum() / 1e9, new_keys(), 0
        logger.info("Sending %.2f GB to %s at %s", size, self.name, self.address.endpoint)
        self._ray.get(self.unit.admit.remote(keys.public), timeout=START_SECONDS)
        progress = partial(spec.channel.report_progress, spec.mailbox)
        with closing(Client(self.address, keys, spec.channel.shape, progress)) as client:
            for piece in shard_pieces(runs, self._read):
                client.ask(Message(Kind.WEIGHTS, place=sent), piece)
                sent += len(piece)
                progress()
