"""Each token's phase and place, which vLLM does not pass to a layer."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_hybrid_moe.layout import TokenFlag


def allocate_flags(tokens: int, device: torch.device) -> Tensor:
    return torch.full((tokens,), TokenFlag.DECODE.value, dtype=torch.uint8, device=device)


def fill_flags(flags: Tensor, batch: Any, prompt_lengths: Tensor) -> None:
    """From vLLM's InputBatch, in place and with no wait for the device."""
    tokens = batch.num_tokens
    if batch.has_prefill:
        rows = torch.arange(tokens, dtype=torch.int32, device=flags.device)
        ends = batch.query_start_loc[1 : batch.num_reqs]
        requests = batch.idx_mapping[torch.searchsorted(ends, rows, right=True)]
        positions = batch.positions[:tokens]
        # By position, since a preempted request prefills its own output again.
        is_decode = positions >= prompt_lengths[requests]
        phases = torch.where(is_decode, TokenFlag.DECODE.value, 0)
        flags[:tokens] = torch.where(positions == 0, TokenFlag.FIRST.value, phases)
    else:
        flags[:tokens].fill_(TokenFlag.DECODE.value)
    if batch.num_tokens_after_padding > tokens:
        flags[tokens : batch.num_tokens_after_padding].fill_(TokenFlag.PADDING.value)


def decoding_end(batch: Any, prompt_lengths: np.ndarray) -> int:
    """No token from this one on gets the flag DECODE. vLLM puts decoding requests first."""
    lengths = batch.seq_lens_cpu_upper_bound[: batch.num_reqs].numpy()
    decoding = np.flatnonzero(lengths > prompt_lengths[batch.idx_mapping_np])
    return int(batch.query_start_loc_np[decoding[-1] + 1]) if len(decoding) else 0
