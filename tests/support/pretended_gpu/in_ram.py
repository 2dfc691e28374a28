"""A worker on a pretended GPU whose tensors have values, and lie in RAM."""

from contextlib import contextmanager
from unittest.mock import Mock, patch

import torch
from torch.overrides import TorchFunctionMode
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.platforms import current_platform

from vllm_hybrid_moe.plugin.description import building

# A module that sees this platform routes in plain torch.
NO_KERNELS = Mock(wraps=current_platform, is_cpu=lambda: True, is_cuda_alike=lambda: False)


class InRam(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        def moved(value):
            is_device = isinstance(value, str | torch.device)
            return "cpu" if is_device and str(value).startswith("cuda") else value

        kwargs = {key: moved(value) for key, value in (kwargs or {}).items() if key != "pin_memory"}
        return func(*map(moved, args), **kwargs)


@contextmanager
def as_a_worker(config):
    config.device_config.device = torch.device("cpu")
    building._do_without_the_tokenizer(config)
    current_device = patch.object(torch.cuda, "current_device", lambda: "cpu")
    with set_current_vllm_config(config), InRam(), current_device:
        if not torch.distributed.is_initialized():
            init_distributed_environment(1, 0, f"file://{config.model_config.model}.g", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
        yield
