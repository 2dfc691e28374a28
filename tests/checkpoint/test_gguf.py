"""llama.cpp's files as the only source of weights."""

import json
import shutil

import gguf
import numpy as np
import pytest
import torch

from support.families import MULTIMODAL, build, save_multimodal
from support.gguf_files import Type, assert_same_logits, llama_cpp_tensors, save_gguf
from support.models import tiny_model
from support.sources import copy_without_weights
from vllm_hybrid_moe.adapters.transformers import from_pretrained
from vllm_hybrid_moe.checkpoint.reader import PACK_FILE, Checkpoint
from vllm_hybrid_moe.cli import main
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.pack.reader import Pack

DOWN = "blk.1.ffn_down_exps.weight"


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def random_blocks(kind, *shape):
    """Any bytes are a block, unless its scales are too large to be numbers."""
    size, size_in_bytes = gguf.GGML_QUANT_SIZES[kind]
    count = np.prod(shape) // size
    blocks = np.random.default_rng(0).integers(256, size=(2 * count, size_in_bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        sound = np.abs(gguf.dequantize(blocks, kind)).max(1) < 1e30
    return blocks[sound][:count].reshape(*shape[:-1], -1)


@pytest.mark.parametrize("family", ["granitemoe", "mixtral", "qwen3_moe", "deepseek_v3"])
def test_split_files_give_the_model_that_they_were_made_from(tmp_path, prepare, family):
    tiny_model(
        original := tmp_path / "original", family, tie_word_embeddings=family == "granitemoe"
    )
    first = save_gguf(original, tmp_path / "model.gguf", tensors_a_file=5)
    prepare(original, "--no-calibration", output=tmp_path / "expected")
    # As beside a GGUF file of DeepSeek, whose own configuration says FP8.
    copy_without_weights(original, tmp_path / "config", quantization_config={"quant_method": "fp8"})
    any_part = first.with_name(first.name.replace("00001-of", "00002-of"))
    prepare(any_part, "--config", tmp_path / "config", "--no-calibration")

    ours, theirs = (Checkpoint(tmp_path / name) for name in ("out", "expected"))
    assert ours.config == theirs.config
    assert_same(dict(ours.dense_tensors()), dict(theirs.dense_tensors()))
    assert len({Pack(c.folder / PACK_FILE).fingerprint for c in (ours, theirs)}) == 1
    assert Pack(ours.folder / PACK_FILE).origin.identity == ours.identity


@pytest.mark.parametrize("kind", [Type.F16, *gguf.quants._type_traits], ids=lambda kind: kind.name)
def test_every_type_that_gguf_dequantises(plain, tmp_path, kind):
    blocks = random_blocks(kind, 3, 128, 256)
    file = save_gguf(plain, tmp_path / "m.gguf", llama_cpp_tensors(plain) | {DOWN: (blocks, kind)})
    expected = torch.from_numpy(gguf.dequantize(blocks, kind)[2])
    assert_same(Checkpoint(file, config=plain).expert(1, 2).down, expected)


@pytest.mark.parametrize("kind", [Type.Q4_0, Type.MXFP4], ids=lambda kind: kind.name)
def test_plain_four_bit_types_are_kept_exactly(plain, tmp_path, prepare, kind):
    file = save_gguf(plain, tmp_path / "m.gguf", kind=kind)
    assert prepare(file, "--config", plain, "--no-calibration")["recipe"] == "exact"
    stored = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(file).tensors}
    expected = [stored[f"blk.1.ffn_{part}_exps.weight"][2] for part in ("gate", "up", "down")]
    packed = Pack(tmp_path / "out" / PACK_FILE).layers[1].dequantise(2, precise=True)
    assert_same([matrix.numpy() for matrix in packed], expected)
    dense = dict(Checkpoint(tmp_path / "out").dense_tensors())
    assert_same(
        dense["model.layers.0.self_attn.v_proj.weight"].numpy(), stored["blk.0.attn_v.weight"]
    )


def test_the_first_mixtral_files_with_a_tensor_for_each_expert(tmp_path):
    tiny_model(original := tmp_path / "original")
    tensors = llama_cpp_tensors(original)
    for name in [name for name in tensors if "_exps" in name]:
        tensors |= {name.replace("_exps", f".{n}"): w for n, w in enumerate(tensors.pop(name))}
    file = save_gguf(original, tmp_path / "m.gguf", tensors)
    assert_same(
        list(Checkpoint(file, config=original).expert(1, 7)),
        list(Checkpoint(original).expert(1, 7)),
    )


@pytest.mark.slow
def test_calibration_needs_no_other_weights_and_the_folder_no_gguf(plain, tmp_path, prepare):
    copy_without_weights(plain, beside := tmp_path / "beside")
    figures = prepare(
        save_gguf(plain, beside / "m.gguf", kind=Type.Q8_0), "--quick", "--workers", 1
    )
    assert 0 < figures["kl"] < 0.2
    shutil.rmtree(beside)
    tokens = torch.arange(40)[None]
    ours, theirs = (
        from_pretrained(m, critical="all")(tokens).logits for m in (tmp_path / "out", plain)
    )
    assert torch.cosine_similarity(ours, theirs, -1).median() > 0.95


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mixtral"}, "is a qwen3moe model, and config.json is of a mixtral"),
        ({"num_experts_per_tok": 1}, "expert_used_count 2, and config.json 1"),
        ({"rope_parameters": {"rope_theta": 5e6}}, "rope.freq_base"),
        ({"num_hidden_layers": 1}, "has 2 layers, and config.json 1"),
        ({"vocab_size": 100}, "no token_embd.weight of shape"),
    ],
)
def test_another_models_configuration_is_refused(plain, tmp_path, prepare, changes, message):
    copy_without_weights(plain, tmp_path / "config", **changes)
    with pytest.raises(SystemExit, match=rf"m\.gguf .*{message}.*--config"):
        prepare(save_gguf(plain, tmp_path / "m.gguf"), "--config", tmp_path / "config")


def test_a_configuration_beside_the_file_replaces_its_own(plain, tmp_path):
    copy_without_weights(plain, beside := tmp_path / "beside", rms_norm_eps=0.5)
    checkpoint = Checkpoint(save_gguf(plain, beside / "m.gguf"))
    assert checkpoint.folder == beside and checkpoint.config["rms_norm_eps"] == 0.5


@pytest.mark.parametrize("kind", ["kimi_k25", "qwen3_5_moe"])
def test_of_a_multimodal_original_the_text_model_is_taken(tmp_path, prepare, kind):
    save_multimodal(kind, original := tmp_path / "original")
    (model := build(MULTIMODAL[kind][0])).save_pretrained(tmp_path / "text")
    file = save_gguf(tmp_path / "text", tmp_path / "m.gguf")
    assert_same_logits(Checkpoint(file, config=original), model)
    prepare(file, "--config", original, "--no-calibration")
    config = Checkpoint(tmp_path / "out").config
    assert config["architectures"] == [type(model).__name__]
    assert config["model_type"] == ("kimi_k2" if "kimi" in kind else model.config.model_type)


@pytest.mark.parametrize("kind", ["deepseek_v3", "glm4_moe_lite"])
def test_the_file_says_which_layers_are_dense_if_the_original_does_not(tmp_path, prepare, kind):
    tiny_model(original := tmp_path / "original", "deepseek_v3")
    file, path = save_gguf(original, tmp_path / "m.gguf"), original / "config.json"
    config = json.loads(path.read_text()) | {"model_type": kind, "architectures": None}
    dense = config.pop("first_k_dense_replace")
    path.write_text(json.dumps(config))
    prepare(file, "--config", original, "--no-calibration")
    assert Checkpoint(tmp_path / "out").config["first_k_dense_replace"] == dense == 1


def test_a_forks_type_is_not_called_damage(plain, tmp_path):
    data = bytearray((file := save_gguf(plain, tmp_path / "m.gguf")).read_bytes())
    # After the name come the number of dimensions and the three sizes.
    data[data.index(DOWN.encode()) + len(DOWN) + 4 + 3 * 8] = 144
    file.write_bytes(data)
    with pytest.raises(HybridMoEError, match=r"type 144.*ik_llama\.cpp.*such as Q4_K_M\.$"):
        Checkpoint(file)


def test_mistakes_in_naming_the_files(plain, tmp_path, prepare):
    first = save_gguf(plain, tmp_path / "m.gguf", tensors_a_file=10)
    shutil.copy(first, tmp_path / "renamed.gguf")
    (tmp_path / "m-00002-of-00003.gguf").unlink()
    for words, message in [
        ((plain, "--config", plain), "--config goes with a GGUF file"),
        ((first, "--config", plain), "m-00002-of-00003.gguf is missing"),
        ((tmp_path / "renamed.gguf", "--config", plain), "the model has 3 files"),
        ((tmp_path / "no" / "m.gguf", "--config", plain), "There is no file"),
        ((plain, "--no-calibration", "--quick"), "--quick is for calibration"),
        ((plain, "--no-calibration", "--recipe", "2.5+2"), "the same bits"),
    ]:
        with pytest.raises(SystemExit, match=message):
            prepare(*words)
    shutil.copy(plain / "config.json", tmp_path)
    with pytest.raises(SystemExit, match="To use a GGUF file, give its name"):
        prepare(tmp_path)


def test_eval_takes_the_gguf_file_as_its_reference(plain, tmp_path, prepare, capsys):
    file = save_gguf(plain, tmp_path / "m.gguf", kind=Type.Q4_0)
    prepare(file, "--config", plain, "--no-calibration")
    words = "--text", __file__, "--windows", "1", "--window", "64", "--set", "critical=all"
    main(["eval", str(tmp_path / "out"), *words, "--json"])
    assert 0 < json.loads(capsys.readouterr().out)["kl"] < 1e-3
