"""One description of a model, read off what vLLM builds for it on the meta device.

`plan`, `prepare` and the start of an engine share it. It needs no weights, and no GPU.
"""

import logging
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from vllm_hybrid_moe.capacity.hardware import CAPABILITIES
from vllm_hybrid_moe.capacity.model import Model
from vllm_hybrid_moe.checkpoint.config import (
    CONFIG_FILE,
    MODELOPT_FILE,
    Quantisation,
    read_config,
)
from vllm_hybrid_moe.checkpoint.files import model_folder, read_json
from vllm_hybrid_moe.checkpoint.gguf_hub import folder_for_vllm, headers_of
from vllm_hybrid_moe.checkpoint.gguf_paths import is_gguf
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.plugin.description.requests import (
    NO_GPU,
    PRETENDED_GPU,
    THIS_GPU,
    Builder,
    BuilderError,
    NotOnThisGpuError,
    Request,
    in_a_fork,
    kept_builder,
    unwrap,
)
from vllm_hybrid_moe.plugin.patching import check_vllm_version

logger = logging.getLogger(__name__)

Capability = tuple[int, int]
TOKENIZER_FILE = "tokenizer_config.json"
_ONLY_TRANSFORMERS = "Only Transformers will run the prepared folder. %s"
_FILES = CONFIG_FILE, MODELOPT_FILE, TOKENIZER_FILE, "*processor_config.json"


def _on_the_first_of(capabilities: Sequence[Capability], name: str, flags: Any) -> Model:
    """The error is that of the first."""
    first, *others = capabilities
    try:
        return kept_builder(PRETENDED_GPU).ask(Request(name, flags, first))
    except NotOnThisGpuError:
        with suppress(HybridMoEError):
            if others:
                return _on_the_first_of(others, name, flags)
        raise


def describe(
    name: str,
    capabilities: Sequence[Capability] = CAPABILITIES,
    flags: Mapping[str, Any] = {},
    revision: str | None = None,
    config: str | None = None,
) -> Model:
    """On the first GPU that can build it, or given none, with no GPU. `flags` are EngineArgs."""
    check_vllm_version()
    if file := headers_of(name, revision, config) if is_gguf(name) else None:
        file.check_convertible()
        folder = folder_for_vllm(file, needs_tokenizer=False)
    else:
        folder = model_folder(name, _FILES, revision)
    quantisation = Quantisation.of(read_config(folder), name)
    flags = {**flags, "model": str(folder.absolute())}
    if capabilities:
        model = _on_the_first_of(capabilities, name, flags)
    else:
        model = kept_builder(NO_GPU).ask(Request(name, flags))
    if (tokenizer := Path(folder, TOKENIZER_FILE)).exists() and "auto_map" in read_json(tokenizer):
        model = replace(model, needs_own_code=True)
    return replace(model, quantisation=quantisation, file=file)


def describe_anywhere(name: str, revision: str | None, config: str | None) -> Model:
    """For `prepare`, whose folder may be served on any machine."""

    def on(capabilities: Sequence[Capability], flags: Mapping[str, Any] = {}) -> Model:
        if (model := describe(name, capabilities, flags, revision, config)).refusal:
            logger.warning(_ONLY_TRANSFORMERS, model.refusal)
        return model

    try:
        return on(CAPABILITIES)
    except HybridMoEError as error:
        with suppress(HybridMoEError):
            return on(())
        with suppress(HybridMoEError):
            # We decode some quantisations that vLLM refuses, such as GPTQ with zero points.
            model = on((), {"hf_overrides": {"quantization_config": None}})
            logger.warning(_ONLY_TRANSFORMERS, error)
            return model
        raise


def _ask_once(platform: str, request: Request) -> Model:
    with closing(Builder(platform)) as builder:
        return builder.ask(request)


def in_this_process(request: Request) -> Model:
    """In a copy of it, which has vLLM imported already."""
    from vllm_hybrid_moe.plugin.description.building import answer

    return unwrap(request, in_a_fork(partial(answer, request)))


def describe_engine(name: str, config: Any) -> Model:
    """With every flag in `config`, a VllmConfig."""
    from vllm.platforms import current_platform

    if current_platform.is_cpu():
        request, has_peers = Request(name, config), torch.distributed.is_initialized()
        return _ask_once(NO_GPU, request) if has_peers else in_this_process(request)
    request = Request(name, config, tuple(current_platform.get_device_capability()))
    try:
        return _ask_once(PRETENDED_GPU, request)
    except (NotOnThisGpuError, BuilderError):
        # A gap in the pretence must not stop a model that this GPU can serve.
        return _ask_once(THIS_GPU, request)
