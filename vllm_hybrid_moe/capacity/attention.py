"""What a model's attention keeps and reads for a context, from its configuration."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from vllm_hybrid_moe.errors import HybridMoEError

# Layers with a state of fixed size, which is small beside a long context, or with none.
_WITHOUT_CACHE = ("linear", "mamba", "conv", "moe", "mlp")
_NEMOTRON_KINDS = {"*": "attention", "M": "mamba", "E": "moe", "-": "mlp"}


class UnknownAttentionError(HybridMoEError):
    pass


class Reach(NamedTuple):
    """Of one layer: the tokens that it looks back over, and how many share an entry."""

    window: float = math.inf
    compression: int = 1


class Attention(NamedTuple):
    layers: tuple[Reach, ...]
    heads: int
    kv_heads: int
    # Values in one head's key and value together.
    head_values: int
    # What a GPU keeps of a token in their place, or 0.
    latent_values: int
    # Of a latent layer's weights: those that every rank holds, and those that expand the latent.
    unsplit_weights: int
    expanding_weights: int
    longest_context: int
    # Whether vLLM's cache is known to take at least what `values` says.
    is_plain: bool

    @classmethod
    def of(cls, config: Mapping[str, Any], depth: int) -> "Attention":
        """`config` is the text model's, with Transformers' defaults filled in."""
        try:
            return cls._of(config, depth)
        except (LookupError, TypeError, AttributeError) as error:
            raise UnknownAttentionError(
                f"The KV cache's size cannot be told from this config.json ({error!r}). The model "
                "may serve all the same."
            ) from None

    @classmethod
    def _of(cls, config: Mapping[str, Any], depth: int) -> "Attention":
        heads = int(config["num_attention_heads"])
        kv_heads, latent = int(config.get("num_key_value_heads") or heads), 0
        head_values = 2 * int(config.get("head_dim") or config["hidden_size"] // heads)
        unsplit = expanding = 0
        if rank := config.get("kv_lora_rank"):
            rotary, kv_heads = config["qk_rope_head_dim"], heads
            latent = rank + rotary
            head_values = config["qk_nope_head_dim"] + rotary + config["v_head_dim"]
            unsplit = config["hidden_size"] * (latent + (config.get("q_lora_rank") or 0))
            expanding = rank * heads * (head_values - rotary)
        kinds = _kinds(config, depth)
        cached = [kind for kind in kinds if not kind.startswith(_WITHOUT_CACHE)]
        return cls(
            tuple(_reach(kind, config) for kind in cached),
            *(heads, kv_heads, head_values, latent, unsplit, expanding),
            config.get("max_position_embeddings") or 2048,
            set(kinds) == {"full_attention"} and not config.get("index_topk"),
        )

    def entries(self, context: int, in_flight: int = 0) -> float:
        """A window also keeps the tokens of the steps that are under way."""
        return sum(min(context, n.window + in_flight) / n.compression for n in self.layers)

    def values(self, context: int, tensor: int, on_gpu: bool, in_flight: int = 0) -> float:
        """In one rank's KV cache, over all layers. With no GPU, latent attention is expanded."""
        own = -(-self.kv_heads // tensor) * self.head_values
        return self.entries(context, in_flight) * (self.latent_values * on_gpu or own)

    def macs(self, context: int) -> float:
        """For one token."""
        return self.entries(context) * self.heads * self.head_values


def _kinds(config: Mapping[str, Any], depth: int) -> list[str]:
    if listed := config.get("layer_types") or config.get("layers_block_type"):
        return list(listed)
    if pattern := config.get("hybrid_override_pattern"):
        return [_NEMOTRON_KINDS.get(letter, "attention") for letter in pattern]
    if period := config.get("attn_layer_period"):
        return ["attention"] * (depth // period)
    slides = config.get("sliding_window") and config.get("use_sliding_window", True)
    return ["sliding_attention" if slides else "full_attention"] * depth


def _reach(kind: str, config: Mapping[str, Any]) -> Reach:
    windows = {"sliding": "sliding_window", "chunked": "attention_chunk_size"}
    window = config.get(windows.get(kind.split("_")[0], ""))
    return Reach(window or math.inf, (config.get("compress_rates") or {}).get(kind, 1))
