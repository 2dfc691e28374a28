"""Memory for a recording's activations."""

import math
import weakref
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vllm_hybrid_moe.native.memory import allocate

# Buffers that all began on a huge page would compete for the same cache sets.
STAGGER = 4 * 4096 + 320


class Arena:
    """A buffer never moves or goes away. Once Python drops a tensor, a later one takes its place,
    so every layer works in the same few cache lines. Pages are touched only by the tokens run."""

    def __init__(self) -> None:
        self._buffers: list[np.ndarray] = []
        self._free: dict[int, list[np.ndarray]] = defaultdict(list)

    def empty(self, shape: Sequence[int]) -> Tensor:
        size = 4 * math.prod(shape)
        if not (free := self._free[size]):
            offset = len(self._buffers) % 32 * STAGGER
            self._buffers.append(allocate(offset + size)[offset:])
            free.append(self._buffers[-1])
        buffer = free.pop()
        # The tensor and all its views share the one reference to this array.
        lease = buffer.view(np.float32).reshape(shape)
        weakref.finalize(lease, free.append, buffer)
        return torch.from_numpy(lease)
