"""Putting the pack's experts into a worker's model."""

import logging
import time
from collections.abc import Iterator
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor, nn
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.platforms import current_platform

from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.moe.experts import Experts, open_experts
from vllm_hybrid_moe.native.unit import Shard
from vllm_hybrid_moe.pack.store import open_pack
from vllm_hybrid_moe.plugin.configuration import (
    checkpoint_for,
    engine_for,
    log_through_vllm,
    settings_for,
)
from vllm_hybrid_moe.plugin.method import HybridMethod
from vllm_hybrid_moe.plugin.neighbours import workers_here
from vllm_hybrid_moe.plugin.patching import BACKEND, is_hybrid, wrap
from vllm_hybrid_moe.plugin.step import allocate_flags, fill_flags
from vllm_hybrid_moe.plugin.worker import Served, patch_worker

logger = logging.getLogger(__name__)

# So that a model's prediction layers, which vLLM loads as a draft, share its pool and cache.
_opened: WeakValueDictionary[tuple[str, Shard], Experts] = WeakValueDictionary()


class DenseLoader(DefaultModelLoader):
    """Never touches an expert tensor."""

    def __init__(self, load_config: Any, checkpoint: Checkpoint) -> None:
        super().__init__(load_config)
        self._checkpoint = checkpoint

    def _get_weights_iterator(self, source: Any) -> Iterator[tuple[str, Tensor]]:
        if source.model_or_path != self._checkpoint.name or source.subfolder:
            return super()._get_weights_iterator(source)
        self.counter_before_loading_weights = time.perf_counter()
        tensors = self._checkpoint.dense_tensors(decoded=current_platform.is_cpu())
        return ((source.prefix + name, value) for name, value in tensors)


def _open(checkpoint: Checkpoint, config: Any, layers: list[int], shard: Shard) -> Experts:
    settings, speculation = settings_for(config), config.speculative_config
    if speculation and speculation.method == "mtp" and get_pp_group().is_last_rank:
        depth = config.model_config.hf_text_config.num_hidden_layers
        layers = sorted(
            {*layers, *(n for n in open_pack(checkpoint, settings).layers if n >= depth)}
        )
    here = workers_here(config.parallel_config)
    on_a_cluster = here if here < config.parallel_config.world_size else None
    experts = open_experts(checkpoint, settings, layers, shard, engine_for(config), on_a_cluster)
    # vLLM only logs the exception of a worker that does not return the step's output, and learns
    # that an idle worker's process has failed only if that ends.
    if config.parallel_config.distributed_executor_backend != "uni":
        experts.pool.channel.make_vital()
    _opened[checkpoint.name, shard] = experts
    return experts


def _attach_experts(model: nn.Module, checkpoint: Checkpoint, config: Any, is_draft: bool) -> None:
    layers = {
        checkpoint.layer_index(module.layer_name): module
        for module in model.modules()
        if isinstance(module, RoutedExperts)
    }
    if not layers and (is_draft or config.parallel_config.pipeline_parallel_size > 1):
        return
    if not layers or not all(isinstance(m.quant_method, HybridMethod) for m in layers.values()):
        raise HybridMoEError(
            f"{type(model).__name__} does not build its experts from vLLM's MoE layer, so "
            "--moe-backend hybrid cannot replace them. Serve this model without it."
        )
    moe = next(iter(layers.values())).moe_config
    shard = Shard(moe.tp_rank, moe.tp_size)
    experts = _opened.get((checkpoint.name, shard)) if is_draft else None
    if experts is None or not layers.keys() <= experts.pool.layers.keys():
        experts = _open(checkpoint, config, list(layers), shard)
    tokens = config.scheduler_config.max_num_batched_tokens
    flags = allocate_flags(tokens, config.device_config.device)
    for index, layer in layers.items():
        layer.quant_method.bind(layer, experts, index, flags)
    bound = [layer.quant_method.split_layer for layer in layers.values()]
    model.hybrid_moe = Served(experts, flags, bound)  # type: ignore[assignment]
    logger.info("Hybrid MoE: %s", experts.summary())


@cache
def install() -> None:
    """Each patch checks again, since one process may also run engines with other backends."""
    log_through_vllm()
    if current_platform.is_cpu():
        from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner as Runner
    else:
        from vllm.v1.worker.gpu.model_runner import GPUModelRunner as Runner

    patch_worker(Runner)

    # Registering a subclass instead would miss the models that subclass it themselves.
    @wrap(RoutedExperts, "_get_quant_method")
    def choose_method(original: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
        if layer.moe_config.moe_backend == BACKEND:
            return HybridMethod(layer)
        return original(layer, *args, **kwargs)

    @wrap(BaseModelLoader, "load_model")
    def load(original: Any, loader: Any, vllm_config: Any, model_config: Any, **kwargs: Any) -> Any:
        is_draft = model_config.runner_type == "draft"
        if not is_hybrid(vllm_config) or (is_draft and not model_config.is_moe):
            return original(loader, vllm_config, model_config, **kwargs)
        checkpoint = checkpoint_for(model_config, loader.load_config)
        dense_loader = DenseLoader(loader.load_config, checkpoint)
        model = original(dense_loader, vllm_config, model_config, **kwargs)
        _attach_experts(model, checkpoint, vllm_config, is_draft)
        return model

    @wrap(Runner, "prepare_inputs")
    def note_phases(original: Any, runner: Any, *args: Any, **kwargs: Any) -> Any:
        batch = original(runner, *args, **kwargs)
        if served := getattr(runner.model, "hybrid_moe", None):
            lengths = runner.req_states.prompt_len
            fill_flags(served.flags, batch, lengths if isinstance(lengths, Tensor) else lengths.gpu)
        return batch
