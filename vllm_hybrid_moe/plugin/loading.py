"""Putting the pack's experts into a worker's model."""

import logging
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from torch import Tensor, nn
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader import register_model_loader, weight_utils
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.platforms import current_platform

from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.moe.experts import Experts, open_experts
from vllm_hybrid_moe.native.unit import Shard
from vllm_hybrid_moe.pack.store import open_pack
from vllm_hybrid_moe.plugin.configuration import (
    checkpoint_for,
    device_for,
    hybrid_draft,
    settings_for,
)
from vllm_hybrid_moe.plugin.fitting import devices_for
from vllm_hybrid_moe.plugin.method import HybridMethod, foreign_experts
from vllm_hybrid_moe.plugin.neighbours import workers_here
from vllm_hybrid_moe.plugin.patches import PATCHES
from vllm_hybrid_moe.plugin.patching import apply, is_hybrid, overriding
from vllm_hybrid_moe.plugin.step import allocate_flags

logger = logging.getLogger(__name__)

# Before the load format that the user chose, which still applies to what is not ours.
FORMAT_PREFIX = "hybrid_moe_"
# So that a model's prediction layers, which vLLM loads as a draft, share its pool and cache.
_opened: WeakValueDictionary[tuple[str, Shard], Experts] = WeakValueDictionary()


class Served(NamedTuple):
    """A loaded model's `hybrid_moe` attribute."""

    experts: Experts
    flags: Tensor
    layers: list[Any]


def served_by(runner: Any) -> list[Served]:
    models = runner.model, runner.get_draft_model()
    return list(filter(None, (getattr(model, "hybrid_moe", None) for model in models)))


@overriding()
class HybridLoader(DefaultModelLoader):
    """Takes the experts from the pack, and never touches the checkpoint's."""

    def __init__(self, load_config: Any) -> None:
        load_format = load_config.load_format.removeprefix(FORMAT_PREFIX)
        super().__init__(replace(load_config, load_format=load_format))
        self._checkpoint: Checkpoint | None = None
        self._model = ""

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> nn.Module:
        is_draft = model_config.runner_type == "draft"
        if not is_hybrid(vllm_config) or (is_draft and not model_config.is_moe):
            return super().load_model(vllm_config, model_config, prefix)
        self._checkpoint = checkpoint_for(vllm_config, model_config)
        self._model = model_config.model
        model = super().load_model(vllm_config, model_config, prefix)
        _attach_experts(model, self._checkpoint, vllm_config, is_draft)
        return model

    def _get_weights_iterator(self, source: Any) -> Iterator[tuple[str, Tensor]]:
        checkpoint = self._checkpoint
        if not checkpoint or source.model_or_path != self._model or source.subfolder:
            return super()._get_weights_iterator(source)
        if getattr(self.load_config, "release_weight_page_cache", False):  # from vLLM 0.36
            weight_utils.record_checkpoint_files(list(map(str, checkpoint.source.shards)))
        self.counter_before_loading_weights = time.perf_counter()
        tensors = checkpoint.dense_tensors(decoded=current_platform.is_cpu())
        return ((source.prefix + name, value) for name, value in tensors)


@cache
def _register(load_format: str) -> str:
    register_model_loader(FORMAT_PREFIX + load_format)(HybridLoader)
    return FORMAT_PREFIX + load_format


def choose_loader(config: Any) -> None:
    apply(PATCHES["worker"])
    load_configs = [config.load_config]
    if hybrid_draft(config):
        load_configs.append(config.speculative_config.draft_load_config)
    for load_config in filter(None, load_configs):
        load_config.load_format = _register(load_config.load_format.removeprefix(FORMAT_PREFIX))


def _open(checkpoint: Checkpoint, config: Any, layers: list[int], shard: Shard) -> Experts:
    settings, device_spec, devices = settings_for(config), device_for(config), devices_for(config)
    if hybrid_draft(config) == checkpoint.name and get_pp_group().is_last_rank:
        stored = open_pack(checkpoint, settings, devices).layers
        layers = sorted({*layers, *(n for n in stored if n >= checkpoint.family.depth)})
    here = workers_here(config.parallel_config)
    on_a_cluster = here if here < config.parallel_config.world_size else None
    experts = open_experts(checkpoint, settings, layers, shard, device_spec, on_a_cluster, devices)
    # vLLM only logs the exception of a worker that does not return the step's output, and learns
    # that an idle worker's process has failed only if that ends.
    if config.parallel_config.distributed_executor_backend != "uni":
        experts.pool.channel.make_vital()
    _opened[checkpoint.name, shard] = experts
    return experts


def _attach_experts(model: nn.Module, checkpoint: Checkpoint, config: Any, is_draft: bool) -> None:
    predicts = is_draft and config.speculative_config.method == "mtp"
    layers = {
        checkpoint.family.layer_index(module.layer_name, predicts): module
        for module in model.modules()
        if isinstance(module, RoutedExperts)
    }
    if not layers and (is_draft or config.parallel_config.pipeline_parallel_size > 1):
        return
    if not layers or not all(isinstance(m.quant_method, HybridMethod) for m in layers.values()):
        raise foreign_experts(model)
    moe = next(iter(layers.values())).moe_config
    shard = Shard(moe.tp_rank, moe.tp_size)
    experts = _opened.get((checkpoint.name, shard)) if is_draft else None
    if experts is None or not layers.keys() <= experts.pool.layers.keys():
        experts = _open(checkpoint, config, list(layers), shard)
    tokens = config.scheduler_config.max_num_batched_tokens
    flags = allocate_flags(tokens, config.device_config.device)
    for index, layer in layers.items():
        layer.quant_method.bind(layer, experts, index, flags)
    bound = [layer.quant_method.moe_layer for layer in layers.values()]
    model.hybrid_moe = Served(experts, flags, bound)  # type: ignore[assignment]
    logger.info("Hybrid MoE: %s", experts.summary())
