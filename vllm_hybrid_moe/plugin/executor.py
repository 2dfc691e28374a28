"""What the engine's own process does for the pool: Ray, failure while idle, and a dead server."""

import logging
import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from threading import Thread
from typing import Any

from vllm.platforms import current_platform
from vllm.v1.executor import UniProcExecutor

from vllm_hybrid_moe.native.channel import FAILURES, Channel, Status
from vllm_hybrid_moe.plugin.patching import overriding
from vllm_hybrid_moe.plugin.worker_cls import on_top_of
from vllm_hybrid_moe.pool.cluster import start_ray_for_workers

logger = logging.getLogger(__name__)

LOOK_SECONDS = 0.5
ORDERLY_EXIT_SECONDS = 20


def before_start(config: Any) -> None:
    _watch_server()
    parallel = config.parallel_config
    parallel.worker_cls = on_top_of(parallel.worker_cls)
    if parallel.distributed_executor_backend == "ray":
        logical_gpus = parallel.world_size if current_platform.is_cpu() else None
        start_ray_for_workers(logical_gpus, parallel.ray_runtime_env)
    elif parallel.nnodes == 1 and parallel.distributed_executor_backend in ("uni", "mp"):
        # Gloo listens on the address of the machine's name, even for a group of one.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


def after_start(executor: Any) -> None:
    # vLLM kills its Ray workers at every stop, and each would leave its queue in /dev/shm.
    if executor.parallel_config.distributed_executor_backend == "ray":
        for buffer in filter(None, (queue.buffer for queue in executor.response_mqs)):
            Path("/dev/shm", buffer.shared_memory.name).unlink(missing_ok=True)
    # The other executors hear of a failure because the watchdog ends the worker's process.
    if isinstance(executor, UniProcExecutor):
        executor.__class__ = _watching(executor.__class__)


@cache
def _watching(base: Any) -> Any:
    @overriding()
    class HybridExecutor(base):
        def register_failure_callback(self, callback: Callable[[], None]) -> None:
            super().register_failure_callback(callback)
            if served := getattr(self.driver_worker.model_runner.model, "hybrid_moe", None):
                channel = served.experts.pool.channel
                Thread(target=_report_failure, args=(channel, callback), daemon=True).start()

    return HybridExecutor


@cache
def _watch_server() -> None:
    server = multiprocessing.parent_process()
    if server and multiprocessing.current_process().name.startswith("EngineCore"):
        Thread(target=_leave_with, args=(server,), daemon=True).start()


def _leave_with(server: Any) -> None:
    """An engine outlives a server that is killed, and its units would keep their memory."""
    server.join()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(ORDERLY_EXIT_SECONDS)
    os.kill(os.getpid(), signal.SIGKILL)


def _report_failure(channel: Channel, fail_engine: Callable[[], None]) -> None:
    """/health never asks the workers, and would be good until the next request."""
    while (status := channel.status()) == Status.OPEN:
        time.sleep(LOOK_SECONDS)
    if status != Status.CLOSED:
        logger.error("%s, so the engine stops.", FAILURES[status])
        fail_engine()
