"""What a forecast's reader could change for the better."""

from collections.abc import Iterator
from dataclasses import replace

from vllm_hybrid_moe.capacity.footprint import Footprint
from vllm_hybrid_moe.capacity.forecast import Forecast
from vllm_hybrid_moe.capacity.hardware import CAPABILITIES
from vllm_hybrid_moe.capacity.ram import tables_advice
from vllm_hybrid_moe.capacity.routes import Route
from vllm_hybrid_moe.capacity.sizes import GIB, as_sold, dotted, shown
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
        ram = _ram_to_hold(forecast.with_recipe(recipe))
        yield f"RAM is short, so experts stream from disk, which is slow. {ram} would hold them."
        is_counted = wants_tiles(forecast.settings)
        smaller_recipes = SMALLER_TILES if is_counted else SMALLER_ROWS
        others = [] if forecast.pack else [forecast.with_recipe(n) for n in smaller_recipes]
        if held := next((other for other in others if not other.host.streams), None):
            yield f"At a cost in accuracy, this RAM holds them with --set recipe={held.recipe}."
        elif recipe == best and others:
            smaller = forecast.with_recipe(TILED_RECIPES[-1] if is_counted else AUTO_RECIPES[-1])
            yield f"The less accurate recipe {smaller.recipe} needs {_ram_to_hold(smaller)}."
    elif forecast.settings.recipe == "auto" and recipe in ladder[1:]:
        ram = _ram_to_hold(forecast.with_recipe(best))
        cure = " `hybrid-moe prepare` lowers the error at any size." * forecast.model.can_calibrate
        yield f"RAM is short for recipe {best}, which is more accurate and needs {ram}.{cure}"


def _on_disk(route: Route, free: int) -> Iterator[str]:
    if route.is_by_shard:
        yield (
            f"The disk has {shown(free)} free, too little for both download and pack. So the first "
            "command below converts the checkpoint a shard at a time, and keeps none."
        )
    if free < route.disk_bytes:
        yield (
            f"The cache's disk has {shown(free)} free, and {shown(route.disk_bytes)} are needed. "
            "Make room with `hybrid-moe cache`, or point HYBRID_MOE_CACHE elsewhere."
        )


def _on_gpu(forecast: Forecast, gpu: Footprint) -> Iterator[str]:
    model, workers = forecast.model, forecast.split.workers
    if (
        model.capability
        and model.capability != CAPABILITIES[0]
        and not forecast.hardware.gpus.capability
    ):
        yield (
            f"vLLM cannot run this model on an RTX 4090, but can on a GPU of capability "
            f"{dotted(model.capability)}. Give yours, as in --gpu-capability 8.6."
        )
    if gpu.model != model:
        saved = shown(gpu.spare - replace(gpu, model=model).spare)
        yield (
            f"The GPU is short, so dense layers are rounded to 8 bits, which frees {saved}. "
            "--set dense=source keeps them as they are."
        )
    elif not forecast.pack and model.source_bytes / workers - gpu.needs.dense < gpu.spare:
        yield "The whole model fits the GPU, so vLLM is faster without `--moe-backend hybrid`."


def advise(forecast: Forecast, route: Route | None) -> Iterator[str]:
    yield from _on_ram(forecast)
    if forecast.model.dense.tables_in_ram.nbytes and forecast.expert_ram < forecast.served_bytes:
        yield tables_advice(forecast.model)
    if route and forecast.hardware.free_disk is not None:
        yield from _on_disk(route, forecast.hardware.free_disk)
    if forecast.gpu:
        yield from _on_gpu(forecast, forecast.gpu)
    if forecast.model.is_sketch:
        yield "This config.json lacks keys that were assumed here. `vllm serve` needs them."
    if forecast.hardware.near.number:
        yield "Near-memory devices are simulated only. The command below runs on the CPUs."
    if forecast.settings.remote_units:
        yield "Remote units are not simulated: add their cores, RAM and bandwidth to the machine's."
