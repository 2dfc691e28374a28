"""vLLM's GPU model runner, with its drafter and rejection sampler, on the no-GPU engine's layers.

Its Triton kernels are interpreted, in a process that was started with INTERPRETED.
"""

from vllm.v1.worker.worker_base import CompilationTimes

from vllm_hybrid_moe.cpu_engine import platform
from vllm_hybrid_moe.cpu_engine.layers import NativeLayers
from vllm_hybrid_moe.cpu_engine.patches import PATCHES
from vllm_hybrid_moe.cpu_engine.worker import CpuEngineWorker
from vllm_hybrid_moe.plugin.loading import served_by
from vllm_hybrid_moe.plugin.patching import applied
from vllm_hybrid_moe.routing.counts import Counts

# vLLM turns Triton off where it finds no driver, unless the devices are hidden.
INTERPRETED = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}


class GpuRunnerWorker(CpuEngineWorker):
    def _make_model_runner(self):
        from vllm.v1.worker.gpu.model_runner import GPUModelRunner

        return GPUModelRunner(self.vllm_config, self.device)

    def load_model(self, **options):
        platform.refuse = lambda _: None  # this runner has every drafter
        layers = NativeLayers(self.vllm_config)
        with applied(PATCHES["loading"], layers):
            super().load_model(**options)
        layers.adopt(self.get_model())
        layers.adopt_predictor(self.get_draft_model())

    def compile_or_warm_up_model(self):
        self.model_runner._dummy_run(16, skip_attn=True, is_profile=True)
        return CompilationTimes(language_model=0.0, encoder=0.0)


class DraftReport:
    """A worker's extension."""

    def draft_report(self):
        target, draft = served_by(self.model_runner)
        prefill, decode = Counts.of(draft.layers[-1].counts).tokens.tolist()
        return {
            "layers": [layer.index for layer in draft.layers],
            "shares_pool": draft.experts is target.experts,
            "prefill": prefill,
            "decode": decode,
            "flags": draft.flags.tolist(),
        }
