"""What a worker keeps watch on: routing, the figures behind the metrics, and the trace."""

from typing import Any

import numpy as np

from vllm_hybrid_moe.moe.monitor import RoutingMonitor
from vllm_hybrid_moe.moe.rules import follows_profile
from vllm_hybrid_moe.moe.trace import Tracer
from vllm_hybrid_moe.plugin.configuration import settings_for


class Observer:
    def __init__(self, worker: Any, served: Any, drafts: list[Any]) -> None:
        settings = settings_for(worker.vllm_config)
        self._experts, self._layer_count = served.experts, len(served.layers)
        self._streamed_at_start = self._streamed()
        self._bytes_at_start = self._bytes()
        # Tensor-parallel ranks all route the same tokens.
        leads = worker.rank % worker.parallel_config.tensor_parallel_size == 0
        self.monitor: RoutingMonitor | None = None
        # The pool and the device count their bytes too, if they share them with the model.
        own = [draft for draft in drafts if draft.experts is served.experts and leads]
        self._drafts = [RoutingMonitor(d.experts.pack, d.layers, None, False) for d in own]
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

    def _bytes(self) -> np.ndarray:
        """What prices spared the pool; what the device was asked for, and what they spared it."""
        work = self._experts.workspace
        on_device = work.device.read(work.scratch.totals).tolist() if work else (0, 0)
        return np.array([self._experts.pool.channel.unread_bytes(), *on_device])

    def reading(self) -> dict[str, Any]:
        """Plain values, which plugin/metrics.py adds up over the workers."""
        experts, caches = self._experts, {}
        if disk := experts.disk_counts():
            caches["host"] = disk.hits + disk.misses, disk.hits, disk.streamed_bytes
        if workspace := experts.workspace:
            streamed = self._streamed() - self._streamed_at_start
            caches["device"] = workspace.cache.lookups, workspace.cache.hits, streamed
        routing = None
        if self.monitor:
            totals, drafted = self.monitor.totals(), (d.totals().bytes_read for d in self._drafts)
            totals = totals._replace(bytes_read=totals.bytes_read + sum(drafted))
            routing = totals._asdict() | {"layers": self._layer_count, "drift": self.monitor.drift}
        units = [totals._asdict() for totals in experts.pool.channel.totals()]
        pool_unread, taken, device_unread = (self._bytes() - self._bytes_at_start).tolist()
        return {
            "routing": routing,
            "levels": {name: level._asdict() for name, level in experts.levels.items()},
            "caches": caches,
            "units": units,
            "unread_bytes": pool_unread + device_unread,
            "pool_unread_bytes": pool_unread + taken,
        }

    def close(self) -> None:
        if self.monitor:
            self.monitor.close()
        if self.tracer:
            self.tracer.close()
