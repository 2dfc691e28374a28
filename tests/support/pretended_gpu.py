"""Loads models as vLLM's CUDA platform does, for a GPU that is not there. Writes one JSON report.

Run as `python -m support.pretended_gpu CASES REPORT`, with a JSON object of EngineArgs by name.
vLLM's configuration, its choice of methods and kernels, and its loaders are the real ones. The
weights land on the host and are not repacked for their kernels, and no model is run.
"""

import json
import sys
import tempfile
import traceback
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock, patch

import torch

CAPABILITY = (8, 9)
NATIVE_MODULES = ("_C_stable_libtorch", "_moe_C_stable_libtorch", "vllm_flash_attn._vllm_fa2_C")


def quantise_to_fp8(out, values, scale, group_shape=None):
    out.copy_((values / scale).clamp(-448, 448))


def pretend():
    for name in NATIVE_MODULES:
        sys.modules[f"vllm.{name}"] = ModuleType(name)
    ops = torch.ops._C
    ops.cutlass_scaled_mm_supports_fp8 = lambda capability: True
    ops.cutlass_scaled_mm_supports_block_fp8 = lambda capability: False
    ops.cutlass_group_gemm_supported = ops.cutlass_scaled_mm_supports_fp4 = lambda capability: False
    ops.static_scaled_fp8_quant = quantise_to_fp8
    for name in ("silu_and_mul", "swigluoai_and_mul", "silu_and_mul_with_clamp"):
        setattr(ops, name, MagicMock())
    gpu = MagicMock(total_memory=24 * 2**30, multi_processor_count=128)
    gpu.name, (gpu.major, gpu.minor) = "pretended", CAPABILITY
    torch.cuda.get_device_properties = lambda *_, **__: gpu
    torch.accelerator.empty_cache, torch.accelerator.max_memory_allocated = lambda: None, lambda: 0

    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform

    class Platform(NonNvmlCudaPlatform):
        device_count = classmethod(lambda cls: 1)
        is_pin_memory_available = classmethod(lambda cls: False)

    vllm.platforms._current_platform = Platform()

    from vllm.utils import torch_utils

    torch_utils._aux_stream = MagicMock()


def join_a_world_of_one(folder):
    from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment

    init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
    ensure_model_parallel_initialized(1, 1)


def load(arguments, folder):
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import base_loader, get_model

    from vllm_hybrid_moe.plugin import loading

    settings = {"hybrid_moe": {"pool": "local", "threads": 1}}
    options = {"skip_tokenizer_init": True, "max_model_len": 64, "enforce_eager": True}
    config = EngineArgs(
        moe_backend="hybrid", additional_config=settings, dtype="bfloat16", **options, **arguments
    ).create_engine_config()
    config.device_config.device, loaded = torch.device("cpu"), set()

    def load_weights(loader, model, model_config):
        loaded.update(model.load_weights(loader.get_all_weights(model_config, model)))

    loading.install()
    with (
        set_current_vllm_config(config),
        patch.object(loading, "engine_for", return_value=None),
        patch.object(loading.DenseLoader, "load_weights", load_weights),
        patch.object(base_loader, "process_weights_after_loading"),
    ):
        join_a_world_of_one(folder)
        return get_model(vllm_config=config), loaded


def describe(model, loaded):
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.model_executor.layers.linear import LinearBase

    def describe_layer(name, module):
        own = {key: values for key, values in module.named_parameters() if values.numel()}
        return {
            "method": type(module.quant_method).__name__,
            "bytes": sum(values.nbytes for values in own.values()),
            "unloaded": [key for key in own if f"{name}.{key}" not in loaded],
        }

    return {
        "recipe": model.hybrid_moe.experts.pack.origin.recipe,
        **{
            key: {n: describe_layer(n, m) for n, m in model.named_modules() if isinstance(m, kind)}
            for key, kind in (("dense", LinearBase), ("experts", RoutedExperts))
        },
    }


def main(cases, path):
    pretend()
    report = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, arguments in cases.items():
            try:
                report[name] = describe(*load(arguments, folder))
            except Exception:
                report[name] = {"error": traceback.format_exc()}
    path.write_text(json.dumps(report))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), Path(sys.argv[2]))
