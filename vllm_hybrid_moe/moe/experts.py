"""A model's experts, ready to run."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.config import Budget, Settings
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.layout import LEVELS
from vllm_hybrid_moe.moe.cpu_layer import CpuMoELayer
from vllm_hybrid_moe.moe.gpu.layer import HybridMoELayer
from vllm_hybrid_moe.moe.gpu.workspace import DeviceSpec, Workspace
from vllm_hybrid_moe.moe.housing import house
from vllm_hybrid_moe.moe.levels import Level, levels_of
from vllm_hybrid_moe.moe.rules import choose_rules, follows_profile, profile_for, profile_path
from vllm_hybrid_moe.native.disk import Disk, DiskCounts
from vllm_hybrid_moe.native.unit import WHOLE, Shard
from vllm_hybrid_moe.pack.layer import by_layer
from vllm_hybrid_moe.pack.reader import Pack
from vllm_hybrid_moe.pack.store import Devices, open_pack
from vllm_hybrid_moe.pool.base import Pool
from vllm_hybrid_moe.pool.choice import start_pool
from vllm_hybrid_moe.routing.plan import Rule
from vllm_hybrid_moe.routing.profile import Profile
from vllm_hybrid_moe.routing.router import Router

MoELayer = CpuMoELayer | HybridMoELayer


@dataclass(frozen=True, eq=False)
class Experts:
    pack: Pack
    rules: dict[int, Rule]
    pool: Pool
    workspace: Workspace | None
    disk: Disk | None
    settings: Settings

    @property
    def level(self) -> int:
        """The flag of the setting `quality`."""
        return LEVELS[self.settings.quality]

    @cached_property
    def _profile(self) -> Profile | None:
        return profile_for(self.pack) if follows_profile(self.settings) else None

    @cached_property
    def levels(self) -> dict[str, Level]:
        return levels_of(self.pack, self.rules, self.pool.channel.shape.top_k, self._profile)

    def layer(self, index: int, router: Router | None) -> MoELayer:
        """With no `router`, only the layer's `routed` may be called."""
        if self.workspace:
            return HybridMoELayer(self.workspace, index, router)
        router = router or Router(self.pool.channel.shape.top_k)
        return CpuMoELayer(self.pool, index, self.rules[index], router)

    @property
    def host_bytes(self) -> int:
        if self.disk:
            return self.disk.budget
        sizes = by_layer([layer.shape.expert_sizes for layer in self.pool.layers.values()])
        return int(sizes.sum(where=~self.workspace.for_good if self.workspace else True))

    def disk_counts(self) -> DiskCounts | None:
        """Of the units' streaming. None if all experts are in memory."""
        return DiskCounts.of(self.pool.channel.counters) if self.disk else None

    def summary(self) -> str:
        pool, rest = self.pool, " and the rest on disk" if self.disk else ""
        device_bytes = self.workspace.cache.nbytes if self.workspace else 0
        levels = ", ".join(
            f"{name}{' (default)' * (name == self.settings.quality)} {level}"
            for name, level in self.levels.items()
        )
        if self._profile:
            levels += f", by {profile_path(self.pack)}"
        is_tunable = (self.settings.critical, self.settings.width) == ("auto", "auto")
        if is_tunable and not self.settings.token_averaged and self.levels["best"].kl is None:
            levels += " (`hybrid-moe tune` measures KL)"
        return (
            f"recipe {self.pack.origin.recipe}, {device_bytes / 1e9:.2f} GB on the device, "
            f"{self.host_bytes / 1e9:.2f} GB on the host{rest}, pool {pool.kind}, "
            f"units {pool.channel.shape.units}, threads {pool.threads}, {pool.instruction_set}; "
            f"read for each weight: {levels}"
        ) + (f"; {self.workspace.summary()}" if self.workspace else "")


def open_experts(
    model: Checkpoint | str | Path,
    settings: Settings,
    layers: Iterable[int] | None = None,
    shard: Shard = WHOLE,
    device_spec: DeviceSpec | None = None,
    workers_here: int | None = None,
    devices: Devices | None = None,
) -> Experts:
    """A pipeline stage names its `layers`, and a tensor-parallel rank its `shard`.

    With a `device_spec`, its device shares the work. If `device_budget` is "auto", the caller
    reserves the cache, once it knows what is left. `workers_here` is for an engine on several
    machines: how many of its workers share this one. By default `devices` has the stated
    budget, and one stage.
    """
    checkpoint = model if isinstance(model, Checkpoint) else Checkpoint(model)
    stated = settings.device_budget
    devices = devices or Devices(
        stated if device_spec and stated != "auto" else Budget(), shard.shards
    )
    pack = open_pack(checkpoint, settings, devices)
    rules = choose_rules(checkpoint, pack, settings)
    chosen = list(pack.layers if layers is None else layers)
    if missing := sorted(set(chosen) - pack.layers.keys()):
        raise HybridMoEError(
            f"{checkpoint.name} lacks the experts of layer {missing[0]}. Fetch the model again."
        )
    disk, outlook = house(checkpoint, pack, settings, chosen, shard, devices, workers_here)
    waiting = device_spec.waiting if device_spec else None
    pool = start_pool(pack, chosen, checkpoint.family.top_k, settings, shard, waiting, disk)
    if device_spec is None:
        return Experts(pack, rules, pool, None, disk, settings)
    workspace = Workspace(device_spec, pool, rules, settings.stream_from, shard, disk, outlook)
    if settings.device_budget != "auto":
        workspace.reserve(settings.device_budget.of(workspace.cache.base_bytes))
    return Experts(pack, rules, pool, workspace, disk, settings)
