"""The ops that vLLM's CPU sampler lacks on the CUDA wheel. Logits are fp32 [rows, vocabulary]."""

import numpy as np
import torch
from torch import Tensor


def _weights(logits: np.ndarray) -> np.ndarray:
    return np.exp(logits - logits.max())


def sample(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    *_: object,
) -> Tensor:
    """A draw depends on the seed and the position alone, and not on the rest of the batch."""
    all_temperatures, all_seeds = temperature.numpy(), seeds.numpy().view(np.uint64)
    tokens = []
    slots = expanded_idx_mapping.tolist()
    for row, slot, position in zip(logits.numpy(), slots, positions.tolist(), strict=True):
        if all_temperatures[slot] == 0:
            tokens.append(row.argmax())
            continue
        scaled = row / all_temperatures[slot] if apply_temperature else row
        totals = _weights(scaled).cumsum(dtype=np.float64)
        # In (0, 1], so that the first total to reach it belongs to a token of some weight.
        share = 1 - np.random.default_rng([all_seeds[slot], position]).random()
        tokens.append(totals.searchsorted(share * totals[-1]))
    return torch.from_numpy(np.array(tokens, np.int64))


def apply_top_k_top_p(logits: Tensor, k: Tensor | None, p: Tensor | None, **_: object) -> Tensor:
    """In place. Sorting values without their indices is ten times as fast as torch's sort."""
    if k is None and p is None:
        return logits
    rows, vocabulary = logits.shape
    counts = [vocabulary] * rows if k is None else k.tolist()
    shares = [1.0] * rows if p is None else p.tolist()
    for row, count, share in zip(logits.numpy(), counts, shares, strict=True):
        if count >= vocabulary and share >= 1:
            continue
        best = np.sort(np.partition(row, -count)[-count:] if count < vocabulary else row)[::-1]
        if share < 1:
            totals = _weights(best).cumsum(dtype=np.float64)
            best = best[: totals.searchsorted(share * totals[-1]) + 1]
        np.putmask(row, row < best[-1], -np.inf)
    return logits


def apply_logit_bias(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    positions: Tensor,
    num_allowed_token_ids: Tensor,
    allowed_token_ids: Tensor,
    num_logit_bias: Tensor,
    logit_bias_token_ids: Tensor,
    logit_bias: Tensor,
    min_lens: Tensor,
    num_stop_token_ids: Tensor,
    restore_when_all_masked: Tensor,
    stop_token_ids: Tensor,
    *_: object,
) -> None:
    slots = expanded_idx_mapping.tolist()
    for row, slot, position in zip(logits.numpy(), slots, positions.tolist(), strict=True):
        if len(allowed := allowed_token_ids[slot, : num_allowed_token_ids[slot]].numpy()):
            kept = row[allowed]
            row[:] = -np.inf
            row[allowed] = kept
        count = num_logit_bias[slot]
        row[logit_bias_token_ids[slot, :count].numpy()] += logit_bias[slot, :count].numpy()
        if position + 1 < min_lens[slot]:
            stops = stop_token_ids[slot, : num_stop_token_ids[slot]].numpy()
            kept = row[stops]
            row[stops] = -np.inf
            # A grammar that has ended leaves nothing else to sample.
            if restore_when_all_masked[slot] and row.max() == -np.inf:
                row[stops] = kept


def apply_grammar(logits: Tensor, bitmasks: np.ndarray) -> None:
    allowed = np.unpackbits(bitmasks.view(np.uint8), 1, logits.shape[1], bitorder="little")
    np.copyto(logits.numpy(), -np.inf, where=allowed == 0)
