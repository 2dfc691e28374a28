"""A bad source gets a message that names the file and the tensor."""

import json
import random
import struct

import gguf
import pytest
import torch
from safetensors.torch import load_file

from support.gguf_files import Type, llama_cpp_tensors, save_gguf
from support.sources import FORMATS, copy_without_weights, save_quantised, save_shards
from vllm_hybrid_moe.checkpoint.reader import PACK_FILE, Checkpoint
from vllm_hybrid_moe.errors import HybridMoEError

EXPERT, DENSE = "model.layers.1.mlp.experts.2.up_proj", "model.layers.1.self_attn.o_proj"
NAN, INF = float("nan"), float("inf")


def edited(plain, folder, name, edit):
    if name:
        save_quantised(plain, folder, FORMATS[name])
    else:
        copy_without_weights(plain, folder)
    stored = load_file((folder if name else plain) / "model.safetensors")
    edit(tensors := {key: value.clone() for key, value in stored.items()})
    save_shards(folder, tensors)
    return folder


@pytest.mark.parametrize(
    ("name", "tensor", "value"),
    [
        (None, f"{EXPERT}.weight", NAN),
        (None, f"{EXPERT}.weight", -INF),
        (None, f"{DENSE}.weight", NAN),
        ("fp8-block", f"{EXPERT}.weight", NAN),
        ("fp8-block", f"{EXPERT}.weight", -NAN),
        ("fp8-block", f"{EXPERT}.weight_scale_inv", INF),
        ("fp8-block", f"{DENSE}.weight", NAN),
        ("fp8-tensor", f"{DENSE}.weight_scale", NAN),
        ("mxfp4", f"{EXPERT}.weight_scale", 255),
        ("mxfp4", f"{DENSE}.weight_scale", 255),
        ("nvfp4", f"{EXPERT}.weight_scale", NAN),
        ("nvfp4", f"{EXPERT}.weight_global_scale", 0),
        ("modelopt-nvfp4", f"{EXPERT}.weight_scale_2", INF),
        ("modelopt-nvfp4", f"{DENSE}.weight_scale", NAN),
        ("ct-int4", f"{EXPERT}.weight_scale", NAN),
        ("gptq", f"{EXPERT}.scales", INF),
    ],
)
def test_a_value_that_is_not_finite(plain, tmp_path, prepare, name, tensor, value):
    source = edited(plain, tmp_path / "bad", name, lambda t: t[tensor].view(-1)[-1].fill_(value))
    with pytest.raises(SystemExit, match=f"NaN or infinite.* {tensor} in .*bad/model.safetensors"):
        prepare(source, "--no-calibration")
    assert not (tmp_path / "out" / PACK_FILE).exists()


def test_a_large_fp8_table_is_checked_to_its_end_in_little_memory(plain, tmp_path):
    table = torch.zeros(2**17, 256, dtype=torch.float8_e4m3fn)
    table[-1, -1] = NAN
    source = edited(plain, tmp_path / "bad", "fp8-block", lambda t: t.update(table=table))
    with torch.profiler.profile(profile_memory=True) as profile:  # noqa: SIM117
        with pytest.raises(HybridMoEError, match="NaN or infinite"):
            list(Checkpoint(source).checked_dense_tensors(["table"]))
    sizes = [event.cpu_memory_usage for event in profile.events() if event.name == "aten::to"]
    assert 0 < max(sizes) < table.nbytes


@pytest.mark.parametrize("tensor", ["blk.1.ffn_up_exps.weight", "blk.0.attn_q.weight"])
def test_a_gguf_scale_that_is_not_finite(plain, tmp_path, prepare, tensor):
    tensors = llama_cpp_tensors(plain)
    blocks = gguf.quantize(tensors[tensor].numpy(), Type.Q8_0)
    blocks.reshape(-1)[-34:-32] = 0xFF
    file = save_gguf(plain, tmp_path / "m.gguf", tensors | {tensor: (blocks, Type.Q8_0)})
    with pytest.raises(SystemExit, match=rf"NaN or infinite.* {tensor} in .*m\.gguf"):
        prepare(file, "--config", plain, "--no-calibration")


@pytest.mark.parametrize(
    ("name", "field", "replacement", "message"),
    [
        ("fp8-block", "weight_scale_inv", None, "weight of type F8_E4M3.*with no scale"),
        ("fp8-block", "weight_scale_inv", torch.ones(3, 1), r"weight_scale_inv .*\[3, 1\]"),
        ("gptq", "qzeros", None, "but no .*up_proj.qzeros"),
        ("gptq", "qzeros", torch.zeros(1, 24, dtype=torch.int32), "qweight .*3 bits a weight"),
        ("gptq", "g_idx", torch.full([128], 7, dtype=torch.int32), "g_idx"),
        ("gptq", "bias", torch.ones(256), "bias .*experts have no biases"),
        ("mxfp4", "weight_global_scale", torch.ones(1), "weight_global_scale"),
        ("nvfp4", "weight_scale", torch.ones(256, 4).to(torch.float8_e4m3fn), "NVFP4 scale"),
        ("nvfp4", "weight_global_scale", None, "but no .*up_proj.weight_global_scale"),
        ("modelopt-nvfp4", "weight_scale_2", torch.ones(3), "as the global scale"),
        (None, "weight", torch.ones(256, 128, dtype=torch.int16), "weight of type I16"),
    ],
)
def test_tensors_that_do_not_add_up(plain, tmp_path, prepare, name, field, replacement, message):
    def edit(tensors):
        tensors.pop(f"{EXPERT}.{field}", None)
        tensors.update({} if replacement is None else {f"{EXPERT}.{field}": replacement})

    with pytest.raises(SystemExit, match=f"model.safetensors.*{message}"):
        prepare(edited(plain, tmp_path / "bad", name, edit), "--no-calibration")


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quantised with 'bitsandbytes'"),
        ({"quant_method": "awq", "version": "GEMV"}, "AWQ in the layout 'gemv'"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "GPTQ in the layout 'marlin'"),
        ({"quant_method": "compressed-tensors", "transform_config": {"R1": 1}}, "rotated weights"),
        ({"quantization": {"quant_algo": "W4A16_AWQ"}}, "ModelOpt's W4A16_AWQ"),
        ({"quant_method": "gptq", "bits": "four"}, "quantization_config .* is damaged"),
    ],
)
def test_an_unknown_method(plain, tmp_path, prepare, section, message):
    copy_without_weights(plain, tmp_path / "bad", quantization_config=section)
    (tmp_path / "bad" / "model.safetensors").symlink_to(plain / "model.safetensors")
    with pytest.raises(SystemExit, match=message):
        prepare(tmp_path / "bad")


def test_a_missing_shard(plain, tmp_path):
    copy_without_weights(plain, folder := tmp_path / "bad")
    save_shards(folder, load_file(plain / "model.safetensors"), 3)
    (folder / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(
        HybridMoEError, match=r"00002-of-00003\S* which holds model\.\S* is missing"
    ):
        Checkpoint(folder)
    (folder / "model.safetensors.index.json").unlink()
    with pytest.raises(HybridMoEError, match=r"00002-of-00003.* is missing"):
        Checkpoint(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dtype": "F3_E1M1"}, "of type F3_E1M1"),
        ({"shape": [2**40, 2**40]}, "claims the shape"),
        ({"shape": [2**58], "data_offsets": [0, 2**60]}, "ends at byte"),
        ({"data_offsets": [-4, "x"]}, "is damaged"),
    ],
)
def test_a_safetensors_entry(plain, tmp_path, changes, message):
    data = (plain / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    header[f"{EXPERT}.weight"] |= changes
    text = json.dumps(header).encode()
    copy_without_weights(plain, folder := tmp_path / "bad")
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data[end:])
    with pytest.raises(HybridMoEError, match=f"model.safetensors.* {EXPERT}.weight {message}"):
        Checkpoint(folder)


@pytest.mark.parametrize(
    ("after", "offset", "number", "message"),
    [
        (b"GGUF", 4, struct.pack("<Q", 2**60), "claims 1152921504606846976 tensors"),
        (b"general.architecture", 4, struct.pack("<Q", 2**60), "general.architecture claims"),
        (b"tokenizer.ggml.tokens", 8, struct.pack("<Q", 2**60), "ggml.tokens claims"),
        (b"output.weight", 0, struct.pack("<I", 2**30), "output.weight claims .* dimensions"),
        (b"output.weight", 4, struct.pack("<Q", 2**60), "output.weight ends at byte"),
        (b"output.weight", 20, struct.pack("<I", 999), "output.weight has the unknown type 999"),
        (b"output.weight", 20, struct.pack("<I", Type.Q8_1), "output.weight of type Q8_1"),
    ],
)
def test_a_gguf_header(plain, tmp_path, after, offset, number, message):
    data = bytearray((file := save_gguf(plain, tmp_path / "m.gguf")).read_bytes())
    start = data.index(after) + len(after) + offset
    data[start : start + len(number)] = number
    file.write_bytes(data)
    with pytest.raises(HybridMoEError, match=rf"m\.gguf.*{message}"):
        Checkpoint(file, config=plain)


@pytest.mark.parametrize("name", ["gguf", "fp8-block", "gptq-zeros", "ct-int4-zeros", "mxfp4"])
def test_a_mangled_header_or_a_cut_file_is_read_or_refused(plain, tmp_path, name):
    if name == "gguf":
        model = file = save_gguf(plain, tmp_path / "m.gguf", kind=Type.Q4_0)
        header = gguf.GGUFReader(file).data_offset
    else:
        save_quantised(plain, model := tmp_path / "bad", FORMATS[name])
        file = model / "model.safetensors"
        header = 8 + int.from_bytes(file.read_bytes()[:8], "little")
    sound, chance, refused = file.read_bytes(), random.Random(0), 0
    for _ in range(100):
        data = bytearray(sound[: chance.randrange(len(sound))] if chance.random() < 0.1 else sound)
        place = chance.randrange(min(header, len(data)))
        data[place] = chance.choice([data[place] ^ 1, 0xFF, *b"09"])
        file.write_bytes(data)
        try:
            checkpoint = Checkpoint(model, config=plain)
            checkpoint.check_convertible()
            list(checkpoint.dense_tensors(decoded=True))
            read = checkpoint.expert_codes if checkpoint.four_bit else checkpoint.expert
            for layer, experts in checkpoint.reading_order(checkpoint.layers):
                read(layer, experts[-1])
        except HybridMoEError:
            refused += 1
    assert refused >= 20
