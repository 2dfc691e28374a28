"""`device_budget="auto"`: the experts get what vLLM and one full-length request leave."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from vllm.multimodal.gpu_ipc_memory import reserve_mm_ipc_gpu_memory
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import MambaSpec
from vllm.v1.worker.extensible_kv_cache import measure_kv_cache_bytes

from vllm_hybrid_moe.capacity.footprint import GRAPH_BYTES, KV_SLACK, MARGIN_BYTES, SPARE_KV_BYTES
from vllm_hybrid_moe.moe.gpu.workspace import Workspace
from vllm_hybrid_moe.plugin.configuration import settings_for

logger = logging.getLogger(__name__)

# The profile run leaves attention out, so a real step may peak this much higher.
OVER_THE_PROFILE = 1.5
LEAST_SHARE = 0.01


@contextmanager
def asking_for_what_is_free(worker: Any) -> Iterator[None]:
    """With no extensible KV cache, vLLM would by default stop unless 92 % of the card is free."""
    cache = worker.cache_config
    stated = cache.gpu_memory_utilization
    cache.gpu_memory_utilization = stated or LEAST_SHARE
    yield
    cache.gpu_memory_utilization, at_start = stated, worker.init_snapshot
    if not stated:
        usual = round(at_start.total_memory * cache.resolved_gpu_memory_utilization)
        free = at_start.free_memory - MARGIN_BYTES
        worker.requested_memory = usual if cache.enable_extensible_kv_cache else min(usual, free)


class ExpertMemory:
    """Reserves each cache once: before warm-up if all of it clearly fits, and else after."""

    def __init__(self, worker: Any, workspaces: list[Workspace]) -> None:
        self._worker, self._config = worker, worker.vllm_config
        self._waiting = workspaces if settings_for(self._config).device_budget == "auto" else []
        self._wanted = sum(workspace.cache.pack_bytes for workspace in self._waiting)
        self._peak = 0

    @property
    def is_reserved(self) -> bool:
        return not self._waiting

    def profile(self, run: Callable[[], int]) -> int:
        """`run` is vLLM's, and says what the KV cache could have. This says what it may have."""
        worker, cache = self._worker, self._config.cache_config
        torch.accelerator.reset_peak_memory_stats(worker.device)
        available = run()
        for workspace in self._waiting:
            workspace.is_in_a_graph = False  # vLLM has dropped those that it captured to measure
        if self.is_reserved:
            return available
        if cache.kv_cache_memory_bytes:  # vLLM has then measured nothing
            peak = torch.accelerator.max_memory_allocated(worker.device)
            peak, kv = peak - torch.accelerator.memory_allocated(worker.device), available
        else:
            peak = worker.peak_activation_memory - worker.cudagraph_memory_estimate
            layers = worker.get_kv_cache_layer_configs().values()
            request = sum(layer.max_memory_usage_bytes(self._config) for layer in layers)
            # vLLM will not start unless a fixed cache has a state for each request of a step.
            state = sum(n.spec.page_size_bytes for n in layers if isinstance(n.spec, MambaSpec))
            request += state * self._config.scheduler_config.max_num_seqs
            kv = round(request * KV_SLACK) + SPARE_KV_BYTES
        self._peak = round(peak * OVER_THE_PROFILE)
        # Graphs that are captured with every expert in place never hand over to the CPU.
        beside_all = self._spare(self._peak) - self._wanted - 2 * GRAPH_BYTES
        if beside_all >= kv and not cache.num_gpu_blocks_override:
            self._reserve(self._wanted)
        # An extensible cache takes only addresses for now.
        if cache.enable_extensible_kv_cache:
            return available
        return min(available, kv if cache.kv_cache_memory_bytes else max(kv, beside_all))

    def reserve_the_rest(self) -> None:
        """After warm-up. vLLM then gives an extensible KV cache whatever is still free."""
        runner = self._worker.model_runner
        if kv := runner.extensible_kv_cache:
            groups = runner.kv_cache_config.kv_cache_groups
            blocks = kv.min_committed_blocks + sum(
                group.max_allocated_blocks_per_request(self._config) for group in groups
            )
            spare = self._spare(kv.reserved_headroom_bytes, kv.torch_reserve_growth_bytes)
            spare -= kv.physical_bytes_for(blocks) - kv.physical_bytes + SPARE_KV_BYTES
        else:
            spare = self._spare(self._peak)
        self._reserve(max(spare, 0))

    def _spare(self, peak: int, growth: int = 0) -> int:
        """What is really free, less what vLLM keeps for steps that allocate `peak` bytes."""
        worker, cache = self._worker, self._config.cache_config
        torch.accelerator.synchronize()
        gc.collect()
        torch.accelerator.empty_cache()
        is_capped = cache.gpu_memory_utilization and not cache.kv_cache_memory_bytes
        at_start = worker.init_snapshot
        spare = measure_kv_cache_bytes(
            init_free_memory=at_start.free_memory,
            free_memory=current_platform.free_device_memory(worker.device),
            committed_bytes=0,
            requested_memory=worker.requested_memory if is_capped else at_start.total_memory,
            transient_peak_bytes=peak,
            torch_reserve_growth_bytes=growth,
        )
        servers = getattr(self._config.parallel_config, "_api_process_count", 1)
        multimodal = self._config.model_config.multimodal_config
        return spare and reserve_mm_ipc_gpu_memory(spare, multimodal, servers)

    def _reserve(self, budget: int) -> None:
        workspaces, self._waiting = self._waiting, []
        for workspace in workspaces:
            workspace.reserve(budget * workspace.cache.pack_bytes // self._wanted)
        if not any(workspace.cache.nbytes for workspace in workspaces):
            logger.warning(
                "The KV cache leaves no room on the GPU for experts, so the CPU will decode them "
                "all. Lower --max-model-len, or set `device_budget`."
            )
