"""A unit on this machine, as its pool sees it."""

import time
from contextlib import suppress
from typing import Any

import psutil

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.native.library import instruction_set
from vllm_hybrid_moe.pool.actor import Assignment, UnitActor
from vllm_hybrid_moe.pool.base import layer_table
from vllm_hybrid_moe.pool.cluster import start_ray
from vllm_hybrid_moe.pool.member import Duty

START_SECONDS = 120


class LocalActor:
    """A `Member` in a Ray actor that maps the channel."""

    def __init__(self, name: str, threads: int) -> None:
        self.name, self._threads = name, threads
        self._ray = start_ray()
        self._actor: Any = None
        self.process: psutil.Process | None = None

    def start(self, duty: Duty) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        ray, origin = self._ray, duty.pack.data.ctypes.data
        job = Assignment(
            pack_path=str(duty.pack.path.resolve()),
            tables={index: layer_table(layer, origin) for index, layer in duty.layers.items()},
            channel_path=duty.channel.path,
            channel_shape=duty.channel.shape,
            mailbox=duty.mailbox,
            shard=duty.shard,
            threads=self._threads,
            instruction_set=instruction_set(),
        )
        # vLLM's placement groups reserve no CPUs, so asking for any could wait for ever.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        try:
            self._actor = ray.remote(num_cpus=0, scheduling_strategy=here)(UnitActor).remote()
            # It writes nothing until it serves, and by then its process is known.
            pid = ray.get(self._actor.attach.remote(job), timeout=START_SECONDS)
            self.process = psutil.Process(pid)
            self._actor.serve.remote(duty.waiting)
        except (ray.exceptions.RayError, psutil.Error) as error:
            raise HybridMoEError(
                f"A unit could not start on Ray: {error}\nRay's workers need this package, and to "
                'run as this user in this container. Otherwise use pool="local".'
            ) from None

    def is_alive(self) -> bool:
        """While any of its threads is. A dead process has one left until it is reaped."""
        process = self.process
        with suppress(psutil.NoSuchProcess):
            if process and process.is_running():
                return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        return False

    def fence(self) -> None:
        """Ray would only ask it to go, which a stopped process does not hear."""
        if self.process:
            with suppress(psutil.NoSuchProcess):
                self.process.kill()
        while self.is_alive():
            time.sleep(0.005)
        self._actor = self.process = None
