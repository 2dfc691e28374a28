"""The host's work around each step on a device, which a replayed graph would pass by."""

import logging
from typing import Any, NamedTuple

from torch import Tensor
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker.gpu_worker import Worker

from vllm_hybrid_moe.layout import TokenFlag
from vllm_hybrid_moe.moe.experts import Experts
from vllm_hybrid_moe.moe.gpu.self_test import require_sound
from vllm_hybrid_moe.moe.gpu.workspace import Workspace
from vllm_hybrid_moe.plugin.memory import reserve_spare_memory
from vllm_hybrid_moe.plugin.neighbours import gpu_node, take_own_cores
from vllm_hybrid_moe.plugin.patching import is_hybrid, wrap

logger = logging.getLogger(__name__)


class Served(NamedTuple):
    """A loaded model's `hybrid_moe` attribute."""

    experts: Experts
    flags: Tensor
    layers: list[Any]


def _served(runner: Any) -> list[Served]:
    models = runner.model, runner.get_draft_model()
    return list(filter(None, (getattr(model, "hybrid_moe", None) for model in models)))


def _on_device(runner: Any) -> list[Served]:
    return [served for served in _served(runner) if served.experts.workspace]


def _workspaces(runner: Any) -> list[Workspace]:
    shared = dict.fromkeys(served.experts.workspace for served in _on_device(runner))
    return list(filter(None, shared))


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


def patch_worker(runner_class: Any) -> None:
    @wrap(Worker, "execute_model")
    def run_step(original: Any, worker: Any, scheduler_output: Any) -> Any:
        workspaces = _workspaces(worker.model_runner)
        if scheduler_output.total_num_scheduled_tokens:
            for workspace in workspaces:
                workspace.before_step()
        return _checked(original(worker, scheduler_output), workspaces)

    @wrap(Worker, "sample_tokens")
    def finish_step(original: Any, worker: Any, *args: Any, **kwargs: Any) -> Any:
        return _checked(original(worker, *args, **kwargs), _workspaces(worker.model_runner))

    @wrap(Worker, "shutdown")
    def close_pools(original: Any, worker: Any) -> None:
        runner = getattr(worker, "model_runner", None)
        for served in _served(runner) if getattr(runner, "model", None) is not None else ():
            served.experts.pool.close()
        original(worker)

    # The platform with no GPU overrides the next three, and has neither graphs nor a profile run.
    @wrap(Worker, "init_device")
    def share_cores(original: Any, worker: Any) -> None:
        original(worker)
        if is_hybrid(worker.vllm_config):
            take_own_cores(worker.vllm_config, gpu_node(worker.local_rank))

    @wrap(Worker, "determine_available_memory")
    def share_memory(original: Any, worker: Any) -> int:
        available = original(worker)
        if workspaces := _workspaces(worker.model_runner):
            return reserve_spare_memory(worker, available, workspaces)
        return available

    @wrap(Worker, "compile_or_warm_up_model")
    def test_then_warm_up(original: Any, worker: Any) -> Any:
        for served in _on_device(worker.model_runner):
            # Layers with the same mix of bits run the same kernels.
            for layer in {layer.format.recipes: layer for layer in served.layers}.values():
                require_sound(layer)
            logger.info("Hybrid MoE passed its self-test: %s", served.experts.summary())
        return original(worker)

    def on_padding(original: Any, runner: Any, *args: Any, **kwargs: Any) -> Any:
        """The pool would spend minutes on these dummy tokens. The launches are the same."""
        for served in _on_device(runner):
            served.flags.fill_(TokenFlag.PADDING.value)
        try:
            return original(runner, *args, **kwargs)
        finally:
            for served in _on_device(runner):
                served.flags.fill_(TokenFlag.DECODE.value)

    for name in ("profile_run", "capture_model"):
        if hasattr(runner_class, name):
            wrap(runner_class, name)(on_padding)
