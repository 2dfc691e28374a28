"""The sampler's ops and n-gram drafting, against brute force."""

import numpy as np
import pytest
import torch

from vllm_hybrid_moe.cpu_engine import sampling, speculation


def draw(logits, temperature, seeds, positions):
    slots = torch.arange(len(logits))
    temperatures = torch.full((len(logits),), float(temperature))
    return sampling.sample(logits, slots, temperatures, seeds, positions, True)


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_draws_follow_the_softmax(varied):
    logits, count = torch.tensor([-torch.inf, 2.0, 0.0, -torch.inf, 1.0, 3.0, -torch.inf]), 4000
    same, each = torch.full((count,), 7), torch.arange(count)
    seeds, positions = (each - count // 2, same) if varied == "seed" else (same, each)
    drawn = draw(logits.expand(count, -1), 2, seeds, positions).bincount(minlength=len(logits))
    expected = (logits / 2).softmax(0) * count
    assert ((drawn - expected).abs() <= 4 * expected.sqrt()).all()


def test_a_draw_ignores_its_batch_and_zero_temperature_is_greedy():
    logits, seeds = (
        torch.randn(20, 500, generator=torch.Generator().manual_seed(0)),
        torch.arange(20),
    )
    assert torch.equal(draw(logits, 1, seeds, seeds)[5:], draw(logits[5:], 1, seeds[5:], seeds[5:]))
    assert torch.equal(draw(logits, 0, seeds, seeds), logits.argmax(1))


def test_top_k_then_top_p_keep_the_least_set_that_reaches_p():
    cases = [(k, p) for k in (1, 7, 300) for p in (1e-6, 0.5, 0.95, 1.0)]
    logits = torch.randn(len(cases), 300, generator=torch.Generator().manual_seed(0)) * 2
    top_k, top_p = map(torch.tensor, zip(*cases, strict=True))
    results = sampling.apply_top_k_top_p(logits.clone(), top_k, top_p)
    for row, result, (k, p) in zip(logits, results, cases, strict=True):
        best = row.topk(k)
        shares = best.values.double().softmax(0)
        kept = best.indices[shares.cumsum(0) - shares < p]
        expected = torch.full_like(row, -torch.inf).index_put_((kept,), row[kept])
        assert torch.equal(result, expected)


def test_grammar_masks_bit_by_bit():
    logits = torch.zeros(2, 40)
    sampling.apply_grammar(logits, np.array([[-(2**31) + 2, 1], [0, 128]], np.int32))
    assert logits.isfinite().nonzero().tolist() == [[0, 1], [0, 31], [0, 32], [1, 39]]


@pytest.mark.parametrize(("has_grammar", "left"), [(False, []), (True, [2])])
def test_min_tokens_frees_the_stop_token_only_if_a_grammar_leaves_no_other(has_grammar, left):
    logits, zero, one = torch.tensor([[-torch.inf, -torch.inf, 1.0]]), *torch.tensor([[0], [1]])
    sampling.apply_logit_bias(
        logits,
        expanded_idx_mapping=zero,
        positions=one,
        num_allowed_token_ids=zero,
        allowed_token_ids=zero[None],
        num_logit_bias=zero,
        logit_bias_token_ids=zero[None],
        logit_bias=torch.zeros(1, 1),
        min_lens=one * 9,
        num_stop_token_ids=one,
        restore_when_all_masked=torch.tensor([has_grammar]),
        stop_token_ids=one[None] * 2,
    )
    assert logits[0].isfinite().nonzero().flatten().tolist() == left


def test_drafts_follow_the_longest_and_earliest_match():
    random = np.random.default_rng(0)
    for _ in range(300):
        history = random.integers(3, size=random.integers(1, 25)).tolist()
        shortest, longest = sorted(random.integers(1, 5, size=2).tolist())
        matches = (
            history[start + size :][:3]
            for size in range(longest, shortest - 1, -1)
            for start in range(len(history) - size)
            if history[start : start + size] == history[-size:]
        )
        assert speculation.propose(np.array(history), shortest, longest, 3) == next(matches, [])


def test_drafts_are_accepted_up_to_the_first_miss():
    assert speculation.accept([1, 2, 3, 4, 99], [1, 2, 3]) == [1, 2, 3, 4]
    assert speculation.accept([1, 5, 3, 4], [1, 2, 3]) == [1, 5]
    assert speculation.accept([1, 5], []) == [1]
