"""Everything that imports vLLM."""

from functools import cache
from typing import Any

from vllm_hybrid_moe.plugin.patching import BACKEND, check_vllm_version, is_hybrid, wrap


@cache
def register() -> None:
    """vLLM's entry point, called in every process. The rest loads when `hybrid` is asked for."""
    from vllm.config import kernel, speculative
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.executor import Executor
    from vllm.v1.worker.worker_base import WorkerBase

    # Listing the name in the platform's backends would make `auto` try it, and warn, for everyone.
    @wrap(kernel, "validate_moe_backend")
    @wrap(speculative, "validate_moe_backend")
    def accept_backend(original: Any, name: str) -> None:
        if name == BACKEND:
            check_vllm_version()
        else:
            original(name)

    @wrap(EngineArgs, "create_engine_config")
    def check_before_starting(original: Any, *args: Any, **kwargs: Any) -> Any:
        if is_hybrid(config := original(*args, **kwargs)):
            from vllm_hybrid_moe.plugin.preflight import preflight

            preflight(config)
        return config

    @wrap(EngineArgs, "_set_default_max_num_seqs_and_batched_tokens_args")
    def size_batches(
        original: Any, args: Any, usage: Any, model_config: Any, parallel: Any
    ) -> None:
        given = args.max_num_batched_tokens
        original(args, usage, model_config, parallel)
        if args.moe_backend == BACKEND or (args.moe_backend == "auto" and is_hybrid(args)):
            from vllm_hybrid_moe.plugin.batching import make_room_for_streaming

            make_room_for_streaming(args, model_config, is_size_free=given is None)

    @wrap(Executor, "__init__")
    def prepare_engine(
        original: Any, executor: Any, vllm_config: Any, *args: Any, **kwargs: Any
    ) -> None:
        if is_hybrid(vllm_config):
            from vllm_hybrid_moe.plugin.executor import before_executor

            before_executor(vllm_config)
        original(executor, vllm_config, *args, **kwargs)

    @wrap(WorkerBase, "__init__")
    def equip_worker(original: Any, worker: Any, *args: Any, **kwargs: Any) -> None:
        original(worker, *args, **kwargs)
        if is_hybrid(worker.vllm_config):
            from vllm_hybrid_moe.plugin.loading import install
            from vllm_hybrid_moe.plugin.observing import observe

            install()
            observe(worker.__class__)
