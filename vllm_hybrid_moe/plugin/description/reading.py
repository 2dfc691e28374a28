"""What a model that vLLM has built says of its experts, its other weights and its KV cache."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatch
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn
from transformers.activations import ACT2CLS
from vllm.config.engram import EngramConfig, model_has_engram_layers
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import (
    LinearBase,
    ReplicatedLinear,
    UnquantizedLinearMethod,
)
from vllm.model_executor.layers.quantization.online.fp8 import OnlineLinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.interfaces import supports_pp
from vllm.platforms import current_platform
from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
from vllm.v1.worker.worker_base import WorkerBase

from vllm_hybrid_moe.adapters.model_types import runs_in_transformers
from vllm_hybrid_moe.capacity.model import HALF, Attention, Cache, Dense, Model, Part
from vllm_hybrid_moe.capacity.ram import TABLES_ON_DISK
from vllm_hybrid_moe.checkpoint.families import LAYER, Family, no_experts, unsupported
from vllm_hybrid_moe.checkpoint.stated_family import PREDICTION_KEYS, stated_family
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.layout import SWIGLU
from vllm_hybrid_moe.plugin.method import HybridMethod, foreign_experts

# Routers choose the experts, and towers run once for an image.
LEFT_AT_16_BITS = ["*.gate", "*.router", "*_gate", "*visual*", "*vision*"]
FP4_BYTES = 9 / 16
# More tokens than any window has.
_ENDLESS = 2**26
_PARTS = "embedding", "head", "body", "towers", "tables_in_ram", "tables_on_disk"


def _family(name: str, model: nn.Module, served: Any) -> tuple[Family, str]:
    """And Model.refusal."""
    modules = [module for module in model.modules() if isinstance(module, RoutedExperts)]
    if not modules and not served.is_moe:
        raise no_experts(name)
    if not modules or not all(isinstance(n.quant_method, HybridMethod) for n in modules):
        raise foreign_experts(model)
    if not all(LAYER.search(module.layer_name) for module in modules):
        raise unsupported(name, f"experts outside its numbered layers ({modules[0].layer_name})")
    specs = {int(LAYER.findall(n.layer_name)[0]): n.quant_method.spec(n) for n in modules}
    if len(specs) < len(modules):
        raise unsupported(name, "several sets of experts in one layer")
    if len({(module.top_k, module.hidden_size) for module in modules}) > 1:
        raise unsupported(name, "layers that differ in hidden size or in experts a token")
    text, depth = served.hf_text_config, served.get_total_num_hidden_layers()
    stated, built = getattr(text, "hidden_act", None), specs[min(specs)].activation_spec
    if built == SWIGLU and stated in ACT2CLS.keys() - {"silu", "swish"}:
        raise HybridMoEError(
            f"{name} states the activation {stated!r}, but vLLM would compute its experts with "
            "SiLU. Mend `hidden_act` in config.json, or use another server."
        )
    refusal, drops_clamp = "", getattr(text, "swiglu_limit", None) and built == SWIGLU
    if drops_clamp and served.using_transformers_backend():
        refusal = (
            f"vLLM has no code of its own for {name}'s architecture, and would leave out the clamp "
            "in its experts (`swiglu_limit`). Serve the model as it was first published."
        )
        true = stated_family(text.to_dict(), name).first.activation_spec
        specs = {index: spec._replace(activation_spec=true) for index, spec in specs.items()}
    predicting = max(getattr(text, key, None) or 0 for key in PREDICTION_KEYS)
    return Family(name, text.model_type, depth, predicting, modules[0].top_k, specs), refusal


def _part_of(name: str, module: nn.Module, towers: list[str]) -> str:
    """By its field in Dense."""
    kind = type(module).__name__
    if any(f"{name}.".startswith(f"{tower}.") for tower in towers):
        return "towers"
    if "DiskOffload" in kind:
        return "tables_on_disk"
    if ("Embedding" in kind and "Host" in kind) or getattr(module, "cpu_offload", False):
        return "tables_in_ram"
    if isinstance(module, ParallelLMHead):
        return "head"
    return "embedding" if isinstance(module, VocabParallelEmbedding | nn.Embedding) else "body"


def _bytes_of(module: nn.Module, values: Tensor) -> int:
    method = getattr(module, "quant_method", None)
    if isinstance(method, OnlineLinearBase) and values.ndim == 2:  # rounded once it is loaded
        return round(values.numel() * (FP4_BYTES if "fp4" in type(method).__name__.lower() else 1))
    # With no GPU, vLLM's layers are in float32, and ours are not.
    return values.numel() * HALF if current_platform.is_cpu() else values.nbytes


def _dense(model: nn.Module, depth: int) -> Dense:
    towers = list(getattr(model, "_tower_model_names", ()))
    weights: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    by_layer: Counter[int] = Counter()
    # A tied head shares its weight, which counts where it is met first.
    owners = {name.rpartition(".")[0] for name, _ in model.named_parameters()}
    for name in owners:
        module: Any = model.get_submodule(name)
        part, own = _part_of(name, module, towers), list(module.parameters(recurse=False))
        size = sum(_bytes_of(module, values) for values in own)
        count = sum(values.numel() for values in own)
        if isinstance(module, LinearBase):
            count = module.input_size * module.output_size
        elif part == "tables_on_disk":  # Its parameter has no rows.
            count = module.org_vocab_size * module.weight.shape[1]
            size = count * module.weight.itemsize
        weights[part] += count
        sizes[part] += size
        if part != "body":
            continue
        by_layer.update({int(number): count for number in LAYER.findall(name)[:1]})
        is_split = isinstance(module, LinearBase) and not isinstance(module, ReplicatedLinear)
        sizes["unsplit"] += 0 if is_split and not module.disable_tp else size
        # Latent attention decodes from these weights at 16 bits.
        copy = count * HALF if name.endswith("kv_b_proj") else 0
        if not isinstance(getattr(module, "quant_method", None), UnquantizedLinearMethod):
            sizes["derived"] += copy
        elif not any(fnmatch(name, pattern) for pattern in LEFT_AT_16_BITS):
            sizes.update(saved=count, added=copy)
    return Dense(
        **{part: Part(weights[part], sizes[part]) for part in _PARTS},
        unsplit_bytes=sizes["unsplit"],
        derived_bytes=sizes["derived"] + sum(buffer.nbytes for buffer in model.buffers()),
        rounding=(sizes["saved"], sizes["added"]),
        layer_weights=tuple(by_layer[number] for number in range(depth)),
    )


def _caches(config: Any, heads: int, head_values: int) -> Iterator[Cache]:
    """From what vLLM would set aside for the shortest request and for an endless one."""
    layers, worker = get_kv_cache_layer_configs(config), SimpleNamespace(vllm_config=config)
    layouts = WorkerBase.get_supported_kv_cache_layouts(worker)
    resolve_kv_cache_layout(config, [layouts], list(layers.values()))
    groups = get_global_kv_cache_groups(config, [layers])
    widest = max((group.page_size_bytes for group in groups), default=0)
    chosen = getattr(config.model_config.hf_text_config, "index_topk", None) or math.inf

    def tokens_kept(group: Any, context: int) -> int:
        config.model_config.max_model_len = context
        return group.max_allocated_blocks_per_request(config) * group.block_size

    for group in groups:
        least, most = tokens_kept(group, 1), tokens_kept(group, _ENDLESS)
        window = math.inf if most >= _ENDLESS else max(most - config.max_in_flight_tokens, 0)
        for name, spec in group.kv_cache_specs.items():
            # Every group's blocks are as large as the widest's.
            size = spec.page_size_bytes * widest / group.page_size_bytes / group.block_size
            if least == most:
                yield Cache(state_bytes=round(size * most))
                continue
            cache = Cache(size, window, reach=window)
            if isinstance(spec, AttentionSpec):
                # Sparse attention scores every token with a small index, and then reads a few.
                is_index, step = "index" in name, max(float(spec.tokens_per_state), 1)
                cache = cache._replace(
                    shards=spec.num_kv_heads,
                    reach=window if is_index else min(window, chosen * step),
                    macs=heads * (spec.head_size if is_index else head_values) / step,
                )
            yield cache


def _attention(config: Any) -> Attention:
    served, layers = config.model_config, config.compilation_config.static_forward_context.values()
    heads, head_values, latent = served.get_num_attention_heads(config.parallel_config), 0, 0
    if expanding := next((n for n in layers if hasattr(n, "qk_head_dim")), None):
        head_values, latent = expanding.qk_head_dim + expanding.v_head_dim, expanding.kv_lora_rank
    head_values, longest = head_values or 2 * served.get_head_size(), served.max_model_len
    is_16_bit = config.cache_config.cache_dtype in ("auto", "float16", "bfloat16")
    caches = tuple(_caches(config, heads, head_values))
    return Attention(caches, heads, head_values, latent, longest, is_16_bit)


def _can_leave_tables(served: Any) -> bool:
    with suppress(ValueError):
        EngramConfig(**TABLES_ON_DISK).verify_model_config(served)
        return True
    return False


def _can_calibrate(served: Any) -> bool:
    """Transformers must have the model, and its layers need nothing but the residual stream."""
    kind, text = served.hf_config.model_type, served.hf_text_config
    reads_tokens = model_has_engram_layers(served) or getattr(text, "num_hash_layers", 0)
    reads_tokens = reads_tokens or "hash_moe" in (getattr(text, "mlp_layer_types", None) or ())
    return runs_in_transformers(kind) and not reads_tokens


def read_off(name: str, model: nn.Module, config: Any) -> Model:
    """`config` is spoilt."""
    served, capability = config.model_config, current_platform.get_device_capability()
    family, refusal = _family(name, model, served)
    return Model(
        family,
        _dense(model, served.get_total_num_hidden_layers()),
        _attention(config),
        hidden=served.get_hidden_size(),
        vocabulary=served.get_vocab_size(),
        can_pipeline=supports_pp(model),
        can_leave_tables=_can_leave_tables(served),
        can_calibrate=_can_calibrate(served),
        capability=capability and (capability.major, capability.minor),
        refusal=refusal,
    )
