"""What is read off vLLM's model, against published sizes and what Transformers builds."""

import json
from pathlib import Path

import pytest

from support.families import CONFIGS, build, expert_modules
from vllm_hybrid_moe.calibrate.prepare import prepare
from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.cli import main
from vllm_hybrid_moe.config import Settings
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.pack.store import open_pack
from vllm_hybrid_moe.plugin.description import describe, describe_anywhere
from vllm_hybrid_moe.plugin.description.requests import (
    PRETENDED_GPU,
    BuilderError,
    Request,
    kept_builder,
)

MODELS = Path(__file__).parents[2] / "examples" / "models"
QWEN, DEEPSEEK = MODELS / "Qwen3-235B-A22B", MODELS / "DeepSeek-V3"
SMALL = {
    "hidden_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 512,
    "intermediate_size": 256,
    "moe_intermediate_size": 128,
}
EIGHT = {"num_experts": 8, "num_experts_per_tok": 2}
QWEN3 = SMALL | EIGHT | {"model_type": "qwen3_moe", "head_dim": 64}
LINEAR = {"layer_types": ["linear_attention", "full_attention"] * 2, "head_dim": 64}
TABLE = {"ple_layer_ids": [1], "ple_embed_dim": 256, "ngram_vocab_size_base": 20_000_000}
INDEXER = {"budget": 2048, "compress_ratio": 4, "head_dim": 128, "kv_heads": 1, "n_heads": 4}
WITH_TABLE = QWEN3 | LINEAR | TABLE | {f"indexer_{key}": value for key, value in INDEXER.items()}
WITH_TABLE |= {"model_type": "qwen4_exp_text", "eos_token_id": 1, "head_dim": 128}


@pytest.fixture
def saved(tmp_path):
    def save(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return str(tmp_path)

    return save


@pytest.mark.parametrize(
    "folder, billions, active, token_bytes",
    [(QWEN, 235, 22, 94 * 4 * 256 * 2), (DEEPSEEK, 671, 37, 61 * 576 * 2)],
)
def test_sizes_are_the_published_ones(folder, billions, active, token_bytes):
    model = describe(str(folder))
    family, dense = model.family, sum(part.weights for part in model.dense[:3])
    routed = model.expert_weights * model.served_layers / model.stored_layers
    assert round((dense + routed) / 1e9) == billions
    assert (dense + routed * family.top_k / family.experts) / 1e9 == pytest.approx(active, abs=0.6)
    assert model.attention.kept_bytes(1) == token_bytes


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_it_agrees_with_transformers_on_each_family(name, tmp_path):
    # vLLM builds DeepSeek-V4 only with heads of the published sizes.
    heads = {"head_dim": 512, "index_head_dim": 128} if name == "deepseek_v4" else {}
    (built := build(name, **heads)).save_pretrained(tmp_path)
    checkpoint, model = Checkpoint(tmp_path), describe_anywhere(str(tmp_path), None, None)
    assert model.layers == list(expert_modules(built))
    assert model.can_calibrate == (name != "deepseek_v4")
    stated, family = checkpoint.family, model.family
    # A cached pack is named by this text.
    assert repr(family.first) == repr(stated.first)
    assert (family.depth, family.top_k) == (stated.depth, stated.top_k)
    # The checkpoint is in float32.
    if name == "deepseek_v4":  # vLLM keeps some of it so.
        weights = sum(part.weights for part in model.dense[:3])
        assert weights == pytest.approx(checkpoint.dense_bytes / 4, rel=0.03)
    else:
        assert model.dense.nbytes == pytest.approx(checkpoint.dense_bytes / 2, rel=0.03)
    pack = open_pack(checkpoint, Settings())
    assert model.best_shape.nbytes * model.served_layers == pack.nbytes


@pytest.mark.parametrize(
    ("config", "layers"),
    [
        (SMALL | {"model_type": "ernie4_5_moe", "moe_num_experts": 8, "moe_k": 2}, [1, 2, 3]),
        (
            SMALL
            | EIGHT
            | {"model_type": "lfm2_moe", "num_dense_layers": 2}
            | {"layer_types": ["conv", "full_attention"] * 2},
            [2, 3],
        ),
        (QWEN3 | {"decoder_sparse_step": 2, "mlp_only_layers": [1]}, [3]),
    ],
)
def test_each_publishers_keys_are_read_as_vllm_reads_them(saved, config, layers):
    model = describe(saved(config))
    assert (model.layers, model.family.experts, model.family.top_k) == (layers, 8, 2)


INT4 = {"g": {"weights": {"type": "int", "num_bits": 4, "group_size": 128}}}
PACKED = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": INT4}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}


@pytest.mark.parametrize(
    "section, share",
    [
        ({"quant_method": "fp8"}, 0.5),
        (GPTQ, 0.27),
        (GPTQ | {"dynamic": {"-:.*attn.*": {}}}, 1),
        (PACKED | {"ignore": ["lm_head", "re:.*self_attn.*", "re:.*gate$"]}, 1),
    ],
)
def test_dense_layers_count_at_the_size_that_they_are_left_at(saved, section, share):
    body = describe(saved({"text_config": QWEN3 | {"quantization_config": section}})).dense.body
    assert body.nbytes / body.weights / 2 == pytest.approx(share, abs=0.01)


def test_a_state_is_kept_for_a_request_however_long(saved):
    attention = describe(saved(QWEN3 | LINEAR | {"model_type": "qwen3_next"})).attention
    # Two layers of 32 heads of 128 × 128, at 16 bits or more; and two of 2 heads of 2 × 64.
    assert attention.kept_bytes(0) >= 2 * 32 * 128 * 128 * 2
    assert attention.kept_bytes(1000) - attention.kept_bytes(0) == 1000 * 2 * 2 * 128 * 2


def test_a_window_keeps_no_more_than_itself(saved):
    config = {"model_type": "gpt_oss", "num_hidden_layers": 2, "sliding_window": 128}
    attention, token_bytes = describe(saved(config)).attention, 8 * 128 * 2
    # A window may straddle one more block.
    assert 128 <= attention.kept_bytes(10_000) / token_bytes - 10_000 <= 128 + 64


def test_an_n_gram_table_stays_in_ram_unless_that_is_short(saved, plan):
    figures = plan(folder := saved(WITH_TABLE), gpu_memory=8)
    assert figures["ram"]["dense"] == pytest.approx(20e6 * 256 * 2, rel=0.01)
    assert figures["gpu"]["dense"] < 1e8 and not figures["first_token"]["calibration_seconds"]
    short = plan(folder, ram=12)
    asked = plan(folder, "--engram-config", '{"disk_offload": true}')
    assert short["ram"]["dense"] == asked["ram"]["dense"] == 0
    assert short["source_bytes"] == pytest.approx(asked["source_bytes"], rel=0.01)
    with pytest.raises(SystemExit, match=r"does not fit.*--engram-config.*disk_offload"):
        plan(folder, "--engram-config", '{"cpu_offload": true}', ram=12)


def test_with_no_gpu_the_verdict_is_the_engines(saved, plan):
    folder = saved(QWEN3 | LINEAR | {"model_type": "qwen3_next"})
    with pytest.raises(SystemExit, match=r"With no GPU.*linear-attention"):
        plan(folder, gpu_memory=0)


def test_a_model_that_needs_a_newer_gpu_says_which(saved, plan):
    folder = saved({"model_type": "deepseek_v32", "num_hidden_layers": 4})
    assert "capability 12.0" in " ".join(plan(folder)["advice"])
    with pytest.raises(SystemExit, match=r"8\.6 .*No valid attention backend.* capability 12\.0"):
        plan(folder, gpu_capability="8.6")


def test_experts_that_vllm_would_not_clamp_are_refused_from_the_configuration(
    plan, tmp_path, caplog
):
    build("minimax_m3_vl_text").save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(SystemExit, match="leave out the clamp"):
        plan(tmp_path)
    assert describe_anywhere(str(tmp_path), None, None).family.activation_spec.limit == 1
    assert "Only Transformers" in caplog.text


def test_a_models_own_code_is_asked_for_and_not_run(saved, plan):
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    known = json.loads(build("qwen3_moe").config.to_json_string(use_diff=False))
    folder = saved(known | own | EIGHT | {"architectures": ["Qwen3MoeForCausalLM"]})
    Path(folder, "own.py").write_text("raise SystemExit")
    assert "--trust-remote-code" in plan(folder)["command"]


@pytest.mark.parametrize("kind", ["unheard_of", "step3p5"])
def test_what_transformers_lacks_is_not_fetched_for_calibration(saved, tmp_path, kind):
    with pytest.raises(HybridMoEError, match="prepare --no-calibration"):
        prepare(saved({"model_type": kind}), tmp_path / "out")


def test_nor_is_what_cannot_run_a_layer_at_a_time(saved, tmp_path):
    with pytest.raises(SystemExit, match=r"a layer at a time.*prepare --no-calibration"):
        main(["prepare", saved(WITH_TABLE), "-o", str(tmp_path / "out")])


def test_keys_that_were_assumed_are_pointed_out(saved, plan):
    assert any("assumed here" in line for line in plan(saved(QWEN3))["advice"])
    assert not describe(str(QWEN)).is_sketch


def test_a_builder_that_has_gone_is_started_again(saved):
    before = describe(folder := saved(QWEN3))
    kept_builder(PRETENDED_GPU).close()
    assert describe(folder).dense == before.dense


def test_a_builder_that_fails_gives_the_cause():
    class Unreadable:
        def __reduce__(self):
            return int, ("no number",)

    with pytest.raises(BuilderError, match="no number"):
        kept_builder(PRETENDED_GPU).ask(Request("model", Unreadable()))


def test_a_dense_model_is_told_so(saved):
    with pytest.raises(HybridMoEError, match="has no experts"):
        describe(saved(SMALL | {"model_type": "llama"}))
