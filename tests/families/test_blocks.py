"""vLLM's MoE block alone, for the families whose attention needs a GPU."""

from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import version
from unittest.mock import Mock, patch
from uuid import uuid4

import pytest
import torch

from support.families import PRECISE, lacking_one_feature, sqrt_softplus_top_k
from support.layers import relative_error
from vllm_hybrid_moe.config import Settings
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.formats.expert import activate
from vllm_hybrid_moe.moe.experts import open_experts

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="the platform yields to a GPU"),
    pytest.mark.usefixtures("in_process"),
]

MODELS = "vllm.model_executor.models."
QWEN = MODELS + "qwen3_next", "Qwen3NextSparseMoeBlock", "vllm_config"
DEEPSEEK = MODELS + "deepseek_v2", "DeepseekV2MoE", "config parallel_config"
IS_OLDER = version("vllm").startswith("0.35.")
NEMOTRON = (
    MODELS + "nemotron_h" if IS_OLDER else "vllm.models.nemotron_h.common.model",
    "NemotronHMoE",
    "config parallel_config",
)
# The module, the class and its arguments. Each is the one that a GPU runs.
BLOCKS = {
    "qwen3_next": QWEN,
    "qwen3_5_moe_text": QWEN,
    "deepseek_v32": DEEPSEEK,
    "glm_moe_dsa": DEEPSEEK,
    "deepseek_v4": (
        "vllm.models.deepseek_v4.nvidia.model",
        "DeepseekV4MoE",
        "vllm_config num_hash_layers",
    ),
    "minimax_m3_vl_text": (
        "vllm.models.minimax_m3.nvidia.model",
        "MiniMaxM3MoE",
        "config layer_id",
    ),
    "nemotron_h": NEMOTRON,
    "nemotron_h_latent": NEMOTRON,
}
TOKENS = 64
X = torch.randn(TOKENS, 128, generator=torch.Generator().manual_seed(0))
IDS = torch.arange(TOKENS) * 7
# Of the worst token. Both sides route the same input, so only int8 activations differ.
ERROR = 0.03


@contextmanager
def configured(folder, **overrides):
    """As a worker is when it builds a model."""
    from vllm import distributed
    from vllm.config import KernelConfig, ModelConfig, VllmConfig, set_current_vllm_config
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.layers.fused_moe import config as layer_config
    from vllm.model_executor.layers.fused_moe.router import cpu_router
    from vllm.plugins import load_general_plugins

    from vllm_hybrid_moe.plugin.patches import PATCHES
    from vllm_hybrid_moe.plugin.patching import apply

    load_general_plugins()
    apply(PATCHES["worker"])
    config = VllmConfig(kernel_config=KernelConfig(moe_backend="hybrid"))
    # Set late, so that the platform does not refuse its attention.
    config.model_config = ModelConfig(str(folder), dtype="float32", hf_overrides=overrides)
    # vLLM allows ungated experts only where it has kernels for them.
    platform = Mock(wraps=layer_config.current_platform, is_cuda_alike=lambda: True)
    with (
        set_current_vllm_config(config),
        patch.object(layer_config, "current_platform", platform),
        patch.object(cpu_router, "_sqrtsoftplus_bias_topk", sqrt_softplus_top_k),
    ):
        store = folder.with_name(f"store-{uuid4()}")
        distributed.init_distributed_environment(1, 0, f"file://{store}", 0, "gloo")
        distributed.initialize_model_parallel()
        with set_forward_context(None, config):
            yield config


def block_of(model, layer):
    decoder = model.model.layers[layer]
    return decoder.mixer if hasattr(decoder, "mixer") else decoder.mlp


def copy_dense_weights(block, source):
    weights = source.state_dict()
    for name, parameter in block.named_parameters():
        name = name.removeprefix("experts.")
        if name.endswith("e_score_correction_bias"):
            name = "gate.e_score_correction_bias"
        halves = [name.replace("gate_up", half) for half in ("gate", "up")]
        parameter.data.copy_(
            weights[name] if name in weights else torch.cat([weights[half] for half in halves])
        )
    for module in block.modules():
        if hasattr(module, "weight"):
            module.cpu_linear = torch.nn.functional.linear


def run_in_vllm(tiny, layer, **overrides):
    from vllm_hybrid_moe.plugin.step import allocate_flags

    module, name, wanted = BLOCKS[tiny.name]
    with configured(tiny.folder, **overrides) as config:
        given = {
            "vllm_config": config,
            "config": config.model_config.hf_text_config,
            "parallel_config": config.parallel_config,
            "layer_id": layer,
            "num_hash_layers": 1,
        }
        arguments = {key: given[key] for key in wanted.split()}
        block = getattr(import_module(module), name)(
            prefix=f"model.layers.{layer}.mlp", **arguments
        )
        copy_dense_weights(block, block_of(tiny.source, layer))
        routed = block.experts.routed_experts
        experts = open_experts(tiny.folder, Settings.parse(PRECISE | {"threads": 1}))
        routed.quant_method.bind(routed, experts, layer, allocate_flags(TOKENS, X.device))
        with torch.inference_mode():
            return block(X.clone(), *ids_for(tiny.name))


def ids_for(name):
    return [IDS] if name == "deepseek_v4" else []


def error(y, name, model, layer):
    exact = block_of(model, layer)(X[None], *ids_for(name))
    return relative_error(y, exact[0].view(y.shape))


@pytest.mark.parametrize("name", BLOCKS)
def test_it_follows_transformers_in_every_feature(family, name):
    tiny = family(name)
    y = run_in_vllm(tiny, 1)
    assert error(y, name, tiny.model, 1) < ERROR
    for feature, lacking in lacking_one_feature(name, tiny.model):
        assert error(y, name, lacking, 1) > ERROR, feature


def test_routing_by_token_id(family):
    tiny = family("deepseek_v4")
    assert error(run_in_vllm(tiny, 0), tiny.name, tiny.model, 0) < ERROR


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("deepseek_v4", {"swiglu_limit": 10.0}, "limit is 10.0 in vLLM's .*, and 1.0 in the model"),
        ("minimax_m3_vl_text", {"swiglu_alpha": 1.0}, "alpha is 1.0 in vLLM's"),
        ("nemotron_h", {"mlp_hidden_act": "gelu"}, "activation is .*GELU.* and .*RELU2"),
        ("qwen3_next", {"num_experts_per_tok": 3}, "experts a token is 3 in vLLM's"),
    ],
)
def test_a_layer_that_differs_from_its_pack_is_refused(family, name, overrides, message):
    with pytest.raises(HybridMoEError, match=message):
        run_in_vllm(family(name), 1, **overrides)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation": "situ"}, "the activation 'situ' with no beta"),
        ({}, "a further weight, norm_scale"),
        (
            {"zero_expert_type": "identity", "e_score_correction_bias": torch.zeros(9)},
            "experts that compute nothing",
        ),
    ],
)
def test_other_kinds_of_expert_are_refused_by_name(family, options, message):
    from vllm.model_executor.layers.fused_moe import FusedMoEFactory

    with configured(family("mixtral").folder), pytest.raises(HybridMoEError, match=message):
        routed = FusedMoEFactory(
            8, 2, 128, 256, prefix="layers.0.experts", **options
        ).routed_experts
        # As Ergo has, for a norm of each expert's output.
        routed.norm_scale = torch.nn.Parameter(torch.ones(8, 128)) if not options else None
        routed.quant_method.bind(routed, None, 0, None)


@pytest.mark.parametrize(
    ("name", "options", "op", "arguments"),
    [
        ("swiglustep", {}, "SwigluStepAndMul", ()),
        ("swiglustep", {"swiglu_limit": 2.0}, "SwigluStepAndMul", (2.0,)),
        ("situ", {"activation_situ_beta": 4.0}, "SituAndMul", (4.0,)),
        (
            "situ",
            {"activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0},
            "SituAndMul",
            (4.0, 25.0),
        ),
    ],
)
def test_an_activation_is_vllms_own(family, name, options, op, arguments):
    from vllm.model_executor.layers import activation
    from vllm.model_executor.layers.fused_moe import FusedMoEFactory

    with configured(family("mixtral").folder):
        routed = FusedMoEFactory(
            8, 2, 128, 256, prefix="layers.0.experts", activation=name, **options
        ).routed_experts
        exact = getattr(activation, op)(*arguments).forward_native(X * 10)
    spec = routed.quant_method.spec(routed).activation_spec
    torch.testing.assert_close(activate(*(X * 10).chunk(2, -1), spec), exact)
