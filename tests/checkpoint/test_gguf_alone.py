"""A GGUF file as the only source of the configuration and the tokenizer."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import gguf
import pytest
import torch
import transformers
from transformers import AutoTokenizer, GenerationConfig

from support.families import build
from support.gguf_files import assert_same_logits, llama_cpp_tensors, save_gguf
from support.gguf_keys import add_tokenizer
from support.hub import NAME
from support.models import GRANITE
from support.sources import copy_without_weights
from support.text import CHAT_TEMPLATE, made_up_lines
from vllm_hybrid_moe.checkpoint.files import SMALL_FILES, Files, model_folder
from vllm_hybrid_moe.checkpoint.gguf_header import read_header
from vllm_hybrid_moe.checkpoint.gguf_tokenizer import save_tokenizer
from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.cli import main
from vllm_hybrid_moe.errors import HybridMoEError

YARN = {
    "rope_type": "yarn",
    "rope_theta": 5e4,
    "factor": 4.0,
    "original_max_position_embeddings": 512,
    "beta_fast": 8.0,
    "beta_slow": 2.0,
}
LATENT = {"rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}}
UNSCALED = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
DELTA_NET = {"linear_num_value_heads": 6, "linear_value_head_dim": 32, "norm_topk_prob": True}
# Away from Transformers' defaults, where a setting that was dropped would not show.
MODELS = {
    "granitemoe": {
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22,
        "logits_scaling": 6.0,
        "tie_word_embeddings": True,
    },
    "mixtral": {"rms_norm_eps": 0.01},
    "olmoe": {},
    "qwen2_moe": {"mlp_only_layers": []},
    "qwen3_moe": {"rope_parameters": YARN, "head_dim": 32},
    "qwen3_next": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET,
    "deepseek_v2": LATENT | {"q_lora_rank": None, "n_shared_experts": 2},
    "deepseek_v3": LATENT,
    "glm4_moe": {"attention_bias": True, "use_qk_norm": True},
    "glm4_moe_lite": UNSCALED | {"first_k_dense_replace": 1},
    "glm_moe_dsa": UNSCALED,
    "gpt_oss": {},
    "minimax_m2": {"rotary_dim": 32, "partial_rotary_factor": 0.5},
}
TEXTS = [
    *made_up_lines(20),
    Path(__file__).read_text(encoding="utf-8"),
    "   1 2024\r\n\r\n DON'T cafe\u0301 नमस्ते",
    " leading, and trailing ",
]


def saved(folder, family):
    model = build(family, **MODELS[family])
    for name, values in model.state_dict().items():
        if re.search(r"norm|(proj|router)\.bias|dt_bias", name):
            values += torch.randn_like(values) / 5
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("family", MODELS)
def test_the_file_alone_computes_what_its_original_does(tmp_path, family):
    model = saved(original := tmp_path / "original", family)
    keys = {"tokenizer.ggml.pre": "glm4"} if "glm" in family else {}
    checkpoint = Checkpoint(save_gguf(original, tmp_path / "m.gguf", keys=keys))
    assert checkpoint.config["architectures"] == [type(model).__name__]
    assert_same_logits(checkpoint, model)
    theirs = dict(Checkpoint(original).dense_tensors())
    torch.testing.assert_close(dict(checkpoint.dense_tensors()), theirs)
    for name, values in checkpoint.dense_tensors():
        start = checkpoint.source.dense_start(name, 1024)
        assert torch.equal(start, values.flatten()[:1024].view(torch.uint8)), name


def test_prediction_layers_are_left_out(plain, tmp_path):
    tensors = llama_cpp_tensors(plain) | {"blk.2.nextn.enorm.weight": torch.ones(128)}
    keys = {"{}.block_count": 3, "{}.nextn_predict_layers": 1}
    file = save_gguf(plain, tmp_path / "m.gguf", tensors, keys=keys)
    assert Checkpoint(file).identity == Checkpoint(plain).identity


@pytest.mark.parametrize(
    ("family", "keys", "cause"),
    [
        ("mixtral", {"{}.attention.temperature_scale": 0.1}, "unknown setting llama.attention.te"),
        ("mixtral", {"{}.rope.scaling.type": "longrope"}, "rotary scaling 'longrope'"),
        ("mixtral", {"{}.rope.dimension_count": 16}, "dimension_count 16, where 64"),
        ("mixtral", {"{}.attention.head_count_kv": [1, 2]}, "no single number"),
        ("mixtral", {"{}.block_count": 2**30}, "claims 1073741824 layers"),
        ("mixtral", {"tokenizer.ggml.pre": "novel"}, "unknown kind 'gpt2', 'novel'"),
        ("mixtral", {"tokenizer.ggml.merges": ["a b"]}, "has a damaged one"),
        ("deepseek_v3", {"{}.expert_group_count": None}, "not state deepseek2.expert_group_count"),
        ("deepseek_v3", {"{}.rope.scaling.yarn_beta_fast": None}, "not state .*beta_fast"),
        ("glm_moe_dsa", {"{}.attention.indexer.types": [True, False]}, "share an indexer"),
    ],
)
def test_what_the_file_leaves_open_is_refused_and_the_cure_works(tmp_path, family, keys, cause):
    model = saved(original := tmp_path / "original", family)
    file = save_gguf(original, tmp_path / "m.gguf", keys=keys)
    with pytest.raises(HybridMoEError, match=rf"m\.gguf, which .*{cause}.*--hf-config-path"):
        Checkpoint(file)
    assert_same_logits(Checkpoint(file, config=original), model)


def test_kimi_is_told_by_its_tokenizer(tmp_path):
    model = saved(original := tmp_path / "original", "deepseek_v3")
    file = save_gguf(original, tmp_path / "m.gguf", keys={"tokenizer.ggml.pre": "kimi-k2"})
    assert Checkpoint(file).config["model_type"] == "kimi_k2"
    assert_same_logits(Checkpoint(file), model)


def test_the_cache_need_not_be_writable(plain, tmp_path, empty_cache):
    empty_cache.write_text("No folder can be made in a file, even by root.")
    file = save_gguf(plain, tmp_path / "m.gguf")
    assert AutoTokenizer.from_pretrained(Checkpoint(file).folder).chat_template == CHAT_TEMPLATE


def test_words_with_no_merges_are_refused(tmp_path):
    keys = {"tokens": list(map(str, range(600))), "token_type": [1] * 600}
    with pytest.raises(HybridMoEError, match="has no merges"):
        tokenizer_through_gguf(tmp_path, tmp_path, **keys)


def tokenizer_through_gguf(folder, tmp_path, **keys):
    writer = gguf.GGUFWriter(path := tmp_path / "vocabulary.gguf", "llama")
    add_tokenizer(writer, folder, 0)
    for key, value in keys.items():
        writer.add_key_value(f"tokenizer.ggml.{key}", value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    header = read_header(Files(tmp_path), path, path.stat().st_size)
    save_tokenizer(SimpleNamespace(header=header, underivable=HybridMoEError), tmp_path / "ours")
    return AutoTokenizer.from_pretrained(tmp_path / "ours")


def assert_tokenises_alike(ours, theirs, *texts):
    for text in *TEXTS, *texts:
        ids = theirs.encode(text)
        assert ours.encode(text) == ids
        shown = (one.decode(ids, skip_special_tokens=True) for one in (ours, theirs))
        assert len(set(shown)) == 1


def test_granite_tokenises_as_its_original(tmp_path):
    folder = model_folder(GRANITE, SMALL_FILES)
    ours, theirs = tokenizer_through_gguf(folder, tmp_path), AutoTokenizer.from_pretrained(folder)
    assert_tokenises_alike(ours, theirs, "<|start_of_role|>a<|tool_call|> 1<|end_of_text|>")
    assert (ours.chat_template, ours.eos_token_id) == (theirs.chat_template, theirs.eos_token_id)


@pytest.mark.parametrize(
    ("way", "kind"), [("qwen2", "Qwen2"), ("qwen35", "Qwen3_5"), ("olmo", "GPTNeoX")]
)
def test_text_is_split_as_transformers_own_class_splits_it(tmp_path, way, kind):
    theirs = getattr(transformers, f"{kind}Tokenizer")().train_new_from_iterator(TEXTS, 1500)
    theirs.add_tokens(["<think>"])
    theirs.add_special_tokens({"bos_token": "<\uff5cbegin\u2581\uff5c>"})
    theirs.save_pretrained(tmp_path)
    ours = tokenizer_through_gguf(tmp_path, tmp_path, pre=way)
    assert_tokenises_alike(ours, theirs, f"{theirs.bos_token}a<think>b")
    split = (t.backend_tokenizer.pre_tokenizer.pre_tokenize_str for t in (ours, theirs))
    assert len({repr([each(text) for text in TEXTS]) for each in split}) == 1


def test_sentencepiece_merges_by_score_and_starts_with_bos(tmp_path):
    tokens = ["<unk>", "<s>", "<0x21>", "\u2581", "a", "b", "c", "ab", "bc"]
    keys = {"model": "llama", "tokens": tokens, "token_type": [2, 3, 6, *[1] * 6]}
    ours = tokenizer_through_gguf(
        tmp_path, tmp_path, **keys, scores=[0.0] * 7 + [-2.0, -1.0], bos_token_id=1
    )
    assert ours.tokenize("abc!", add_special_tokens=True) == ["<s>", "\u2581", "a", "bc", "<0x21>"]


@pytest.mark.parametrize("way", ["deepseek-v3", "kimi-k2"])
def test_the_marks_of_a_tool_call_reach_the_parser(tmp_path, way):
    keys = {"pre": way, "tokens": ["<|end|>", "<|tool_call_begin|>"], "token_type": [3, 3]}
    ours = tokenizer_through_gguf(tmp_path, tmp_path, **keys, bos_token_id=0, add_bos_token=True)
    assert ours.encode("<|tool_call_begin|>") == [0, 1]
    assert ours.decode([0, 1], skip_special_tokens=True) == "<|tool_call_begin|>"


def test_endings_sampling_and_templates(plain, tmp_path, prepare):
    copy_without_weights(plain, original := tmp_path / "original")
    tokenizer = AutoTokenizer.from_pretrained(original)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|endoftext|>"]})
    tokenizer.save_pretrained(original)
    keys = {
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.ggml.eot_token_id": 1,
        "general.sampling.temp": 0.6,
        "tokenizer.chat_templates": ["tool_use"],
        "tokenizer.chat_template.tool_use": "tools",
    }
    file = save_gguf(original, tmp_path / "m.gguf", llama_cpp_tensors(plain), keys=keys)
    prepare(file, "--no-calibration")
    generation = GenerationConfig.from_pretrained(folder := tmp_path / "out")
    assert generation.eos_token_id == [2, 1, tokenizer.convert_tokens_to_ids("<|endoftext|>")]
    assert generation.temperature == 0.6
    templates = AutoTokenizer.from_pretrained(folder).chat_template
    assert templates == {"default": CHAT_TEMPLATE, "tool_use": "tools"}


def test_on_the_hub_it_is_planned_and_looked_up_from_its_headers(plain, hub, capsys):
    from vllm.engine.arg_utils import EngineArgs
    from vllm.plugins import load_general_plugins

    (hub.root / "F32").mkdir(parents=True)
    name = f"{NAME}/F32/" + save_gguf(plain, hub.root / "F32" / "m.gguf", tensors_a_file=10).name
    machine = "--ram=64GB", "--cores=8", "--bandwidth=50", "--gpu-memory=0", "--numa-nodes=1"
    main(["plan", name, "--json", *machine])
    size = sum(file.stat().st_size for file in hub.root.rglob("*.gguf"))
    assert json.loads(capsys.readouterr().out)["source_bytes"] == size
    load_general_plugins()
    args = EngineArgs(name, moe_backend="hybrid")
    assert (args.model_weights, args.served_model_name) == (name, name)
    assert AutoTokenizer.from_pretrained(args.tokenizer).chat_template == CHAT_TEMPLATE
    assert not hub.fetched
    assert EngineArgs(name).model == name
