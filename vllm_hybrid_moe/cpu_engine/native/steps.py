"""The steps of cpu_ext/engine/steps.h."""

from typing import Any, NoReturn

import torch

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.native.channel import raise_unless_open
from vllm_hybrid_moe.native.library import cpu_ext

engine = cpu_ext.engine
# One of its structs that have `run`.
Op = Any

PANEL: int = engine.PANEL
WIDEST_HEAD: int = engine.WIDEST_HEAD
STORAGE = {getattr(torch, storage.name.lower()): storage for storage in engine.Storage}


def raise_failure(op: Op) -> NoReturn:
    if isinstance(op, engine.Experts):
        raise_unless_open(op.status)
    raise HybridMoEError(
        f"The {op.name} step was given an index out of range. Check the request's token "
        "ids, and that --max-model-len is within the model's positions."
    )
