"""vLLM's CUDA platform for an sm_89 GPU, with no driver and none of vLLM's compiled code."""

import os
import sys
from types import ModuleType
from unittest.mock import MagicMock

import torch

CAPABILITY = (8, 9)
NATIVE_MODULES = ("_C_stable_libtorch", "_moe_C_stable_libtorch", "vllm_flash_attn._vllm_fa2_C")


def pretend():
    """Before anything else imports vLLM."""
    os.environ |= {"VLLM_PP_TRANSPORT": "nccl", "VLLM_NO_USAGE_STATS": "1"}
    for name in NATIVE_MODULES:
        sys.modules[f"vllm.{name}"] = ModuleType(name)
    ops = torch.ops._C
    ops.cutlass_scaled_mm_supports_fp8 = lambda capability: True
    ops.cutlass_scaled_mm_supports_block_fp8 = lambda capability: False
    ops.cutlass_group_gemm_supported = ops.cutlass_scaled_mm_supports_fp4 = lambda capability: False
    ops.static_scaled_fp8_quant = lambda *_: None
    for name in ("silu_and_mul", "swigluoai_and_mul", "silu_and_mul_with_clamp"):
        setattr(ops, name, MagicMock())
    gpu = MagicMock(total_memory=24 * 2**30, multi_processor_count=128, is_integrated=False)
    gpu.name, (gpu.major, gpu.minor) = "pretended", CAPABILITY
    torch.cuda.get_device_properties = lambda *_, **__: gpu
    torch.cuda.current_device = lambda: "meta"
    torch.cuda.graph_pool_handle = MagicMock()
    torch.accelerator.set_device_index = lambda _: None
    torch.accelerator.current_device_index, torch.accelerator.device_count = lambda: 0, lambda: 2

    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import Platform

    class Pretended(NonNvmlCudaPlatform):
        dist_backend = "gloo"
        get_device_communicator_cls = Platform.get_device_communicator_cls
        set_device = classmethod(lambda cls, device: None)
        device_count = classmethod(lambda cls: 2)
        is_cumem_allocator_available = classmethod(lambda cls: True)
        is_pin_memory_available = classmethod(lambda cls: False)

    vllm.platforms._current_platform = Pretended()

    import vllm.v1.worker.cpu.shm  # gives torch's stream calls CPU forms
    from vllm.triton_utils import triton
    from vllm.utils import system_utils, torch_utils
    from vllm.v1.worker import utils
    from vllm.v1.worker.cpu.buffer_utils import UvaBuffer
    from vllm.v1.worker.gpu import buffer_utils, model_runner

    triton.next_power_of_2 = lambda n: 1 << (n - 1).bit_length()
    # Workers must be forked, to inherit all this.
    system_utils.cuda_is_in_bad_fork = lambda: False
    utils._zero_kv_blocks_kernel = MagicMock()
    torch_utils._aux_stream = MagicMock()
    buffer_utils.is_uva_available, buffer_utils.UvaBuffer = lambda: True, UvaBuffer
    model_runner.new_d2h_stream = model_runner.Sampler = MagicMock()
    # Only now, or vLLM would register a form of it for tracing.
    ops.gptq_marlin_repack = lambda codes, k, n, bits: codes.new_empty(k // 16, n * bits // 2)
