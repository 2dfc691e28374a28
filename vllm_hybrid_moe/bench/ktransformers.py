"""One MoE layer of Q4_K experts on KTransformers' kt-kernel, with its llamafile back end."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vllm_hybrid_moe.bench.peer import Runner, random_matrices
from vllm_hybrid_moe.bench.synthetic import Model
from vllm_hybrid_moe.errors import HybridMoEError

_MAX_TOKENS = 512


class KtKernel:
    name = "kt-kernel"

    def __init__(self, folder: Path) -> None:
        """It pins another torch, which its CPU kernels do not need, so it is installed apart."""
        sys.path.append(str(folder))
        try:
            from kt_kernel import kt_kernel_ext
        except ImportError as error:
            raise HybridMoEError(
                f"kt-kernel does not load from {folder} ({error}). Run "
                f"`pip install --no-deps --target {folder} kt-kernel`."
            ) from None
        self._extension = kt_kernel_ext

    def layers(
        self, model: Model, copies: int, threads: int, repacking: Sequence[bool]
    ) -> dict[str, "KtLayer"]:
        return {self.name: KtLayer(self._extension, model, copies, threads)}


class KtLayer:
    def __init__(self, extension: Any, model: Model, copies: int, threads: int) -> None:
        self._model = model
        pool = extension.WorkerPoolConfig()
        pool.subpool_count, pool.subpool_numa_map, pool.subpool_thread_count = 1, [0], [threads]
        self._workers = extension.CPUInfer(pool)
        self._on_gpu = np.zeros(model.experts, bool)
        self._order = np.arange(model.experts, dtype=np.int32)
        # It reads them where they are.
        self._weights = [[random_matrices(model) for _ in range(3)] for _ in range(copies)]

        # The tuning figures are those of its own wrapper.
        sizes = model.experts, model.top_k, model.hidden, model.intermediate
        config = extension.moe.MOEConfig(*sizes, self._on_gpu.ctypes.data)
        config.pool, config.m_block, config.group_min_len = self._workers.backend_, 32, 10
        config.max_len = config.group_max_len = _MAX_TOKENS
        types = extension.kvcache.ggml_type
        config.gate_type = config.up_type = config.down_type = types.Q4_K
        config.hidden_type = types.BF16
        self._copies = []
        for matrices in self._weights:
            config.gate_proj, config.up_proj, config.down_proj = (m.ctypes.data for m in matrices)
            self._copies.append(copy := extension.moe.MOE(config))
            self._workers.submit(copy.load_weights_task(self._order.ctypes.data))
            self._workers.sync()

    def runner(self, x: np.ndarray) -> Runner:
        if len(x) > _MAX_TOKENS:
            raise HybridMoEError(f"With kt-kernel, time batches of at most {_MAX_TOKENS} tokens.")
        tokens, top_k = torch.tensor([len(x)], dtype=torch.int32), self._model.top_k
        experts = torch.zeros(len(x), top_k, dtype=torch.int64)
        inputs = torch.from_numpy(x).bfloat16()
        buffers = experts, torch.full(experts.shape, 1 / top_k), inputs, torch.zeros_like(inputs)

        def run(copy: int, routing: np.ndarray) -> None:
            experts.numpy()[:] = routing
            layer = self._copies[copy % len(self._copies)]
            addresses = map(torch.Tensor.data_ptr, buffers)
            # Not through its queue, whose thread and spinning caller would each want a core.
            layer.forward(tokens.data_ptr(), top_k, *addresses, False)

        return run
