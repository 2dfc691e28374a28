"""vLLM's CPU model runner, with the ops that it lacks here, and n-gram speculation."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from vllm import _cpu_ops
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.worker import utils as worker_utils
from vllm.v1.worker.cpu import sampler
from vllm.v1.worker.cpu.input_batch import BatchReqState, InputBatch
from vllm.v1.worker.cpu.sampler import SamplerOutput
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

from vllm_hybrid_moe.cpu_engine import bookkeeping, sampling, speculation
from vllm_hybrid_moe.cpu_engine.layers import NativeLayers
from vllm_hybrid_moe.cpu_engine.routing import supply_routing
from vllm_hybrid_moe.native.memory import allocate


def _supply_ops() -> None:
    for op in (
        bookkeeping.gather_block_table,
        bookkeeping.compute_slot_mapping,
        bookkeeping.prepare_prefill_inputs,
        bookkeeping.prepare_pos_seq_lens,
        bookkeeping.prepare_mrope_positions,
        bookkeeping.combine_sampled_and_draft_tokens,
        bookkeeping.get_prompt_logprobs_token_ids,
        bookkeeping.post_update,
        sampling.apply_logit_bias,
    ):
        setattr(_cpu_ops, f"{op.__name__}_cpu", op)
    _cpu_ops.gumbel_sample_cpu = sampling.sample
    sampler.apply_top_k_top_p = sampling.apply_top_k_top_p
    supply_routing()


class CpuEngineRunner(StandaloneCPUModelRunner):
    def __init__(self, config: VllmConfig, device: torch.device) -> None:
        _supply_ops()
        super().__init__(config, device)
        self.layers = NativeLayers(config)
        self.speculation = config.speculative_config
        self._drafts: dict[str, list[int]] = {}
        self._sampled_requests: list[str] = []

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        with ExitStack() as stack:
            for change in self.layers.patches():
                stack.enter_context(change)
            super().load_model(*args, **kwargs)
        self.layers.adopt(self.model)

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        def zeros(size: int, device: torch.device) -> Tensor:
            untouched = torch.from_numpy(allocate(size)).view(torch.int8)
            # A size that the user chose is taken at once, so that memory stays flat afterwards.
            return untouched.zero_() if self.cache_config.kv_cache_memory_bytes else untouched

        with patch.object(worker_utils, "_allocate_kv_cache_buffer", zeros):
            super().initialize_kv_cache(*args, **kwargs)

    def update_pp_decode_requests(self) -> None:
        """Sampled tokens arrive in step, so none need wait its turn in the queue."""
        for _ in range(len(self.pp_handler.queue) if self.pp_handler else 0):
            super().update_pp_decode_requests()

    def prepare_inputs(self, scheduled: SchedulerOutput, requests: BatchReqState) -> InputBatch:
        batch = super().prepare_inputs(scheduled, requests)
        self._drafts = scheduled.scheduled_spec_decode_tokens
        history, ids = self.req_states.all_token_ids.numpy(), batch.input_ids.numpy()
        starts = batch.query_start_loc_np.tolist()
        for row, request in enumerate(batch.req_ids):
            start, end, past = starts[row], starts[row + 1], batch.num_computed_tokens_np[row]
            ids[start:end] = history[batch.idx_mapping_np[row], past : past + end - start]
            if drafts := self._drafts.get(request):
                # The scheduler pads with -1, which no draw will match.
                ids[end - len(drafts) : end] = np.maximum(drafts, 0)
        return batch

    def sample(
        self, hidden: Tensor, batch: InputBatch, grammar: GrammarOutput | None
    ) -> tuple[SamplerOutput, Tensor, Tensor]:
        drafts = [self._drafts.get(request, []) for request in batch.req_ids]
        if any(drafts):
            batch = _with_logits_for_drafts(batch, drafts)
        logits = self.model.compute_logits(hidden.index_select(0, batch.logits_indices))
        if self.masked_token_ids is not None:
            logits.index_fill_(-1, self.masked_token_ids, -torch.inf)
        if grammar is not None:
            _apply_grammar(logits, batch, grammar)
        output = self.sampler(logits, batch)
        if any(drafts):
            output = _with_accepted_drafts(output, batch, drafts)
        return output, output.num_sampled, output.num_rejected

    def sample_tokens(self, grammar: GrammarOutput | None) -> ModelRunnerOutput | None:
        output = super().sample_tokens(grammar)
        if self.speculation and output:
            results = zip(output.req_ids, output.sampled_token_ids, strict=True)
            self._sampled_requests = [request for request, tokens in results if tokens]
        return output

    def take_draft_token_ids(self) -> DraftTokenIds | None:
        if not self.speculation:
            return None
        requests, self._sampled_requests = self._sampled_requests, []
        states, wanted = self.req_states, self.speculation
        history, lengths = states.all_token_ids.numpy(), states.total_len.numpy()
        sizes = wanted.prompt_lookup_min, wanted.prompt_lookup_max, wanted.num_speculative_tokens
        slots = (states.req_id_to_index[request] for request in requests)
        return DraftTokenIds(
            requests, [speculation.propose(history[s, : lengths[s]], *sizes) for s in slots]
        )


def _with_logits_for_drafts(batch: InputBatch, drafts: list[list[int]]) -> InputBatch:
    counts = np.array([len(own) + 1 for own in drafts])
    bounds = np.concatenate([[0], counts.cumsum()]).astype(np.int32)
    places = np.arange(bounds[-1]) - bounds[:-1].repeat(counts)
    first_rows = batch.query_start_loc_np[1:] - counts
    return replace(
        batch,
        logits_indices=torch.from_numpy(first_rows.repeat(counts) + places),
        expanded_idx_mapping=torch.from_numpy(batch.idx_mapping_np.repeat(counts)),
        expanded_local_pos=torch.from_numpy(places).int(),
        cu_num_logits=torch.from_numpy(bounds),
        cu_num_logits_np=bounds,
    )


def _with_accepted_drafts(
    output: SamplerOutput, batch: InputBatch, drafts: list[list[int]]
) -> SamplerOutput:
    drawn = output.sampled_token_ids.flatten().tolist()
    tokens = torch.zeros(len(drafts), max(map(len, drafts)) + 1, dtype=torch.int64)
    for row, own in enumerate(drafts):
        accepted = speculation.accept(drawn[batch.cu_num_logits_np[row] :], own)
        tokens[row, : len(accepted)] = torch.tensor(accepted)
        if own:
            output.num_sampled[row] = len(accepted)
            output.num_rejected[row] = len(own) + 1 - len(accepted)
    nans = None if output.num_nans is None else output.num_nans[batch.cu_num_logits[:-1]]
    return replace(output, sampled_token_ids=tokens, num_nans=nans)


def _apply_grammar(logits: Tensor, batch: InputBatch, grammar: GrammarOutput) -> None:
    """Each request has a mask for every place that speculation could fill, used or not."""
    requests = grammar.structured_output_request_ids
    masks = grammar.grammar_bitmask.reshape(len(requests), -1, grammar.grammar_bitmask.shape[-1])
    for request, own_masks in zip(requests, masks, strict=True):
        first, end = batch.cu_num_logits_np[batch.req_ids.index(request) :][:2]
        sampling.apply_grammar(logits[first:end], own_masks[: end - first])
