"""What is read from config.json, and from tensor names as their publishers write them."""

import pytest
import torch

from support.families import CONFIGS, expert_modules, weights_of
from vllm_hybrid_moe.checkpoint.places import Finder
from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.checkpoint.stated_family import stated_family
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.layout import Activation, ActivationSpec

SMALL = {"hidden_size": 6, "intermediate_size": 4, "num_experts": 2, "num_experts_per_tok": 1}
SMALL["num_hidden_layers"] = 4


@pytest.mark.parametrize("name", CONFIGS)
def test_the_shape_and_the_weights_are_those_that_transformers_builds(family, name):
    tiny = family(name)
    checkpoint, modules = Checkpoint(tiny.folder), expert_modules(tiny.source)
    assert checkpoint.layers == list(modules)
    for part, weight in weights_of(modules[1], 5).items():
        assert torch.equal(getattr(checkpoint.expert(1, 5), part), weight)


def test_the_mathematics_that_published_configurations_leave_to_the_code():
    def of(**config):
        nested = "text_config", "llm_config"
        return stated_family(
            config | {part: SMALL | config[part] for part in nested if part in config} | SMALL
        ).activation_spec

    shifted = ActivationSpec(limit=7, alpha=1.702, beta=1)
    assert of(model_type="gpt_oss", hidden_act="silu") == shifted._replace(biased=True)
    assert of(model_type="minimax_m3_vl", text_config={"hidden_act": "swigluoai"}) == shifted
    assert of(model_type="kimi_k25", text_config={"model_type": "kimi_k2"}) == ActivationSpec()
    omni = of(model_type="other", llm_config={"model_type": "nemotron_h"})
    assert omni == ActivationSpec(Activation.RELU2, gated=False)


def apart(prefix, gate="gate_proj", up="up_proj", down="down_proj"):
    sizes = {gate: (4, 6), up: (4, 6), down: (6, 4)}
    return {f"{prefix}.{n}.{name}.weight": size for n in (0, 1) for name, size in sizes.items()}


def stacked(prefix, gate_up, down):
    return {f"{prefix}.gate_up_proj": (2, *gate_up), f"{prefix}.down_proj": (2, *down)}


def test_a_drafts_module_may_count_from_zero_without_saying_so():
    names = [f"model.layers.{index}.block_sparse_moe.experts" for index in (0, 4)]
    assert [stated_family(SMALL).layer_index(name, predicts=True) for name in names] == [4, 4]


@pytest.mark.parametrize(
    ("shapes", "layer", "up"),
    [
        (apart("language_model.model.layers.3.mlp.experts"), 3, (None, False, slice(None))),
        (apart("layers.3.ffn.experts", "w1", "w3", "w2"), 3, (None, False, slice(None))),
        (apart("mtp.0.ffn.experts", "w1", "w3", "w2"), 4, (None, False, slice(None))),
        (apart("mtp.layers.0.mlp.experts"), 4, (None, False, slice(None))),
        (apart("model.layers.4.mlp.experts"), 4, (None, False, slice(None))),
        (
            stacked("model.language_model.layers.3.experts", (8, 6), (6, 4)),
            3,
            (1, False, slice(4, 8)),
        ),
        (
            stacked("language_model.model.layers.3.feed_forward.experts", (6, 8), (4, 6)),
            3,
            (1, True, slice(4, 8)),
        ),
        (
            {
                "layers.3.mlp.experts.fc1.weight": (2, 6, 8),
                "layers.3.mlp.experts.fc2.weight": (2, 4, 6),
            },
            3,
            (1, True, slice(4, 8)),
        ),
    ],
)
def test_published_names(shapes, layer, up):
    dense = {"model.layers.3.mlp.shared_experts.up_proj.weight": (4, 6)}
    dense["model.layers.3.mlp.experts.e_score_correction_bias"] = (2,)
    places = Finder(stated_family(SMALL)).places(shapes | dense)
    assert list(places) == [layer]
    assert places[layer][1]["up"][1:] == up
    assert {place.name for expert in places[layer] for place in expert.values()} == set(shapes)


def test_inklings_gate_and_up_take_turns():
    shapes = {"layers.0.experts.w13_weight": (2, 8, 6), "layers.0.experts.w2_weight": (2, 6, 4)}
    expert = Finder(stated_family(SMALL | {"model_type": "inkling_text"})).places(shapes)[0][0]
    assert (expert["gate"].rows, expert["up"].rows) == (slice(0, None, 2), slice(1, None, 2))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("neurons", [3, 6])
def test_a_square_matrix_is_turned_as_the_other_is(neurons, transposed):
    step = -1 if transposed else 1
    shapes = stacked("layers.0.experts", (2 * neurons, 6)[::step], (6, neurons)[::step])
    expert = Finder(stated_family(SMALL | {"intermediate_size": neurons})).places(shapes)[0][0]
    assert {place.transposed for place in expert.values()} == {transposed}


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"hidden_act": "situ"}, {}, "the activation 'situ'"),
        ({"swiglu_limit": [7, 0]}, {}, r"swiglu_limit of \[7, 0\]"),
        ({"num_experts": 0}, {}, "has no experts"),
        ({"num_experts": [2, 4]}, {}, r"one whole number as .*num_experts.*\[2, 4\]"),
        ({"num_experts_per_tok": 3}, {}, "3 experts a token out of 2"),
        ({"intermediate_size": 5}, {}, r"shape \(4, 6\), where config.json implies \(5, 6\)"),
        ({"model_type": "gpt_oss"}, {}, "lacks the gate_bias weights of expert 0 in layer 0"),
        ({"model_type": "nemotron_h"}, {}, r"tensor layers\.0\.experts\.0\.gate_proj"),
        ({}, {"layers.0.experts.1.up_proj.bias": (4,)}, r"tensor .*up_proj\.bias"),
        ({}, {"layers.0.experts.post_norm.weight": (6,)}, "tensor .*post_norm"),
        ({}, {"layers.0.experts.2.up_proj.weight": (4, 6)}, r"tensor .*experts\.2\."),
        ({}, apart("vision.layers.0.experts"), r"tensor vision\.layers"),
    ],
)
def test_anything_else_is_refused_by_name(config, tensors, message):
    with pytest.raises(HybridMoEError, match=message):
        odd = stated_family(SMALL | config)
        Finder(odd).places(apart("layers.0.experts") | tensors)
