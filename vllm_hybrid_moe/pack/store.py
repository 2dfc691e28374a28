"""Finding a model's pack: in its own folder, or in the cache, converting it on first use."""

import logging
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from filelock import FileLock, Timeout

from vllm_hybrid_moe.checkpoint.reader import PACK_FILE, Checkpoint
from vllm_hybrid_moe.config import Recipe, Settings
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.machine import numa_nodes, total_memory
from vllm_hybrid_moe.pack.convert import AnyRecipe, convert, resolve_recipe, uniform_shape
from vllm_hybrid_moe.pack.reader import Pack
from vllm_hybrid_moe.paths import cache_folder

logger = logging.getLogger(__name__)

# Best quality first.
AUTO_RECIPES = (Recipe(3, 2), Recipe(2, 2))
# For the engine itself and the rest of the machine.
RESERVED_BYTES, RESERVED_SHARE = 4 * 2**30, 1 / 16
# Of the RAM: what streamed experts may take even where that reserve leaves them less.
MIN_STREAMING_SHARE = 1 / 8


class HostFit(NamedTuple):
    recipe: AnyRecipe
    ram_bytes: int  # for experts, on this machine
    streams: bool  # the rest is read from disk as it is needed


def fit_host(
    pack_bytes: Callable[[AnyRecipe], int], settings: Settings, memory: int, dense_bytes: int
) -> HostFit:
    """The best recipe that fits the RAM; or if none does, the best of all, streamed."""
    candidates = AUTO_RECIPES if settings.recipe == "auto" else (settings.recipe,)
    best, budget = candidates[0], settings.host_budget
    units = numa_nodes() if settings.units == "auto" else settings.units

    def own_bytes(recipe: AnyRecipe) -> int:
        return pack_bytes(recipe) * units // (units + settings.remote_units)

    spare = memory - max(RESERVED_BYTES, round(memory * RESERVED_SHARE)) - dense_bytes
    room = spare if budget == "auto" else budget.of(pack_bytes(best))
    if fitting := [recipe for recipe in candidates if own_bytes(recipe) <= room]:
        return HostFit(fitting[0], own_bytes(fitting[0]), streams=False)
    if budget == "auto":
        room = max(room, round(memory * MIN_STREAMING_SHARE))
    return HostFit(best, min(room, own_bytes(best)), streams=room < own_bytes(best))


def _converted_bytes(checkpoint: Checkpoint, recipe: AnyRecipe) -> int:
    return uniform_shape(checkpoint, recipe).nbytes * len(checkpoint.layers)


def _find(checkpoint: Checkpoint, recipe: AnyRecipe) -> Path | None:
    """By its stamp, so that a model has one pack whether named by the hub or by folder."""
    return next(cache_folder().glob(f"*-{checkpoint.stamp}-{recipe}.gguf"), None)


def _is_prepared(checkpoint: Checkpoint) -> bool:
    return (checkpoint.folder / PACK_FILE).exists()


def _fit_here(
    checkpoint: Checkpoint, settings: Settings, pack_bytes: Callable[[AnyRecipe], int]
) -> HostFit:
    # A GPU holds the dense weights. Counting GPUs does not initialise CUDA.
    dense_bytes = 0 if torch.cuda.device_count() else checkpoint.dense_bytes
    return fit_host(pack_bytes, settings, total_memory(), dense_bytes)


def _fit_afresh(checkpoint: Checkpoint, settings: Settings) -> HostFit:
    return _fit_here(checkpoint, settings, partial(_converted_bytes, checkpoint))


def _fit_conversion(checkpoint: Checkpoint, settings: Settings) -> HostFit:
    """Converting can take hours, or be impossible, so "auto" makes do with a finished pack."""
    settings = replace(settings, recipe=resolve_recipe(checkpoint, settings.recipe))
    fit = _fit_afresh(checkpoint, settings)
    finished = [r for r in AUTO_RECIPES if settings.recipe == "auto" and _find(checkpoint, r)]
    if finished and fit.recipe not in finished:
        return _fit_afresh(checkpoint, replace(settings, recipe=finished[0]))
    return fit


def fit_pack(checkpoint: Checkpoint, pack: Pack, settings: Settings) -> HostFit:
    """For the pack that `open_pack` gave. If that was prepared, the recipe means nothing."""
    if _is_prepared(checkpoint):
        return _fit_here(checkpoint, settings, lambda _: pack.nbytes)
    return _fit_conversion(checkpoint, settings)


def _require_an_expert(fit: HostFit, expert_bytes: int) -> None:
    if fit.streams and fit.ram_bytes < expert_bytes:
        raise HybridMoEError(
            f"`host_budget` is {fit.ram_bytes / 1e6:.2f} MB, and even streaming needs room for "
            f'one expert, {expert_bytes / 1e6:.2f} MB. Raise it, or leave it at "auto".'
        )


def _cached_pack(checkpoint: Checkpoint, settings: Settings) -> Path:
    checkpoint.check_convertible()
    recipe, *_ = fit = _fit_conversion(checkpoint, settings)
    _require_an_expert(fit, uniform_shape(checkpoint, recipe).nbytes // checkpoint.family.experts)
    path = _find(checkpoint, recipe)
    if settings.recipe == "auto" and recipe in AUTO_RECIPES[1:]:
        best, afresh = AUTO_RECIPES[0], _fit_afresh(checkpoint, settings)
        is_short = afresh.streams or afresh.recipe != best
        logger.warning(
            '%s. Using recipe %s, which is less accurate. recipe="%s" takes %.2f GB, and streams '
            "from disk whatever does not fit.",
            "RAM is short" if is_short else "The cache has a smaller pack already",
            *(recipe, best, _converted_bytes(checkpoint, best) / 1e9),
        )
    if path:
        return path
    label = re.sub(r"[^\w.-]+", "-", Path(checkpoint.name).absolute().name)[:64]
    path = cache_folder() / f"{label}-{checkpoint.stamp}-{recipe}.gguf"
    lock = FileLock(f"{path}.lock")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            held = lock.acquire(blocking=False)
        except Timeout:
            logger.info("Waiting for another process to finish converting %s", checkpoint.name)
            held = lock.acquire()
    except OSError as error:
        raise HybridMoEError(
            f"Cannot write to the cache {path.parent}: {error.strerror}. Point HYBRID_MOE_CACHE "
            "at a folder with room that you may write to."
        ) from None
    with held:
        if not path.exists():
            logger.info("Converting %s, once, at recipe %s into %s", checkpoint.name, recipe, path)
            convert(checkpoint, path, recipe)
    return path


def open_pack(checkpoint: Checkpoint, settings: Settings) -> Pack:
    is_prepared = _is_prepared(checkpoint)
    pack = Pack(
        checkpoint.folder / PACK_FILE if is_prepared else _cached_pack(checkpoint, settings)
    )
    if pack.origin.identity != checkpoint.identity:
        raise HybridMoEError(
            f"The pack {pack.path} was made from another model ({pack.origin.source}) than the "
            f"weights in {checkpoint.folder}. Delete it, or put the right one in its place."
        )
    if is_prepared and settings.recipe != "auto" and str(settings.recipe) != pack.origin.recipe:
        raise HybridMoEError(
            f"{checkpoint.name} was prepared at recipe {pack.origin.recipe}, so it cannot serve "
            f"{settings.recipe}. Leave `recipe` out, or prepare the model again."
        )
    if is_prepared:
        shapes = [layer.shape for layer in pack.layers.values()]
        largest = max(int(shape.block_bytes.sum(0).max()) * shape.blocks for shape in shapes)
        _require_an_expert(fit_pack(checkpoint, pack, settings), largest)
    return pack
