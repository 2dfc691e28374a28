"""vLLM's CUDA platform with no GPU, no driver and none of vLLM's compiled code.

It is enough to build a model, and ruins the process for anything else.
"""

import os
import sys
from contextlib import nullcontext
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import torch

from vllm_hybrid_moe.capacity.hardware import CAPABILITIES, MAX_GPUS

# What torch reports of every card. Its capability may change until a model is built.
card = MagicMock(total_memory=24 * 2**30, multi_processor_count=128, is_integrated=False)


def _hide_compiled_code() -> None:
    found = find_spec("vllm")
    assert found and found.origin
    folder = Path(found.origin).parent
    for library in folder.glob("**/*_C*.so"):
        name = ".".join(library.relative_to(folder.parent).parts).partition(".abi3")[0]
        sys.modules[name] = module_from_spec(ModuleSpec(name, None))


def _pretend_torch() -> None:
    card.name, (card.major, card.minor) = "pretended", CAPABILITIES[0]
    vars(torch.cuda).update(
        get_device_properties=lambda *_, **__: card,
        current_device=lambda: "meta",
        graph_pool_handle=MagicMock(),
    )
    vars(torch.accelerator).update(
        set_device_index=lambda _: None,
        current_device_index=lambda: 0,
        device_count=lambda: MAX_GPUS,
        device_index=nullcontext,
    )
    # Every compiled op is there, and does nothing. vLLM asks some of them which kernels to choose.
    ops = torch.ops._C
    ops.__class__ = type("Ops", (type(ops),), {"__getattr__": lambda _, name: MagicMock()})
    vars(torch.library)["register_fake"] = lambda *_, **__: lambda function: function
    vars(ops).update(
        cutlass_scaled_mm_supports_fp8=lambda capability: capability >= 89,
        cutlass_scaled_mm_supports_block_fp8=lambda capability: capability >= 90,
        cutlass_scaled_mm_supports_fp4=lambda capability: capability >= 100,
        cutlass_group_gemm_supported=lambda capability: False,
    )
    vars(torch.ops.deep_select)["get_alignment_requirement"] = lambda: (1, 1)
    vars(torch.ops._flashkda_C)["get_workspace_size"] = lambda *_: 1


def use_platform(platform: type) -> None:
    """In place of the one that vLLM would detect."""
    import vllm.platforms

    vllm.platforms._current_platform = platform()


def pretend_gpu() -> None:
    """Before anything else imports vLLM."""
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_PP_TRANSPORT": "nccl"}
    _hide_compiled_code()
    _pretend_torch()

    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability, Platform

    answers: dict[str, Any] = {
        "get_device_capability": lambda *_, **__: DeviceCapability(card.major, card.minor),
        "device_count": lambda _: MAX_GPUS,
        "set_device": lambda *_: None,
        "is_cumem_allocator_available": lambda _: True,
        "is_pin_memory_available": lambda _: True,
    }
    members: dict[str, Any] = {name: classmethod(answer) for name, answer in answers.items()}
    members["dist_backend"] = "gloo"
    members["get_device_communicator_cls"] = Platform.get_device_communicator_cls
    use_platform(type("Pretended", (NonNvmlCudaPlatform,), members))

    import vllm.v1.worker.cpu.shm  # noqa: F401 (gives torch's stream calls CPU forms)
