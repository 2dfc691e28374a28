"""vLLM's GPU model runner, with its drafter and rejection sampler, on the no-GPU engine's layers.

Its Triton kernels are interpreted, in a process that was started with INTERPRETED.
"""

import os

from vllm_hybrid_moe.cpu_engine.layers import NativeLayers
from vllm_hybrid_moe.cpu_engine.patches import PATCHES
from vllm_hybrid_moe.cpu_engine.worker import CpuEngineWorker
from vllm_hybrid_moe.plugin.patching import applied

# vLLM turns Triton off where it finds no driver, unless the devices are hidden.
INTERPRETED = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}


class GpuRunnerWorker(CpuEngineWorker):
    def _make_model_runner(self):
        from vllm.v1.worker.gpu.model_runner import GPUModelRunner

        return GPUModelRunner(self.vllm_config, self.device)

    def load_model(self, **options):
        layers = NativeLayers(self.vllm_config)
        with applied(PATCHES["loading"], layers):
            super().load_model(**options)
        layers.adopt(self.get_model())
        layers.adopt_predictor(self.get_draft_model())

    def compile_or_warm_up_model(self):
        from vllm.v1.worker.worker_base import CompilationTimes

        return CompilationTimes(language_model=0.0, encoder=0.0)
