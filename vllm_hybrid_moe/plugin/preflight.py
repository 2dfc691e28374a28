"""What can fail or take long happens here, before an engine is started and waited for."""

import logging
import os
from typing import Any

from vllm import envs
from vllm.platforms import current_platform

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.machine import total_memory
from vllm_hybrid_moe.moe.rules import choose_rules
from vllm_hybrid_moe.moe.trace import clear_trace
from vllm_hybrid_moe.native.library import instruction_set
from vllm_hybrid_moe.pack.store import open_pack
from vllm_hybrid_moe.plugin.cards import cards_for, is_late
from vllm_hybrid_moe.plugin.configuration import (
    checkpoint_for,
    hybrid_draft,
    log_through_vllm,
    settings_for,
)
from vllm_hybrid_moe.plugin.fitting import (
    check_gpu_fit,
    check_ram_fit,
    described,
    devices_for,
    expect_devices,
)
from vllm_hybrid_moe.plugin.patching import refuse_quantisation, unsupported_flag
from vllm_hybrid_moe.pool.choice import count_units
from vllm_hybrid_moe.pool.cluster import is_connected
from vllm_hybrid_moe.routing.count_file import add_counts

logger = logging.getLogger(__name__)

ONCE_PER_REGIME = "VLLM_CUDAGRAPH_WARMUP_ONCE_PER_REGIME"  # from vLLM 0.36


def refuse_unsupported_flags(config: Any) -> None:
    parallel, load_format = config.parallel_config, config.load_config.load_format
    refuse_quantisation(config.model_config.quantization)
    # Our kernels differ by the number of tokens, and cannot be loaded while a graph is captured.
    skips_sizes = getattr(envs, ONCE_PER_REGIME, False) and config.compilation_config.cudagraph_mode
    flags = {
        "--enable-eplb": parallel.enable_eplb,
        "--enable-expert-parallel": parallel.enable_expert_parallel,
        "--data-parallel-size": parallel.data_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "--monokernel": config.kernel_config.monokernel,
        "--enable-dbo": parallel.use_ubatching,
        "--enable-lora": config.lora_config is not None,
        "--enable-sleep-mode": config.model_config.enable_sleep_mode,
        "--enable-return-routed-experts": config.aux_output_config.enabled,
        f"--load-format {load_format}": load_format not in ("auto", "hf", "safetensors"),
        f"{ONCE_PER_REGIME}=1": skips_sizes,
    }
    for flag, is_given in flags.items():
        if is_given:
            raise unsupported_flag(flag)


def _refuse_unlike_draft(config: Any, top_k: int) -> None:
    """DeepSeek-V4.1's draft would share the pool, which has one number of experts a token."""
    own = getattr(config.model_config.hf_text_config, "dspark_num_experts_per_tok", None)
    if hybrid_draft(config) == config.model_config.model and own not in (None, 0, top_k):
        raise HybridMoEError(
            f"This model's draft has {own} experts a token and the rest of it {top_k}, which "
            "--moe-backend hybrid does not support. Leave --speculative-config out."
        )


def preflight(config: Any) -> None:
    log_through_vllm()
    if not (current_platform.is_cuda() or current_platform.is_cpu()):
        raise HybridMoEError(
            f"--moe-backend hybrid needs an NVIDIA GPU or none, and vLLM has found "
            f"{current_platform.device_name}. Leave the flag out."
        )
    refuse_unsupported_flags(config)
    if envs.VLLM_USE_RUST_FRONTEND:
        logger.warning(
            "vLLM's Rust front end passes by this plugin's checks: a request can stop the engine, "
            "and levels of quality share the prefix cache. Unset VLLM_USE_RUST_FRONTEND."
        )
    if config.parallel_config.numa_bind is None:
        # vLLM would confine a worker, and so its pool, to its GPU's socket.
        config.parallel_config.numa_bind = False
    settings = settings_for(config)
    has_actors = count_units(settings) > 1 or settings.pool == "ray" or settings.remote_units
    if (has_actors or config.parallel_config.use_ray) and is_connected():
        # A forked engine would inherit the connection without its threads, and wait for ever.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
    if is_late(config.parallel_config):
        return
    instruction_set()
    if settings.trace_file:
        clear_trace(settings.trace_file)
    model = described(config)
    _refuse_unlike_draft(config, model.family.top_k)
    if current_platform.is_cuda():
        check_gpu_fit(config, model, cards_for(config.parallel_config))
    check_ram_fit(config, model, settings, total_memory())
    checkpoint = checkpoint_for(config)
    expect_devices(config, model, checkpoint)
    pack = open_pack(checkpoint, settings, devices_for(config))
    choose_rules(checkpoint, pack, settings)
    if settings.routing_file:
        add_counts(settings.routing_file, pack, {})
