import runpy
from pathlib import Path

import pytest
import torch

from support.layers import generator, random_input
from vllm_hybrid_moe.calibrate.ablation import Ablation, ablate
from vllm_hybrid_moe.calibrate.modulators import block_factors
from vllm_hybrid_moe.config import Settings
from vllm_hybrid_moe.moe.experts import open_experts
from vllm_hybrid_moe.moe.reference import reference
from vllm_hybrid_moe.pack.layer import LayerShape
from vllm_hybrid_moe.routing.plan import Plan


def test_losses_are_those_of_masking_one_pair_in_the_reference(prepared):
    experts = open_experts(prepared, Settings(pool="local", threads=1))
    x, (gates, chosen) = random_input(20, 128), torch.rand(20, 8, generator=generator(0)).topk(4)
    found = ablate(experts, 1, x, chosen.int(), gates)[1]

    def output(critical, blocks):
        plan = Plan.unpriced(
            chosen, gates, torch.ones(20, 4, dtype=torch.bool), torch.full((20, 4), 2)
        )
        plan.critical[:, 2], plan.blocks[:, 2] = critical, blocks
        return reference(x, plan, experts.pack.layers[1])

    whole, coarse, narrow = (
        float((output(True, 2) - output(False, blocks)).square().sum()) for blocks in (0, 2, 1)
    )
    measured = [float(losses[:, 2].sum()) for losses in found[2:]]
    assert measured == pytest.approx([whole, coarse, narrow - coarse], rel=0.03)


def test_sorted_neurons_change_nothing_at_full_width_and_lose_less_at_half(
    tiny, monkeypatch, capsys
):
    words = tiny.folder, "--calibration", tiny.calibration, "--text", tiny.fresh, "--windows", 1
    monkeypatch.setattr("sys.argv", ["", *map(str, words)])
    runpy.run_path(Path(__file__).parents[2] / "benchmarks/neuron_order.py", run_name="__main__")
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[1:]]
    kl = {(order, weak): float(value) for order, _, weak, value, _ in rows}
    assert float(rows[0][-1]) < 1e-3 and kl["prepare", "100%"] < 1e-7
    assert kl["prepare", "50%"] < 0.7 * min(kl["random", "50%"], kl["checkpoint", "50%"])


def made_up(loudness, tokens=3000):
    """Top-2 of four experts, whose outputs have these sizes."""
    experts = torch.rand(tokens, 4, generator=generator(1)).argsort()[:, :2]
    shares = torch.tensor([0.6, 0.4]).expand(tokens, 2)
    losses = (shares * torch.tensor(loudness)[experts]).square()
    return Ablation(experts, shares, losses, losses / 10, losses / 4)


def test_a_loud_expert_dominates_even_with_the_weaker_gate():
    dominates = made_up([1, 1, 1.2, 3]).weaker_dominates(4)
    assert dominates[:3, 3].all() and dominates.sum() == 3


def test_a_couple_that_was_not_masked_is_judged_by_its_experts():
    ablation = made_up([1, 1, 1.2, 3])
    others = ablation.experts.sum(1) != 3
    dominates = Ablation(*(part[others] for part in ablation)).weaker_dominates(4)
    assert dominates[0, 3] and not (dominates[3, 0] or dominates[1, 2])


def test_an_expert_weighs_more_if_louder_and_less_if_dearer():
    shape = LayerShape.uniform(5, 128, 256, (2, 1))
    shape.bits[1, :, 1] = 3
    first, dear, _, loud, unseen = made_up([1, 1, 1, 2]).precision_worth(shape).weights
    assert (dear / first, loud / first, unseen) == pytest.approx((3**-0.5, 2, 1), rel=0.02)


def test_a_pack_with_no_residual_can_still_be_narrowed():
    shape, ablation = LayerShape.uniform(4, 128, 512, (4, 0)), made_up([1, 1, 1, 2])
    ablation.without_residual.zero_()
    worths = ablation.precision_worth(shape), ablation.width_worth(shape)
    factors = block_factors(*worths, torch.tensor([8.0, 4, 2, 1]))
    assert factors[0] == 0 and factors[3] == pytest.approx(2 * factors[1], rel=1e-3) != 0
