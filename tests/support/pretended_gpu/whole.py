"""Loads a whole model as vLLM's CUDA worker does, and runs its MoE blocks beside a reference."""

import json
import re
from bisect import bisect_right
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.router import (
    cpu_router,
    fused_topk_bias_router,
)
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.fused_moe.runner import moe_runner
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models import registry

from support.families import PRECISE, expert_modules, sqrt_softplus_top_k, weights_of
from support.layers import relative_error
from support.pretended_gpu.card import Card
from support.pretended_gpu.in_ram import NO_KERNELS, as_a_worker
from support.pretended_gpu.saving import (
    FILE,
    FP8,
    FUSED,
    RENAMED,
    TABLE_SCALE,
    save_by_transformers,
    save_by_vllm,
    to_fp8,
    to_mxfp4,
)
from support.published import FAMILIES, shrunk_config
from support.sources import FORMATS, save_quantised
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.plugin import description, loading
from vllm_hybrid_moe.plugin.description import building, pretence

TOKENS = 64
IDS = torch.arange(TOKENS) * 7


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


def with_draft(name, folder, speculation):
    prepare(name, folder)
    try:
        configure(folder, moe_backend="hybrid", speculative_config=speculation)
    except HybridMoEError as error:
        return {"refusal": str(error)}


def in_mxfp4(name, folder):
    prepare(name, folder)
    to_mxfp4(name, folder)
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
        to_fp8(folder)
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
