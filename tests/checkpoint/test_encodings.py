"""Quantised safetensors, against the libraries that wrote them."""

import json
import logging

import pytest
import torch
from safetensors.torch import load_file

from support.models import tiny_model
from support.sources import FORMATS, copy_without_weights, save_quantised, save_shards
from support.text import byte_tokenizer, made_up_lines
from vllm_hybrid_moe.adapters.transformers import from_pretrained
from vllm_hybrid_moe.checkpoint.reader import PACK_FILE, Checkpoint
from vllm_hybrid_moe.cli import main
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.native.ggml import ggml
from vllm_hybrid_moe.pack.reader import Pack

FOUR_BIT = [
    *("ct-int4", "ct-int4-32", "ct-int4-zeros", "mxfp4", "deepseek-fp4", "awq"),
    *("gptq", "gptq-zeros", "gptq-v2", "gptq-rows", "nvfp4", "modelopt-nvfp4"),
]


def expert_of(meant, layer, expert):
    prefix = f"model.layers.{layer}.mlp.experts.{expert}"
    return [meant[f"{prefix}.{part}_proj.weight"] for part in ("gate", "up", "down")]


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("name", FORMATS)
def test_every_weight_is_what_its_library_decodes(plain, tmp_path, name):
    meant = save_quantised(plain, tmp_path / name, FORMATS[name], shards=5)
    checkpoint = Checkpoint(tmp_path / name)
    assert checkpoint.shapes == {key: tuple(value.shape) for key, value in meant.items()}
    assert_same(list(checkpoint.expert(1, 2)), expert_of(meant, 1, 2))
    dense = {key: value for key, value in meant.items() if ".experts." not in key}
    assert_same(dict(checkpoint.dense_tensors(decoded=True)), dense)
    assert bool(checkpoint.four_bit) == (name in FOUR_BIT)


@pytest.mark.parametrize("name", FOUR_BIT)
def test_a_four_bit_source_is_not_rounded_again(plain, tmp_path, prepare, name):
    meant = save_quantised(plain, tmp_path / name, FORMATS[name])
    assert prepare(tmp_path / name, "--no-calibration")["recipe"] == "exact"
    layer = Pack(tmp_path / "out" / PACK_FILE).layers[1]
    assert_same(list(layer.dequantise(2, precise=True)), expert_of(meant, 1, 2))


def test_blocks_that_the_edge_cuts(tmp_path):
    tiny_model(tmp_path / "odd", "qwen3_moe", hidden_size=192, moe_intermediate_size=200)
    meant = save_quantised(tmp_path / "odd", tmp_path / "fp8", FORMATS["ct-fp8-block"])
    assert_same(list(Checkpoint(tmp_path / "fp8").expert(0, 1)), expert_of(meant, 0, 1))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_fp8_number_decodes_as_in_torch(plain, tmp_path, dtype):
    numbers = torch.arange(256, dtype=torch.uint8).view(dtype).float().nan_to_num(0, 0, 0)
    values = numbers.repeat(128).view(128, 256)
    name = "model.layers.0.mlp.experts.0.down_proj.weight"
    changed = {name: values.to(dtype), f"{name}_scale": torch.tensor(0.37)}
    copy_without_weights(plain, tmp_path / "fp8")
    save_shards(tmp_path / "fp8", load_file(plain / "model.safetensors") | changed)
    assert_same(Checkpoint(tmp_path / "fp8").expert(0, 0).down, values * 0.37)


def test_each_layer_may_have_its_own_width(plain, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("vllm_hybrid_moe"), "handlers", [caplog.handler])
    meant, tensors, groups = {}, {}, {}
    for layer, name in enumerate(["ct-int4", "ct-int8-packed"]):
        meant[layer] = save_quantised(plain, tmp_path / name, FORMATS[name])
        stored = load_file(tmp_path / name / "model.safetensors")
        tensors |= {
            key: value for key, value in stored.items() if f".layers.{1 - layer}." not in key
        }
        groups[name] = (config := FORMATS[name].config())["config_groups"]["group_0"]
    copy_without_weights(
        plain, tmp_path / "both", quantization_config=config | {"config_groups": groups}
    )
    save_shards(tmp_path / "both", tensors)
    checkpoint = Checkpoint(tmp_path / "both")
    for layer in range(2):
        assert_same(list(checkpoint.expert(layer, 1)), expert_of(meant[layer], layer, 1))
    assert list(checkpoint.kept_formats) == [0]
    assert "experts of 8 bits, so no recipe keeps layers [1] exactly" in caplog.text


def test_autogptqs_biases_of_zeros_are_passed_over(plain, tmp_path):
    meant = save_quantised(plain, folder := tmp_path / "gptq", FORMATS["gptq"])
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    scales = {name: t for name, t in tensors.items() if name.endswith(".scales")}
    save_shards(
        folder, tensors | {n.replace("scales", "bias"): t[0] * 0 for n, t in scales.items()}
    )
    assert_same(list(Checkpoint(folder).expert(0, 1)), expert_of(meant, 0, 1))


def test_stacked_experts_with_block_scales(tmp_path):
    tiny_model(tmp_path / "granite", "granitemoe")
    tensors, kind = load_file(tmp_path / "granite" / "model.safetensors"), FORMATS["fp8-block"]
    name = "model.layers.1.block_sparse_moe.input_linear.weight"
    fields, meant = kind.encode(tensors[name])
    tensors |= {name: fields["weight"], f"{name}_scale_inv": fields["weight_scale_inv"]}
    copy_without_weights(tmp_path / "granite", tmp_path / "fp8", quantization_config=kind.config())
    save_shards(tmp_path / "fp8", tensors)
    gate, up, _ = Checkpoint(tmp_path / "fp8").expert(1, 5)
    assert_same((gate, up), meant[5].chunk(2))


@pytest.mark.parametrize("layout", ["out-in", "in-out"])
def test_stacked_nvfp4_has_a_global_scale_for_each_matrix(plain, tmp_path, prepare, layout):
    """Step-3.5 stacks them as [out, in], and Llama 4 the other way."""
    meant = save_quantised(plain, source := tmp_path / "nvfp4", FORMATS["modelopt-nvfp4"])
    apart = {name: t.clone() for name, t in load_file(source / "model.safetensors").items()}
    tensors = {name: t for name, t in apart.items() if ".1.mlp.experts" not in name}
    prefix = "model.layers.1.mlp.experts"
    for name, parts in {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}.items():
        for field in "weight", "weight_scale", "weight_scale_2":
            own = ([apart[f"{prefix}.{n}.{p}_proj.{field}"] for p in parts] for n in range(3))
            stack = torch.stack([torch.cat(torch.atleast_1d(each)) for each in own])
            stack = stack.mT if layout == "in-out" and stack.ndim == 3 else stack
            tensors[f"{prefix}.{name}_{field}".removesuffix("_weight")] = stack
    save_shards(source, tensors)
    assert_same(list(Checkpoint(source).expert(1, 2)), expert_of(meant, 1, 2))
    prepare(source, "--no-calibration")
    layer = Pack(tmp_path / "out" / PACK_FILE).layers[1]
    assert_same(list(layer.dequantise(2, precise=True)), expert_of(meant, 1, 2))


def test_a_stack_of_fp8_may_have_one_scale(tmp_path):
    tiny_model(folder := tmp_path / "granite", "granitemoe")
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    name = "model.layers.1.block_sparse_moe.output_linear.weight"
    values = tensors[name].to(torch.float8_e4m3fn)
    save_shards(folder, tensors | {name: values, f"{name}_scale": torch.tensor(0.37)})
    assert_same(Checkpoint(folder).expert(1, 5).down, values[5].float() * 0.37)


@pytest.mark.parametrize(
    ("name", "shared"), [("fp8-tensor", "weight_scale"), ("modelopt-nvfp4", "weight_scale_2")]
)
def test_the_shards_of_a_table_may_share_a_scale(plain, tmp_path, name, shared):
    table, (fields, meant) = "model.ngram_embedding", FORMATS[name].encode(torch.randn(200, 160))
    tensors = {f"{table}.{shared}": fields.pop(shared)}
    del fields["input_scale"]
    for field, values in fields.items():
        tensors |= {f"{table}.shard_{n}.{field}": part for n, part in enumerate(values.chunk(2))}
    copy_without_weights(plain, tmp_path / "table")
    save_shards(tmp_path / "table", tensors)
    checkpoint = Checkpoint(tmp_path / "table")
    shards = {f"{table}.shard_{n}.weight": part for n, part in enumerate(meant.chunk(2))}
    assert_same(dict(checkpoint.dense_tensors(decoded=True)), shards)
    assert dict(checkpoint.dense_tensors()).keys() == tensors.keys()


def test_gpt_oss_keeps_its_interleaved_mxfp4_and_biases(tmp_path, prepare):
    from transformers import GptOssConfig, GptOssForCausalLM
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    sizes = {"hidden_size": 96, "intermediate_size": 96, "head_dim": 16, "vocab_size": 64}
    config = GptOssConfig(**sizes, num_hidden_layers=1, num_local_experts=4, eos_token_id=0)
    GptOssForCausalLM(config).save_pretrained(tmp_path / "plain")
    tensors, meant = load_file(tmp_path / "plain" / "model.safetensors"), {}
    torch.manual_seed(0)
    for part, rows in ("gate_up", 192), ("down", 96):
        del tensors[name := f"model.layers.0.mlp.experts.{part}_proj"]
        blocks = torch.randint(256, (4, rows, 3, 16), dtype=torch.uint8)
        scales = torch.randint(118, 126, (4, rows, 3), dtype=torch.uint8)
        bias = torch.randn(4, rows)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales, f"{name}_bias": bias}
        meant[part] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)[3].T, bias[3]
    source = tmp_path / "mxfp4"
    copy_without_weights(tmp_path / "plain", source, quantization_config={"quant_method": "mxfp4"})
    save_shards(source, tensors)

    prepare(source, "--no-calibration")
    packed = Pack(tmp_path / "out" / PACK_FILE).layers[0].dequantise(3, precise=True)
    for expert in Checkpoint(source).expert(0, 3), packed:
        for ours, gate_up, down in zip((expert, expert.biases), *meant.values(), strict=True):
            assert_same(list(ours), [gate_up[::2], gate_up[1::2], down])


def test_the_folder_keeps_dense_layers_as_vllm_loads_them(plain, tmp_path, prepare):
    save_quantised(plain, source := tmp_path / "fp8", FORMATS["fp8-block"], shards=3)
    prepare(source, "--no-calibration")
    original, folder = Checkpoint(source), Checkpoint(tmp_path / "out")
    assert folder.config == original.config and not folder.layers
    kept = {name: t.flatten().view(torch.uint8) for name, t in folder.dense_tensors()}
    assert_same(kept, {name: t.flatten().view(torch.uint8) for name, t in original.dense_tensors()})
    assert "model.layers.0.self_attn.q_proj.weight_scale_inv" in kept


@pytest.mark.parametrize("name", ["ct-int4-zeros", "nvfp4", "modelopt-nvfp4"])
def test_transformers_runs_the_exact_pack_as_it_runs_the_decoded_source(plain, tmp_path, name):
    from transformers import AutoModelForCausalLM

    meant = save_quantised(plain, tmp_path / name, FORMATS[name])
    copy_without_weights(plain, tmp_path / "decoded")
    save_shards(tmp_path / "decoded", meant)
    tokens = torch.arange(40)[None]
    ours = from_pretrained(tmp_path / name, critical="all")(tokens).logits
    same, other = (
        AutoModelForCausalLM.from_pretrained(folder)(tokens).logits
        for folder in (tmp_path / "decoded", plain)
    )
    # What is left is the rounding of activations.
    assert (ours - same).norm(dim=-1).median() < 0.1 * (other - same).norm(dim=-1).median()


@pytest.mark.slow
def test_calibration_tunes_an_exact_pack_against_the_decoded_source(
    plain, tmp_path, prepare, capsys
):
    save_quantised(plain, tmp_path / "int4", FORMATS["ct-int4"])
    (text := tmp_path / "text").write_text("\n".join(made_up_lines(80, 0)), encoding="utf-8")
    prepare(tmp_path / "int4", "--calibration", text)
    assert Pack(tmp_path / "out" / PACK_FILE).origin.recipe == "exact"
    assert (tmp_path / "out" / "profile.json").exists()
    kl = {}
    for critical in "all", "0":
        words = "--text", text, "--windows", 1, "--set", f"critical={critical}", "--json"
        main(["eval", *map(str, (tmp_path / "out", *words))])
        kl[critical] = json.loads(capsys.readouterr().out)["kl"]
    assert kl["all"] < 0.1 * kl["0"]


@pytest.mark.parametrize(
    ("name", "reason"),
    [("gptq-reordered", "activation order"), ("fp8-block", "F8_E4M3"), ("gptq-8", "8 bits")],
)
def test_recipe_source_is_refused_where_it_would_not_be_exact(
    plain, tmp_path, prepare, name, reason
):
    save_quantised(plain, tmp_path / name, FORMATS[name])
    with pytest.raises(SystemExit, match=reason):
        prepare(tmp_path / name, "--recipe", "source")
    assert prepare(tmp_path / name, "--no-calibration")["recipe"] == "6bit"


@pytest.mark.slow
def test_the_papers_recipe_gains_from_calibration(tmp_path, prepare, capsys):
    try:
        ggml()
    except HybridMoEError:
        pytest.skip("needs ggml's library")
    tiny_model(source := tmp_path / "source", "qwen3_moe", hidden_size=256, num_experts=4)
    byte_tokenizer().save_pretrained(source)
    (text := tmp_path / "text").write_text("\n".join(made_up_lines(80, 0)), encoding="utf-8")
    kl = []
    for name, words in {
        "guided": ["--quick", "--calibration", text],
        "blind": ["--no-calibration"],
    }.items():
        prepare(source, "--recipe", "paper", *words, output=tmp_path / name)
        assert Pack(tmp_path / name / PACK_FILE).origin.recipe == "paper"
        words = "--text", text, "--windows", 2, "--set", "critical=0", "--json"
        main(["eval", *map(str, (tmp_path / name, *words))])
        kl.append(json.loads(capsys.readouterr().out)["kl"])
    assert kl[0] < kl[1]
