"""What must fit a GPU besides the experts, and what would make room if it does not."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from vllm_hybrid_moe.capacity.hardware import MAX_GPUS, Split
from vllm_hybrid_moe.capacity.model import HALF, Model, Part
from vllm_hybrid_moe.capacity.sizes import GIB, as_sold, shown
from vllm_hybrid_moe.checkpoint.families import Family
from vllm_hybrid_moe.layout import groups_in
from vllm_hybrid_moe.moe.gpu.streaming import ring_bytes

# Beside the peak of its activations, vLLM keeps free a margin: the larger of these.
MARGIN_BYTES, MARGIN_OF_PEAK = GIB, 0.75
# Left to the KV cache beyond one request. What the self-test keeps comes out of it.
SPARE_KV_BYTES = GIB // 4
# For the null block, and blocks that are partly used.
KV_SLACK = 1.05
# A streamed step sends each expert once however long it is, so the longer the better.
BATCH_SIZES = (8192, 4096)
VLLM_BATCH = 2048
# Of the GPU's memory: scratch takes room from the cache.
MAX_SCRATCH_SHARE = 0.08
# Requests in one step. The sampler's memory grows with them, and far more so that of latent
# attention and of layers with a state.
MAX_REQUESTS, MAX_LARGE_REQUESTS = 256, 32
# vLLM's Triton kernel decodes a latent context in parts: their least length, and most number.
PART_TOKENS, MAX_PARTS = 512, 256
# Assumed: CUDA's context and libraries, and the graphs.
CUDA_BYTES, GRAPH_BYTES = 3 * GIB // 4, GIB // 2
# Assumed to be alive at once: a token's hidden states; its keys and values over all query heads,
# in plain and in latent attention; and rows of float32 logits.
LIVE_STATES, LIVE_HEADS, LIVE_LATENT_HEADS, LIVE_LOGITS = 6, 1.5, 3, 1024
CONTEXT_STEP = 1024
# Allowed for a desktop and other programs, where the answer may not depend on the moment.
OTHERS_BYTES = 3 * GIB // 2


@cache
def _scratch_bytes(family: Family, tokens: int, dtype: torch.dtype) -> int:
    from vllm_hybrid_moe.triton_kernels.expert_pass import ExpertPass
    from vllm_hybrid_moe.triton_kernels.settings import LaunchSettings

    sizes = family.top_k, family.experts, family.hidden, groups_in(family.intermediate)
    return ExpertPass(tokens, *sizes, dtype, "meta", LaunchSettings(), selects=True).nbytes


def largest_batch(family: Family, memory: int, dtype: torch.dtype = torch.bfloat16) -> int:
    fitting = (
        n for n in BATCH_SIZES if _scratch_bytes(family, n, dtype) <= MAX_SCRATCH_SHARE * memory
    )
    return next(fitting, VLLM_BATCH)


def most_requests(model: Model) -> int:
    are_large = model.attention.latent_values or model.attention.has_state
    return MAX_LARGE_REQUESTS if are_large else MAX_REQUESTS


class Needs(NamedTuple):
    """Bytes on the fullest GPU. Only `working` is a guess."""

    dense: int
    kv: int
    working: int


@dataclass(frozen=True)
class Footprint:
    model: Model
    # Free on each GPU.
    memory: int
    split: Split
    context: int
    batch: int
    # Decoded in one step.
    decoded: int
    # Of the size that was described.
    kv_share: float = 1
    # The KV cache's size, where the user has fixed it.
    stated_kv: int = 0

    @property
    def _stage_share(self) -> float:
        return -(-self.model.family.depth // self.split.pipeline) / self.model.family.depth

    @property
    def _dense(self) -> int:
        dense, (tensor, stages) = self.model.dense, self.split
        first, last = dense.embedding.nbytes + dense.towers.nbytes, dense.head.nbytes
        body = dense.body.nbytes + dense.unsplit_bytes * (tensor - 1)
        if stages == 1:
            return round((first + body + last) / tensor)
        # As vLLM deals them: layers that are left over go to the stages before the last.
        each, left = divmod(len(dense.layer_weights), stages)
        counts = [each + (0 < stages - 1 - stage <= left) for stage in range(stages)]
        parts = np.split(np.array(dense.layer_weights), np.cumsum(counts[:-1]))
        held = [body * (part.sum() / sum(dense.layer_weights)) for part in parts]
        return round(max(held[0] + first, held[-1] + last, *held) / tensor)

    @property
    def _kv(self) -> int:
        tensor, stages = self.split
        kept = self.model.attention.kept_bytes(self.context, tensor, self.batch * (stages + 1))
        return round(kept * self._stage_share * self.kv_share * KV_SLACK)

    @property
    def _activations(self) -> int:
        """At their peak, with the margin that vLLM adds."""
        hidden, attention = self.model.hidden, self.model.attention
        live_heads = LIVE_LATENT_HEADS if attention.latent_values else LIVE_HEADS
        heads = live_heads * attention.heads * attention.head_values / self.split.tensor
        step = self.batch * (LIVE_STATES * hidden + heads) * HALF
        peak = max(step, LIVE_LOGITS * self.model.vocabulary * torch.float32.itemsize)
        return round(peak + max(MARGIN_BYTES, MARGIN_OF_PEAK * peak))

    @property
    def _latent_parts(self) -> int:
        """A result for each. Hopper and data-centre Blackwell cards have a kernel with none."""
        attention, least = self.model.attention, max(self.context // PART_TOKENS, 1)
        parts = min(1 << (least - 1).bit_length(), MAX_PARTS)
        rows = self.decoded * attention.heads // self.split.tensor
        return rows * parts * attention.latent_values * torch.float32.itemsize

    @property
    def needs(self) -> Needs:
        scratch = _scratch_bytes(self.model.family, self.batch, torch.bfloat16)
        shape = self.model.best_shape
        ring = ring_bytes(shape.nbytes // self.split.tensor, shape.hidden, self.batch)
        steps = self._activations + self._latent_parts + scratch + ring
        derived = self.model.dense.derived_bytes // self.split.workers
        working = CUDA_BYTES + GRAPH_BYTES + SPARE_KV_BYTES + steps + derived
        return Needs(self._dense, self.stated_kv or self._kv, working)

    @property
    def spare(self) -> int:
        """What is left for experts. Negative if the model does not fit."""
        return self.memory - sum(self.needs)

    @property
    def doubt(self) -> int:
        """How much of the working memory a start might do without."""
        assumed = CUDA_BYTES + GRAPH_BYTES + self._activations - MARGIN_BYTES
        return assumed // 2 + self._latent_parts + SPARE_KV_BYTES

    def longest_context(self, beside: float = 0) -> int:
        """Up to `context`, with `beside` bytes to spare. It is 0 if not even a short one fits."""
        lengths = [*range(CONTEXT_STEP, self.context, CONTEXT_STEP), self.context]
        count = bisect_left(lengths, True, key=lambda n: replace(self, context=n).spare < beside)
        return lengths[count - 1] if count else 0

    def shortfall(self, budget: int = 0) -> str:
        """Why it does not fit with so many bytes of experts, and what would."""
        if self.spare >= 0:
            return (
                f"`device_budget` asks for {shown(budget)} of a GPU that has {shown(self.spare)} "
                'to spare. Lower it, or leave it at "auto".'
            )
        needs, cures = self.needs, []
        if longest := self.longest_context():
            cures.append(f"--max-model-len {longest}")
        if self.stated_kv and replace(self, stated_kv=0).longest_context():
            cures.append("a smaller --kv-cache-memory-bytes")
        if self.model.attention.is_16_bit and replace(self, kv_share=1 / 2).spare >= 0:
            cures.append("--kv-cache-dtype fp8")
        if self.batch > VLLM_BATCH and replace(self, batch=VLLM_BATCH).spare >= 0:
            cures.append(f"--max-num-batched-tokens {VLLM_BATCH}")
        if self.model.can_round_dense and replace(self, model=self.model.at_8_bits()).spare >= 0:
            cures.append('dense layers at 8 bits, as `dense="auto"` gives')
        blind = replace(self.model, dense=self.model.dense._replace(towers=Part()))
        if replace(self, model=blind).spare >= 0:
            cures.append("--language-model-only")
        counts = range(self.split.workers + 1, MAX_GPUS + 1) if self.model.can_pipeline else ()
        splits = (Split(pipeline=count) for count in counts)
        if split := next((s for s in splits if replace(self, split=s).spare >= 0), None):
            cures.append(f"{split.workers} such GPUs with --pipeline-parallel-size {split.workers}")
        cures.append(f"a GPU with {as_sold(-(-sum(needs) // GIB) * GIB)} free")
        return (
            f"{self.model.family.name} does not fit: a GPU has {shown(self.memory)}, and must hold "
            f"{shown(needs.dense)} of dense weights, {shown(needs.kv)} of KV cache for "
            f"{self.context:,} tokens and about {shown(needs.working)} of working memory. "
            f"It would fit with {', or '.join(cures)}."
        )
