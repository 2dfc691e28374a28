"""Joining the user's Ray cluster, or starting a private one."""

import logging
import os
import signal
import sys
import tempfile
import threading
from pathlib import Path
from types import ModuleType
from typing import Any

from vllm_hybrid_moe.errors import HybridMoEError

_EMBEDDED_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, on any system this keeps Ray on the loopback address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Ray runs its workers at a low priority, but every token waits for ours.
    "RAY_worker_niceness": "0",
}
# Ray's sockets lie some 70 letters below its folder, and a socket's path may have 107.
_LONGEST_FOLDER = 36
# Ray's least. Tokens go through the channel, and weights are mapped.
_OBJECT_STORE_BYTES = 80 * 2**20


def is_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def start_ray(task_cores: int = 0) -> ModuleType:
    """The `ray` module, connected. An embedded Ray can run `task_cores` tasks at once."""
    return _connect(os.environ.get("RAY_ADDRESS"), num_cpus=task_cores)


def start_ray_for_workers(logical_gpus: int | None, runtime_env: Any) -> None:
    """As vLLM's Ray executor would, which also joins a cluster that `ray start` began here.

    An embedded Ray has the machine's GPUs, or else so many `logical_gpus`.
    """
    from ray._private.services import get_ray_address_from_environment

    address = get_ray_address_from_environment(None, None)
    _connect(address, runtime_env, num_cpus=0, num_gpus=logical_gpus)


def _connect(address: str | None, runtime_env: Any = None, **resources: int | None) -> ModuleType:
    import ray

    if ray.is_initialized():
        return ray
    options = {} if address else _embedded(resources)
    # Ray replaces the handler, and its own would cut short the server's orderly exit.
    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(
            address or "local",
            logging_level=logging.ERROR,
            runtime_env=runtime_env,
            job_config=_job_config(),
            **options,
        )
    except ConnectionError as error:
        raise HybridMoEError(
            f'Cannot reach Ray ({error}). Correct or unset RAY_ADDRESS, or use pool="local".'
        ) from None
    finally:
        if on_terminate is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_terminate)
    return ray


def _embedded(resources: dict[str, int | None]) -> dict[str, Any]:
    from ray._private import ray_constants

    for name, value in _EMBEDDED_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    # This process read the variable when it imported Ray.
    ray_constants.ENABLE_RAY_CLUSTER = ray_constants.env_bool(
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR, False
    )
    # Under `uv run` Ray would copy the current folder, which may hold a model.
    ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    if len(os.fsencode(tempfile.gettempdir())) > _LONGEST_FOLDER:
        os.environ.setdefault("RAY_TMPDIR", "/tmp")
    if not resources["num_cpus"]:
        # Ray kills actors once RAM is 95 % full, and a pack may be meant to fill it.
        os.environ.setdefault("RAY_memory_monitor_refresh_ms", "0")
    return resources | {
        "include_dashboard": False,
        "object_store_memory": _OBJECT_STORE_BYTES,
        # A container's /dev/shm may be smaller than that.
        "_plasma_directory": tempfile.gettempdir(),
    }


def _job_config() -> Any:
    """Ray puts the current folder on its workers' path: a checkout's hides vLLM's kernels."""
    from ray.job_config import JobConfig

    class WithoutCheckout(JobConfig):
        def _serialize(self) -> bytes:
            self._py_driver_sys_path: list[str] = [
                folder
                for folder in self._py_driver_sys_path
                if folder in sys.path or not Path(folder, "vllm_hybrid_moe/triton_kernels").exists()
            ]
            return super()._serialize()

    return WithoutCheckout()
