"""An actor on this machine, as its pool sees it."""

import logging
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.native.disk import Disk
from vllm_hybrid_moe.native.library import instruction_set
from vllm_hybrid_moe.native.unit import Waiting
from vllm_hybrid_moe.pool.actor import Assignment, UnitActor, node_for
from vllm_hybrid_moe.pool.cluster import start_ray
from vllm_hybrid_moe.pool.member import DiedStarting, UnitSpec
from vllm_hybrid_moe.pool.topology import Site

logger = logging.getLogger(__name__)

START_SECONDS = 120
# Ray is warm by then. If it has gone instead, it would never answer.
RESTART_SECONDS = 20
# Ray reports any kill as a crash, so an actor first gets this long to leave by itself.
LEAVING_SECONDS = 1.0


class LocalActor:
    """All of a `Member` but `start`, for a Ray actor that maps the channel."""

    def __init__(self, name: str) -> None:
        self.name, self._ray = name, start_ray()
        self._actor: Any = None
        self._patience = START_SECONDS
        self.process: psutil.Process | None = None

    def launch(self, actor_class: type, job: Any, waiting: Waiting) -> None:
        """The class has `attach(job)`, which returns any warnings, and `serve(waiting)`."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        ray = self._ray
        if not ray.is_initialized():  # any call would start another
            raise HybridMoEError("Ray has been shut down.")
        # vLLM's placement groups reserve no CPUs, so asking for any could wait for ever.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        try:
            actor = ray.remote(num_cpus=0, scheduling_strategy=here)(actor_class).remote()
            self._actor, pid = actor, actor.__ray_call__.remote(lambda _: os.getpid())
            self.process = psutil.Process(ray.get(pid, timeout=self._patience))
            self._patience = RESTART_SECONDS
            for warning in ray.get(actor.attach.remote(job), timeout=START_SECONDS) or ():
                logger.warning("In the CPU pool, %s may be slow. %s", self.name, warning)
            actor.serve.remote(waiting)
        except (ray.exceptions.RayError, psutil.Error) as error:
            if isinstance(cause := getattr(error, "cause", None), HybridMoEError):
                raise cause from None
            has_died = isinstance(error, ray.exceptions.RayActorError | psutil.NoSuchProcess)
            raise (DiedStarting if has_died else HybridMoEError)(
                f"A unit could not start on Ray: {error}\nRay's workers need free memory and this "
                'package, and to run as this user in this container. Otherwise use pool="local".'
            ) from None

    def is_alive(self) -> bool:
        """While any of its threads is. A dead process has one left until it is reaped."""
        process = self.process
        with suppress(psutil.NoSuchProcess):
            if process and process.is_running():
                return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        return False

    def fence(self) -> None:
        """Ray asks an actor with no handle to go, which a busy or stopped one does not hear."""
        self._actor, deadline = None, time.monotonic() + LEAVING_SECONDS
        while self.process and self.is_alive():
            if time.monotonic() > deadline:
                with suppress(psutil.NoSuchProcess):
                    self.process.kill()
            time.sleep(0.005)
        self.process = None


def _version(path: Path) -> tuple[int, ...] | None:
    with suppress(OSError):
        file = path.stat()
        return file.st_dev, file.st_ino, file.st_size, file.st_mtime_ns
    return None


class LocalUnit(LocalActor):
    def __init__(self, name: str, site: Site, weights: str | Disk) -> None:
        super().__init__(name)
        self.site, self._weights = site, weights
        self._path = Path(weights.path if isinstance(weights, Disk) else weights)
        self._version = _version(self._path)

    def start(self, spec: UnitSpec) -> None:
        if _version(self._path) != self._version:
            raise HybridMoEError(f"The pack {self._path} has been changed, deleted or replaced.")
        origin = spec.pack.data.ctypes.data
        private_bytes = self._weights.budget if isinstance(self._weights, Disk) else 0
        job = Assignment(
            weights=self._weights,
            tables={index: layer.table(origin) for index, layer in spec.layers.items()},
            channel_path=spec.channel.path,
            channel_shape=spec.channel.shape,
            mailbox=spec.mailbox,
            shard=spec.shard,
            site=self.site,
            memory_node=node_for(self.site, private_bytes),
            instruction_set=instruction_set(),
            has_holes=spec.pack.has_holes,
        )
        self.launch(UnitActor, job, spec.waiting)
