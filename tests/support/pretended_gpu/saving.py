"""Random checkpoints, with the tensors' names and types that their publishers use."""

import json
import re
from unittest.mock import patch

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn.functional import linear
from transformers.initialization import no_init_weights
from vllm.model_executor.layers import activation
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.fused_moe.router import (
    router_factory,
)
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

from support.pretended_gpu.in_ram import NO_KERNELS, as_a_worker
from support.published import published_config, shrunk_config
from vllm_hybrid_moe.checkpoint.config import text_config

FILE, SECTION = "model.safetensors", "quantization_config"
FP8, TABLE_SCALE = torch.float8_e4m3fn, 2**-10
_USUAL = {"gate_up_proj": "gate_proj up_proj", "qkv_proj": "q_proj k_proj v_proj"}
# Transformers lacks these, so their tensors are vLLM's parameters, with the fused ones cut up.
FUSED = {
    "bailing_moe": _USUAL,
    "step3p5": _USUAL,
    "kimi_k3": _USUAL
    | {
        "in_proj_qkvgfab": "q_proj k_proj v_proj g_proj f_a_proj b_proj",
        "conv1d": "q_conv1d k_conv1d v_conv1d",
        "fused_qkv_a_g_proj": "q_a_proj kv_a_proj_with_mqa g_proj",
    },
    "deepseek_v41": _USUAL | {"fused_wqa_wkv": "wq_a wkv", "fused_wkv_wgate": "wkv wgate"},
}
_NUMBERED = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
# To the publisher's names, as vLLM's `load_weights` reads them.
RENAMED = {
    "bailing_moe": {"experts.routed_experts.e_score_correction_bias": "gate.expert_bias"},
    "step3p5": {"moe.share_expert": "share_expert"},
    "kimi_k25": {r"model\.blocks": "model.layers", r"^model\.": "", "encoder.patch": "patch"},
    "kimi_k3": {rf"(experts\.\d+)\.{old}": rf"\1.{new}" for old, new in _NUMBERED.items()},
    "deepseek_v4": {
        r"^model\.": "",
        "embed_tokens": "embed",
        r"hc_head\.hc": "hc_head",
        r"\.attn\.norm": ".attn.kv_norm",
    },
    "deepseek_v41": {
        r"^language_model\.(model\.)?": "",
        "lm_head": "head",
        "embed_tokens.weight_scale_inv": "embed.scale",
        "embed_tokens": "embed",
        "e_score_correction_bias": "bias",
        **_NUMBERED,
    },
}


def randomise(model):
    """In numbers that bf16 holds, so that the file has the reference's very weights."""
    for name, values in model.state_dict().items():
        if name.endswith("tid2eid"):
            values.copy_(torch.rand(len(values), 32).argsort()[:, : values.shape[1]])
        elif values.dtype == torch.uint8:  # Exponents of scales, where a stray 255 is NaN.
            values.fill_(127)
        elif values.is_floating_point():
            # A router's bias must not outweigh its scores.
            mean, spread = (0, 1 / 16) if values.ndim > 1 or "bias" in name else (1, 0.2)
            values.copy_((mean + spread * torch.randn(values.shape)).bfloat16())
    return model.requires_grad_(False).eval()


def save_by_transformers(config, folder):
    stated = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    kind = "ImageTextToText" if "vision_config" in config else "CausalLM"
    with no_init_weights():
        model = getattr(transformers, f"AutoModelFor{kind}").from_config(
            stated, dtype=torch.bfloat16, experts_implementation="eager"
        )
    model.tie_weights()
    randomise(model).save_pretrained(folder)
    return model.float()


def _parts(model, fused):
    for name, values in model.named_parameters():
        path, _, field = name.rpartition(".")
        module, (parent, _, own) = model.get_submodule(path), path.rpartition(".")
        if field in ("w13_weight", "w2_weight"):
            parts = ["down_proj"] if field == "w2_weight" else ["gate_proj", "up_proj"]
            for part, stack in zip(parts, values.chunk(len(parts), 1), strict=True):
                if parent.endswith(".moe.experts"):  # Step stacks them.
                    yield f"{parent.removesuffix('experts')}{part}.weight", stack
                else:
                    yield from ((f"{parent}.{n}.{part}.weight", w) for n, w in enumerate(stack))
        elif own in fused:
            parts = fused[own].split()
            sizes = getattr(module, "output_sizes", [len(values) // len(parts)] * len(parts))
            for part, rows in zip(parts, values.split(sizes), strict=False):
                yield f"{parent}.{part}.{field}", rows
        else:
            yield name, values


def _plain_experts(method, layer, x, topk_weights, topk_ids, **_):
    """In place of vLLM's kernel, with its weights and its own activation."""
    config = layer.moe_config
    if layer.activation.value == "situ":
        op = activation.SituAndMul(config.activation_situ_beta, config.activation_situ_linear_beta)
    elif layer.activation.value == "swiglustep":
        op = activation.SwigluStepAndMul()
    else:
        limit = layer.swiglu_limit
        op = activation.SiluAndMulWithClamp(limit) if limit else activation.SiluAndMul()
    return sum(
        (topk_weights * (topk_ids == n)).sum(1, keepdim=True)
        * linear(op.forward_native(linear(x, gate_up)), down)
        for n, (gate_up, down) in enumerate(zip(layer.w13_weight, layer.w2_weight, strict=True))
    )


def save_by_vllm(name, config, folder):
    """With vLLM's own unquantised layer, and the router that it has in plain torch."""
    UnquantizedFusedMoEMethod.apply = _plain_experts
    in_torch = patch.object(router_factory, "current_platform", NO_KERNELS)
    with (
        as_a_worker(config),
        in_torch,
        torch.device("cpu"),
        set_default_torch_dtype(torch.bfloat16),
    ):
        model = randomise(initialize_model(config))
    save_file({key: w.data.clone() for key, w in _parts(model, FUSED[name])}, folder / FILE)
    return model


def to_fp8(folder):
    """As Qwen's is: a scale for each block of a matrix, and one for all shards of the table."""
    tensors, config = load_file(folder / FILE), json.loads((folder / "config.json").read_text())
    kept, changed = [], {}
    for name, values in tensors.items():
        if ".shard_" in name:
            changed[name] = (values / TABLE_SCALE).to(FP8)
            changed[name.partition("shard_")[0] + "weight_scale"] = torch.tensor([TABLE_SCALE])
        elif re.search(r"experts\.\d|attn\.(\w_proj|out_proj|in_proj_(qkv|z))\.", name):
            blocks = values.float().unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
            scales = blocks.abs().amax((1, 3), keepdim=True) / torch.finfo(FP8).max
            changed[name] = (blocks / scales).to(FP8).view(values.shape)
            changed[f"{name}_scale_inv"] = scales.squeeze(1, 3)
        elif values.ndim == 2:
            kept.append(name.removesuffix(".weight"))
    save_file({n: values.clone() for n, values in (tensors | changed).items()}, folder / FILE)
    section = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    section |= {"weight_block_size": [128, 128], "modules_to_not_convert": kept}
    (folder / "config.json").write_text(json.dumps(config | {SECTION: section}))


def to_mxfp4(name, folder):
    """In DeepSeek's or Kimi's published form, with codes that mean nothing."""
    codes, scale = ("weight_packed", "weight_scale") if name == "kimi_k3" else ("weight", "scale")
    dense = r"^layers.*(w(q_a|q_b|o_a|o_b|[123])|attn\.wkv)\.weight"
    tensors = {}
    for key, values in load_file(folder / FILE).items():
        stem = key.removesuffix("weight")
        if ".experts." in key:
            tensors[stem + codes] = torch.randint_like(values[:, ::2], 256, dtype=torch.uint8)
            tensors[stem + scale] = torch.full_like(values[:, ::32], 120, dtype=torch.uint8)
        elif re.search(dense, key):
            tensors[key] = values.to(FP8)
            tensors[stem + scale] = torch.ones_like(values[::128, ::128]).to(torch.float8_e8m0fnu)
        else:
            tensors[key] = values.clone()
    save_file(tensors, folder / FILE)
    config, published = shrunk_config(name), published_config(name)
    text_config(config)[SECTION] = text_config(published)[SECTION]
    (folder / "config.json").write_text(json.dumps(config))
