"""The importance matrix of the paper's recipe, as llama.cpp defines it."""

from collections.abc import Callable
from functools import lru_cache, partial
from threading import Lock

import torch

from vllm_hybrid_moe.calibrate.statistics import LayerRecord
from vllm_hybrid_moe.calibrate.work import WorkFolder
from vllm_hybrid_moe.formats.expert import Expert, Importance, activate
from vllm_hybrid_moe.layout import ActivationSpec

# Of an expert that calibration did not reach, what this many tokens of the others would do in it.
STAND_IN_TOKENS = 256


def importance_from(
    work: WorkFolder, tokens: int, activation_spec: ActivationSpec
) -> Callable[[int, int, Expert], Importance | None]:
    """What `convert` takes, from the first `tokens` of the record."""
    record_of, loading = lru_cache(1)(partial(LayerRecord, work, tokens=tokens)), Lock()

    def importance(layer: int, index: int, expert: Expert) -> Importance | None:
        # A prediction layer is not run in calibration.
        if not work.has(f"inputs-{layer}"):
            return None
        with loading:
            record = record_of(layer)
        x, gates, _ = record.routed_to(index)
        if not len(x):
            x, gates = record.x[:STAND_IN_TOKENS], torch.ones(1)
        x = x.float() * gates[:, None] if activation_spec.gate_on_input else x.float()
        neurons = activate(*expert.project(x), activation_spec)
        return Importance(x.square().mean(0), neurons.square().mean(0))

    return importance
