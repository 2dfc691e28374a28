"""From a model's name to its first token: the recipes on offer, and the disk and time it takes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from vllm_hybrid_moe.capacity.forecast import Forecast
from vllm_hybrid_moe.checkpoint.hub_requests import uses_modelscope
from vllm_hybrid_moe.config import EXACT, Recipe
from vllm_hybrid_moe.pack.convert import AnyRecipe
from vllm_hybrid_moe.pack.store import GRANITE_KL

# docs/benchmarks.md has the method: the worse of two 4-bit sources, and tiles at their defaults.
EXACT_KL, TILED_KL = 0.024, {Recipe(3, 2): 0.047, Recipe(2, 2): 0.164}
# In a core's seconds for each weight of the experts, and for each that a token uses. They are
# fitted to Granite's steps, and larger experts cost more.
CALIBRATION_SECONDS = {"full": (330e-9, 2700e-9), "quick": (22e-9, 1000e-9)}
# Assumed: the shards that a conversion from the hub holds at once.
HELD_SHARD_BYTES = 20 * 10**9


class Offer(NamedTuple):
    recipe: str
    pack_bytes: int
    granite_kl: float
    streams: bool


def recipes_of(forecast: Forecast) -> Iterator[Offer]:
    """Best first. Rounding a 4-bit source again has not been measured."""
    known: list[tuple[AnyRecipe, float]] = [*GRANITE_KL.items()]
    known += [row for row in TILED_KL.items() if row[0] == forecast.host.recipe]
    for recipe, kl in [(EXACT, EXACT_KL)] if forecast.model.four_bit else known:
        streams = forecast.with_recipe(recipe).host.streams
        yield Offer(str(recipe), forecast.pack_bytes(recipe), kl, streams)


@dataclass(frozen=True)
class Route:
    forecast: Forecast
    # The checkpoint is on this machine.
    is_here: bool

    @property
    def _pack_bytes(self) -> int:
        return self.forecast.pack_bytes(self.forecast.host.recipe)

    @property
    def _whole_bytes(self) -> int:
        return self._pack_bytes + (0 if self.is_here else self.forecast.model.source_bytes)

    @property
    def _by_shard_bytes(self) -> int:
        return self._pack_bytes + self.forecast.model.dense.stored_bytes + HELD_SHARD_BYTES

    @property
    def is_by_shard(self) -> bool:
        """With `prepare --no-calibration`, since the disk cannot hold download and pack at once."""
        # ModelScope's library cannot read a part of a file.
        free = None if uses_modelscope() else self.forecast.hardware.free_disk
        return free is not None and max(free, self._by_shard_bytes) < self._whole_bytes

    @property
    def disk_bytes(self) -> int:
        return self._by_shard_bytes if self.is_by_shard else self._whole_bytes

    def figures(self) -> dict[str, Any]:
        model, hardware = self.forecast.model, self.forecast.hardware
        download = 0 if self.is_here else model.source_bytes / hardware.download
        each, used = (
            model.expert_weights / hardware.cores,
            model.family.top_k / model.family.experts,
        )
        calibration = {kind: each * (a + b * used) for kind, (a, b) in CALIBRATION_SECONDS.items()}
        if model.four_bit:  # Nothing is rounded.
            calibration["full"] = calibration["quick"]
        return {
            "seconds": download + self.forecast.conversion_seconds,
            "download_seconds": download,
            "disk_bytes": self.disk_bytes,
            "by_shard": self.is_by_shard,
            # It needs the whole checkpoint.
            "calibration_seconds": calibration
            if model.can_calibrate and not self.is_by_shard
            else None,
        }
