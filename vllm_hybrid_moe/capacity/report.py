"""A forecast as figures, and as the text that `hybrid-moe plan` prints."""

import math
import textwrap
from collections.abc import Iterator
from typing import Any

from vllm_hybrid_moe.capacity.forecast import Forecast
from vllm_hybrid_moe.capacity.hardware import Accelerators
from vllm_hybrid_moe.capacity.routes import Route, recipes_of
from vllm_hybrid_moe.capacity.simulator import CONTEXT, Simulator
from vllm_hybrid_moe.capacity.sizes import as_sold, dotted, duration, shown

REQUESTS, PROMPTS = (1, 4), (1024, 8192)
_WIDTH = 96


def figures_of(forecast: Forecast, simulator: Simulator, route: Route | None) -> dict[str, Any]:
    """Sizes are in bytes. A prepared folder has no `route`."""
    model, gpu, device = forecast.model, forecast.gpu, simulator.device
    context = forecast.wanted_context or min(CONTEXT, forecast.context)
    decode = {requests: simulator.decode(requests, context) for requests in REQUESTS}
    prompts = sorted({context, *(min(tokens, forecast.context) for tokens in PROMPTS)})
    kv = model.attention.kept_bytes(forecast.context)
    return {
        "model": model.family.name,
        "recipe": forecast.recipe,
        "pack_bytes": forecast.pack_bytes(forecast.host.recipe),
        "source_bytes": None if forecast.pack else model.source_bytes,
        "conversion_seconds": None if forecast.pack else forecast.conversion_seconds,
        "first_token": route and route.figures(),
        "recipes": [] if forecast.pack else [row._asdict() for row in recipes_of(forecast)],
        "max_model_len": forecast.context,
        "gpu": gpu and {**gpu.needs._asdict(), "bases": forecast.cached_bytes},
        "ram": {
            "experts": forecast.expert_ram,
            "dense": forecast.dense_ram,
            "engine": forecast.engine_ram,
        },
        "ram_for_full_context": 0 if gpu else round(kv),
        "streamed_bytes": forecast.disk_bytes,
        "simulated": {
            "context": context,
            "decode": {n: speed.tokens_per_second for n, speed in decode.items()},
            "prefill": {n: simulator.prefill(n).tokens_per_second for n in prompts},
            "hit_rate": decode[1].hit_rate,
            "stream_from": device.stream_from if device and device.stream_from < math.inf else None,
        },
    }


def _accelerators(devices: Accelerators) -> str:
    bandwidth, macs = devices.peak
    each = f"{as_sold(devices.memory)}, {bandwidth / 1e9:.0f} GB/s, {2 * macs / 1e12:.3g} TFLOPS"
    return f"{devices.number} × {each}"


def _machine(forecast: Forecast) -> Iterator[str]:
    hardware = forecast.hardware
    bandwidth, macs = hardware.cpu_peak
    yield (
        f"{hardware.cores} cores, {macs / 1e9:,.0f} GMAC/s; RAM {as_sold(hardware.ram)}, "
        f"{bandwidth / 1e9:.0f} GB/s" + f", {hardware.nodes} nodes" * (hardware.nodes > 1)
    )
    link = f"; link {hardware.link / 1e9:.3g} GB/s"
    if capability := forecast.model.capability:
        yield f"GPU: {_accelerators(hardware.gpus)}, capability {dotted(capability)}{link}"
    else:
        yield "no GPU"
    if hardware.near.number:
        yield f"near memory: {_accelerators(hardware.near)}"


def _recipes(figures: dict[str, Any]) -> Iterator[str]:
    if figures["recipes"]:
        yield "KL from the source, as measured on Granite 3.1 1B, where Q4_K has 0.032:"
    for row in figures["recipes"]:
        notes = "streams from disk" if row["streams"] else "fits"
        notes += ", chosen" * (row["recipe"] == figures["recipe"])
        yield f"{shown(row['pack_bytes']):>8}  {row['recipe']:7} {row['granite_kl']:.3f}  {notes}"


def _first_token(figures: dict[str, Any]) -> Iterator[str]:
    if not (route := figures["first_token"]):
        return
    yield f"about {duration(route['seconds'])}, once, and {shown(route['disk_bytes'])} of disk:"
    if seconds := route["download_seconds"]:
        yield f"{duration(seconds):>8}  to download {shown(figures['source_bytes'])}"
    yield f"{duration(figures['conversion_seconds']):>8}  to convert"
    if seconds := route["calibration_seconds"]:
        times = f"{duration(seconds['full'])}, or {duration(seconds['quick'])} with --quick"
        yield f"`hybrid-moe prepare` would take at least {times}"


def _sizes(*rows: tuple[int, str]) -> Iterator[str]:
    return (f"{shown(size):>8}  {what}" for size, what in rows if size)


def _speeds(figures: dict[str, Any]) -> Iterator[str]:
    def rate(value: float) -> str:
        return f"{value:8,.{0 if value >= 100 else 1 if value >= 1 else 2}f}"

    simulated = figures["simulated"]
    yield f"tokens a second, with {figures['routing']}:"
    for requests, value in simulated["decode"].items():
        who = f"{requests} request{'s together' * (requests > 1)}"
        yield f"{rate(value)}  decoding, {who}, at {simulated['context']:,} tokens"
    for tokens, value in simulated["prefill"].items():
        streams = tokens >= (simulated["stream_from"] or math.inf)
        yield f"{rate(value)}  prefill of {tokens:,}{', with experts sent to the GPU' * streams}"


def as_text(figures: dict[str, Any], forecast: Forecast) -> str:
    family, gpu, ram = forecast.model.family, figures["gpu"], figures["ram"]
    cache = f"KV cache, for {forecast.context:,} tokens"
    shape = (
        f"{len(forecast.model.layers)} layers of {family.experts} experts, {family.top_k} a token"
    )
    parts = {
        "Model": [f"{family.name}: {shape}"],
        "Machine": _machine(forecast),
        "Pack": [f"{shown(figures['pack_bytes'])} at recipe {figures['recipe']}"],
        "Recipes": _recipes(figures),
        "Start": _first_token(figures),
    }
    if gpu:
        share, hits = forecast.cached_share, figures["simulated"]["hit_rate"]
        parts["Each GPU" if forecast.split.workers > 1 else "GPU"] = _sizes(
            (gpu["dense"], "dense weights"),
            (gpu["kv"], cache),
            (gpu["working"], "working memory"),
            (
                gpu["bases"],
                f"experts: {share:.0%} of the pack, with a base for {hits:.0%} of the pairs",
            ),
        )
    parts["RAM"] = _sizes(
        (ram["experts"], "experts" + ", in near memory" * bool(forecast.hardware.near.number)),
        (ram["dense"], "n-gram tables" if gpu else "dense weights"),
        (ram["engine"], "vLLM's processes"),
        (figures["ram_for_full_context"], f"{cache}, taken as it fills"),
    )
    disk = f"experts, read as needed at {forecast.hardware.disk / 1e9:.3g} GB/s"
    tables = forecast.model.dense.tables_on_disk.nbytes, "n-gram tables, a few rows for each token"
    parts["Disk"] = _sizes((figures["streamed_bytes"], disk), tables)
    parts["Simulated"] = _speeds(figures)
    lines = [
        f"{'' if number else title:11}{line}"
        for title, part in parts.items()
        for number, line in enumerate(part)
    ]
    advice = [
        textwrap.fill(f"! {text}", _WIDTH, subsequent_indent="  ") for text in figures["advice"]
    ]
    commands = filter(None, (figures["prepare_command"], figures["command"]))
    return "\n\n".join(filter(None, map("\n".join, (lines, advice, commands))))
