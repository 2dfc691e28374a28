"""Each token's phase, place and level, which vLLM does not pass to a layer."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_hybrid_moe.layout import LEVELS, TokenFlag


def allocate_flags(tokens: int, device: torch.device) -> Tensor:
    return torch.full((tokens,), TokenFlag.DECODE.value, dtype=torch.uint8, device=device)


class Levels:
    """The flag of each request's level, by its slot."""

    def __init__(self, slots: int, device: torch.device) -> None:
        self.on_host = np.zeros(slots, np.uint8)
        self.on_device = torch.zeros(slots, dtype=torch.uint8, device=device)

    def set(self, slot: int, level: str) -> None:
        if self.on_host[slot] != LEVELS[level]:
            self.on_host[slot] = LEVELS[level]
            self.on_device[slot].fill_(LEVELS[level])


def fill_flags(flags: Tensor, batch: Any, prompt_lengths: Tensor, levels: Levels) -> None:
    """From vLLM's InputBatch, in place and with no wait for the device."""
    tokens = batch.num_tokens
    level, *others = set(levels.on_host[batch.idx_mapping_np].tolist())
    if batch.has_prefill or others:
        rows = torch.arange(tokens, dtype=torch.int32, device=flags.device)
        ends = batch.query_start_loc[1 : batch.num_reqs]
        requests = batch.idx_mapping[torch.searchsorted(ends, rows, right=True)]
        positions = batch.positions[:tokens]
        # By position, since a preempted request prefills its own output again.
        is_decode = positions >= prompt_lengths[requests]
        phases = torch.where(is_decode, TokenFlag.DECODE.value, 0)
        phases = torch.where(positions == 0, TokenFlag.FIRST.value, phases)
        flags[:tokens] = phases | levels.on_device[requests]
    else:
        flags[:tokens].fill_(TokenFlag.DECODE.value | level)
    if batch.num_tokens_after_padding > tokens:
        flags[tokens : batch.num_tokens_after_padding].fill_(TokenFlag.PADDING.value)


def decoding_end(batch: Any, prompt_lengths: np.ndarray) -> int:
    """No token from this one on gets the flag DECODE. vLLM puts decoding requests first."""
    lengths = batch.seq_lens_cpu_upper_bound[: batch.num_reqs].numpy()
    decoding = np.flatnonzero(lengths > prompt_lengths[batch.idx_mapping_np])
    return int(batch.query_start_loc_np[decoding[-1] + 1]) if len(decoding) else 0
