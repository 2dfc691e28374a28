"""Batched generation with no padding: Transformers' own pays for finished rows to the end."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedModel

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.layout import TokenFlag

ATTENTION = "hybrid_moe_ragged"
BATCH_ROWS = 128
STEP_TOKENS = 2048


@dataclass
class Row:
    number: int
    unread: list[int]
    position: int = 0
    answer: list[int] = field(default_factory=list)
    # Each attention module's keys and values. They are replaced and never changed, so rows share.
    cache: dict[nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)


def _with_sinks(k: Tensor, v: Tensor, mask: Tensor, sinks: Tensor) -> tuple[Tensor, ...]:
    """A head's sink is one more key, with a fixed score and no value."""
    scores = torch.where(mask, 0.0, -torch.inf).expand(len(sinks), -1, -1)
    scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(mask), 1)], 2)
    return pad(k, (0, 0, 0, 1)), pad(v, (0, 0, 0, 1)), scores


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    rows: list[Row],
    scaling: float,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """The rows' new tokens lie end to end, and each attends to its own row."""
    sizes = [len(row.unread) for row in rows]
    outputs = []
    for row, q, k, v in zip(rows, *(t.split(sizes, 2) for t in (query, key, value)), strict=True):
        keys, values = row.cache.get(module, (k[:, :, :0], v[:, :, :0]))
        k, v = row.cache[module] = torch.cat([keys, k], 2), torch.cat([values, v], 2)
        mask = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(row.position)
        if sliding_window:
            mask = mask.triu(row.position - sliding_window + 1)
        if s_aux is not None:
            k, v, mask = _with_sinks(k, v, mask, s_aux)
        outputs.append(scaled_dot_product_attention(q, k, v, mask, scale=scaling, enable_gqa=True))
    return torch.cat(outputs, 2).transpose(1, 2), None


AttentionInterface.register(ATTENTION, _attention)


@torch.inference_mode()
def step(model: PreTrainedModel, rows: list[Row], device: torch.device) -> Tensor:
    """Read each row's unread tokens, and return the logits [rows, vocabulary] that follow."""
    tokens = [token for row in rows for token in row.unread]
    positions = [row.position + offset for row in rows for offset in range(len(row.unread))]
    phases = [TokenFlag.DECODE.value if row.answer else 0 for row in rows for _ in row.unread]
    config = model.config.get_text_config()
    usual, config._attn_implementation = config._attn_implementation, ATTENTION
    try:
        logits = model(
            input_ids=torch.tensor([tokens], device=device),
            position_ids=torch.tensor([positions], device=device),
            logits_to_keep=torch.tensor([len(row.unread) for row in rows]).cumsum(0) - 1,
            use_cache=False,
            rows=rows,
            token_phases=torch.tensor(phases, dtype=torch.uint8),
        ).logits[0]
    finally:
        config._attn_implementation = usual
    for row in rows:
        row.position += len(row.unread)
    return logits.cpu()


def generate(
    model: PreTrainedModel,
    prompts: Sequence[list[int]],
    new_tokens: int,
    stop: set[int],
    device: torch.device,
    sampler: torch.Generator | None = None,
) -> Iterator[tuple[int, list[int]]]:
    """Each prompt's number and continuation, as it ends. Greedy unless there is a `sampler`."""
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    if others := kinds - {"full_attention", "sliding_attention"}:
        raise HybridMoEError(
            f"Text cannot be generated here with layers of type {', '.join(sorted(others))}. "
            "Give a text file instead."
        )
    columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
    prefix = Row(-1, [column[0] for column in takewhile(lambda c: len(set(c)) == 1, columns)])
    if prefix.unread:
        step(model, [prefix], device)
    waiting = deque(
        Row(number, prompt[prefix.position :], prefix.position, cache=dict(prefix.cache))
        for number, prompt in enumerate(prompts)
    )
    rows: list[Row] = []
    while waiting or rows:
        while waiting and len(rows) < BATCH_ROWS and sum(len(r.unread) for r in rows) < STEP_TOKENS:
            rows.append(waiting.popleft())
        logits = step(model, rows, device)
        if sampler is None:
            chosen = logits.argmax(-1)
        else:
            chosen = torch.multinomial(logits.softmax(-1), 1, generator=sampler)[:, 0]
        running = []
        for row, token in zip(rows, chosen.tolist(), strict=True):
            row.unread = [token]
            row.answer.append(token)
            if token in stop or len(row.answer) == new_tokens:
                yield row.number, row.answer
            else:
                running.append(row)
        rows = running
