"""Finding a model's pack: in its own folder, or in the cache, converting it on first use."""

import logging
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch
from filelock import FileLock, Timeout

from vllm_hybrid_moe.checkpoint.reader import PACK_FILE, Checkpoint
from vllm_hybrid_moe.config import EXACT, SOURCE, Budget, Recipe, RowRecipe, Settings
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.formats import NVFP4
from vllm_hybrid_moe.machine import numa_nodes, total_memory
from vllm_hybrid_moe.pack.convert import AnyRecipe, convert, layer_shapes
from vllm_hybrid_moe.pack.layer import LayerShape
from vllm_hybrid_moe.pack.origin import remember_source
from vllm_hybrid_moe.pack.reader import Pack
from vllm_hybrid_moe.paths import cache_folder

logger = logging.getLogger(__name__)

# Best quality first, each with its KL when decoding Granite.
GRANITE_KL = dict(
    zip(map(RowRecipe, (6, 5.5, 5, 4.5, 4)), (0.031, 0.035, 0.044, 0.057, 0.096), strict=True)
)
AUTO_RECIPES = tuple(GRANITE_KL)
TILED_RECIPES = (Recipe(3, 2), Recipe(2, 2))
# For the engine itself and the rest of the machine.
RESERVED_BYTES, RESERVED_SHARE = 4 * 2**30, 1 / 16
# Of the RAM: what streamed experts may take even where that reserve leaves them less.
MIN_STREAMING_SHARE = 1 / 8


class HostFit(NamedTuple):
    recipe: AnyRecipe
    ram_bytes: int  # for experts, on this machine
    streams: bool  # what neither RAM nor the devices hold is read from disk as it is needed


class Devices(NamedTuple):
    """The memory that an engine's GPUs have for experts."""

    each: Budget = Budget()
    ranks: int = 1
    stages: int = 1
    # The RAM that their workers take for other things than experts.
    host_bytes: int = 0

    def keep(self, shapes: Sequence[LayerShape]) -> int:
        """The bytes of these layers that they can keep out of RAM."""
        if not shapes[0].format.can_be_held_whole:
            return 0
        # A rank's slots have room for the most blocks that it has of any expert.
        blocks, bases = shapes[0].blocks, sum(shape.base_bytes for shape in shapes)
        size = self.each.size * self.stages * blocks // -(-blocks // self.ranks)
        return size + round(self.each.share * bases)


NO_DEVICES = Devices()


def wants_tiles(settings: Settings) -> bool:
    """A count leaves whole experts at their base, and only a tile's is good enough for that."""
    return isinstance(settings.critical, int)


def _ladders(settings: Settings, four_bit: bool) -> list[Sequence[AnyRecipe]]:
    """The recipes that may serve: by format, the faster first, and within it by quality."""
    if settings.recipe != "auto":
        return [[settings.recipe]]
    # A source that is 4-bit already is not rounded again.
    rows, tiles = ([EXACT], [SOURCE]) if four_bit else (AUTO_RECIPES, TILED_RECIPES)
    return [tiles] if wants_tiles(settings) else [rows, tiles]


def fit_host(
    pack_bytes: Callable[[AnyRecipe], int],
    settings: Settings,
    memory: int,
    dense_bytes: int,
    four_bit: bool = False,
    among: Sequence[AnyRecipe] = (),
    device_bytes: Callable[[AnyRecipe], int] = lambda _: 0,
) -> HostFit:
    """The best recipe that RAM and devices together hold, or else one that suits streaming."""
    budget, ladders = settings.host_budget, _ladders(settings, four_bit)
    among = among or [*chain(*ladders)]
    units = numa_nodes() if settings.units == "auto" else settings.units

    def own_bytes(recipe: AnyRecipe) -> int:
        return pack_bytes(recipe) * units // (units + settings.remote_units)

    def least_ram(recipe: AnyRecipe) -> int:
        return own_bytes(recipe) - (0 if settings.remote_units else device_bytes(recipe))

    spare = memory - max(RESERVED_BYTES, round(memory * RESERVED_SHARE)) - dense_bytes
    for ladder in ladders:
        room = spare if budget == "auto" else budget.of(pack_bytes(ladder[0]))
        if fitting := [r for r in ladder if r in among and least_ram(r) <= max(room, 0)]:
            return HostFit(fitting[0], min(own_bytes(fitting[0]), max(room, 0)), streams=False)
    # A disk cannot serve scattered rows, so tiles come first.
    best = next(recipe for recipe in chain(*reversed(ladders)) if recipe in among)
    if budget == "auto":
        room = max(spare, round(memory * MIN_STREAMING_SHARE))
    else:
        room = budget.of(pack_bytes(best))
    return HostFit(best, min(room, own_bytes(best)), streams=room < least_ram(best))


def _converted_bytes(checkpoint: Checkpoint, recipe: AnyRecipe) -> int:
    return sum(shape.nbytes for shape in layer_shapes(checkpoint, recipe).values())


def _find(checkpoint: Checkpoint, recipe: AnyRecipe) -> Path | None:
    """By its stamp, so that a model has one pack whether named by the hub or by folder."""
    # NVFP4 has no tiles, so both names give the same pack.
    is_either = recipe in (EXACT, SOURCE) and checkpoint.four_bit == NVFP4
    names = (EXACT, SOURCE) if is_either else (recipe,)
    found = (cache_folder().glob(f"*-{checkpoint.stamp}-{name}.gguf") for name in names)
    return next(chain(*found), None)


def cached_packs(checkpoint: Checkpoint) -> list[Path]:
    return sorted(cache_folder().glob(f"*-{checkpoint.stamp}-*.gguf"))


def _is_prepared(checkpoint: Checkpoint) -> bool:
    return (checkpoint.folder / PACK_FILE).exists()


def profile_folder(pack: Path) -> Path:
    """Where `tune` writes: a prepared folder itself, or one beside a cached pack."""
    return pack.parent if pack.name == PACK_FILE else pack.with_suffix(".tuned")


def _memory(checkpoint: Checkpoint, devices: Devices) -> tuple[int, int]:
    """The RAM, and what all else takes of it. Counting GPUs does not initialise CUDA."""
    return (
        total_memory(),
        devices.host_bytes if torch.cuda.device_count() else checkpoint.dense_bytes,
    )


def _is_four_bit(checkpoint: Checkpoint, settings: Settings) -> bool:
    """Asked only for "auto", since it warns of a source that cannot be kept."""
    return settings.recipe == "auto" and checkpoint.four_bit is not None


def _fit_afresh(
    checkpoint: Checkpoint, settings: Settings, devices: Devices, among: Sequence[AnyRecipe] = ()
) -> HostFit:
    def held(recipe: AnyRecipe) -> int:
        return devices.keep(list(layer_shapes(checkpoint, recipe).values()))

    sizes, four_bit = partial(_converted_bytes, checkpoint), _is_four_bit(checkpoint, settings)
    return fit_host(sizes, settings, *_memory(checkpoint, devices), four_bit, among, held)


def _fit_conversion(checkpoint: Checkpoint, settings: Settings, devices: Devices) -> HostFit:
    """Converting can take hours, or be impossible, so "auto" makes do with a finished pack."""
    recipes = chain(*_ladders(settings, _is_four_bit(checkpoint, settings)))
    return _fit_afresh(checkpoint, settings, devices, [r for r in recipes if _find(checkpoint, r)])


def _described(recipe: AnyRecipe) -> str:
    if not isinstance(recipe, RowRecipe) or recipe not in AUTO_RECIPES[1:]:
        return str(recipe)
    cost = round(GRANITE_KL[recipe] / GRANITE_KL[AUTO_RECIPES[0]], 1)
    return f"{recipe} (it lacks rows of the last plane, for {cost} times the KL)"


def _explain_auto(
    checkpoint: Checkpoint, settings: Settings, devices: Devices, fit: HostFit
) -> None:
    """Whenever "auto" is not the best that there is."""
    afresh = _fit_afresh(checkpoint, settings, devices)
    ladders = _ladders(settings, _is_four_bit(checkpoint, settings))
    best = next(ladder[0] for ladder in ladders if fit.recipe in ladder)
    if afresh.recipe != fit.recipe:
        loss = "" if fit.recipe == best else ", which is less accurate"
        logger.warning(
            "Serving the cached pack of recipe %s%s. With an empty cache it would be %s: to "
            'convert that, start once with recipe="%s".',
            _described(fit.recipe),
            ", which streams from disk" if fit.streams else loss,
            *(_described(afresh.recipe), afresh.recipe),
        )
    elif fit.recipe != best:
        logger.warning(
            'RAM is short. Using recipe %s, which is less accurate. recipe="%s" takes %.2f GB, and '
            "streams from disk whatever does not fit.",
            *(_described(fit.recipe), best, _converted_bytes(checkpoint, best) / 1e9),
        )


def fit_pack(
    checkpoint: Checkpoint, pack: Pack, settings: Settings, devices: Devices = NO_DEVICES
) -> HostFit:
    """For the pack that `open_pack` gave. If that was prepared, the recipe means nothing."""
    if _is_prepared(checkpoint):
        held = devices.keep([layer.shape for layer in pack.layers.values()])
        return fit_host(
            lambda _: pack.nbytes,
            settings,
            *_memory(checkpoint, devices),
            device_bytes=lambda _: held,
        )
    return _fit_conversion(checkpoint, settings, devices)


def _require_an_expert(fit: HostFit, shapes: Iterable[LayerShape]) -> None:
    expert_bytes = max(int(shape.expert_sizes.max()) for shape in shapes)
    if fit.streams and fit.ram_bytes < expert_bytes:
        raise HybridMoEError(
            f"`host_budget` is {fit.ram_bytes / 1e6:.2f} MB, and even streaming needs room for "
            f'one expert, {expert_bytes / 1e6:.2f} MB. Raise it, or leave it at "auto".'
        )


def _cached_pack(checkpoint: Checkpoint, settings: Settings, devices: Devices) -> Path:
    checkpoint.check_convertible()
    recipe, *_ = fit = _fit_conversion(checkpoint, settings, devices)
    _require_an_expert(fit, layer_shapes(checkpoint, recipe).values())
    path = _find(checkpoint, recipe)
    if settings.recipe == "auto":
        _explain_auto(checkpoint, settings, devices, fit)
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
            remember_source(Pack(path), checkpoint)
    return path


def open_pack(checkpoint: Checkpoint, settings: Settings, devices: Devices = NO_DEVICES) -> Pack:
    is_prepared = _is_prepared(checkpoint)
    pack = Pack(
        checkpoint.folder / PACK_FILE
        if is_prepared
        else _cached_pack(checkpoint, settings, devices)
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
        _require_an_expert(fit_pack(checkpoint, pack, settings, devices), shapes)
    return pack
