"""vLLM's linear, embedding, norm and rotary layers, on the native ops."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm import ir
from vllm.config import VllmConfig
from vllm.ir.op import IrOpImpl
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.rotary_embedding import DeepseekScalingRotaryEmbedding
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
)

from vllm_hybrid_moe.cpu_engine.native import ops
from vllm_hybrid_moe.cpu_engine.native.matrices import ByteMatrix, PanelMatrix, WeightArena
from vllm_hybrid_moe.cpu_engine.native.processor import Processor
from vllm_hybrid_moe.cpu_engine.native.steps import STORAGE
from vllm_hybrid_moe.cpu_engine.platform import refuse
from vllm_hybrid_moe.formats.rotation import random_signs
from vllm_hybrid_moe.native.team import Team, shared_team
from vllm_hybrid_moe.plugin.configuration import settings_for

PROVIDER = "hybrid_moe"
# A replicated layer this narrow is a router or a gate: cheap to read, and costly to round.
MAX_ROUTER_OUTPUTS = 1024


@cache
def _processor(team: Team) -> Processor:
    return Processor(team)


def processor_for(config: VllmConfig) -> Processor:
    return _processor(shared_team(settings_for(config).thread_count()))


class NativeLayers:
    """Build and load the model under the patches for loading, then `adopt` it."""

    def __init__(self, config: VllmConfig) -> None:
        method = config.model_config.quantization
        refuse({f"dense layers quantised with {method}": method})
        self._on = processor_for(config)
        self._quantise = settings_for(config).dense == "auto"
        source = getattr(config.model_config.hf_text_config, "dtype", None)
        self._source_dtype = source if source in STORAGE else torch.float32
        self._arena = WeightArena(self._on)

    def create_weights(
        self, original: Any, method: Any, layer: nn.Module, *args: Any, **kwargs: Any
    ) -> None:
        """Activations are fp32, but large weights need not take twice their size."""
        if not _is_router(layer):
            kwargs["params_dtype"] = self._source_dtype
        original(method, layer, *args, **kwargs)

    def prepare_linear(self, layer: Any, remove_weight: bool) -> None:
        weight = layer.weight.detach()
        if weight.ndim != 2:
            return
        matrix: ByteMatrix | PanelMatrix
        if _is_router(layer):
            narrow = weight.to(self._source_dtype)
            matrix = self._arena.exact(narrow if torch.equal(narrow.float(), weight) else weight)
        elif self._quantise:
            matrix = self._arena.rounded(weight, random_signs(weight.shape[1]))
        else:
            matrix = self._arena.exact(weight)
        on, outputs = self._on, len(weight)
        layer.cpu_linear = lambda x, _, bias: ops.linear(on, x, matrix, outputs, bias)
        if not _is_router(layer) and (remove_weight or isinstance(layer, ParallelLMHead)):
            # A tied embedding keeps its own reference.
            layer.weight = nn.Parameter(torch.empty(0, dtype=torch.float32), requires_grad=False)

    def adopt(self, model: nn.Module) -> None:
        on = self._on
        _register_ir_ops(on)
        for module in model.modules():
            method = getattr(module, "quant_method", None)
            if isinstance(method, UnquantizedEmbeddingMethod):
                method.embedding = lambda layer, ids: ops.embed(on, ids, layer.weight)
            if type(module) is DeepseekScalingRotaryEmbedding:
                module._forward_method = _through_ir(module)

    def adopt_predictor(self, model: nn.Module) -> None:
        """An MTP layer's input goes through a layer of torch's, which would run on one thread."""
        self.adopt(model)
        layers: list[Any] = [module for module in model.modules() if type(module) is nn.Linear]
        for layer in layers:
            self.prepare_linear(layer, remove_weight=True)
            layer.forward = partial(layer.cpu_linear, _=None, bias=layer.bias)


def _is_router(layer: nn.Module) -> bool:
    return isinstance(layer, ReplicatedLinear) and layer.output_size <= MAX_ROUTER_OUTPUTS


def _through_ir(rope: nn.Module) -> Any:
    """DeepSeek's rotary layer differs from the plain one only in its table."""
    return lambda positions, query, key: ir.ops.rotary_embedding(
        positions, query, key, rope.head_size, rope.cos_sin_cache, rope.is_neox_style
    )


def _register_ir_ops(on: Processor) -> None:
    """The signatures are vLLM's, to the letter."""

    def rms_norm(
        x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
    ) -> Tensor:
        if variance_size is not None or (weight is not None and weight.shape != x.shape[-1:]):
            return ir.ops.rms_norm.impls["native"].impl_fn(x, weight, epsilon, variance_size)
        return ops.rms_norm(on, x, weight, epsilon)

    def fused_add_rms_norm(
        x: Tensor,
        x_residual: Tensor,
        weight: Tensor | None,
        epsilon: float,
        variance_size: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        total = x + x_residual
        return rms_norm(total, weight, epsilon, variance_size), total

    def rotary_embedding_query_only(
        positions: Tensor, query: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool
    ) -> Tensor:
        return ops.rotate(on, query, positions, cos_sin_cache, head_size, not is_neox)

    def rotary_embedding(
        positions: Tensor,
        query: Tensor,
        key: Tensor,
        head_size: int,
        cos_sin_cache: Tensor,
        is_neox: bool,
    ) -> tuple[Tensor, Tensor]:
        return (
            rotary_embedding_query_only(positions, query, head_size, cos_sin_cache, is_neox),
            rotary_embedding_query_only(positions, key, head_size, cos_sin_cache, is_neox),
        )

    for function in rms_norm, fused_add_rms_norm, rotary_embedding, rotary_embedding_query_only:
        op = getattr(ir.ops, function.__name__)
        # `register_impl` allows one a process, and each engine has its own processor.
        op.impls.pop(PROVIDER, None)
        op.impls[PROVIDER] = IrOpImpl(op, PROVIDER, function, supported=True, supports_args=None)
        op.set_default([PROVIDER])
