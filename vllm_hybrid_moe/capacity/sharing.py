"""Sharing a GPU between experts, context, step length and dense precision, where no flag says."""

from dataclasses import replace
from typing import NamedTuple

from vllm_hybrid_moe.capacity.footprint import BATCH_SIZES, VLLM_BATCH, Footprint
from vllm_hybrid_moe.capacity.sizes import GIB
from vllm_hybrid_moe.config import Recipe, RowRecipe, Settings
from vllm_hybrid_moe.pack.convert import uniform_shape
from vllm_hybrid_moe.pack.layer import LayerShape

# Where there is no estimate to go by; and what comes before any expert.
USUAL_CONTEXT, SHORT_CONTEXT = 32768, 8192
# Of the memory that KV cache and experts share, where the experts could use it all.
KV_SHARE = 1 / 4
# A pack that fits by this much is placed before graphs are captured.
CLEAR_FIT_BYTES = 3 * GIB // 2
# Dense layers lose precision only if that gives the experts this much more.
WORTHWHILE_GAIN = 1 / 2


class Choices(NamedTuple):
    """Those that the user has left open."""

    context: bool
    batch: bool
    dense: bool


def _best_shape(gpu: Footprint, settings: Settings) -> LayerShape:
    # A named recipe may need what only the tensors can tell.
    is_sized = isinstance(settings.recipe, Recipe | RowRecipe)
    return uniform_shape(gpu.model, settings.recipe) if is_sized else gpu.model.best_shape


def _own_layers(gpu: Footprint) -> float:
    return gpu.model.served_layers / gpu.split.workers


def stated_bytes(gpu: Footprint, settings: Settings) -> int:
    """Of one worker's `device_budget`, or 0 if that is "auto"."""
    if settings.device_budget == "auto":
        return 0
    shape, layers = _best_shape(gpu, settings), _own_layers(gpu)
    asked = settings.device_budget.of(round(shape.base_bytes * layers))
    return min(asked, round(shape.nbytes * layers))


def _with_batch(gpu: Footprint, context: int, stated: int) -> Footprint:
    sizes = [gpu.batch, *(n for n in (*BATCH_SIZES, VLLM_BATCH) if n < gpu.batch)]
    fitting = (n for n in sizes if replace(gpu, batch=n, context=context).spare >= stated)
    return replace(gpu, batch=next(fitting, sizes[-1]))


def _with_context(gpu: Footprint, short: int, stated: int, wanted: int) -> Footprint:
    if (beside_all := gpu.longest_context(wanted)) >= short:
        return replace(gpu, context=beside_all)
    room = replace(gpu, context=0).spare
    shared = gpu.longest_context(max(room * (1 - KV_SHARE), stated))
    return replace(gpu, context=max(shared, min(gpu.longest_context(stated), short)) or short)


def share_gpu(asked: Footprint, settings: Settings, free: Choices) -> Footprint:
    """`asked` has the most of each that is wanted."""
    stated = wanted = stated_bytes(asked, settings)
    if settings.device_budget == "auto":
        wanted = round(_best_shape(asked, settings).nbytes * _own_layers(asked)) + CLEAR_FIT_BYTES
    short = min(asked.context, SHORT_CONTEXT) if free.context else asked.context

    def fitted(gpu: Footprint) -> Footprint:
        gpu = _with_batch(gpu, short, stated) if free.batch else gpu
        return _with_context(gpu, short, stated, wanted) if free.context else gpu

    exact = fitted(asked)
    if not (free.dense and asked.model.can_round_dense) or exact.spare >= wanted:
        return exact
    rounded = asked.model.at_8_bits()
    gain = replace(exact, model=rounded).spare - exact.spare
    is_worthwhile = gain > WORTHWHILE_GAIN * (exact.spare - stated)
    return fitted(replace(asked, model=rounded)) if is_worthwhile else exact
