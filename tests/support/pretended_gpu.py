"""Starts vLLM's CUDA worker for a GPU that is not there. `reports` runs it in a process of its own.

vLLM's configuration, worker, runner, choice of methods and kernels, and loaders are the real ones.
The weights land in RAM and are not repacked for their kernels, and no model is run.
"""

import json
import os
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock, patch

import torch

from support.servers import user_environment

CAPABILITY = (8, 9)
NATIVE_MODULES = ("_C_stable_libtorch", "_moe_C_stable_libtorch", "vllm_flash_attn._vllm_fa2_C")


def reports(cases, folder):
    """`cases` has EngineArgs by name, each with an optional `environment` and `warms_up`."""
    command = [sys.executable, "-Pm", __name__, json.dumps(cases), folder / "report.json"]
    path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    done = subprocess.run(
        command, env=user_environment(PYTHONPATH=path), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "report.json").read_text())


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
        device_count = classmethod(lambda cls: 2)
        is_cumem_allocator_available = classmethod(lambda cls: True)
        is_pin_memory_available = classmethod(lambda cls: False)

    vllm.platforms._current_platform = Platform()

    from vllm.utils import torch_utils

    torch_utils._aux_stream = MagicMock()


def join_a_world_of_one(folder):
    from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment

    init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
    ensure_model_parallel_initialized(1, 1)


def configure(arguments):
    from vllm.engine.arg_utils import EngineArgs

    defaults = {
        "moe_backend": "hybrid",
        "additional_config": {"hybrid_moe": {"pool": "local", "threads": 1}},
        "dtype": "bfloat16",
        "skip_tokenizer_init": True,
        "max_model_len": 64,
        "enforce_eager": True,
    }
    return EngineArgs(**defaults | arguments).create_engine_config()


def start_worker(config, folder):
    """As far as the loaded model. Returns the worker, and the names of the weights loaded."""
    import vllm.v1.worker.cpu.shm  # noqa: F401  (gives torch's stream calls CPU forms)
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import base_loader
    from vllm.v1.worker.cpu.buffer_utils import UvaBuffer
    from vllm.v1.worker.gpu import buffer_utils, model_runner
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    from vllm_hybrid_moe.moe.gpu.emulated import EmulatedDevice
    from vllm_hybrid_moe.plugin import configuration, executor, loading

    executor.before_start(config)
    wrapper, loaded = WorkerWrapperBase(), set()
    place = {"local_rank": 0, "rank": 0, "distributed_init_method": ""}
    with patch("vllm.v1.worker.gpu_worker.HAS_TRITON", True):
        wrapper.init_worker([{"vllm_config": config, **place}])
    worker = wrapper.worker
    worker.device = config.device_config.device = torch.device("cpu")

    def load_weights(loader, model, model_config):
        loaded.update(model.load_weights(loader.get_all_weights(model_config, model)))

    with (
        set_current_vllm_config(config),
        patch.object(configuration, "CudaDevice", EmulatedDevice),
        patch.object(loading.HybridLoader, "load_weights", load_weights),
        patch.object(base_loader, "process_weights_after_loading"),
        patch.object(buffer_utils, "is_uva_available", return_value=True),
        patch.object(buffer_utils, "UvaBuffer", UvaBuffer),
        patch.object(model_runner, "new_d2h_stream", create=True),
        patch.object(model_runner, "DeviceMemoryProfiler", MagicMock()),
        patch.object(model_runner, "format_gib"),
        patch.object(model_runner, "Sampler"),
        patch.object(worker, "_scoped_allocator_max_split", MagicMock()),
    ):
        join_a_world_of_one(folder)
        worker.model_runner = worker._make_model_runner()
        worker.load_model()
    return worker, loaded


def warm_up(worker):
    """The flags that a layer would see in each kind of run, with vLLM's own runs left out."""
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner
    from vllm.v1.worker.gpu_worker import Worker

    runner, seen = worker.model_runner, {}
    served = runner.model.hybrid_moe
    batch = SimpleNamespace(num_tokens=3, num_tokens_after_padding=4, has_prefill=False)

    def note(name):
        seen[name] = served.flags[:4].tolist()

    def profile(worker):
        note("profile")
        worker.peak_activation_memory = 0
        return 2**34

    def size_and_capture(worker):
        runner._dummy_run(4)
        runner.prepare_inputs(None)
        note("sizing step")

    with (
        patch.object(Worker, "determine_available_memory", profile),
        patch.object(Worker, "compile_or_warm_up_model", size_and_capture),
        patch.object(GPUModelRunner, "prepare_inputs", return_value=batch),
        patch.object(GPUModelRunner, "_dummy_run", lambda *_: note("dummy run")),
    ):
        taken = 2**34 - worker.determine_available_memory()
        worker.compile_or_warm_up_model()
        note("after warm-up")
        runner.prepare_inputs(None)
        note("step")
        runner._dummy_run(4)
    cache = served.experts.workspace.cache
    return {
        "classes": [[base.__name__ for base in type(part).__mro__] for part in (worker, runner)],
        "flags": seen,
        "bytes": {"taken": taken, "cached": cache.nbytes, "bases": cache.pack_bytes},
    }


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
                warms_up = arguments.pop("warms_up", False)
                with patch.dict(os.environ, arguments.pop("environment", {})):
                    config = configure(arguments)
                worker, loaded = start_worker(config, folder)
                report[name] = warm_up(worker) if warms_up else describe(worker.get_model(), loaded)
            except Exception:
                report[name] = {"error": traceback.format_exc()}
    path.write_text(json.dumps(report))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), Path(sys.argv[2]))
