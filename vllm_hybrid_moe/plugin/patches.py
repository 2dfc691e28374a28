"""Every patch of vLLM but the no-GPU engine's. Unless `hybrid` is asked for, each passes its
call on and imports nothing."""

from typing import Any

from vllm_hybrid_moe.plugin.patching import (
    BACKEND,
    Patches,
    apply,
    check_vllm_version,
    importing_vllm,
    is_hybrid,
    unsupported_flag,
)

MIN_LATENT_CHUNK = 1024


def _require_known_vllm() -> None:
    check_vllm_version()
    apply(PATCHES["start"])


def _accept_backend(original: Any, moe_backend: str) -> None:
    """Listing it in the platform's backends would make `auto` try it, and warn, for everyone."""
    if moe_backend == BACKEND:
        _require_known_vllm()
    else:
        original(moe_backend)


def _name_the_files(args: Any) -> None:
    if not is_hybrid(args):
        return
    if args.config_format == "auto":
        # vLLM would prefer Mistral's params.json, which goes with weights that we do not read.
        args.config_format = "hf"
    if str(args.model).lower().endswith(".gguf"):
        _require_known_vllm()
        from vllm_hybrid_moe.plugin.gguf import point_at_small_files

        point_at_small_files(args)


def _read_arguments(original: Any, args: Any) -> None:
    """`vllm serve` looks the model up before it configures an engine, to choose a front end."""
    _name_the_files(args)
    original(args)


def _check_before_starting(
    original: Any, args: Any, usage_context: Any = None, headless: bool = False
) -> Any:
    if not is_hybrid(args):
        return original(args, usage_context, headless)
    _require_known_vllm()
    apply(PATCHES["front"])
    # A process's first EngineArgs is what loads the plugins, too late for its own patch.
    _name_the_files(args)
    if args.config_format == "mistral":
        raise unsupported_flag("--config-format mistral")
    if draft := args.speculative_config:
        # vLLM's check of it does not know our name, which a draft inherits anyway.
        own = ("moe_backend", BACKEND), ("moe-backend", BACKEND)
        args.speculative_config = dict(item for item in draft.items() if item not in own)
    with importing_vllm():
        from vllm.usage.usage_lib import UsageContext

        from vllm_hybrid_moe.plugin import door, metrics  # noqa: F401 (to fail now, if at all)
        from vllm_hybrid_moe.plugin.defaults import create_config, pace_prompts
        from vllm_hybrid_moe.plugin.preflight import preflight

        config = create_config(args, lambda own: original(own, usage_context, headless))
        preflight(config)
        if usage_context is UsageContext.OPENAI_API_SERVER:
            pace_prompts(config)
    return config


def _start_executor(original: Any, executor: Any, vllm_config: Any) -> None:
    """No subclass will do: vLLM tells its executors by the names "uni", "mp" and "ray"."""
    if not is_hybrid(vllm_config):
        return original(executor, vllm_config)
    _require_known_vllm()
    from vllm_hybrid_moe.plugin.executor import after_start, before_start

    before_start(vllm_config)
    original(executor, vllm_config)
    after_start(executor)


async def _log_stats(original: Any, engine: Any) -> None:
    await original(engine)
    if is_hybrid(engine.vllm_config):
        from vllm_hybrid_moe.plugin.metrics import poll_workers

        await poll_workers(engine)


def _admit(original: Any, processor: Any, *args: Any, **kwargs: Any) -> Any:
    request = original(processor, *args, **kwargs)
    if is_hybrid(processor.vllm_config):
        from vllm_hybrid_moe.plugin.door import admit

        admit(request, processor.vllm_config)
    return request


def _method(original: Any, layer: Any, prefix: str, quant_config: Any, moe_config: Any) -> Any:
    """Registering a subclass instead would miss the models that subclass it themselves."""
    if moe_config.moe_backend != BACKEND:
        return original(layer, prefix, quant_config, moe_config)
    from vllm_hybrid_moe.plugin.method import HybridMethod

    return HybridMethod(layer)


def _latent_chunk(original: Any, vllm_config: Any) -> int:
    """The tokens of context that latent attention expands at a time, which no flag sets.

    vLLM's 65,536 would keep 12 GiB from DeepSeek-V3's experts. It measures a chunk and a full step
    apart, so a chunk must fit in the margin that it keeps for the step.
    """
    if not is_hybrid(vllm_config):
        return original(vllm_config)
    from vllm.model_executor.layers.attention import mla_attention

    step = vllm_config.scheduler_config.max_num_batched_tokens
    tokens = min(original(vllm_config), max(step // 4, MIN_LATENT_CHUNK))
    return mla_attention.align_mla_chunked_context_workspace_size(vllm_config, tokens)


_ARGS = "vllm.engine.arg_utils:EngineArgs"
_LATENT = "vllm.model_executor.layers.attention.mla_attention:MLACommonMetadataBuilder"
_EXPERTS = "vllm.model_executor.layers.fused_moe.routed_experts:RoutedExperts"
# By when they are applied: as vLLM loads its plugins, or in a hybrid engine's front or worker.
PATCHES: dict[str, Patches] = {
    "start": {
        "vllm.config.kernel:validate_moe_backend": _accept_backend,
        f"{_ARGS}.__post_init__": _read_arguments,
        f"{_ARGS}.create_engine_config": _check_before_starting,
        "vllm.v1.executor:Executor.__init__": _start_executor,
    },
    "front": {
        "vllm.v1.engine.async_llm:AsyncLLM.do_log_stats": _log_stats,
        "vllm.v1.engine.input_processor:InputProcessor.process_inputs": _admit,
    },
    "worker": {
        f"{_EXPERTS}._get_quant_method": _method,
        f"{_LATENT}.determine_chunked_prefill_workspace_size": _latent_chunk,
    },
}
