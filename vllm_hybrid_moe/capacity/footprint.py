"""What must fit besides the experts, and what would make room if it does not."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from vllm_hybrid_moe.capacity.hardware import Split
from vllm_hybrid_moe.capacity.model import HALF, Model
from vllm_hybrid_moe.capacity.sizes import GIB, as_sold, shown
from vllm_hybrid_moe.checkpoint.families import Family
from vllm_hybrid_moe.config import Settings
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.layout import groups_in
from vllm_hybrid_moe.moe.gpu.link import STAGING_BYTES

# After warm-up vLLM sizes the KV cache again, and then keeps back a margin of 1 GiB or most of the
# peak of its activations. What it does not need of this goes to the KV cache.
GPU_MARGIN = 3 * GIB // 2
# For the null block, and layers padded to equal groups.
KV_SLACK = 1.05
# A streamed step sends each expert once however long it is, so the longer the better.
BATCH_SIZES = (8192, 4096)
VLLM_BATCH = 2048
# Of the GPU's memory: scratch takes room from the cache.
MAX_SCRATCH_SHARE = 0.08
# Assumed: CUDA's context and libraries, and the hidden states that a token has alive at once.
CUDA_BYTES, LIVE_STATES = 3 * GIB // 4, 8
CONTEXT_STEP = 1024
MAX_GPUS = 16


def _scratch_bytes(family: Family, tokens: int, dtype: torch.dtype) -> int:
    from vllm_hybrid_moe.triton_kernels.expert_pass import ExpertPass
    from vllm_hybrid_moe.triton_kernels.settings import LaunchSettings

    sizes = family.top_k, family.experts, family.hidden, groups_in(family.intermediate)
    return ExpertPass(tokens, *sizes, dtype, "meta", LaunchSettings()).nbytes


def largest_batch(family: Family, memory: int, dtype: torch.dtype = torch.bfloat16) -> int:
    fitting = (
        n for n in BATCH_SIZES if _scratch_bytes(family, n, dtype) <= MAX_SCRATCH_SHARE * memory
    )
    return next(fitting, VLLM_BATCH)


def host_weight_bytes(settings: Settings) -> int:
    """For a weight of a dense layer, with no GPU."""
    return 1 if settings.dense == "auto" else HALF


def dense_ram(model: Model, settings: Settings) -> int:
    """With no GPU. A tied embedding is held twice: as it came, and as the head."""
    return model.dense.embedding * HALF + model.dense.multiplied * host_weight_bytes(settings)


def require_ram(model: Model, needed: int, ram: int) -> None:
    """Experts can stream from disk, but nothing else can."""
    if needed > ram:
        raise HybridMoEError(
            f"{model.family.name} does not fit: there are {shown(ram)} of RAM, and it needs "
            f"{shown(needed)} even with every expert on disk. Add memory, or raise the "
            "container's limit."
        )


class Needs(NamedTuple):
    """Bytes on the fullest GPU. Only `working` is a guess."""

    dense: int
    kv: int
    working: int


@dataclass(frozen=True)
class Footprint:
    model: Model
    # Of each GPU.
    memory: int
    split: Split
    context: int
    batch: int
    kv_value_bytes: int = HALF

    @property
    def needs(self) -> Needs:
        model, dense, (tensor, stages) = self.model, self.model.dense, self.split
        stage_share = -(-model.family.depth // stages) / model.family.depth
        ends = dense.embedding + dense.head if stages == 1 else max(dense.embedding, dense.head)
        weights = (ends * HALF + dense.body_bytes * stage_share) / tensor
        values = model.attention.values(self.context, tensor, on_gpu=True) * stage_share
        activations = self.batch * model.family.hidden * LIVE_STATES * HALF
        scratch = _scratch_bytes(model.family, self.batch, torch.bfloat16) + 2 * STAGING_BYTES
        working = CUDA_BYTES + GPU_MARGIN + activations + scratch
        return Needs(round(weights), round(values * self.kv_value_bytes * KV_SLACK), working)

    @property
    def spare(self) -> int:
        """What is left for bases. Negative if the model does not fit."""
        return self.memory - sum(self.needs)

    def longest_context(self) -> int:
        """Up to `context`. It is 0 if not even a short one fits."""
        lengths = [*range(CONTEXT_STEP, self.context, CONTEXT_STEP), self.context]
        count = bisect_left(lengths, True, key=lambda n: replace(self, context=n).spare < 0)
        return lengths[count - 1] if count else 0

    def _least_memory(self) -> int:
        """A larger GPU is given longer steps, whose scratch is larger too."""
        memory = -(-sum(self.needs) // GIB) * GIB
        while True:
            batch = max(self.batch, largest_batch(self.model.family, memory))
            if replace(self, memory=memory, batch=batch).spare >= 0:
                return memory
            memory += GIB

    def shortfall(self) -> str:
        """Why it does not fit, and what would."""
        needs, cures = self.needs, []
        if longest := self.longest_context():
            cures.append(f"--max-model-len {longest}")
        if self.kv_value_bytes > 1 and replace(self, kv_value_bytes=1).spare >= 0:
            cures.append("--kv-cache-dtype fp8")
        if not self.model.quantisation.method:
            dense = self.model.dense._replace(body_bytes=self.model.dense.body)
            if replace(self, model=replace(self.model, dense=dense)).spare >= 0:
                cures.append("an FP8 checkpoint of this model")
        counts = range(self.split.workers + 1, MAX_GPUS + 1)
        splits = (Split(pipeline=count) for count in counts)
        if split := next((s for s in splits if replace(self, split=s).spare >= 0), None):
            cures.append(f"{split.workers} such GPUs with --pipeline-parallel-size {split.workers}")
        cures.append(f"a GPU of {as_sold(self._least_memory())}")
        return (
            f"{self.model.family.name} does not fit: a GPU has {shown(self.memory)}, and must hold "
            f"{shown(needs.dense)} of dense weights, {shown(needs.kv)} of KV cache for "
            f"{self.context:,} tokens and about {shown(needs.working)} of working memory. "
            f"It would fit with {', or '.join(cures)}."
        )
