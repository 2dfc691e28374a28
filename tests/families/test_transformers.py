"""Each family's pack, and the adapter and calibration, against Transformers' own model."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.families import (
    CONFIGS,
    IN_ROWS,
    MULTIMODAL,
    PRECISE,
    as_packed,
    expert_modules,
    lacking_one_feature,
    save_multimodal,
    weights_of,
)
from support.layers import relative_error
from support.text import made_up_lines
from vllm_hybrid_moe.adapters.transformers import from_pretrained
from vllm_hybrid_moe.calibrate.allocation import MeanRecipe
from vllm_hybrid_moe.calibrate.generation import generate
from vllm_hybrid_moe.calibrate.model import StagedModel
from vllm_hybrid_moe.calibrate.prepare import prepare
from vllm_hybrid_moe.calibrate.source import unquantised
from vllm_hybrid_moe.checkpoint.reader import PACK_FILE, Checkpoint
from vllm_hybrid_moe.config import RowRecipe
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.pack.reader import Pack

CPU = torch.device("cpu")
TOKENS = torch.randint(3, 259, (1, 60), generator=torch.Generator().manual_seed(0))
# The best uniform grid of 5 bits leaves 0.059 of a bell-shaped weight.
WEIGHT_ERROR = 0.065
# What int8 activations leave. A median, since a few tokens change experts in the second layer.
LOGIT_ERROR = 0.03


def logit_error(model, exact):
    ours, theirs = model(TOKENS).logits, exact(TOKENS).logits
    return ((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).median()


def staged(folder):
    checkpoint = Checkpoint(folder)
    return StagedModel(checkpoint, unquantised(checkpoint), CPU)


@pytest.mark.parametrize("name", CONFIGS)
def test_the_pack_is_as_near_to_its_source_as_its_bits_allow(family, name):
    tiny = family(name)
    packed = expert_modules(tiny.model)
    for layer, module in expert_modules(tiny.source).items():
        for expert in range(8):
            stored = weights_of(packed[layer], expert)
            for part, weight in weights_of(module, expert).items():
                assert 0 < relative_error(stored[part].flatten(), weight.flatten()) < WEIGHT_ERROR


@pytest.mark.parametrize("name", CONFIGS)
def test_the_adapter_follows_transformers_in_every_feature(family, name):
    tiny = family(name)
    split = from_pretrained(tiny.folder, threads=1, **PRECISE)
    assert not any(".experts." in key for key, _ in split.named_parameters())
    assert logit_error(split, tiny.model) < LOGIT_ERROR
    for feature, lacking in lacking_one_feature(name, tiny.model):
        assert logit_error(split, lacking) > LOGIT_ERROR, feature


@pytest.mark.parametrize("name", CONFIGS)
def test_and_so_it_does_with_a_row_for_each_neuron(family, name):
    tiny = family(name)
    split = from_pretrained(tiny.folder, threads=1, **IN_ROWS)
    assert logit_error(split, as_packed(tiny.folder, tiny.source, IN_ROWS)) < LOGIT_ERROR


@pytest.mark.parametrize("name", [name for name in CONFIGS if name != "deepseek_v4"])
def test_a_layer_at_a_time_from_the_checkpoint_is_transformers_model(family, name):
    tiny = family(name)
    model = staged(tiny.folder)
    ours = torch.cat(list(model.log_probabilities(model.finish(model.embed(TOKENS)))), 1)
    assert torch.allclose(ours, tiny.source(TOKENS).logits.log_softmax(-1), atol=1e-3)


def test_layers_that_need_more_than_the_stream_are_refused_by_name(family):
    with pytest.raises(HybridMoEError, match=r"deepseek_v4\) cannot be calibrated"):
        staged(family("deepseek_v4").folder)


@pytest.mark.parametrize("name", ["gpt_oss", "gemma4_text", "deepseek_v3", "minimax_m3_vl_text"])
def test_written_text_is_transformers_own(family, name):
    tiny, prompt = family(name), TOKENS[:, :30]
    ((_, answer),) = generate(staged(tiny.folder).model, prompt.tolist(), 10, set(), CPU)
    whole = torch.cat([prompt, torch.tensor([answer])], 1)
    assert answer == tiny.source(whole).logits[0, 29:-1].argmax(-1).tolist()


@pytest.mark.parametrize("name", ["nemotron_h", "qwen3_5_moe_text", "llama4_text", "glm_moe_dsa"])
def test_text_is_not_written_with_other_attention(family, name):
    with pytest.raises(HybridMoEError, match="cannot be generated here with layers of type"):
        next(generate(staged(family(name).folder).model, TOKENS.tolist(), 1, set(), CPU))


def edited_copy(folder, to, **config):
    path = shutil.copytree(folder, to / "edited") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return path.parent


def test_kimi_runs_as_deepseek_and_unknown_code_is_not_run(family, tmp_path):
    tiny = family("deepseek_v3")
    own_code = {"auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}}
    kimi = edited_copy(tiny.folder, tmp_path / "a", model_type="kimi_k2", **own_code)
    assert logit_error(from_pretrained(kimi, threads=1, **PRECISE), tiny.model) < LOGIT_ERROR
    with pytest.raises(HybridMoEError, match=r"\(novel\).*has no language model"):
        staged(edited_copy(tiny.folder, tmp_path / "b", model_type="novel", **own_code))


def test_a_clamp_that_the_model_ignores_is_refused(family, tmp_path):
    with pytest.raises(HybridMoEError, match="MixtralExperts has mathematics of its own"):
        staged(edited_copy(family("mixtral").folder, tmp_path, swiglu_limit=10.0))


@pytest.mark.parametrize("kind", MULTIMODAL)
def test_inside_a_multimodal_model(kind, tmp_path):
    source = save_multimodal(kind, tmp_path)
    model = as_packed(tmp_path, source)
    assert logit_error(from_pretrained(tmp_path, threads=1, **PRECISE), model) < LOGIT_ERROR
    layered = staged(tmp_path)
    ours = next(layered.log_probabilities(layered.finish(layered.embed(TOKENS))))
    assert torch.allclose(ours, source(TOKENS).logits.log_softmax(-1), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["gpt_oss", "llama4_text", "gemma4_text", "minimax_m3_vl_text", "nemotron_h_latent"]
)
@pytest.mark.parametrize("recipe", [RowRecipe(5), MeanRecipe(3, 2)], ids=str)
def test_calibration_keeps_the_mathematics(family, name, recipe, tmp_path):
    tiny, text = family(name), tmp_path / "text"
    text.write_text("\n".join(made_up_lines(80)), encoding="utf-8")
    prepare(str(tiny.folder), tmp_path / "out", text, recipe, windows=8, workers=1)
    plain = from_pretrained(tiny.folder, threads=1, **PRECISE | {"recipe": str(recipe)})
    calibrated = from_pretrained(tmp_path / "out", threads=1, critical="all")
    errors = logit_error(calibrated, tiny.source), logit_error(plain, tiny.source)
    # These tokens are unlike the text, so calibration cannot gain on them.
    assert errors[0] < 1.5 * errors[1]


# Rows of fewer bits would have their neurons in another order than the source's.
@pytest.mark.slow
@pytest.mark.parametrize("recipe", [RowRecipe(6), MeanRecipe(2.4, 2.1)], ids=str)
def test_a_prediction_layer_is_packed_though_no_text_reaches_it(family, recipe, tmp_path):
    source, text = edited_copy(family("glm4_moe").folder, tmp_path), tmp_path / "text"
    tensors = {key: value.clone() for key, value in load_file(source / "model.safetensors").items()}
    tensors |= {
        k.replace("layers.1.", "layers.2."): -v for k, v in tensors.items() if "layers.1." in k
    }
    save_file(tensors, source / "model.safetensors")
    text.write_text("\n".join(made_up_lines(80)), encoding="utf-8")
    prepare(str(source), tmp_path / "out", text, recipe, windows=8, workers=1)
    stored = Pack(tmp_path / "out" / PACK_FILE).layers[2].dequantise(5, precise=True)
    exact = tensors["model.layers.2.mlp.experts.5.down_proj.weight"]
    assert relative_error(stored.down.flatten(), exact.flatten()) < WEIGHT_ERROR
