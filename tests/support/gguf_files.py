"""GGUF files in llama.cpp's layout, named and written by the `gguf` package."""

import json
import re

import gguf
import numpy as np
import torch
from safetensors.torch import load_file

from support.gguf_keys import add_settings, add_tokenizer
from vllm_hybrid_moe.adapters.skeleton import load_skeleton
from vllm_hybrid_moe.calibrate.source import unquantised

Type = gguf.GGMLQuantizationType
_ARCHITECTURES = {
    "granitemoe": gguf.MODEL_ARCH.GRANITE_MOE,
    "mixtral": gguf.MODEL_ARCH.LLAMA,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
    "deepseek_v3": gguf.MODEL_ARCH.DEEPSEEK2,
    "deepseek_v2": gguf.MODEL_ARCH.DEEPSEEK2,
    "glm4_moe_lite": gguf.MODEL_ARCH.DEEPSEEK2,
    "glm_moe_dsa": gguf.MODEL_ARCH.GLM_DSA,
    "glm4_moe": gguf.MODEL_ARCH.GLM4_MOE,
    "gpt_oss": gguf.MODEL_ARCH.GPT_OSS,
    "minimax_m2": gguf.MODEL_ARCH.MINIMAXM2,
    "olmoe": gguf.MODEL_ARCH.OLMOE,
    "qwen2_moe": gguf.MODEL_ARCH.QWEN2MOE,
    "qwen3_next": gguf.MODEL_ARCH.QWEN3NEXT,
    "qwen3_5_moe_text": gguf.MODEL_ARCH.QWEN35MOE,
}
_PARTS = {"w1": "gate", "w2": "down", "w3": "up"}
_EXPERT = re.compile(r"layers\.(\d+)\..*experts\.(\d+)\.([a-z0-9]+)")


def _linear_attention(config, name, weight):
    """Qwen3.5's value heads are dealt out to the key heads in turn."""
    if name.endswith("norm.weight"):
        return weight if "linear_attn" in name else weight + 1
    weight = -weight.exp() if "A_log" in name else weight.squeeze(1) if "conv1d" in name else weight
    if config["model_type"] == "qwen3_next" or "linear_attn" not in name:
        return weight
    keys, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    axis = int("out_proj" in name)
    start = 2 * keys * config["linear_key_head_dim"] if re.search("qkv|conv1d", name) else 0
    rest, values = weight.tensor_split([start], axis)
    each, share = values.chunk(heads, axis), heads // keys
    return torch.cat([rest, *(head for turn in range(share) for head in each[turn::share])], axis)


def llama_cpp_tensors(folder):
    """The model in `folder`, arranged as llama.cpp's converter arranges it."""
    config = json.loads((folder / "config.json").read_text())
    kind, heads = config["model_type"], config["num_attention_heads"]
    names = gguf.get_tensor_name_map(_ARCHITECTURES[kind], config["num_hidden_layers"])
    tensors, stacks = {}, {}
    for name, weight in load_file(folder / "model.safetensors").items():
        block = "blk." + name.split(".")[2] if ".layers." in name else ""
        if "linear_num_key_heads" in config:
            weight = _linear_attention(config, name, weight)
        if match := _EXPERT.search(name):
            part = _PARTS.get(match[3], match[3])
            stacks.setdefault(f"{block}.ffn_{part}_exps.weight", {})[int(match[2])] = weight
        elif "input_linear" in name:
            gate, up = weight.chunk(2, 1)
            tensors |= {f"{block}.ffn_gate_exps.weight": gate, f"{block}.ffn_up_exps.weight": up}
        elif kind == "gpt_oss" and ".experts." in name:
            field, weight = ("bias", weight) if "bias" in name else ("weight", weight.mT)
            parts = {"gate": weight[:, ::2], "up": weight[:, 1::2]}
            for part, rows in ({"down": weight} if "down" in name else parts).items():
                tensors[f"{block}.ffn_{part}_exps.{field}"] = rows
        elif "in_proj_qkvz" in name:
            by_head = weight.unflatten(0, (config["linear_num_key_heads"], -1))
            qk, vz = by_head.tensor_split([2 * config["linear_key_head_dim"]], 1)
            *qkv, z = (part.flatten(0, 1) for part in (*qk.chunk(2, 1), *vz.chunk(2, 1)))
            tensors |= {f"{block}.attn_qkv.weight": torch.cat(qkv), f"{block}.attn_gate.weight": z}
        elif "kv_b_proj" in name:
            keys, values = weight.unflatten(0, (heads, -1)).tensor_split(
                [config["qk_nope_head_dim"]], 1
            )
            tensors |= {f"{block}.attn_k_b.weight": keys.mT, f"{block}.attn_v_b.weight": values}
        else:
            if kind in ("granitemoe", "mixtral") and re.search("[qk]_proj", name):
                # Rows i and i + half of a head are rotated together, and become neighbours.
                size, rows = config["hidden_size"] // heads, torch.arange(len(weight))
                weight = weight[rows // size * size + rows % size // 2 + rows % 2 * size // 2]
            name = name.replace("e_score_correction_bias", "e_score_correction.bias")
            name = name.replace("dt_bias", "dt_proj.bias").replace("sinks", "sinks.weight")
            tensors[names.get_name(name, (".weight", ".bias"))] = weight
    return tensors | {n: torch.stack([s[e] for e in sorted(s)]) for n, s in stacks.items()}


def save_gguf(folder, path, tensors=None, kind=Type.F32, tensors_a_file=0, keys=()):
    """Returns the first file. A tensor may be given as its bytes and their type.

    `keys` replace the file's own, or with None remove them. "{}" stands for the architecture.
    """
    config = json.loads((folder / "config.json").read_text())
    architecture = gguf.MODEL_ARCH_NAMES[_ARCHITECTURES[config["model_type"]]]
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_a_file)
    add_settings(writer, config)
    add_tokenizer(writer, folder, config["vocab_size"])
    for key, value in dict(keys).items():
        writer.kv_data[0].pop(key := key.format(architecture), None)
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, value in (tensors or llama_cpp_tensors(folder)).items():
        if isinstance(value, torch.Tensor):
            chosen = kind if value.ndim > 1 and not re.search("gate_inp|conv1d", name) else Type.F32
            value = gguf.quantize(np.ascontiguousarray(value.float().numpy()), chosen), chosen
        writer.add_tensor(name, value[0], raw_dtype=value[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(path.parent.glob(f"{path.stem}*.gguf"))


@torch.no_grad()
def assert_same_logits(checkpoint, model):
    ours, tokens = (
        load_skeleton(checkpoint, unquantised(checkpoint), torch.float32)[0],
        torch.arange(3, 63)[None],
    )
    torch.testing.assert_close(ours(tokens).logits, model(tokens).logits, rtol=0, atol=1e-4)
