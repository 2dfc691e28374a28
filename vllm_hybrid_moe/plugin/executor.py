"""What the engine's own process does for the pool: Ray, failure while idle, and a dead server."""

import logging
import multiprocessing
import os
import signal
import time
from functools import cache
from pathlib import Path
from threading import Thread
from typing import Any

from vllm.platforms import current_platform

from vllm_hybrid_moe.native.channel import FAILURES, Channel, Status
from vllm_hybrid_moe.plugin.worker_cls import on_top_of
from vllm_hybrid_moe.pool.cluster import start_ray_for_workers

logger = logging.getLogger(__name__)

LOOK_SECONDS = 0.5
ORDERLY_EXIT_SECONDS = 20
# A step that is under way fails first, and gives its requests their error.
FAILING_STEP_SECONDS = 3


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
    backend = executor.parallel_config.distributed_executor_backend
    # vLLM kills its Ray workers at every stop, and each would leave its queue in /dev/shm.
    if backend == "ray":
        for buffer in filter(None, (queue.buffer for queue in executor.response_mqs)):
            Path("/dev/shm", buffer.shared_memory.name).unlink(missing_ok=True)
    # The other executors hear of a failure because the watchdog ends the worker's process.
    elif backend == "uni" and _server():
        served = getattr(executor.driver_worker.model_runner.model, "hybrid_moe", None)
        if served:
            channel = served.experts.pool.channel
            Thread(target=_leave_on_failure, args=(channel,), daemon=True).start()


def _server() -> Any:
    """None unless this process is an engine's own."""
    is_engine = multiprocessing.current_process().name.startswith("EngineCore")
    return multiprocessing.parent_process() if is_engine else None


@cache
def _watch_server() -> None:
    if server := _server():
        Thread(target=_leave_with, args=(server,), daemon=True).start()


def _leave_with(server: Any) -> None:
    """An engine outlives a server that is killed, and its units would keep their memory."""
    server.join()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(ORDERLY_EXIT_SECONDS)
    os.kill(os.getpid(), signal.SIGKILL)


def _leave_on_failure(channel: Channel) -> None:
    """/health never asks the workers, and would be good until the next request."""
    while (status := channel.status()) == Status.OPEN:
        time.sleep(LOOK_SECONDS)
    if status != Status.CLOSED:
        logger.error("%s, so the engine stops.", FAILURES[status])
        time.sleep(FAILING_STEP_SECONDS)
        os._exit(os.EX_SOFTWARE)
