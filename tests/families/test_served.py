"""Each family through a real engine, against Transformers on the pack's weights."""

import copy

import pytest
import torch
from safetensors.torch import load_file

from support.engines import engine, generate, is_replayed, mean_error
from support.families import PRECISE, lacking_one_feature, with_weights_from
from support.sources import FORMATS, copy_without_weights, save_quantised, save_shards
from vllm_hybrid_moe.config import Settings
from vllm_hybrid_moe.pack.checkpoint import Checkpoint
from vllm_hybrid_moe.pack.store import open_pack
from vllm_hybrid_moe.errors import HybridMoEError

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="the platform yields to a GPU"),
    pytest.mark.usefixtures("in_process"),
]

REPLAYED = ["granitemoe", "mixtral", "qwen3_moe", "deepseek_v2", "deepseek_v3", "glm4_moe", "glm4_moe_lite", "gpt_oss"]
OP_BY_OP = ["olmoe", "qwen2_moe", "llama4_text", "minimax_m2", "gemma4_text"]
# Mean error of a log-probability, from int8 activations and the fp16 KV cache.
ERROR = 0.04


@pytest.mark.parametrize("name", REPLAYED + OP_BY_OP)
def test_it_follows_transformers_in_every_feature(family, name):
    tiny = family(name)
    with engine(tiny.folder, PRECISE) as llm:
        results = generate(llm, logprobs=0, prompt_logprobs=0)
        replayed = is_replayed(llm)
    print("RESULT", name, replayed, mean_error(tiny.model, results), {f: mean_error(m, results) for f, m in lacking_one_feature(name, tiny.model)})
    assert mean_error(tiny.model, results) < ERROR
    for feature, lacking in lacking_one_feature(name, tiny.model):
        assert mean_error(lacking, results) > ERROR, feature
    assert replayed == (name in REPLAYED)


@pytest.mark.parametrize(
    "name", ["qwen3_next", "qwen3_5_moe_text", "deepseek_v32", "deepseek_v4", "glm_moe_dsa", "minimax_m3_vl_text", "nemotron_h"]
)
def test_attention_that_needs_a_gpu_is_refused_by_name(family, name):
    with pytest.raises(HybridMoEError, match="With no GPU.*attention"), engine(family(name).folder, PRECISE):
        pass


@pytest.mark.parametrize(
    ("name", "kind"), [("deepseek_v3", "fp8-tensor"), ("qwen3_moe", "fp8-block"), ("mixtral", "awq"), ("qwen3_moe", "ct-int4")]
)
def test_quantised_dense_layers(family, name, kind, tmp_path):
    from transformers import AutoModelForCausalLM

    plain, folder, decoded = family(name).folder, tmp_path / "quantised", tmp_path / "decoded"
    copy_without_weights(plain, decoded)
    save_shards(decoded, save_quantised(plain, folder, FORMATS[kind]))
    source = AutoModelForCausalLM.from_pretrained(decoded).requires_grad_(False)
    model = with_weights_from(open_pack(Checkpoint(folder), Settings.parse(PRECISE)), source)
    with engine(folder, PRECISE, dtype="bfloat16") as llm:
        assert mean_error(model, generate(llm, logprobs=0, prompt_logprobs=0)) < ERROR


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
        assert mean_error(model, generate(llm, logprobs=0, prompt_logprobs=0)) < ERROR
