"""vLLM's CPU model runner, on our ops and layers, with speculation."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.worker.cpu.input_batch import BatchReqState, InputBatch
from vllm.v1.worker.cpu.sampler import SamplerOutput
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner
from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model

from vllm_hybrid_moe.cpu_engine import sampling
from vllm_hybrid_moe.cpu_engine.layers import NativeLayers
from vllm_hybrid_moe.cpu_engine.native.ops import Sequences
from vllm_hybrid_moe.cpu_engine.patches import PATCHES
from vllm_hybrid_moe.cpu_engine.prediction import predict
from vllm_hybrid_moe.cpu_engine.speculation import accept, propose
from vllm_hybrid_moe.plugin.patching import applied, apply, overriding


@overriding("sequences", "take_draft_token_ids")
class CpuEngineRunner(StandaloneCPUModelRunner):
    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        apply(PATCHES["worker"])
        super().__init__(vllm_config, device)
        self.layers = NativeLayers(vllm_config)
        self.speculation = vllm_config.speculative_config
        self._drafts: dict[str, list[int]] = {}
        self._predictor: nn.Module | None = None
        # The last step's batch, its hidden states, and the tokens that each request gained.
        self._sampled: tuple[InputBatch, Tensor, Tensor] | None = None

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        with applied(PATCHES["loading"], self.layers):
            super().load_model(*args, **kwargs)
            if self.speculation and self.speculation.method == "mtp":
                self._predictor = load_eagle_model(self.model, self.vllm_config)
                self.layers.adopt_predictor(self._predictor)
        self.layers.adopt(self.model)

    def get_draft_model(self) -> nn.Module | None:
        return self._predictor

    def sequences(self, starts: Tensor, lengths: Tensor) -> dict[str, Sequences]:
        """For each attention layer, over the block tables of the current step."""
        tables = self.block_tables.input_block_tables
        return {
            layer: Sequences(starts, lengths, table)
            for table, groups in zip(tables, self.attn_groups, strict=True)
            for group in groups
            for layer in group.layer_names
        }

    def update_pp_decode_requests(self) -> None:
        """Sampled tokens arrive in step, so none need wait its turn in the queue."""
        for _ in range(len(self.pp_handler.queue) if self.pp_handler else 0):
            super().update_pp_decode_requests()

    def prepare_inputs(
        self, scheduler_output: SchedulerOutput, batch_req_state: BatchReqState
    ) -> InputBatch:
        batch = super().prepare_inputs(scheduler_output, batch_req_state)
        self._drafts = scheduler_output.scheduled_spec_decode_tokens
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
        self, hidden_states: Tensor, input_batch: InputBatch, grammar_output: GrammarOutput | None
    ) -> tuple[SamplerOutput, Tensor, Tensor]:
        drafts = [self._drafts.get(request, []) for request in input_batch.req_ids]
        batch = _with_logits_for_drafts(input_batch, drafts) if any(drafts) else input_batch
        logits = self.model.compute_logits(hidden_states.index_select(0, batch.logits_indices))
        if self.masked_token_ids is not None:
            logits.index_fill_(-1, self.masked_token_ids, -torch.inf)
        if grammar_output is not None:
            _apply_grammar(logits, batch, grammar_output)
        output = self.sampler(logits, batch)
        if any(drafts):
            output = _with_accepted_drafts(output, batch, drafts)
        if self.speculation:
            self._sampled = input_batch, hidden_states, output.num_sampled
        return output, output.num_sampled, output.num_rejected

    def take_draft_token_ids(self) -> DraftTokenIds | None:
        if not self._sampled:
            return None
        (batch, hidden_states, gained), self._sampled = self._sampled, None
        rows = gained.nonzero().flatten().tolist()
        if self._predictor:
            predicted = predict(self, self._predictor, batch, hidden_states)
            drafts = [predicted[row] for row in rows]
        else:
            states, wanted = self.req_states, self.speculation
            history, lengths = states.all_token_ids.numpy(), states.total_len.numpy()
            shortest, longest = wanted.prompt_lookup_min, wanted.prompt_lookup_max
            count = wanted.num_speculative_tokens
            drafts = [
                propose(history[slot, : lengths[slot]], shortest, longest, count)
                for slot in batch.idx_mapping_np[rows]
            ]
        return DraftTokenIds([batch.req_ids[row] for row in rows], drafts)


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
        accepted = accept(drawn[batch.cu_num_logits_np[row] :], own)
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
