"""What a forecast's reader could change for the better."""

from collections.abc import Iterator
from dataclasses import replace

from vllm_hybrid_moe.config import Recipe
from vllm_hybrid_moe.pack.convert import AnyRecipe
from vllm_hybrid_moe.pack.store import AUTO_RECIPES
from vllm_hybrid_moe.planning.forecast import Forecast
from vllm_hybrid_moe.planning.sizes import GIB, as_sold, shown

# Best quality first.
SMALLER_RECIPES = (*AUTO_RECIPES, Recipe(2, 1), Recipe(2, 0))
RAM_STEP = 16 * GIB


def _ram_to_hold(forecast: Forecast) -> str:
    """By asking the very code that decides it when serving."""
    ram = forecast.served_bytes // RAM_STEP * RAM_STEP + RAM_STEP
    settings = replace(forecast.settings, host_budget="auto")
    while True:
        hardware = replace(forecast.hardware, ram=ram, near=forecast.hardware.near._replace(number=0))
        larger = replace(forecast, hardware=hardware, settings=settings)
        if larger.dense_ram + larger.engine_ram < ram and _is_held(larger):
            return as_sold(ram)
        ram += RAM_STEP


def _is_held(forecast: Forecast) -> bool:
    return forecast.expert_ram == forecast.served_bytes


def _with_recipe(forecast: Forecast, recipe: AnyRecipe) -> Forecast:
    return replace(forecast, settings=replace(forecast.settings, recipe=recipe))


def advise(forecast: Forecast, free_disk: int | None) -> Iterator[str]:
    """`free_disk` is the cache's, if the model is yet to be converted on this machine."""
    recipe, best = forecast.host.recipe, AUTO_RECIPES[0]
    if not _is_held(forecast):
        yield (
            f"RAM is short, so experts stream from disk, which is slow. "
            f"{_ram_to_hold(_with_recipe(forecast, recipe))} would hold them."
        )
        others = (_with_recipe(forecast, other) for other in SMALLER_RECIPES)
        if not forecast.pack and (held := next(filter(_is_held, others), None)):
            yield f"Recipe {held.recipe} fits as it is, at a cost in accuracy: --set recipe={held.recipe}"
    elif forecast.settings.recipe == "auto" and recipe in AUTO_RECIPES[1:]:
        ram = _ram_to_hold(_with_recipe(forecast, best))
        yield (
            f"RAM is short for recipe {best}, which is more accurate and needs {ram}. "
            "`hybrid-moe prepare` wins back much of the difference."
        )
    if free_disk is not None and free_disk < (size := forecast.pack_bytes(recipe)):
        yield (
            f"The cache's disk has {shown(free_disk)} free, and the pack needs {shown(size)}. Make "
            "room with `hybrid-moe cache`, or point HYBRID_MOE_CACHE elsewhere."
        )
    if forecast.gpu and forecast.cached_bytes == forecast.base_bytes:
        whole = forecast.model.source_bytes / forecast.split.workers - forecast.gpu.needs.dense
        if whole < forecast.gpu.spare:
            yield "The whole model fits the GPU, so vLLM is faster without `--moe-backend hybrid`."
    if forecast.hardware.near.number:
        yield "Near-memory devices are simulated only. The command below runs on the CPUs."
    if forecast.settings.remote_units:
        yield "Remote units are not simulated: add their cores, RAM and bandwidth to this machine's."
