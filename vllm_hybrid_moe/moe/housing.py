"""Where a worker's experts live: in RAM, on its device for good, or as a last resort on disk."""

import logging
from functools import partial

import numpy as np

from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.config import Settings
from vllm_hybrid_moe.moe.gpu.workspace import Outlook
from vllm_hybrid_moe.moe.rules import follows_profile, profile_for
from vllm_hybrid_moe.native.disk import Disk
from vllm_hybrid_moe.native.unit import Shard
from vllm_hybrid_moe.pack.layer import by_layer
from vllm_hybrid_moe.pack.reader import Pack
from vllm_hybrid_moe.pack.scan import scan
from vllm_hybrid_moe.pack.store import Devices, fit_pack
from vllm_hybrid_moe.routing.cache_policy import likeliest

logger = logging.getLogger(__name__)


def _shares(pack: Pack, settings: Settings, layers: list[int]) -> np.ndarray:
    """[layer, expert]: of each layer's pairs, by the profile if there is one."""
    profile = profile_for(pack) if follows_profile(settings) else None
    known = profile.frequencies if profile else {}
    shares = by_layer([np.array(known.get(n, [1] * pack.layers[n].shape.experts)) for n in layers])
    return shares / shares.sum(1, keepdims=True)


def house(
    checkpoint: Checkpoint,
    pack: Pack,
    settings: Settings,
    layers: list[int],
    shard: Shard,
    devices: Devices,
    workers_here: int | None,
) -> tuple[Disk | None, Outlook]:
    """Checks the weights. Gives what streams them, if they do not fit."""
    fit = fit_pack(checkpoint, pack, settings, devices)
    shapes = [pack.layers[index].shape for index in layers]
    sizes = by_layer([shape.expert_sizes for shape in shapes])
    own_bytes = int(sizes.sum())
    # The budget is the machine's. With all workers on it, each takes its share of the weights.
    budget = fit.ram_bytes * own_bytes // (pack.nbytes * shard.shards)
    if workers_here:
        budget = fit.ram_bytes // workers_here
    # Both as shares of this worker's experts.
    excess = 1 - max(fit.ram_bytes / pack.nbytes, budget / own_bytes)
    on_device = 0 if settings.remote_units else devices._replace(stages=1).keep(shapes) / own_bytes

    shares = _shares(pack, settings, layers)
    for_good = likeliest(shares, sizes, min(excess, on_device) * own_bytes)
    if not fit.streams or excess <= on_device:
        pack.verify(layers, for_good)
        return None, Outlook(shares, for_good, partial(_leave_ram, pack, layers, for_good))
    if settings.host_budget == "auto":
        logger.warning(
            "THE EXPERTS DO NOT FIT IN RAM: they take %.2f GB, and there are %.2f GB for them. The "
            "rest will be read from %s for every token, which is many times slower. Add memory, "
            "or use a smaller recipe. Setting `host_budget` silences this.",
            *(pack.nbytes / 1e9, (fit.ram_bytes + on_device * pack.nbytes) / 1e9, pack.path),
        )
    return scan(pack, layers, budget, shard), Outlook(shares, for_good)


def _leave_ram(pack: Pack, layers: list[int], wanted: np.ndarray, taken: np.ndarray) -> None:
    if left := (wanted & ~taken).sum():
        logger.warning(
            "The GPU has less room than was expected, and %d experts that RAM has none for are not "
            "on it. They may be read from disk, and no expert is locked in RAM, so decoding and "
            "long prompts are slower. Lower --max-model-len, or use a smaller recipe.",
            left,
        )
    if taken.any():
        spans = [pack.layers[index].spans(own) for index, own in zip(layers, taken, strict=True)]
        pack.forget(np.concatenate(spans))
