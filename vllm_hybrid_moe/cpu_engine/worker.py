"""vLLM's worker, with RAM for its device."""

import psutil
import torch
import vllm.v1.worker.cpu.shm  # noqa: F401  (gives torch's stream and event calls CPU forms)
from vllm import envs
from vllm.utils.gc_utils import freeze_gc_heap
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

from vllm_hybrid_moe.cpu_engine.memory import AMPLE_TOKENS, GIB, cache_budget
from vllm_hybrid_moe.cpu_engine.replay import install_replay
from vllm_hybrid_moe.cpu_engine.runner import CpuEngineRunner
from vllm_hybrid_moe.machine import total_memory
from vllm_hybrid_moe.plugin.neighbours import take_own_cores, workers_here
from vllm_hybrid_moe.plugin.patching import overriding


@overriding("step_seconds")
class CpuEngineWorker(Worker):
    def _validate_triton(self) -> None:
        """This runner needs none."""

    def init_device(self) -> None:
        self.device = torch.device("cpu")
        # The sampler has small compiled functions, each of which would stall a request for seconds.
        torch.compiler.set_stance("force_eager")
        init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        take_own_cores(self.vllm_config)
        set_random_seed(self.model_config.seed)
        self.model_runner = self._make_model_runner()

    def _make_model_runner(self) -> CpuEngineRunner:
        return CpuEngineRunner(self.vllm_config, self.device)

    def determine_available_memory(self) -> int:
        if size := self.cache_config.kv_cache_memory_bytes:
            return size
        if envs.VLLM_CPU_KVCACHE_SPACE:
            return envs.VLLM_CPU_KVCACHE_SPACE * GIB
        specs = [layer.spec for layer in self.get_kv_cache_layer_configs().values()]
        token_bytes = sum(spec.page_size_bytes // spec.block_size for spec in specs)
        ample = token_bytes * max(AMPLE_TOKENS, 2 * self.model_config.max_model_len)
        own = psutil.Process().memory_info()
        weights = own.rss - own.shared
        if served := getattr(self.get_model(), "hybrid_moe", None):
            weights += served.experts.host_bytes
        workers = workers_here(self.parallel_config)
        return min(ample, cache_budget(total_memory(), weights, workers))

    def compile_or_warm_up_model(self) -> CompilationTimes:
        self.replay = install_replay(self.model_runner)
        set_random_seed(self.model_config.seed)
        freeze_gc_heap()
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def step_seconds(self) -> dict[str, float]:
        """For `collective_rpc`: the time so far in each kind of replayed op. Empty if eager."""
        return self.replay.program.seconds() if self.replay else {}
