"""What a forecast's reader could change for the better."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from vllm_hybrid_moe.capacity.footprint import Footprint
from vllm_hybrid_moe.capacity.forecast import Forecast
from vllm_hybrid_moe.capacity.sizes import GIB, as_sold, shown
from vllm_hybrid_moe.config import Recipe, RowRecipe
from vllm_hybrid_moe.pack.convert import AnyRecipe
from vllm_hybrid_moe.pack.store import AUTO_RECIPES, TILED_RECIPES, wants_tiles

# Best quality first.
SMALLER_ROWS: tuple[AnyRecipe, ...] = (*AUTO_RECIPES, RowRecipe(3), RowRecipe(2))
SMALLER_TILES: tuple[AnyRecipe, ...] = (*TILED_RECIPES, Recipe(2, 1), Recipe(2, 0))
RAM_STEP = 16 * GIB


def _ram_to_hold(forecast: Forecast) -> str:
    """By asking the very code that decides it when serving."""
    ram = forecast.served_bytes // RAM_STEP * RAM_STEP + RAM_STEP
    settings = replace(forecast.settings, host_budget="auto")
    while True:
        hardware = replace(
            forecast.hardware, ram=ram, near=forecast.hardware.near._replace(number=0)
        )
        larger = replace(forecast, hardware=hardware, settings=settings)
        if larger.dense_ram + larger.engine_ram < ram and not larger.host.streams:
            return as_sold(ram)
        ram += RAM_STEP


def _with_recipe(forecast: Forecast, recipe: AnyRecipe) -> Forecast:
    return replace(forecast, settings=replace(forecast.settings, recipe=recipe))


def _on_ram(forecast: Forecast) -> Iterator[str]:
    recipe = forecast.host.recipe
    ladder = TILED_RECIPES if recipe in TILED_RECIPES else AUTO_RECIPES
    best = ladder[0]
    taken = forecast.expert_ram + forecast.dense_ram + forecast.engine_ram
    if not forecast.hardware.near.number and taken > forecast.hardware.ram:
        excess = shown(taken - forecast.hardware.ram)
        yield f"That is {excess} more than the RAM. Lower `host_budget`."
    if forecast.host.streams and forecast.settings.host_budget != "auto":
        yield "Experts stream from disk, which is slow. Raise `host_budget` if the RAM allows."
    elif forecast.host.streams:
        ram = _ram_to_hold(_with_recipe(forecast, recipe))
        yield f"RAM is short, so experts stream from disk, which is slow. {ram} would hold them."
        is_counted = wants_tiles(forecast.settings)
        smaller_recipes = SMALLER_TILES if is_counted else SMALLER_ROWS
        others = [] if forecast.pack else [_with_recipe(forecast, n) for n in smaller_recipes]
        if held := next((other for other in others if not other.host.streams), None):
            yield f"At a cost in accuracy, this RAM holds them with --set recipe={held.recipe}."
        elif recipe == best and others:
            smaller = _with_recipe(forecast, TILED_RECIPES[-1] if is_counted else AUTO_RECIPES[-1])
            yield f"The less accurate recipe {smaller.recipe} needs {_ram_to_hold(smaller)}."
    elif forecast.settings.recipe == "auto" and recipe in ladder[1:]:
        ram = _ram_to_hold(_with_recipe(forecast, best))
        yield (
            f"RAM is short for recipe {best}, which is more accurate and needs {ram}. "
            "`hybrid-moe prepare` lowers the error at any size."
        )


def _on_disk(forecast: Forecast, free: int) -> Iterator[str]:
    pack, source = forecast.pack_bytes(forecast.host.recipe), forecast.model.source_bytes
    if free < pack:
        yield (
            f"The cache's disk has {shown(free)} free, and the pack needs {shown(pack)}. Make "
            "room with `hybrid-moe cache`, or point HYBRID_MOE_CACHE elsewhere."
        )
    elif free < pack + source and not Path(forecast.model.family.name).exists():
        yield (
            f"The cache's disk has {shown(free)} free, too little for both download and pack. "
            "`hybrid-moe prepare --no-calibration` needs room for little more than the pack."
        )


def _on_gpu(forecast: Forecast, gpu: Footprint) -> Iterator[str]:
    model, workers = forecast.model, forecast.split.workers
    if gpu.model != model:
        saved = shown(gpu.spare - replace(gpu, model=model).spare)
        yield (
            f"The GPU is short, so dense layers are rounded to 8 bits, which frees {saved}. "
            "--set dense=source keeps them as they are."
        )
    elif not forecast.pack and model.source_bytes / workers - gpu.needs.dense < gpu.spare:
        yield "The whole model fits the GPU, so vLLM is faster without `--moe-backend hybrid`."


def advise(forecast: Forecast, free_disk: int | None) -> Iterator[str]:
    """`free_disk` is the cache's, if the model is to be converted on this machine."""
    yield from _on_ram(forecast)
    if free_disk is not None:
        yield from _on_disk(forecast, free_disk)
    if forecast.gpu:
        yield from _on_gpu(forecast, forecast.gpu)
    if forecast.hardware.near.number:
        yield "Near-memory devices are simulated only. The command below runs on the CPUs."
    if forecast.settings.remote_units:
        yield "Remote units are not simulated: add their cores, RAM and bandwidth to the machine's."
