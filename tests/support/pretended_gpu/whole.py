"""Loads a whole model as vLLM's CUDA worker does, and runs its MoE blocks beside a reference."""

import json
import re
from bisect import bisect_right
from contextlib import contextmanager
from unittest.mock import Mock, patch

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.initialization import no_init_weights
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import activation
from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.fused_moe.router import (
    cpu_router,
    fused_topk_bias_router,
    router_factory,
)
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.fused_moe.runner import moe_runner
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype

from support.families import PRECISE, expert_modules, sqrt_softplus_top_k, weights_of
from support.layers import relative_error
from support.pretended_gpu.card import Card
from support.published import FAMILIES, published_config, shrunk_config
from support.sources import FORMATS, save_quantised
from vllm_hybrid_moe.checkpoint.config import text_config
from vllm_hybrid_moe.plugin import description, loading
from vllm_hybrid_moe.plugin.description import building, pretence

FILE, SECTION = "model.safetensors", "quantization_config"
FP8, TABLE_SCALE = torch.float8_e4m3fn, 2**-10
TOKENS = 64
IDS = torch.arange(TOKENS) * 7
# A module that sees this platform routes in plain torch.
NO_KERNELS = Mock(wraps=current_platform, is_cpu=lambda: True, is_cuda_alike=lambda: False)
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


class InRam(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        def moved(value):
            is_device = isinstance(value, str | torch.device)
            return "cpu" if is_device and str(value).startswith("cuda") else value

        kwargs = {key: moved(value) for key, value in (kwargs or {}).items() if key != "pin_memory"}
        return func(*map(moved, args), **kwargs)


class Reads(TorchDispatchMode):
    """Which of a checkpoint's tensors nothing has read."""

    def __init__(self):
        super().__init__()
        self._starts, self._tensors, self.unread = [], [], set()

    def watch(self, tensors):
        for name, tensor in tensors:
            place = bisect_right(self._starts, tensor.data_ptr())
            self._starts.insert(place, tensor.data_ptr())
            self._tensors.insert(place, (name, tensor))
            self.unread.add(name)
            yield name, tensor

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        for read in () if func.is_view else tree_leaves(args):
            if isinstance(read, torch.Tensor) and (
                n := bisect_right(self._starts, read.data_ptr())
            ):
                name, tensor = self._tensors[n - 1]
                if read.data_ptr() < tensor.data_ptr() + tensor.nbytes:
                    self.unread.discard(name)
        return func(*args, **kwargs or {})


def randomise(model):
    """In numbers that bf16 holds, so that the file has the reference's very weights."""
    for name, values in model.state_dict().items():
        if name.endswith("tid2eid"):
            values.copy_(torch.rand(len(values), 32).argsort()[:, : values.shape[1]])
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


def configure(folder, **flags):
    return EngineArgs(
        str(folder),
        dtype="bfloat16",
        skip_tokenizer_init=True,
        max_model_len=1024,
        max_num_seqs=4,
        compilation_config={"mode": 0, "custom_ops": ["none"]},
        **flags,
    ).create_engine_config()


@contextmanager
def as_a_worker(config):
    config.device_config.device = torch.device("cpu")
    building._do_without_the_tokenizer(config)
    current_device = patch.object(torch.cuda, "current_device", lambda: "cpu")
    with set_current_vllm_config(config), InRam(), current_device:
        if not torch.distributed.is_initialized():
            init_distributed_environment(1, 0, f"file://{config.model_config.model}.g", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
        yield


def load(config, report):
    """A parameter starts as NaN, which shows any part of it that no tensor fills."""
    loader, reads = loading.HybridLoader, Reads()
    tensors, load_weights = loader.get_all_weights, loader.load_weights

    def checked(self, model, model_config):
        floats = {n: p for n, p in model.named_parameters() if p.is_floating_point()}
        for values in floats.values():
            values.data.fill_(torch.nan)
        with reads:
            load_weights(self, model, model_config)
        report["missing"] = [name for name, p in floats.items() if p.float().isnan().any()]
        report["left_over"] = sorted(reads.unread)

    loader.get_all_weights = lambda *args: reads.watch(tensors(*args))
    loader.load_weights, loading.device_for = checked, lambda _: None
    loading.choose_loader(config)
    with as_a_worker(config):
        return get_model(vllm_config=config)


def run_block(model, path, x, config=None):
    """`path` is that of its experts. `config` is vLLM's, and None in Transformers."""
    block = model.get_submodule(path.rpartition(".experts")[0]).float()
    ids = [IDS] if "DeepseekV4" in type(block).__name__ else []
    if config is None:
        if hasattr(block, "self_attn"):  # Gemma has no module for the block.
            return block.experts(x, *block.router(x)[:0:-1])
        y = block(x[None], *ids)
        return (y[0] if isinstance(y, tuple) else y).reshape(x.shape)
    with as_a_worker(config), set_forward_context(None, config):
        if hasattr(block, "self_attn"):
            with patch(f"{type(block).__module__}.current_platform", NO_KERNELS):
                return block.experts(x, block.router(x))
        is_theirs = type(block).__module__.startswith("transformers")
        y = block(x[None] if is_theirs else x.clone(), *ids)
    if hasattr(y, "shared_gate"):  # Qwen3.8 leaves this sum to its next kernel.
        y = y.routed + y.shared_gate.sigmoid() * y.shared
    return y.reshape(x.shape)


def _routed(model):
    return {
        int(re.findall(r"layers\.(\d+)", name)[0]): (name, module)
        for name, module in model.named_modules()
        if isinstance(module, RoutedExperts)
    }


def _matrices(module, expert):
    if not isinstance(module, RoutedExperts):
        return weights_of(module, expert)
    gate, up = module.w13_weight[expert].chunk(2)
    return {"gate": gate, "up": up, "down": module.w2_weight[expert]}


def compare(model, config, reference, plain):
    """Of each layer: the pack's weights, the block with those, and the block with no experts."""
    if plain:
        theirs = _routed(reference)
    else:
        paths = {module: name for name, module in reference.named_modules()}
        theirs = {n: (paths[module], module) for n, module in expert_modules(reference).items()}
    ours, pack = _routed(model), model.hybrid_moe.experts.pack
    assert ours.keys() == theirs.keys()
    # Large enough to reach the limits of 7 and 10.
    x = 4 * torch.randn(TOKENS, config.model_config.get_hidden_size())
    for layer, (path, module) in theirs.items():
        stored, weights, downs = pack.layers[layer], 0, []
        for expert in range(stored.shape.experts):
            packed = stored.dequantise(expert, precise=True)
            for part, exact in _matrices(module.float(), expert).items():
                error = (getattr(packed, part) - exact).norm() / exact.norm()
                weights = max(weights, error.item())
                exact.copy_(getattr(packed, part))
            downs.append(exact)
        y = run_block(model, ours[layer][0], x, config)
        block = relative_error(y, run_block(reference, path, x, plain))
        for down in downs:
            down.neg_()
        wrong = relative_error(y, run_block(reference, path, x, plain))
        yield {"weights": weights, "block": float(block), "negated": float(wrong)}


def _route_in_torch():
    """In place of the ops that take only a GPU's tensors."""

    def sqrt_softplus(gating_output, topk, renormalize, input_tokens, **options):
        named = "e_score_correction_bias", "routed_scaling_factor", "hash_indices_table"
        bias, scale, table = (options[key] for key in named)
        assert options["scoring_func"] == "sqrtsoftplus"
        return sqrt_softplus_top_k(
            gating_output, topk, renormalize, bias, scale, input_tokens, table
        )

    torch.ops.vllm.moe_forward = moe_runner._moe_forward
    torch.ops.vllm.moe_forward_shared = moe_runner._moe_forward_shared
    GateLinear.forward = ReplicatedLinear.forward
    cpu_router._sqrtsoftplus_bias_topk = sqrt_softplus_top_k
    fused_topk_bias_router.fused_topk_bias = sqrt_softplus


def prepare(name, folder, renamed=()):
    """Saves the model. Returns its reference, and vLLM's configuration if that is vLLM's."""
    torch.manual_seed(0)
    pretence.card.major, pretence.card.minor = FAMILIES[name].capability
    Card().install()
    _route_in_torch()
    registry._run_in_subprocess = lambda function: function()
    description._ask_once = lambda _, request: description.in_this_process(request)
    stated = shrunk_config(name)
    building._stand_in_for_own_code(stated | {"auto_map": {}})
    folder.mkdir()
    reference = None if name in FUSED else save_by_transformers(stated, folder)
    (folder / "config.json").write_text(json.dumps(stated))
    plain = None if reference else configure(folder, moe_backend="triton")
    reference = reference or save_by_vllm(name, plain, folder)
    tensors = {key: values.clone() for key, values in load_file(folder / FILE).items()}
    for old, new in (RENAMED.get(name, {}) | dict(renamed)).items():
        tensors = {re.sub(old, new, key): values for key, values in tensors.items()}
    save_file(tensors, folder / FILE)
    return reference, plain


def serve(folder, report, recipe="3+2", **flags):
    settings = {"hybrid_moe": PRECISE | {"threads": 1, "recipe": recipe}}
    config = configure(folder, moe_backend="hybrid", additional_config=settings, **flags)
    return load(config, report), config


@torch.no_grad()
def whole(name, folder, renamed=(), files=()):
    reference, plain = prepare(name, folder, renamed)
    for file, content in dict(files).items():
        (folder / file).write_text(json.dumps(content))
    model, config = serve(folder, report := {})
    return report | {"layers": list(compare(model, config, reference, plain))}


def _to_fp8(folder):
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


def _to_mxfp4(name, folder):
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


def in_mxfp4(name, folder):
    prepare(name, folder)
    _to_mxfp4(name, folder)
    torch.ops.deep_gemm.transform_sf_into_required_layout = lambda sf, *_, **__: sf
    model, _ = serve(folder, report := {}, recipe="source")
    layers = model.hybrid_moe.experts.pack.layers.values()
    return report | {"formats": sorted({layer.shape.format.name for layer in layers})}


def quantised(name, folder, kind):
    """Dense layers too. ModelOpt also stores scales for the KV cache."""
    prepare(name, plain := folder.with_name("plain"))
    save_quantised(plain, folder, FORMATS[kind])
    tensors = {key: values.clone() for key, values in load_file(folder / FILE).items()}
    for key in [key for key in tensors if "modelopt" in kind and key.endswith("_proj.weight")]:
        stem = key.removesuffix("weight")
        tensors[stem + "input_scale"] = torch.ones(())
        if stem.endswith(("k_proj.", "v_proj.")):
            tensors[f"{stem}{stem[-7]}_scale"] = torch.ones(())
    save_file(tensors, folder / FILE)
    model, _ = serve(folder, report := {}, recipe="auto")
    first = next(iter(model.hybrid_moe.experts.pack.layers.values()))
    return report | {"format": first.shape.format.name}


def _table(model):
    return next(m for name, m in model.named_modules() if name.endswith(".ngram_embedding"))


@torch.no_grad()
def with_table(name, folder, engram_config, fp8):
    """Qwen3.8, and rows of its n-gram table, fetched as in a step."""
    reference, _ = prepare(name, folder)
    if fp8:
        _to_fp8(folder)
    model, config = serve(folder, report := {}, engram_config=engram_config)
    table, exact = _table(model), _table(reference).weight
    ids = torch.randint(
        len(exact), (TOKENS, config.model_config.hf_text_config.heads_per_ngram * 2)
    )
    if len(table.weight):  # A GPU reads these from RAM by itself.
        rows = table.weight.float()[ids].flatten(1)
    else:
        table.copy_ids_to_host(ids)
        table.stage_rows(TOKENS)
        rows = table.staged_rows(TOKENS).float()
    exact = exact[ids].flatten(1)
    if fp8:
        rows, exact = rows * table.weight_scale, (exact / TABLE_SCALE).to(FP8).float() * TABLE_SCALE
    return report | {
        "layers": list(compare(model, config, reference, None)),
        "rows_agree": torch.equal(rows, exact),
        "kind": type(table).__name__,
    }
