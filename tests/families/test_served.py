"""Each family through a real engine, against Transformers on the pack's weights."""

import copy

import pytest
import torch
from safetensors.torch import load_file

from support.engines import engine, generate, is_replayed, mean_error
from support.families import (
    IN_ROWS,
    PRECISE,
    as_packed,
    build,
    lacking_one_feature,
    save_multimodal,
)
from support.sources import FORMATS, copy_without_weights, save_quantised, save_shards
from vllm_hybrid_moe.errors import HybridMoEError

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="the platform yields to a GPU"),
    pytest.mark.usefixtures("in_process"),
]

REPLAYED = [
    "granitemoe",
    "mixtral",
    "qwen3_moe",
    "deepseek_v2",
    "deepseek_v3",
    "glm4_moe",
    "glm4_moe_lite",
    "gpt_oss",
]
OP_BY_OP = ["olmoe", "qwen2_moe", "llama4_text", "minimax_m2", "gemma4_text"]
# Mean error of a log-probability, from int8 activations and the fp16 KV cache.
ERROR = 0.04


def served_error(model, llm):
    return mean_error(model, generate(llm, logprobs=0, prompt_logprobs=0))


@pytest.mark.parametrize("name", REPLAYED + OP_BY_OP)
def test_it_follows_transformers_in_every_feature(family, name):
    tiny = family(name)
    with engine(tiny.folder, PRECISE) as llm:
        results = generate(llm, logprobs=0, prompt_logprobs=0)
        replayed = is_replayed(llm)
    assert mean_error(tiny.model, results) < ERROR
    for feature, lacking in lacking_one_feature(name, tiny.model):
        assert mean_error(lacking, results) > ERROR, feature
    assert replayed == (name in REPLAYED)


@pytest.mark.parametrize("name", ["deepseek_v3", "gpt_oss", "llama4_text", "gemma4_text"])
def test_with_a_row_for_each_neuron(family, name):
    tiny = family(name)
    with engine(tiny.folder, IN_ROWS) as llm:
        assert served_error(as_packed(tiny.folder, tiny.source, IN_ROWS), llm) < ERROR


@pytest.mark.parametrize("name", ["gpt_oss", "llama4_text"])
def test_with_part_of_the_bases_on_the_device(family, name):
    tiny = family(name)
    with engine(tiny.folder, PRECISE | {"device_budget": "50%"}) as llm:
        assert served_error(tiny.model, llm) < ERROR


@pytest.mark.usefixtures("spawned_ranks")
def test_tensor_parallel_ranks_add_each_bias_once(tmp_path):
    source = build("gpt_oss", num_key_value_heads=2)
    source.save_pretrained(tmp_path)
    with engine(tmp_path, PRECISE, tensor_parallel_size=2) as llm:
        assert served_error(as_packed(tmp_path, source), llm) < ERROR


@pytest.mark.parametrize("kind", ["gemma4", "llama4"])
def test_the_text_of_a_multimodal_checkpoint(kind, tmp_path):
    source = save_multimodal(kind, tmp_path)
    with engine(tmp_path, PRECISE, language_model_only=True) as llm:
        assert served_error(as_packed(tmp_path, source), llm) < ERROR


@pytest.mark.parametrize(
    "name",
    [
        "qwen3_next",
        "qwen3_5_moe_text",
        "deepseek_v32",
        "deepseek_v4",
        "glm_moe_dsa",
        "minimax_m3_vl_text",
        "nemotron_h",
    ],
)
def test_attention_that_needs_a_gpu_is_refused_by_name(family, name):
    with (
        pytest.raises(HybridMoEError, match=r"With no GPU.*attention"),
        engine(family(name).folder, PRECISE),
    ):
        pass


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("deepseek_v3", "fp8-tensor"),
        ("olmoe", "fp8-block"),
        ("mixtral", "awq"),
        ("qwen3_moe", "ct-int4"),
    ],
)
def test_quantised_dense_layers(family, name, kind, tmp_path):
    from transformers import AutoModelForCausalLM

    plain, folder, decoded = family(name).folder, tmp_path / "quantised", tmp_path / "decoded"
    copy_without_weights(plain, decoded)
    save_shards(decoded, save_quantised(plain, folder, FORMATS[kind]))
    source = AutoModelForCausalLM.from_pretrained(decoded).requires_grad_(False)
    model = as_packed(folder, source)
    with engine(folder, PRECISE, dtype="bfloat16") as llm:
        assert served_error(model, llm) < ERROR


def test_gpt_oss_as_published_keeps_its_mxfp4_weights(family, tmp_path):
    tiny, folder = family("gpt_oss"), tmp_path / "published"
    model, tensors = copy.deepcopy(tiny.source), load_file(tiny.folder / "model.safetensors")
    for name, stacked in model.named_parameters():
        if name.endswith("_proj"):
            codes, meant = FORMATS["mxfp4"].encode(tensors.pop(name).mT.flatten(0, 1))
            rows = len(stacked), stacked.shape[2]
            tensors[f"{name}_blocks"] = codes["weight_packed"].view(*rows, -1, 16)
            tensors[f"{name}_scales"] = codes["weight_scale"].view(*rows, -1)
            stacked.copy_(meant.unflatten(0, rows).mT)
    copy_without_weights(tiny.folder, folder, quantization_config={"quant_method": "mxfp4"})
    save_shards(folder, tensors)
    with engine(folder, PRECISE | {"recipe": "auto"}, dtype="bfloat16") as llm:
        assert served_error(model, llm) < ERROR
