"""Loading the extension, and choosing its instruction set. cpu_ext/python/ lists what it has."""

import os
from importlib import import_module
from typing import Any

from vllm_hybrid_moe.errors import HybridMoEError

try:
    cpu_ext = import_module("vllm_hybrid_moe.native.cpu_ext")
except ImportError as error:
    raise HybridMoEError(
        f"The CPU extension cannot be loaded ({error}). Reinstall vllm-hybrid-moe, or in a "
        "checkout use `./run`."
    ) from None

# The kernels that this CPU can run, by name, fastest first.
instruction_sets = cpu_ext.instruction_sets


def instruction_set() -> str:
    """The fastest, unless HYBRID_MOE_ISA names another."""
    usable = instruction_sets()
    chosen = os.environ.get("HYBRID_MOE_ISA", "").lower() or next(iter(usable))
    if chosen not in usable:
        raise HybridMoEError(
            f"HYBRID_MOE_ISA is {chosen!r}, but this CPU runs only {', '.join(usable)}. "
            "Name one of those, or unset it."
        )
    return chosen


def kernels() -> Any:
    return instruction_sets()[instruction_set()]
