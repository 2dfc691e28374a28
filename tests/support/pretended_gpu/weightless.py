"""A model of any size from its config.json: its dense tensors are holes, and it has no pack."""

import json
import math
from itertools import groupby
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch

from support.models import transformers_shapes
from vllm_hybrid_moe.checkpoint.places import is_expert_tensor
from vllm_hybrid_moe.moe.gpu.streaming import ring_bytes
from vllm_hybrid_moe.triton_kernels.expert_pass import ExpertPass
from vllm_hybrid_moe.triton_kernels.settings import LaunchSettings

ITEM_BYTES = {"BF16": 2, "F8_E4M3": 1, "F32": 4}
FP8_BLOCK = 128


def _tensors(config):
    is_fp8 = config.get("quantization_config", {}).get("quant_method") == "fp8"
    for name, shape in transformers_shapes(config).items():
        if is_expert_tensor(name):
            continue
        if is_fp8 and "_proj" in name:
            yield name, "F8_E4M3", shape
            yield f"{name}_scale_inv", "F32", [-(-size // FP8_BLOCK) for size in shape]
        else:
            yield name, "BF16", shape


def save_weightless(config, folder):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    # A file a layer, since the kernel may refuse to map a large one.
    layers = groupby(_tensors(config), lambda tensor: tensor[0].split(".")[:3])
    for number, (_, tensors) in enumerate(layers):
        header, end = {}, 0
        for name, kind, shape in tensors:
            start, end = end, end + math.prod(shape) * ITEM_BYTES[kind]
            header[name] = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with (folder / f"{number}.safetensors").open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(file.tell() + end)
    return str(folder)


class Workspace:
    """Takes of the card what the real one would."""

    def __init__(self, model, layers, config):
        family, ranks = model.family, config.parallel_config.tensor_parallel_size
        tokens, shape = config.scheduler_config.max_num_batched_tokens, model.best_shape
        sizes = tokens, family.top_k, family.experts, family.hidden, -(-shape.blocks // ranks)
        layer_bytes = shape.nbytes // ranks
        self._scratch = ExpertPass(*sizes, torch.bfloat16, "meta", LaunchSettings(), selects=True)
        self._ring = torch.empty(
            ring_bytes(layer_bytes, family.hidden, tokens), dtype=torch.uint8, device="meta"
        )
        self._expert_bytes = layer_bytes // family.experts
        self.cache = SimpleNamespace(nbytes=0, pack_bytes=layer_bytes * layers)

    def reserve(self, budget):
        self.cache.nbytes = min(budget - budget % self._expert_bytes, self.cache.pack_bytes)

    def before_step(self):
        pass

    check = before_step


def attach_experts(model, checkpoint, config, is_draft):
    from vllm.model_executor.layers.fused_moe import RoutedExperts

    from vllm_hybrid_moe.plugin import loading
    from vllm_hybrid_moe.plugin.fitting import described

    layers = sum(isinstance(module, RoutedExperts) for module in model.modules())
    workspace = Workspace(described(config), layers, config)
    experts = MagicMock(workspace=workspace)
    experts.pack.origin.recipe = None
    flags = loading.allocate_flags(config.scheduler_config.max_num_batched_tokens, "meta")
    model.hybrid_moe = loading.Served(experts, flags, [])
