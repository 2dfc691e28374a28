"""Tiny models with an MTP layer, which Transformers does not build."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

from support.families import build


def with_prediction_layer(folder, family="deepseek_v3"):
    """One MoE layer, and for MTP a copy that is fed the next token and a little of the first's
    output. So it guesses often, and only with its own experts, which are in reverse order."""
    layers = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "mlp_layer_types": ["sparse"]}
    model = build(family, **layers, n_group=1, topk_group=1)
    embedding = model.model.embed_tokens.weight
    # So that the MTP layer's norm leaves it as it is.
    embedding /= embedding.square().mean(-1, keepdim=True).sqrt().clamp(min=1e-6)
    model.save_pretrained(folder)
    tensors, last = load_file(folder / "model.safetensors"), model.config.n_routed_experts - 1
    same = torch.eye(model.config.hidden_size)
    added = {
        **{f"{name}.weight": same.diag() for name in ("enorm", "hnorm", "shared_head.norm")},
        "eh_proj.weight": torch.cat([same, 0.1 * same], 1),
        "shared_head.head.weight": tensors["lm_head.weight"],
        "embed_tokens.weight": embedding,
    }
    for name, values in tensors.items():
        if own := name.partition("layers.0.")[2]:
            own = re.sub(r"(?<=\.experts\.)\d+", lambda number: str(last - int(number[0])), own)
            added[own] = values.flip(0) if own.startswith("mlp.gate.") else values
    tensors |= {f"model.layers.1.{name}": values for name, values in added.items()}
    save_file({k: v.clone() for k, v in tensors.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))
    return folder
