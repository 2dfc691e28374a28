"""What vLLM's configuration means for this package."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from vllm.platforms import current_platform

from vllm_hybrid_moe.capacity.model import Model
from vllm_hybrid_moe.checkpoint.gguf_paths import is_gguf
from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.config import Budget, Settings
from vllm_hybrid_moe.moe.gpu.cuda import CudaDevice
from vllm_hybrid_moe.moe.gpu.emulated import EmulatedDevice, interprets_triton
from vllm_hybrid_moe.moe.gpu.interface import Device
from vllm_hybrid_moe.moe.gpu.workspace import DeviceSpec
from vllm_hybrid_moe.plugin.neighbours import own_threads
from vllm_hybrid_moe.plugin.patching import BACKEND


def settings_for(vllm_config: Any) -> Settings:
    """One worker's settings, with what the engine implies for `threads` and `pool`."""
    settings = Settings.from_additional_config(vllm_config.additional_config)
    parallel = vllm_config.parallel_config
    if settings.threads == "auto":
        settings = replace(settings, threads=own_threads(parallel))
    has_gpu = not current_platform.is_cpu()
    if settings.pool == "auto" and (has_gpu or parallel.distributed_executor_backend == "ray"):
        settings = replace(settings, pool="ray")
    return settings


def device_for(vllm_config: Any) -> DeviceSpec | None:
    """None if the pool does everything, as it does with no GPU unless a budget is given."""
    budget = settings_for(vllm_config).device_budget
    device: Device
    if current_platform.is_cuda():
        device = CudaDevice()
    elif budget != "auto" and (budget != Budget() or interprets_triton()):
        device = EmulatedDevice()
    else:
        return None
    max_num_tokens = vllm_config.scheduler_config.max_num_batched_tokens
    return DeviceSpec(device, max_num_tokens, vllm_config.model_config.dtype)


def source_name(model_config: Any) -> str:
    return model_config.model_weights if is_gguf(model_config.model_weights) else model_config.model


def description_for(vllm_config: Any) -> Model | None:
    """None for a configuration that a program has built by hand."""
    return getattr(vllm_config.device_config, "hybrid_moe_model", None)


def checkpoint_for(vllm_config: Any, model_config: Any = None) -> Checkpoint:
    """The served model's, or a draft's. It fetches the weights."""
    served = model_config or vllm_config.model_config
    name, model = source_name(served), description_for(vllm_config)
    # On another machine, a GGUF file describes itself again.
    config = served.model if is_gguf(name) and Path(served.model).is_dir() else None
    checkpoint = Checkpoint(name, served.revision, vllm_config.load_config.download_dir, config)
    if model and model.family.name == name:
        checkpoint.family = model.family
    return checkpoint


def hybrid_draft(config: Any) -> str | None:
    """The checkpoint of a draft whose experts this backend runs."""
    speculation = config.speculative_config
    draft = speculation and speculation.draft_model_config
    has_experts = draft and draft.runner_type == "draft" and draft.is_moe
    return draft.model if has_experts and speculation.moe_backend in (None, BACKEND) else None


def log_through_vllm() -> None:
    """vLLM gives handlers to its own loggers alone."""
    ours, theirs = logging.getLogger("vllm_hybrid_moe"), logging.getLogger("vllm")
    if theirs.handlers and not ours.handlers:
        ours.handlers, ours.propagate = list(theirs.handlers), False
        ours.setLevel(theirs.level)
