"""One GPU's memory, as torch's allocator, the driver's virtual memory and NVML show it."""

import weakref
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

GIB, GRANULE, BLOCK = 2**30, 2**21, 512


class Card(TorchDispatchMode):
    """Sizes are given in GiB. Freed memory stays reserved, as in torch, but never fragments."""

    def __init__(self, size=24, in_use=1.5, context=0.6, graphs=0.4, activations=1, maps=True):
        """`activations` scales those of every step. `maps` is whether it has virtual memory."""
        super().__init__()
        self.total, self.in_use = round(size * GIB), round(in_use * GIB)
        self.context, self.graphs = round(context * GIB), round(graphs * GIB)
        self.activations, self.maps = activations, maps
        self.outside_torch = self.allocated = self.reserved = 0
        self.limit, self._storages, self._is_counting = self.total, set(), True
        self.reset_peaks()

    @property
    def free(self):
        return self.total - self.in_use - self.outside_torch - self.reserved

    def take(self, size):
        """From the driver, which knows nothing of torch's cache."""
        if size > self.free:
            raise torch.OutOfMemoryError(f"CUDA out of memory: {size:,} asked, {self.free:,} free")
        self.outside_torch += size
        return size

    def release(self, size):
        self.outside_torch -= size

    def allocate(self, size):
        growth = max(self.allocated + size - self.reserved, 0)
        if growth > (room := min(self.free, self.limit - self.reserved)):
            raise torch.OutOfMemoryError(f"CUDA out of memory: {growth:,} asked, {room:,} allowed")
        self.allocated, self.reserved = self.allocated + size, self.reserved + growth
        self.peak_allocated = max(self.peak_allocated, self.allocated)
        self.peak_reserved = max(self.peak_reserved, self.reserved)

    def _forget(self, key, size):
        self._storages.remove(key)
        self.allocated -= size

    def empty_cache(self):
        self.reserved = self.allocated

    def reset_peaks(self, *_):
        self.peak_allocated, self.peak_reserved = self.allocated, self.reserved

    @contextmanager
    def not_counting(self):
        """For tensors that would be on the meta device with a GPU too, or are no allocation."""
        was_counting, self._is_counting = self._is_counting, False
        try:
            yield
        finally:
            self._is_counting = was_counting

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, aten = kwargs or {}, torch.ops.aten
        # What is read back from the card is all ones.
        if function in (aten.item.default, aten._local_scalar_dense.default) and args[0].is_meta:
            return torch.ones((), dtype=args[0].dtype, device="cpu").item()
        if function is aten._to_copy.default and str(kwargs.get("device")) == "cpu":
            source = torch.ones_like(args[0], device="cpu") if args[0].is_meta else args[0]
            return function(source, **kwargs)
        result = function(*args, **kwargs)
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                self._count(tensor.untyped_storage())
        return result

    def _count(self, storage):
        if (key := storage._cdata) not in self._storages:
            self.allocate(size := -(-storage.nbytes() // BLOCK) * BLOCK * self._is_counting)
            self._storages.add(key)
            weakref.finalize(storage, self._forget, key, size).atexit = False

    def install(self):
        from vllm.utils import extensible_tensor, import_utils
        from vllm.v1.worker import gpu_worker

        answers = {
            "empty_cache": self.empty_cache,
            "reset_peak_memory_stats": self.reset_peaks,
            "get_memory_info": lambda *_: (self.free, self.total),
            "memory_allocated": lambda *_: self.allocated,
            "memory_reserved": lambda *_: self.reserved,
            "max_memory_allocated": lambda *_: self.peak_allocated,
            "memory_stats": lambda *_: {
                "allocated_bytes.all.current": self.allocated,
                "allocated_bytes.all.peak": self.peak_allocated,
                "reserved_bytes.all.current": self.reserved,
                "reserved_bytes.all.peak": self.peak_reserved,
            },
            "set_per_process_memory_fraction": self._set_fraction,
        }
        for module in torch.accelerator, torch.cuda:
            vars(module).update(answers)
        torch.cuda.get_device_properties(0).total_memory = self.total

        driver = MagicMock(release=self.release, uint8_tensor=self._addresses)
        driver.granularity, driver.reserve = lambda *_: GRANULE, lambda _: GRANULE
        driver.create = lambda size, *_: self.take(size)
        extensible_tensor.get_vmm_driver = lambda: driver
        gpu_worker.vmm_unavailable_reason = lambda *_: None if self.maps else "not pretended"

        nvml = import_utils.import_pynvml()
        nvml.nvmlInit = nvml.nvmlShutdown = nvml.nvmlDeviceGetHandleByIndex = lambda *_: None
        nvml.nvmlDeviceGetMemoryInfo = lambda _: SimpleNamespace(total=self.total, free=self.free)

    def _set_fraction(self, fraction, device):
        self.limit = fraction * self.total

    def _addresses(self, start, size, device):
        with self.not_counting():
            return torch.empty(size, dtype=torch.uint8, device="meta")
