import numpy as np
import pytest
import torch

from support.layers import generator
from vllm_hybrid_moe.routing.counts import count_couples
from vllm_hybrid_moe.routing.plan import Rule, make_plan
from vllm_hybrid_moe.routing.tiers import cut_table, make_tiers


def widths(rows, experts, gates, blocks=4):
    flags = torch.zeros(len(experts), dtype=torch.uint8)
    return make_plan(experts, gates, flags, Rule(tiers=cut_table(rows)), blocks).blocks


def test_the_papers_three_tiers_for_top_2():
    counts = np.zeros((4, 4), int)
    counts[0, 1], counts[1, 0], counts[2, 0], counts[3, 2], counts[1, 2] = 25, 35, 30, 6, 4
    weaker_dominates = np.zeros((4, 4), bool)
    weaker_dominates[[0, 0, 3], [1, 2, 2]] = True
    rows = make_tiers(counts, weaker_dominates)
    assert rows == ("HHwW", "HHCW", "WCHC", "WWcH")

    # Hot; Warm with either dominant; Cold with either dominant; never seen.
    experts = torch.tensor([[0, 1], [2, 0], [0, 2], [2, 3], [3, 2], [1, 3]])
    gates = torch.tensor([[0.6, 0.4]]).expand(6, 2)
    expected = [[4, 4], [4, 2], [2, 4], [4, 0], [0, 4], [4, 2]]
    assert widths(rows, experts, gates).tolist() == expected
    assert widths(rows, experts.flip(1), gates.flip(1)).flip(1).tolist() == expected


@pytest.mark.parametrize(("top_k", "saved"), [(1, 0), (2, 0.125), (5, 0.1), (8, 0.125)])
def test_any_top_k_saves_what_the_papers_equation_gives(top_k, saved):
    logits = torch.randn(4000, 24, generator=generator(top_k)) + torch.linspace(0, 1.5, 24)
    gates, experts = logits.softmax(-1).topk(top_k)
    rows = make_tiers(count_couples(experts, gates, 24), np.zeros((24, 24), bool))
    blocks = widths(rows, experts, gates)
    assert 1 - blocks.float().mean() / 4 == pytest.approx(saved, abs=0.006)
    assert (blocks[:, : (top_k + 1) // 2] == 4).all()


def test_half_of_an_odd_width_rounds_up():
    experts, gates = torch.tensor([[0, 1]]), torch.tensor([[0.6, 0.4]])
    halves = [widths(("HW", "WH"), experts, gates, blocks)[0, 1] for blocks in (1, 11)]
    assert halves == [1, 6]
