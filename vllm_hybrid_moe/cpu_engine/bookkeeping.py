"""The ops of `vllm._cpu_ops` that lay out a step. Each is named as there, with `_cpu` added.

`slots` maps a request's place in the batch to its row in the runner's state.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor


def _spans(slots: Tensor, query_starts: Tensor) -> Iterator[tuple[int, int, int]]:
    starts = query_starts.tolist()
    return zip(slots.tolist(), starts, starts[1:], strict=False)


def gather_block_table(
    table: Tensor, output: Tensor, slots: Tensor, block_counts: Tensor, padded_requests: int
) -> None:
    source, target, counts = table.numpy(), output.numpy(), block_counts.numpy()
    for row, slot in enumerate(slots.tolist()):
        target[row, : counts[slot]] = source[slot, : counts[slot]]


def compute_slot_mapping(*_: object) -> None:
    """The attention kernel finds each token's place from the block table."""


def prepare_prefill_inputs(*_: object) -> None:
    """The runner copies every input token from the request's history."""


def prepare_pos_seq_lens(
    slots: Tensor, query_starts: Tensor, computed: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    past, all_positions, all_lengths = computed.numpy(), positions.numpy(), lengths.numpy()
    for row, (slot, start, end) in enumerate(_spans(slots, query_starts)):
        all_lengths[row] = length = past[slot] + end - start
        all_positions[start:end] = np.arange(past[slot], length)


def prepare_mrope_positions(
    positions: Tensor,
    prefill_positions: Tensor,
    prefill_delta: Tensor,
    slots: Tensor,
    query_starts: Tensor,
    prefill_lengths: Tensor,
    computed: Tensor,
) -> None:
    axes = len(positions)
    for slot, start, end in _spans(slots, query_starts):
        past = int(computed[slot])
        if past < prefill_lengths[slot]:
            own = prefill_positions.view(-1, axes, prefill_positions.shape[-1])[slot]
            positions[:, start:end] = own[:, past : past + end - start]
        else:
            positions[:, start:end] = torch.arange(end - start) + past + prefill_delta[slot]


def combine_sampled_and_draft_tokens(
    input_ids: Tensor, slots: Tensor, last_sampled: Tensor, query_starts: Tensor, *_: object
) -> Tensor:
    """Only finds the rows that need logits: see `prepare_prefill_inputs`."""
    return torch.from_numpy(query_starts.numpy()[1:].astype(np.int64) - 1)


def get_prompt_logprobs_token_ids(
    tokens: int, query_starts: Tensor, slots: Tensor, computed: Tensor, history: Tensor
) -> Tensor:
    targets = torch.zeros(tokens, dtype=torch.int64)
    for slot, start, end in _spans(slots, query_starts):
        following = history[slot, int(computed[slot]) + 1 :][: end - start]
        targets[start : start + len(following)] = following
    return targets


def post_update(
    slots: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    output_counts: None,
    sampled: Tensor,
    sampled_counts: Tensor,
    rejected_counts: Tensor,
    query_starts: Tensor | None,
    history: Tensor,
    lengths: Tensor,
) -> None:
    all_tokens, all_lengths, past = history.numpy(), lengths.numpy(), computed.numpy()
    starts = None if query_starts is None else query_starts.tolist()
    results = (part.tolist() for part in (slots, sampled, sampled_counts, rejected_counts))
    for row, (slot, tokens, count, rejected) in enumerate(zip(*results, strict=True)):
        if slot < 0:
            continue
        room = all_tokens[slot, all_lengths[slot] :][:count]
        room[:] = tokens[: len(room)]
        all_lengths[slot] += len(room)
        past[slot] += (starts[row + 1] - starts[row] if starts else 0) - rejected
