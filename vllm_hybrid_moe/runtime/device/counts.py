"""One layer's routing counts on a device, and reading them without waiting for it."""

import numpy as np
import torch

from vllm_hybrid_moe.routing.counts import counts_size
from vllm_hybrid_moe.runtime.device.interface import Device, Mark


class DeviceCounts:
    """The router adds to `tensor`, which never moves and is never zeroed, so graphs count too."""

    def __init__(self, device: Device, experts: int) -> None:
        self._device = device
        self.tensor = torch.zeros(counts_size(experts), dtype=torch.int64, device=device.place)
        self._reading = device.host_buffer(tuple(self.tensor.shape), torch.int64)
        self._latest = np.zeros(len(self.tensor), np.int64)
        self._arrived: Mark | None = None

    def latest(self) -> np.ndarray:
        """The counts as of an earlier call, between two whole rounds.

        Only the first call waits, so that it can serve as the baseline for all later ones.
        """
        if self._arrived is None:
            self._arrived = self._ask()
            self._arrived.synchronize()
        if self._arrived.query():
            self._latest = self._reading.numpy().copy()
            self._arrived = self._ask()
        return self._latest

    def _ask(self) -> Mark:
        self._device.copy(self._reading, self.tensor)
        return self._device.mark()
