"""What a worker keeps watch on: routing, the figures behind the metrics, and the trace."""

from functools import cache
from typing import Any

from vllm_hybrid_moe.moe.monitor import RoutingMonitor
from vllm_hybrid_moe.moe.rules import follows_profile
from vllm_hybrid_moe.moe.trace import Tracer
from vllm_hybrid_moe.plugin.configuration import settings_for
from vllm_hybrid_moe.plugin.patching import wrap


class Observer:
    def __init__(self, worker: Any, served: Any) -> None:
        settings = settings_for(worker.vllm_config)
        self._experts, self._layer_count = served.experts, len(served.layers)
        self._streamed_at_start = self._streamed()
        # Tensor-parallel ranks all route the same tokens.
        leads = worker.rank % worker.parallel_config.tensor_parallel_size == 0
        self.monitor: RoutingMonitor | None = None
        if leads:
            self.monitor = RoutingMonitor(
                served.experts.pack, served.layers, settings.routing_file, follows_profile(settings)
            )
        self.tracer: Tracer | None = None
        if settings.trace_file:
            self.tracer = Tracer(settings.trace_file, served.experts.pool.channel, worker.rank)

    def _streamed(self) -> int:
        streamer = self._experts.workspace and self._experts.workspace.streamer
        return streamer.sent_bytes if streamer else 0

    def reading(self) -> dict[str, Any]:
        """Plain values, which plugin/metrics.py adds up over the workers."""
        experts, caches = self._experts, {}
        if disk := experts.disk_counts():
            caches["host"] = disk.hits + disk.misses, disk.hits, disk.streamed_bytes
        if workspace := experts.workspace:
            streamed = self._streamed() - self._streamed_at_start
            caches["device"] = workspace.cache.lookups, workspace.cache.hits, streamed
        routing = self.monitor and {
            **self.monitor.totals()._asdict(),
            "layers": self._layer_count,
            "drift": self.monitor.drift,
        }
        units = [totals._asdict() for totals in experts.pool.channel.totals()]
        return {"routing": routing, "caches": caches, "units": units}

    def close(self) -> None:
        if self.monitor:
            self.monitor.close()
        if self.tracer:
            self.tracer.close()


@cache
def observe(worker_class: Any) -> None:
    worker_class.hybrid_moe_observer = None

    @wrap(worker_class, "compile_or_warm_up_model")
    def begin(original: Any, worker: Any) -> Any:
        result = original(worker)
        if served := getattr(worker.model_runner.model, "hybrid_moe", None):
            worker.hybrid_moe_observer = Observer(worker, served)
        return result

    @wrap(worker_class, "execute_model")
    def trace_step(original: Any, worker: Any, scheduler_output: Any) -> Any:
        observer, tokens = worker.hybrid_moe_observer, scheduler_output.total_num_scheduled_tokens
        if not (observer and observer.tracer and tokens):
            return original(worker, scheduler_output)
        with observer.tracer.step(tokens):
            return original(worker, scheduler_output)

    @wrap(worker_class, "shutdown")
    def end(original: Any, worker: Any) -> None:
        if observer := worker.hybrid_moe_observer:
            observer.close()
            worker.hybrid_moe_observer = None
        original(worker)

    def reading(worker: Any) -> dict[str, Any] | None:
        return worker.hybrid_moe_observer and worker.hybrid_moe_observer.reading()

    worker_class.hybrid_moe_reading = reading
