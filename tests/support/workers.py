"""What a user may pass as `--worker-cls` and `--worker-extension-cls`, with no GPU."""

from vllm_hybrid_moe.cpu_engine.runner import CpuEngineRunner
from vllm_hybrid_moe.cpu_engine.worker import CpuEngineWorker


class OwnRunner(CpuEngineRunner):
    steps = 0

    def prepare_inputs(self, *args):
        self.steps += 1
        return super().prepare_inputs(*args)


class OwnWorker(CpuEngineWorker):
    def init_device(self):
        super().init_device()
        self.model_runner = OwnRunner(self.vllm_config, self.device)


class Extension:
    def steps(self):
        return self.model_runner.steps
