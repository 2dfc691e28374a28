"""vLLM's attention backend on the native paged kernel."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout

from vllm_hybrid_moe.cpu_engine.layers import processor_for
from vllm_hybrid_moe.cpu_engine.native import ops
from vllm_hybrid_moe.cpu_engine.native.steps import PANEL, WIDEST_HEAD
from vllm_hybrid_moe.cpu_engine.platform import refuse
from vllm_hybrid_moe.plugin.patching import overriding


@overriding()
class CpuEngineAttentionBackend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto"]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type["CpuEngineAttention"]:
        return CpuEngineAttention

    @staticmethod
    def get_builder_cls() -> type["SequencesBuilder"]:
        return SequencesBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(PANEL)]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBHNC,)

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        return replace(spec, dtype=torch.float16)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True


class _Metadata(ops.Sequences):
    """Unlike a bare tuple, it takes the attribute that vLLM sets for attention in chunks."""


@overriding("__init__")
class SequencesBuilder(AttentionMetadataBuilder):
    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, config, device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> ops.Sequences:
        step = common_attn_metadata
        return _Metadata(
            step.query_start_loc.int(), step.seq_lens.int(), step.block_table_tensor.int()
        )


@overriding("__init__")
class CpuEngineAttention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        sinks: Tensor | None = None,
    ) -> None:
        odd_size = head_size % PANEL or head_size > WIDEST_HEAD
        refuse(
            {
                "ALiBi": alibi_slopes is not None,
                f"heads of {head_size} (only multiples of {PANEL} up to {WIDEST_HEAD})": odd_size,
            }
        )
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype = scale, kv_cache_dtype
        self.form = ops.AttentionForm(scale, sliding_window, logits_soft_cap, sinks)
        self.writes_cache = kv_sharing_target_layer_name is None
        self.processor = processor_for(get_current_vllm_config())

    def forward(
        self,
        layer: torch.nn.Module,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        attn_metadata: ops.Sequences | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if attn_metadata is None:  # a profiling run
            return output.zero_()
        if output.shape != query.shape:
            refuse({"value heads of another size than key heads": True})
        if not self.writes_cache:
            key = value = None
        return ops.attend(
            self.processor, query, key, value, kv_cache, attn_metadata, self.form, output
        )
