"""The ops of `vllm._cpu_ops` that lay out a step. The parameters are vLLM's.

`idx_mapping` maps a request's place in the batch to its slot in the runner's state.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor


def _spans(idx_mapping: Tensor, query_start_loc: Tensor) -> Iterator[tuple[int, int, int]]:
    starts = query_start_loc.tolist()
    return zip(idx_mapping.tolist(), starts, starts[1:], strict=False)


def gather_block_table(
    block_table: Tensor,
    output: Tensor,
    idx_mapping: Tensor,
    num_blocks: Tensor,
    num_reqs_padded: int,
) -> None:
    source, target, counts = block_table.numpy(), output.numpy(), num_blocks.numpy()
    for row, slot in enumerate(idx_mapping.tolist()):
        target[row, : counts[slot]] = source[slot, : counts[slot]]


def compute_slot_mapping(*_: object) -> None:
    """The attention kernel finds each token's place from the block table."""


def prepare_prefill_inputs(*_: object) -> None:
    """The runner copies every input token from the request's history."""


def prepare_pos_seq_lens(
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    num_computed_tokens: Tensor,
    pos: Tensor,
    seq_lens: Tensor,
) -> None:
    past, all_positions, all_lengths = num_computed_tokens.numpy(), pos.numpy(), seq_lens.numpy()
    for row, (slot, start, end) in enumerate(_spans(idx_mapping, query_start_loc)):
        all_lengths[row] = length = past[slot] + end - start
        all_positions[start:end] = np.arange(past[slot], length)


def prepare_mrope_positions(
    positions: Tensor,
    prefill_positions: Tensor,
    prefill_delta: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    prefill_lens: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    axes = len(positions)
    for slot, start, end in _spans(idx_mapping, query_start_loc):
        past = int(num_computed_tokens[slot])
        if past < prefill_lens[slot]:
            own = prefill_positions.view(-1, axes, prefill_positions.shape[-1])[slot]
            positions[:, start:end] = own[:, past : past + end - start]
        else:
            positions[:, start:end] = torch.arange(end - start) + past + prefill_delta[slot]


def rows_with_logits(
    input_ids: Tensor,
    idx_mapping: Tensor,
    last_sampled_tokens: Tensor,
    query_start_loc: Tensor,
    *_: object,
) -> Tensor:
    """No token needs combining: see `prepare_prefill_inputs`."""
    return torch.from_numpy(query_start_loc.numpy()[1:].astype(np.int64) - 1)


def get_prompt_logprobs_token_ids(
    num_tokens: int,
    query_start_loc: Tensor,
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    all_token_ids: Tensor,
) -> Tensor:
    targets = torch.zeros(num_tokens, dtype=torch.int64)
    for slot, start, end in _spans(idx_mapping, query_start_loc):
        following = all_token_ids[slot, int(num_computed_tokens[slot]) + 1 :][: end - start]
        targets[start : start + len(following)] = following
    return targets


def post_update(
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    last_sampled_tokens: Tensor,
    output_bin_counts: None,
    sampled_tokens: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_start_loc: Tensor | None,
    all_token_ids: Tensor,
    total_len: Tensor,
) -> None:
    history, lengths, past = all_token_ids.numpy(), total_len.numpy(), num_computed_tokens.numpy()
    starts = None if query_start_loc is None else query_start_loc.tolist()
    sampled, counts, rejected = sampled_tokens.tolist(), num_sampled.tolist(), num_rejected.tolist()
    for row, slot in enumerate(idx_mapping.tolist()):
        if slot < 0:
            continue
        room = history[slot, lengths[slot] :][: counts[row]]
        room[:] = sampled[row][: len(room)]
        lengths[slot] += len(room)
        past[slot] += (starts[row + 1] - starts[row] if starts else 0) - rejected[row]
