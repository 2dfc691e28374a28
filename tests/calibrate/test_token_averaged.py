"""The setting `token_averaged`, from a prepared folder to a layer's output."""

from dataclasses import replace

import pytest
import torch

from support.layers import ACTIVATION_ROUNDING, random_input, relative_error
from vllm_hybrid_moe.adapters.transformers import from_pretrained
from vllm_hybrid_moe.config import Settings
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.moe.experts import open_experts
from vllm_hybrid_moe.moe.reference import reference
from vllm_hybrid_moe.moe.rules import with_averaging
from vllm_hybrid_moe.routing.plan import Plan, Rule
from vllm_hybrid_moe.routing.profile import Profile


def set_threshold(folder, theta):
    path = folder / "profile.json"
    profile = Profile.load(path)
    plain = {"beta": dict.fromkeys(profile.beta, 1.0), "omega": 0.0, "precision_weights": {}}
    replace(profile, theta=theta, **plain).save(path)
    return folder


@pytest.fixture
def folder(own_copy):
    return set_threshold(own_copy, 0.24)


@pytest.mark.parametrize(
    ("token_averaged", "critical"),
    [(False, [[1, 0, 0, 0], [1, 1, 1, 0]]), (True, [[1, 0, 0, 0], [1, 0, 0, 0]])],
)
def test_a_layer_judges_each_rank_by_its_mean_share(folder, token_averaged, critical):
    chosen = torch.tensor([[0, 1, 2, 3], [4, 5, 6, 7]], dtype=torch.int32)
    # The means are 0.55, 0.2, 0.15 and 0.1.
    gates = torch.tensor([[0.8, 0.12, 0.05, 0.03], [0.3, 0.28, 0.25, 0.17]])
    x, flags = random_input(2, 128), torch.zeros(2, dtype=torch.uint8)
    experts = open_experts(folder, Settings.parse({"token_averaged": token_averaged, "threads": 1}))
    with experts.pool:
        y = experts.layer(0, None).routed(x, chosen, gates, flags)
    plan = Plan.unpriced(chosen, gates, torch.tensor(critical).bool(), torch.full_like(chosen, 2))
    assert relative_error(y, reference(x, plan, experts.pack.layers[0])) < ACTIVATION_ROUNDING


@pytest.mark.parametrize("token_averaged", [False, True])
def test_only_averaging_makes_an_answer_depend_on_its_batch(folder, token_averaged):
    model = from_pretrained(folder, token_averaged=token_averaged, threads=1)
    tokens = torch.arange(3, 35).view(8, 4)
    together = model(tokens).logits
    apart = torch.cat([model(row[None]).logits for row in tokens])
    assert (relative_error(apart, together) > 0.01) == token_averaged


def test_eval_measures_it(tiny, folder, command):
    words = "eval", folder, "--text", tiny.fresh, "--windows", 1, "--window", 64
    averaged = command(*words, "--set", "token_averaged=true")
    # The first token has all four, and every other the same number.
    assert (averaged["mean_critical"] * 64 - 4) / 63 in (1, 1.5, 2, 2.5, 3)
    assert averaged["mean_critical"] != command(*words)["mean_critical"]


@pytest.mark.parametrize("settings", [{"width": "full"}, {"width": "tiers"}])
def test_it_goes_with_any_width(folder, settings):
    experts = open_experts(folder, Settings(token_averaged=True, threads=1, **settings))
    with experts.pool:
        assert all(rule.token_averaged for rule in experts.rules.values())


def test_it_is_refused_where_it_would_change_nothing(tiny, folder):
    def refused(model, **settings):
        with pytest.raises(HybridMoEError, match="would change nothing, since no threshold"):
            from_pretrained(model, token_averaged=True, **settings)

    refused(tiny.folder)
    refused(folder, critical=2)
    refused(folder, critical="all", width="tiers")
    refused(set_threshold(folder, 0.0))
    with pytest.raises(HybridMoEError, match="has one expert"):
        with_averaging({0: Rule(prefill_threshold=0.5)}, 1, Settings(token_averaged=True))
