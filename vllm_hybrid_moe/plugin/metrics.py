"""Our series on vLLM's /metrics. The API server asks the workers whenever it logs its own."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from prometheus_client import REGISTRY, Counter, Gauge
from vllm.v1.engine.exceptions import EngineDeadError

PREFIX = "vllm:hybrid_moe_"
# Each counter's help, and its labels after the model's name.
COUNTERS = {
    "tokens": ("Tokens routed.", "phase"),
    "critical_experts": ("Critical experts of those tokens, as a mean over layers.", "phase"),
    "read_bytes": ("Bytes of weights that the tokens read.",),
    "pool_read_bytes": ("Those of them that the CPU read.",),
    "cache_lookups": ("Lookups in an expert cache.", "cache"),
    "cache_hits": ("Lookups that found their weights.", "cache"),
    "streamed_bytes": ("Bytes streamed from RAM to the device, or from disk to the host.", "to"),
    "pool_busy_seconds": ("Time that a unit spent on rounds.", "worker", "unit"),
    "pool_wait_seconds": ("Time that the device waited for its pool.", "worker"),
    "unit_restarts": ("Times that a unit was started again.", "worker", "unit"),
}
GAUGES = {
    "routing_drift": ("Distance of recent routing from the profile's, from 0 to 1.",),
    "level_read_bits": ("Bits read for each weight when decoding; with no KL, estimated.", "level"),
    "level_kl": ("KL from the unquantised model, as `tune` measured it.", "level"),
}

Readings = Sequence[dict[str, Any] | None]
Series = tuple[str, ...]  # a counter's name, then its labels' values


def _routings(readings: Readings) -> list[tuple[dict[str, Any], float]]:
    """Each pipeline stage's routing, with its share of the layers."""
    stages = [reading["routing"] for reading in readings if reading and reading["routing"]]
    return [(stage, stage["layers"] / sum(s["layers"] for s in stages)) for stage in stages]


def _terms(readings: Readings) -> Iterator[tuple[Series, float]]:
    for stage, share in _routings(readings):
        for phase in ("prefill", "decode"):
            weight = share / stage["layers"]
            yield ("tokens", phase), stage[f"{phase}_tokens"] * weight
            yield ("critical_experts", phase), stage[f"{phase}_critical"] * weight
        yield ("read_bytes",), stage["bytes_read"]
        yield ("pool_read_bytes",), stage["bytes_read"]
    for worker, reading in enumerate(readings):
        yield ("read_bytes",), -reading["unread_bytes"] if reading else 0
        yield ("pool_read_bytes",), -reading["pool_unread_bytes"] if reading else 0
        for place, (lookups, hits, streamed) in reading["caches"].items() if reading else ():
            yield ("cache_lookups", place), lookups
            yield ("cache_hits", place), hits
            yield ("streamed_bytes", place), streamed
        for unit, totals in enumerate(reading["units"] if reading else ()):
            yield ("pool_busy_seconds", str(worker), str(unit)), totals["busy_ns"] / 1e9
            yield ("pool_wait_seconds", str(worker)), totals["waited_ns"] / 1e9
            yield ("unit_restarts", str(worker), str(unit)), totals["restarts"]


class Metrics:
    def __init__(self, model: str) -> None:
        self._model = model
        self._counters = {
            name: Counter(PREFIX + name, text, ["model_name", *labels], registry=None)
            for name, (text, *labels) in COUNTERS.items()
        }
        self._gauges = {
            name: Gauge(
                PREFIX + name,
                text,
                ["model_name", *labels],
                registry=None,
                multiprocess_mode="mostrecent",
            )
            for name, (text, *labels) in GAUGES.items()
        }
        # Of several engines in one process, vLLM too shows only one.
        with suppress(ValueError):
            for metric in *self._counters.values(), *self._gauges.values():
                REGISTRY.register(metric)
        self._published: dict[Series, float] = defaultdict(float)

    def publish(self, readings: Readings) -> None:
        totals: dict[Series, float] = defaultdict(float)
        for series, value in _terms(readings):
            totals[series] += value
        for (name, *labels), total in totals.items():
            rise = max(0.0, total - self._published[name, *labels])
            self._counters[name].labels(self._model, *labels).inc(rise)
            self._published[name, *labels] += rise
        stages = _routings(readings)
        if stages and all(stage["drift"] is not None for stage, _ in stages):
            drift = sum(stage["drift"] * share for stage, share in stages)
            self._gauges["routing_drift"].labels(self._model).set(drift)
        # Every worker speaks of the whole pack.
        levels: dict[str, Any] = next((reading["levels"] for reading in readings if reading), {})
        for level, figures in levels.items():
            for name, value in figures.items():
                if value is not None:
                    self._gauges[f"level_{name}"].labels(self._model, level).set(value)


async def poll_workers(engine: Any) -> None:
    # Several API servers add into one registry, so only the first may count.
    if engine.log_stats and engine.engine_core.client_index == 0:
        if not hasattr(engine, "hybrid_moe_metrics"):
            engine.hybrid_moe_metrics = Metrics(engine.model_config.served_model_name)
        with suppress(EngineDeadError):
            engine.hybrid_moe_metrics.publish(await engine.collective_rpc("hybrid_moe_reading"))
