"""The routing that the simulator replays: recorded from the model, or drawn at random."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from vllm_hybrid_moe.capacity.model import Model
from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.config import Settings
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.moe.experts import open_experts

# Drawn layers are all alike, so a few stand for the rest.
DRAWN_LAYERS, DRAWN_TOKENS = 8, 4096
RECORDED_TOKENS = 1024
# No tokenizer needs more for a token.
_CHARACTERS = 32


class Trace(NamedTuple):
    """Both are [tokens, layers, top_k], and the tokens are one text's, in order."""

    experts: np.ndarray
    gates: np.ndarray

    @classmethod
    def drawn(cls, model: Model) -> "Trace":
        """Every expert is as likely as any other, which is the worst case for a cache."""
        random, family = np.random.default_rng(0), model.family
        size = DRAWN_TOKENS, min(DRAWN_LAYERS, len(model.layers)), family.experts
        order = random.random(size, np.float32).argpartition(family.top_k - 1)
        experts = order[..., : family.top_k]
        return cls(experts.astype(np.int32), 1 - random.random(experts.shape, np.float32))

    @classmethod
    def record(
        cls, checkpoint: Checkpoint, settings: Settings, text: str, tokens: int = RECORDED_TOKENS
    ) -> "Trace":
        """Runs the model on this machine's CPUs, and so converts it if need be."""
        from vllm_hybrid_moe.adapters.skeleton import load_skeleton
        from vllm_hybrid_moe.adapters.transformers import split_layers
        from vllm_hybrid_moe.calibrate.model import load_tokenizer

        tokenizer = load_tokenizer(checkpoint)
        if not (ids := tokenizer(text[: tokens * _CHARACTERS]).input_ids[:tokens]):
            raise HybridMoEError("The text to record is empty. Give some of your workload.")
        experts = open_experts(checkpoint, settings)
        split, seen = split_layers(experts, experts.rules), []

        def run(layer: int, x: torch.Tensor, *routing: torch.Tensor) -> torch.Tensor:
            seen.append((routing[0].int(), routing[1].float()))
            return split(layer, x, *routing)

        with experts.pool:
            load_skeleton(checkpoint, run, torch.float32)[0].base_model(torch.tensor([ids]))
        return cls(*(torch.stack(field, 1).numpy() for field in zip(*seen, strict=True)))

    def save(self, path: Path) -> None:
        try:
            save_file(self._asdict(), path)
        except (OSError, SafetensorError) as error:
            raise HybridMoEError(f"Cannot write {path} ({error}). Choose another place.") from None

    @classmethod
    def load(cls, path: Path, model: Model) -> "Trace":
        cure = "Record it with `hybrid-moe plan MODEL --record TEXT --routing FILE`."
        try:
            trace = cls(**load_file(path))
        except (OSError, SafetensorError, TypeError) as error:
            raise HybridMoEError(f"Cannot read routing from {path} ({error}). {cure}") from None
        (experts, gates), family = trace, model.family
        if not (
            experts.shape == gates.shape
            and experts.shape[1:] == (len(model.layers), family.top_k)
            and experts.size
            and (experts.dtype, gates.dtype) == (np.int32, np.float32)
            and 0 <= experts.min() <= experts.max() < family.experts
        ):
            raise HybridMoEError(f"The routing in {path} is not that of {family.name}. {cure}")
        return trace
