"""What vLLM asks of a platform."""

import os
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from vllm.logger import init_logger
from vllm.platforms.cpu import CpuPlatform

from vllm_hybrid_moe.cpu_engine.quantisation import drop_checkpoint_quantisation
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.machine import nvidia_gpus, total_memory
from vllm_hybrid_moe.plugin.patching import is_hybrid, overriding

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = init_logger(f"vllm.{__name__}")

# It warns that a custom scheduler turns asynchronous scheduling off, which this engine never has.
init_logger("vllm.config.scheduler").addFilter(lambda line: "Paced" not in line.getMessage())

BLOCK_SIZE = 16


@overriding()
class CpuEnginePlatform(CpuPlatform):
    # Ray's executor places workers by logical GPUs, and knows no custom resource.
    ray_device_key = "GPU"
    ray_noset_device_env_vars: ClassVar = ["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"]
    simple_compile_backend = "eager"

    @classmethod
    def import_kernels(cls) -> None:
        """The wheel has CUDA kernels only."""

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        # Latent attention runs expanded, as ordinary attention.
        os.environ["VLLM_MLA_DISABLE"] = "1"
        os.environ["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"
        # Binding torch's thread would confine the native threads, which inherit its mask.
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
        vllm_config.scheduler_config.async_scheduling = False
        draft = getattr(vllm_config.speculative_config, "draft_model_config", None)
        for model in filter(None, (vllm_config.model_config, draft)):
            drop_checkpoint_quantisation(vllm_config, model)
            model.dtype = torch.float32
            if model.original_max_model_len is None:
                model.original_max_model_len = -1  # as long as fits the KV cache

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        parallel = vllm_config.parallel_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "vllm_hybrid_moe.cpu_engine.worker.CpuEngineWorker"
        parallel.disable_custom_all_reduce = True
        if vllm_config.model_config is None:
            return
        if gpus := nvidia_gpus():
            logger.warning_once(
                "This machine has an NVIDIA GPU (PCI %s) that vLLM cannot reach, so it will serve "
                "on the CPU alone. Check the driver with `nvidia-smi`; in a container, pass "
                "`--gpus all`.",
                ", ".join(gpus),
            )
        if vllm_config.model_config.is_moe and not is_hybrid(vllm_config):
            raise HybridMoEError(
                "No GPU was found, and vLLM's own MoE layers need one. Pass `--moe-backend hybrid`."
            )
        refuse(_unsupported_features(vllm_config))

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        if not vllm_config.cache_config.user_specified_block_size:
            vllm_config.cache_config.block_size = BLOCK_SIZE

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        wanted = attn_selector_config
        features = {
            "latent attention": wanted.use_mla,
            "sparse attention": wanted.use_sparse,
            "bidirectional attention over images": wanted.use_mm_prefix,
            f"{wanted.attn_type} attention": wanted.attn_type != "decoder",
        }
        refuse(features)
        return "vllm_hybrid_moe.cpu_engine.attention.CpuEngineAttentionBackend"

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return total_memory()

    @classmethod
    def opaque_attention_op(cls) -> bool:
        return False

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        """Our runner builds on that one, but vLLM's check for it would refuse speculation."""
        return False


def _unsupported_features(config: "VllmConfig") -> dict[str, Any]:
    features = dict.fromkeys(config._get_standalone_cpu_model_runner_unsupported_features(), True)
    if speculation := config.speculative_config:
        del features["speculative decoding"]
        method = speculation.method
        features |= {
            f"speculation by {method!r} (only 'ngram' and 'mtp')": method not in ("ngram", "mtp"),
            "drafts from several MTP layers": speculation.use_multi_module_mtp(),
            "speculation in a pipeline": config.parallel_config.pipeline_parallel_size > 1,
        }
    cache, model = config.cache_config, config.model_config
    odd_blocks = cache.user_specified_block_size and cache.block_size % BLOCK_SIZE
    sparse_keys = "index_topk", "index_topk_blocks", "sparse_attention_config"
    return features | {
        "sparse attention": any(hasattr(model.hf_text_config, key) for key in sparse_keys),
        f"a {cache.cache_dtype} KV cache (only auto, which is fp16)": cache.cache_dtype != "auto",
        f"a block size of {cache.block_size} (only multiples of {BLOCK_SIZE})": odd_blocks,
        "state-space or linear-attention layers": model.is_hybrid or model.is_attention_free,
        "KV transfer": config.kv_transfer_config is not None,
    }


def refuse(features: dict[str, Any]) -> None:
    """Stop if any of the named features is in use."""
    if used := [name for name, in_use in features.items() if in_use]:
        raise HybridMoEError(
            f"With no GPU, vllm-hybrid-moe does not support {'; '.join(used)}. "
            "Leave that out, or serve on a GPU."
        )
