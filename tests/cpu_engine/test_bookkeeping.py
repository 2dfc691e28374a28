"""The corners of laying out a step that the engine tests do not reach."""

import torch

from vllm_hybrid_moe.cpu_engine import bookkeeping


def test_multimodal_positions_come_from_the_prompt_and_then_run_on():
    positions, prompts = torch.zeros(3, 4, dtype=torch.int64), torch.arange(60).view(6, 10).int()
    deltas, slots, starts = torch.tensor([-2, 0]), torch.tensor([0, 1]), torch.tensor([0, 1, 3])
    prefill_lengths, computed = torch.tensor([5, 9]), torch.tensor([7, 4])
    bookkeeping.prepare_mrope_positions(
        positions, prompts, deltas, slots, starts, prefill_lengths, computed
    )
    assert positions.tolist() == [[5, 34, 35, 0], [5, 44, 45, 0], [5, 54, 55, 0]]


def test_a_full_history_and_a_freed_slot_are_left_alone():
    history, lengths = torch.ones(2, 4, dtype=torch.int32), torch.tensor([2, 3])
    computed, sampled = torch.tensor([1, 2]), torch.tensor([[7, 8], [9, 9]])
    counts, rejected, starts = torch.tensor([2, 2]), torch.tensor([1, 0]), torch.tensor([0, 3, 5])
    bookkeeping.post_update(
        torch.tensor([1, -1]),
        computed,
        None,
        None,
        sampled,
        counts,
        rejected,
        starts,
        history,
        lengths,
    )
    assert history.tolist() == [[1, 1, 1, 1], [1, 1, 1, 7]]
    assert (lengths.tolist(), computed.tolist()) == ([2, 4], [1, 4])
