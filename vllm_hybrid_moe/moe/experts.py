"""A model's experts, ready to run."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.config import Settings
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.moe.cpu_layer import CpuMoELayer
from vllm_hybrid_moe.moe.gpu.layer import HybridMoELayer
from vllm_hybrid_moe.moe.gpu.workspace import DeviceSpec, Workspace
from vllm_hybrid_moe.moe.rules import choose_rules
from vllm_hybrid_moe.native.disk import Disk, DiskCounts
from vllm_hybrid_moe.native.unit import WHOLE, Shard
from vllm_hybrid_moe.pack.reader import Pack
from vllm_hybrid_moe.pack.scan import scan
from vllm_hybrid_moe.pack.store import fit_pack, open_pack
from vllm_hybrid_moe.pool.base import Pool
from vllm_hybrid_moe.pool.choice import start_pool
from vllm_hybrid_moe.routing.plan import Rule
from vllm_hybrid_moe.routing.router import Router

logger = logging.getLogger(__name__)

MoELayer = CpuMoELayer | HybridMoELayer


@dataclass(frozen=True, eq=False)
class Experts:
    pack: Pack
    rules: dict[int, Rule]
    pool: Pool
    workspace: Workspace | None = None
    disk: Disk | None = None

    def layer(self, index: int, router: Router | None) -> MoELayer:
        """With no `router`, only the layer's `routed` may be called."""
        if self.workspace:
            return HybridMoELayer(self.workspace, index, self.rules[index], router)
        router = router or Router(self.pool.channel.shape.top_k)
        return CpuMoELayer(self.pool, index, self.rules[index], router)

    @property
    def host_bytes(self) -> int:
        if self.disk:
            return self.disk.budget
        return sum(layer.shape.nbytes for layer in self.pool.layers.values())

    def disk_counts(self) -> DiskCounts | None:
        """Of the units' streaming. None if all experts are in memory."""
        return DiskCounts.of(self.pool.channel.counters) if self.disk else None

    def summary(self) -> str:
        pool, rest = self.pool, " and the rest on disk" if self.disk else ""
        device_bytes = self.workspace.cache.nbytes if self.workspace else 0
        return (
            f"recipe {self.pack.origin.recipe}, {device_bytes / 1e9:.2f} GB on the device, "
            f"{self.host_bytes / 1e9:.2f} GB on the host{rest}, pool {pool.kind}, "
            f"units {pool.channel.shape.units}, threads {pool.threads}, {pool.instruction_set}"
        ) + (f"; {self.workspace.summary()}" if self.workspace else "")


def _check_weights(
    checkpoint: Checkpoint,
    pack: Pack,
    settings: Settings,
    layers: list[int],
    shard: Shard,
    workers_here: int | None,
) -> Disk | None:
    """Brings them into memory, or if they do not fit there, gives what streams them."""
    fit = fit_pack(checkpoint, pack, settings)
    own_bytes = sum(pack.layers[index].shape.nbytes for index in layers)
    # The budget is the machine's. With all workers on it, each takes its share of the weights.
    budget = fit.ram_bytes * own_bytes // (pack.nbytes * shard.shards)
    if workers_here:
        budget = fit.ram_bytes // workers_here
    if not fit.streams or own_bytes <= budget:
        pack.verify(layers)
        return None
    if settings.host_budget == "auto":
        logger.warning(
            "THE EXPERTS DO NOT FIT IN RAM: they take %.2f GB, and there are %.2f GB for them. The "
            "rest will be read from %s for every token, which is many times slower. Add memory, "
            "or use a smaller recipe. Setting `host_budget` silences this.",
            *(pack.nbytes / 1e9, fit.ram_bytes / 1e9, pack.path),
        )
    return scan(pack, layers, budget, shard)


def open_experts(
    model: Checkpoint | str | Path,
    settings: Settings,
    layers: Iterable[int] | None = None,
    shard: Shard = WHOLE,
    device_spec: DeviceSpec | None = None,
    workers_here: int | None = None,
) -> Experts:
    """A pipeline stage names its `layers`, and a tensor-parallel rank its `shard`.

    With a `device_spec`, its device shares the work. If `device_budget` is "auto", the caller
    reserves the cache, once it knows what is left. `workers_here` is for an engine on several
    machines: how many of its workers share this one.
    """
    checkpoint = model if isinstance(model, Checkpoint) else Checkpoint(model)
    pack = open_pack(checkpoint, settings)
    rules = choose_rules(checkpoint, pack, settings)
    chosen = list(pack.layers if layers is None else layers)
    if missing := sorted(set(chosen) - pack.layers.keys()):
        raise HybridMoEError(
            f"{checkpoint.name} lacks the experts of layer {missing[0]}. Fetch the model again."
        )
    disk = _check_weights(checkpoint, pack, settings, chosen, shard, workers_here)
    waiting = device_spec.waiting if device_spec else None
    pool = start_pool(pack, chosen, checkpoint.family.top_k, settings, shard, waiting, disk)
    if device_spec is None:
        return Experts(pack, rules, pool, disk=disk)
    workspace = Workspace(device_spec, pool, settings.stream_from, shard, disk)
    if settings.device_budget != "auto":
        workspace.cache.reserve(settings.device_budget.of(workspace.cache.whole_bytes))
    return Experts(pack, rules, pool, workspace, disk)
