"""GGUF files in llama.cpp's layout, named and written by the `gguf` package."""

import json
import re

import gguf
import numpy as np
import torch
from safetensors.torch import load_file

Type = gguf.GGMLQuantizationType
_ARCHITECTURES = {
    "granitemoe": gguf.MODEL_ARCH.GRANITE_MOE,
    "mixtral": gguf.MODEL_ARCH.LLAMA,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
    "deepseek_v3": gguf.MODEL_ARCH.DEEPSEEK2,
}
_PARTS = {"w1": "gate", "w2": "down", "w3": "up"}
_EXPERT = re.compile(r"layers\.(\d+)\..*experts\.(\d+)\.([a-z0-9]+)")


def llama_cpp_tensors(folder):
    """The model in `folder`, arranged as llama.cpp's converter arranges it."""
    config = json.loads((folder / "config.json").read_text())
    kind, heads = config["model_type"], config["num_attention_heads"]
    names = gguf.get_tensor_name_map(_ARCHITECTURES[kind], config["num_hidden_layers"])
    tensors, stacks = {}, {}
    for name, weight in load_file(folder / "model.safetensors").items():
        block = "blk." + name.split(".")[2] if ".layers." in name else ""
        if match := _EXPERT.search(name):
            part = _PARTS.get(match[3], match[3])
            stacks.setdefault(f"{block}.ffn_{part}_exps.weight", {})[int(match[2])] = weight
        elif "input_linear" in name:
            gate, up = weight.chunk(2, 1)
            tensors |= {f"{block}.ffn_gate_exps.weight": gate, f"{block}.ffn_up_exps.weight": up}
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
            tensors[names.get_name(name, (".weight", ".bias"))] = weight
    return tensors | {n: torch.stack([s[e] for e in sorted(s)]) for n, s in stacks.items()}


def save_gguf(folder, path, tensors=None, kind=Type.F32, tensors_a_file=0):
    """Returns the first file. A tensor may be given as its bytes and their type."""
    config = json.loads((folder / "config.json").read_text())
    architecture = gguf.MODEL_ARCH_NAMES[_ARCHITECTURES[config["model_type"]]]
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_a_file)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    writer.add_token_list([str(token) for token in range(config["vocab_size"])])
    for name, value in (tensors or llama_cpp_tensors(folder)).items():
        if isinstance(value, torch.Tensor):
            chosen = kind if value.ndim > 1 and "gate_inp" not in name else Type.F32
            value = gguf.quantize(np.ascontiguousarray(value.float().numpy()), chosen), chosen
        writer.add_tensor(name, value[0], raw_dtype=value[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(path.parent.glob(f"{path.stem}*.gguf"))
