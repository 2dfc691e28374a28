"""Building a model as vLLM's worker would, with no weights. A process can do it only once."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers import CONFIG_MAPPING, PreTrainedConfig
from vllm.config import CompilationMode, set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.transformers_utils.config import _CONFIG_REGISTRY
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.workspace import init_workspace_manager

from vllm_hybrid_moe.capacity.model import Model
from vllm_hybrid_moe.checkpoint.config import CONFIG_FILE
from vllm_hybrid_moe.checkpoint.files import read_json
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.plugin.description.reading import read_off
from vllm_hybrid_moe.plugin.description.requests import NotOnThisGpuError, Request, cannot_build
from vllm_hybrid_moe.plugin.description.sketch import completed
from vllm_hybrid_moe.plugin.patches import PATCHES
from vllm_hybrid_moe.plugin.patching import BACKEND, apply

# In values. Only a table of weights is larger.
_LARGEST_ON_THE_CPU = 2**28


class OnMeta(TorchFunctionMode):
    """For the tensors that name their device."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {key: value for key, value in (kwargs or {}).items() if key != "pin_memory"}
        on_meta = kwargs | {"device": "meta"}
        if func is torch.empty and func(*args, **on_meta).numel() > _LARGEST_ON_THE_CPU:
            return func(*args, **on_meta)
        return func(*args, **on_meta if str(kwargs.get("device")).startswith("cuda") else kwargs)


def _stand_in_for_own_code(stated: dict[str, Any]) -> bool:
    """Whether `vllm serve` must run the model's own class for config.json. None is run here."""
    kind = stated.get("model_type")
    if kind in _CONFIG_REGISTRY or kind in CONFIG_MAPPING or "auto_map" not in stated:
        return False
    _CONFIG_REGISTRY[kind] = type("OwnConfig", (PreTrainedConfig,), {"model_type": kind})
    return True


def _configure(flags: dict[str, Any], scratch: Path) -> tuple[Any, dict[str, Any]]:
    """The VllmConfig, and the fields of the Model that it cannot tell."""
    stated = read_json(Path(flags["model"], CONFIG_FILE))
    for architecture in stated.get("architectures") or ():
        # Transformers may stumble over the configuration first, and hide this.
        if last := registry._PREVIOUSLY_SUPPORTED_MODELS.get(architecture):
            raise ValueError(f"its last version with {architecture} was {last}")
    whole = completed(stated)
    facts = {"needs_own_code": _stand_in_for_own_code(stated), "is_sketch": whole != stated}
    if whole != stated:
        (scratch / CONFIG_FILE).write_text(json.dumps(whole))
        for file in Path(flags["model"]).glob("*_config.json"):
            (scratch / file.name).symlink_to(file)
        flags = flags | {"model": str(scratch)}
    # vLLM would start another process to import the model's class, to keep this one clean.
    registry._run_in_subprocess = lambda function: function()
    args = EngineArgs(**flags, moe_backend=BACKEND, skip_tokenizer_init=True)
    return EngineArgs.create_engine_config.__wrapped__(args), facts


def _as_one_worker(config: Any) -> None:
    parallel = config.parallel_config
    for kind in ("tensor", "pipeline", "decode_context"):
        setattr(parallel, f"{kind}_parallel_size", 1)
    parallel.world_size = parallel.nnodes = 1
    parallel.node_rank, parallel.distributed_executor_backend = 0, "uni"
    config.compilation_config.mode = CompilationMode.NONE
    config.compilation_config.static_forward_context = {}
    config.device_config.device = torch.device("meta")


def _require_attention_kernels(config: Any) -> None:
    """A model that names its own backend passes by vLLM's check, and fails at its first step."""
    if capability := current_platform.get_device_capability():
        for layer in config.compilation_config.static_forward_context.values():
            with suppress(AttributeError):
                if not (backend := layer.get_attn_backend()).supports_compute_capability(
                    capability
                ):
                    raise ValueError(f"its attention, {backend.get_name()}, has no kernel there")


def _do_without_the_tokenizer(config: Any) -> None:
    """DeepSeek-V4.1 reads it to hash n-grams, in a module that has no weights."""
    if config.model_config.hf_config.model_type.startswith("deepseek_v41"):
        hasher = resolve_name("vllm.models.deepseek_v41.common.engram:NgramHashState")
        hasher.__init__ = lambda module, *_, **__: torch.nn.Module.__init__(module)


def _build(name: str, config: Any, scratch: Path) -> Model:
    if config.model_config.hf_text_config.model_type == "mistral4":
        raise HybridMoEError(
            f"vLLM builds {name} only from Mistral's own format, which is not read. "
            "Serve it without `--moe-backend hybrid`."
        )
    apply(PATCHES["worker"])
    _as_one_worker(config)
    _do_without_the_tokenizer(config)
    with set_current_vllm_config(config):
        init_distributed_environment(1, 0, f"file://{scratch}/group", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
        init_workspace_manager(torch.device("meta"))
        with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"), OnMeta():
            model = initialize_model(config)
        _require_attention_kernels(config)
        current_platform.update_block_size_for_backend(config)
        return read_off(name, model, config)


def answer(request: Request) -> Model | HybridMoEError:
    failure = HybridMoEError
    facts: dict[str, Any] = {}
    try:
        with TemporaryDirectory() as scratch:
            if isinstance(config := request.engine, dict):
                config, facts = _configure(config, Path(scratch))
            failure = NotOnThisGpuError
            return replace(_build(request.name, config, Path(scratch)), **facts)
    except HybridMoEError as error:
        return error
    except Exception as error:  # Each architecture fails in its own way.
        return failure(cannot_build(request, error))
