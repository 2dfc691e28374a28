"""What vLLM's worker gains: the work around each step, which a replayed graph would pass by."""

import logging
from contextlib import nullcontext
from functools import cache
from typing import Any

from vllm.platforms import current_platform
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker.gpu_worker import Worker

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.moe.gpu.self_test import require_sound
from vllm_hybrid_moe.moe.gpu.workspace import Workspace
from vllm_hybrid_moe.plugin.configuration import log_through_vllm
from vllm_hybrid_moe.plugin.loading import Served, choose_loader, served_by
from vllm_hybrid_moe.plugin.memory import ExpertMemory, asking_for_what_is_free
from vllm_hybrid_moe.plugin.neighbours import gpu_node, take_own_cores
from vllm_hybrid_moe.plugin.observing import Observer
from vllm_hybrid_moe.plugin.patching import overriding
from vllm_hybrid_moe.plugin.runner import extend_runner

logger = logging.getLogger(__name__)


@overriding("__init__", "__getattr__")
class CheckedOutput(AsyncModelRunnerOutput):
    """A step's output exists before the GPU has run the step. This asks the pool afterwards."""

    def __init__(self, output: AsyncModelRunnerOutput, workspaces: list[Workspace]) -> None:
        self._output, self._workspaces = output, workspaces

    def get_output(self) -> Any:
        return _checked(self._output.get_output(), self._workspaces)

    def get_kv_connector_output(self) -> Any:
        return self._output.get_kv_connector_output()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._output, name)


def _checked(output: Any, workspaces: list[Workspace]) -> Any:
    if workspaces and isinstance(output, AsyncModelRunnerOutput):
        return CheckedOutput(output, workspaces)
    for workspace in workspaces:
        workspace.check()
    return output


@overriding("hybrid_moe_reading")
class HybridWorker(Worker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._served: list[Served] = []
        self._workspaces: list[Workspace] = []
        self._observer: Observer | None = None
        log_through_vllm()
        choose_loader(self.vllm_config)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        extend_runner(self.model_runner)
        super().load_model(*args, **kwargs)
        self._served = served_by(self.model_runner)
        shared = dict.fromkeys(served.experts.workspace for served in self._served)
        self._workspaces = list(filter(None, shared))

    def compile_or_warm_up_model(self) -> Any:
        times = super().compile_or_warm_up_model()
        if served := getattr(self.model_runner.model, "hybrid_moe", None):
            self._observer = Observer(self, served, self._served[1:])
        return times

    def execute_model(self, scheduler_output: Any) -> Any:
        tokens = scheduler_output.total_num_scheduled_tokens
        tracer = self._observer and self._observer.tracer
        with tracer.step(tokens) if tokens and tracer else nullcontext():
            if tokens:
                for workspace in self._workspaces:
                    workspace.before_step()
            return _checked(super().execute_model(scheduler_output), self._workspaces)

    def sample_tokens(self, grammar_output: Any) -> Any:
        return _checked(super().sample_tokens(grammar_output), self._workspaces)

    def hybrid_moe_reading(self) -> dict[str, Any] | None:
        return self._observer.reading() if self._observer else None

    def shutdown(self) -> None:
        if self._observer:
            self._observer.close()
        for served in self._served:
            served.experts.pool.close()
        self._served, self._workspaces, self._observer = [], [], None
        super().shutdown()


@overriding("_run_self_test")
class HybridCudaWorker(HybridWorker):
    def init_device(self) -> None:
        with asking_for_what_is_free(self):
            super().init_device()
        take_own_cores(self.vllm_config, gpu_node(self.local_rank))

    def disable_extensible_kv_cache(self) -> None:
        with asking_for_what_is_free(self):
            super().disable_extensible_kv_cache()

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        self._memory = ExpertMemory(self, self._workspaces)

    def determine_available_memory(self) -> int:
        with self.model_runner.on_padding():
            return self._memory.profile(super().determine_available_memory)

    def compile_or_warm_up_model(self) -> Any:
        if self._memory.is_reserved:
            self._run_self_test()
        # Not only dummy runs: vLLM sizes its KV cache with requests that look real.
        with self.model_runner.on_padding():
            return super().compile_or_warm_up_model()

    def _maybe_activate_jit_monitor(self) -> None:
        """The end of warm-up: graphs exist, kernels may compile, and the KV cache is not sized."""
        if not self._memory.is_reserved:
            self._memory.reserve_the_rest()
            self._run_self_test()
        super()._maybe_activate_jit_monitor()

    def _run_self_test(self) -> None:
        for served in self._served:
            kinds = {(n.device_layer.recipes, n.device_layer.constants): n for n in served.layers}
            # The others run the same kernels.
            for layer in kinds.values():
                require_sound(layer)
            logger.info("Hybrid MoE passed its self-test: %s", served.experts.summary())


@cache
def worker_class(base: type) -> type:
    if not issubclass(base, Worker):
        raise HybridMoEError(
            f"--moe-backend hybrid cannot extend the worker class {base.__name__}. Derive it from "
            "vllm.v1.worker.gpu_worker.Worker, or leave out --worker-cls."
        )
    ours = HybridCudaWorker if current_platform.is_cuda() else HybridWorker
    return type(base.__name__, (ours, base), {})
