"""The ops, on fp32 activations whose first dimension is the token."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_hybrid_moe.cpu_engine.native.matrices import ByteMatrix, PanelMatrix
from vllm_hybrid_moe.cpu_engine.native.processor import Processor
from vllm_hybrid_moe.cpu_engine.native.steps import STORAGE, engine


def _new(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def _by_rows(x: Tensor) -> Tensor:
    return (x if x.ndim <= 3 and x.stride(-1) == 1 else x.contiguous()).float()


def _vector(values: Tensor | None) -> Tensor | None:
    return None if values is None else values.float().contiguous()


def embed(on: Processor, ids: Tensor, table: Tensor) -> Tensor:
    out = _new(ids.numel(), table.shape[1])
    on.submit(
        engine.Embedding,
        out,
        ids=ids.long().contiguous(),
        table=table.contiguous(),
        vocabulary=len(table),
        storage=STORAGE[table.dtype],
    )
    return out.view(*ids.shape, table.shape[1])


def rms_norm(on: Processor, x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    out = _new(*x.shape)
    on.submit(
        engine.RmsNorm,
        torch.atleast_2d(out),
        x=_by_rows(torch.atleast_2d(x)),
        weight=_vector(weight),
        epsilon=epsilon,
    )
    return out


def rotate(
    on: Processor, x: Tensor, positions: Tensor, table: Tensor, head_size: int, interleaved: bool
) -> Tensor:
    """Rotary embedding of the first table.shape[1] values of each head. A row is cos, then sin."""
    heads = _by_rows(x).reshape(positions.numel(), -1, head_size)
    return on.submit(
        engine.Rotary,
        _new(*heads.shape),
        x=heads,
        positions=positions.long().contiguous(),
        table=_vector(table),
        table_rows=len(table),
        pairs=table.shape[1] // 2,
        interleaved=interleaved,
    ).view(x.shape)


def linear(
    on: Processor, x: Tensor, matrix: ByteMatrix | PanelMatrix, outputs: int, bias: Tensor | None
) -> Tensor:
    rows = _by_rows(x if x.ndim == 2 else x.reshape(-1, x.shape[-1]))
    kind = engine.ByteLinear if isinstance(matrix, ByteMatrix) else engine.PanelLinear
    out = on.submit(kind, _new(len(rows), outputs), x=rows, bias=_vector(bias), **matrix._asdict())
    return out if x.ndim == 2 else out.view(*x.shape[:-1], outputs)


class Sequences(NamedTuple):
    """The requests of a step, as int32."""

    query_starts: Tensor  # [requests + 1]
    lengths: Tensor  # [requests], with this step's tokens
    block_table: Tensor  # [requests, blocks]


@dataclass
class AttentionForm:
    scale: float
    window: int | None = None
    soft_cap: float | None = None
    sinks: Tensor | None = None


def attend(
    on: Processor,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    cache: Tensor,
    sequences: Sequences,
    form: AttentionForm,
    out: Tensor,
) -> Tensor:
    """Append key and value to the cache, then attend causally.

    Tensors are [tokens, heads, width], and the fp16 cache is [blocks, heads, slots, 2 * width].
    """
    return on.submit(
        engine.Attention,
        out,
        query=_by_rows(query),
        key=None if key is None else _by_rows(key),
        value=None if value is None else _by_rows(value),
        cache=cache,
        block_stride=cache.stride(0),
        head_stride=cache.stride(1),
        cache_heads=cache.shape[1],
        block_size=cache.shape[2],
        table_stride=sequences.block_table.stride(0),
        **sequences._asdict(),
        sinks=_vector(form.sinks),
        window=form.window,
        scale=form.scale,
        soft_cap=form.soft_cap,
    )


def run_experts(on: Processor, layer: int, x: Tensor, logits: Tensor, flags: Tensor) -> Tensor:
    """`layer` is the address of an hm::CpuMoELayer."""
    x, logits = x.float().contiguous(), logits.float().contiguous()
    return on.submit(engine.Experts, _new(*x.shape), x=x, logits=logits, layer=layer, flags=flags)
