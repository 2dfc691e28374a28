"""Drafts from a model's MTP layer. vLLM's own drafter lays out its passes with Triton kernels."""

from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import set_forward_context
from vllm.v1.worker.cpu.input_batch import InputBatch

from vllm_hybrid_moe.plugin.drafting import flag_first_pass, flag_later_passes


@torch.inference_mode()
def predict(runner: Any, draft: Any, batch: InputBatch, hidden: Tensor) -> list[list[int]]:
    """For each request of the step that has just been sampled, which gave `hidden`."""
    states, limit = runner.req_states, runner.max_model_len

    def run(ids: Tensor, positions: Tensor, hidden: Tensor, *layout: Tensor) -> tuple[Tensor, ...]:
        """What gives the logits, and what the next pass is fed."""
        with set_forward_context(runner.sequences(*layout), runner.vllm_config, len(ids)):
            output = draft(input_ids=ids, positions=positions, hidden_states=hidden)
        return output if isinstance(output, tuple) else (output, output)

    # The first pass fills the layer's KV cache. Each row has the token that follows its own.
    slots = batch.idx_mapping.repeat_interleave(batch.query_start_loc.diff())
    ids = states.all_token_ids[slots, (batch.positions + 1).clamp(max=limit - 1)].long()
    lengths = states.num_computed_tokens[batch.idx_mapping]
    rejected = batch.seq_lens - lengths
    rows = (batch.query_start_loc[1:] - 1 - rejected).long()
    flag_first_pass(draft, rows)
    outputs = run(ids, batch.positions, hidden, batch.query_start_loc, batch.seq_lens)
    final, hidden = (output[rows] for output in outputs)
    drafts = [draft.compute_logits(final).argmax(-1)]

    flag_later_passes(draft, batch.num_reqs)
    starts = torch.arange(batch.num_reqs + 1, dtype=torch.int32)
    for _ in range(1, runner.speculation.num_speculative_tokens):
        lengths = (lengths + 1).clamp(max=limit)
        final, hidden = run(drafts[-1], lengths.long() - 1, hidden, starts, lengths)
        drafts.append(draft.compute_logits(final).argmax(-1))
    return torch.stack(drafts, 1).tolist()
