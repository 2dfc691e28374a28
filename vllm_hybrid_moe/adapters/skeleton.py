"""A Transformers model that holds no expert weights, and hands its routed tokens to a function."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.integrations.moe import ExpertsInterface

from vllm_hybrid_moe.adapters.model_types import ALIASES, runs_in_transformers
from vllm_hybrid_moe.checkpoint.families import Family
from vllm_hybrid_moe.checkpoint.gguf_paths import is_gguf
from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.formats.expert import activate
from vllm_hybrid_moe.layout import TokenFlag

IMPLEMENTATION = "hybrid"

# (layer, x [tokens, hidden], experts and gates [tokens, top_k], flags [tokens]) -> y
RunExperts = Callable[[int, Tensor, Tensor, Tensor, Tensor], Tensor]


@dataclass
class ExpertsHook:
    """What a model's experts modules share."""

    run: RunExperts
    flags: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.uint8))

    def before_step(
        self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Work out each token's TokenFlag. A caller who knows the phases passes `token_phases`."""
        inputs = (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
        rows, length = next(given for given in inputs if given is not None).shape[:2]
        cache = kwargs.get("cache", kwargs.get("past_key_values"))
        mask = kwargs.get("attention_mask")
        past = 0 if cache is None else int(cache.get_seq_length())

        positions, padding = kwargs.get("position_ids"), torch.tensor(False)
        if isinstance(mask, Tensor) and mask.ndim == 2:
            positions, padding = (mask.cumsum(1) - 1)[:, -length:], mask[:, -length:].cpu() == 0
        elif positions is None:
            positions = torch.arange(past, past + length)
        elif positions.ndim == 3:  # one for each axis of an image
            positions = positions[0]
        flags = torch.where(
            padding, TokenFlag.PADDING.value, (positions.cpu() == 0) * TokenFlag.FIRST.value
        )
        phases = kwargs.pop("token_phases", TokenFlag.DECODE.value if past and length == 1 else 0)
        self.flags = (flags | phases).expand(rows, length).flatten().to(torch.uint8)
        return args, kwargs


def _experts_forward(module: Any, x: Tensor, experts: Tensor, gates: Tensor) -> Tensor:
    if not hasattr(module, "hook"):
        raise HybridMoEError(
            f'experts_implementation="{IMPLEMENTATION}" needs a pack. Load the model with '
            "vllm_hybrid_moe.adapters.transformers.from_pretrained."
        )
    return module.hook.run(module.layer, x, experts, gates, module.hook.flags).to(x)


ExpertsInterface.register(IMPLEMENTATION, _experts_forward)


def _llama4_forward(block: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """Its own runs every expert on every token, and takes no experts implementation."""
    x = x.flatten(0, -2)
    scores, logits = block.router(x)
    experts = logits.topk(block.top_k).indices
    routed = _experts_forward(block.experts, x, experts, scores.gather(1, experts))
    return block.shared_expert(x) + routed, logits


def _holds_experts(module: nn.Module) -> bool:
    """Transformers sets this attribute on each class that takes an experts implementation."""
    return hasattr(module, "has_gate") or type(module).__name__ == "Llama4TextExperts"


def _drop_expert_weights(_parent: nn.Module, _name: str, module: nn.Module) -> None:
    if _holds_experts(module):
        for name, _ in list(module.named_parameters(recurse=False)):
            delattr(module, name)
            # The model's initialiser still looks for it.
            setattr(module, name, torch.empty(0))


def _computes(module: Any, family: Family) -> bool:
    """Whether the module's neurons are the family's, judged on values beyond any likely clamp."""
    activation_spec = family.activation_spec
    gate = torch.linspace(-4, 4, family.intermediate, dtype=torch.float32)[None] ** 3
    up = gate.roll(family.intermediate // 3)
    if not hasattr(module, "has_gate"):
        neurons = module.act_fn(gate) * up
    elif module.has_gate != activation_spec.gated or module.has_post_expert_norm:
        return False
    elif module.has_gate:
        both = torch.stack([gate, up], 1 if module.is_concatenated else 2)
        neurons = module._apply_gate(both.flatten(1))
    else:
        neurons = module.act_fn(up)
    return torch.allclose(neurons, activate(gate, up, activation_spec), rtol=1e-4, atol=1e-3)


def _unsupported(checkpoint: Checkpoint, why: str) -> HybridMoEError:
    return _cannot_run(checkpoint.name, checkpoint.config.get("model_type"), why)


def _cannot_run(name: str, kind: object, why: str) -> HybridMoEError:
    return HybridMoEError(
        f"{name} ({kind}) cannot run in Transformers with hybrid experts: {why}. `vllm serve` and "
        "`prepare --no-calibration` do not need Transformers' model."
    )


def require_known_type(name: str, config: Mapping[str, Any]) -> None:
    if not runs_in_transformers(kind := config.get("model_type")):
        raise _cannot_run(name, kind, "Transformers has no language model of this type")


def _architecture(checkpoint: Checkpoint) -> tuple[type[PreTrainedModel], PreTrainedConfig]:
    """The configuration is that of the decoded weights. No code of the checkpoint's is run."""
    require_known_type(checkpoint.name, checkpoint.config)
    if alias := ALIASES.get(checkpoint.config["model_type"]):
        config = AutoConfig.for_model(**checkpoint.config | {"model_type": alias})
    elif is_gguf(checkpoint.name):  # The folder may describe a vision tower too.
        config = AutoConfig.for_model(**deepcopy(checkpoint.config))
    else:
        config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    for part in config, config.get_text_config():
        vars(part).pop("quantization_config", None)
    for models in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING:
        if type(config) in models:
            return models[type(config)], config
    raise _unsupported(checkpoint, "it is not a language model there")


def load_skeleton(
    checkpoint: Checkpoint, run: RunExperts, dtype: torch.dtype | str
) -> tuple[PreTrainedModel, ExpertsHook]:
    """With the checkpoint's own dtype ("auto"), unquantised weights stay mapped from its files."""
    folder = checkpoint.folder
    architecture, config = _architecture(checkpoint)
    with register_module_module_registration_hook(_drop_expert_weights):
        model, loading = architecture.from_pretrained(
            None,
            config=config,
            state_dict=dict(checkpoint.dense_tensors(decoded=True)),
            dtype=dtype,
            experts_implementation=IMPLEMENTATION,
            output_loading_info=True,
        )
    hook = ExpertsHook(run)
    _join(model, checkpoint, hook)
    if missing := sorted(loading["missing_keys"]):
        raise HybridMoEError(f"{folder} lacks the tensor {missing[0]}. Fetch the model again.")
    if (folder / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return model.requires_grad_(False), hook


def _join(model: PreTrainedModel, checkpoint: Checkpoint, hook: ExpertsHook) -> None:
    modules = {name: module for name, module in model.named_modules() if _holds_experts(module)}
    if not modules:
        raise _unsupported(checkpoint, "its experts take no other implementation")
    for name, module in modules.items():
        if not _computes(module, checkpoint.family):
            raise _unsupported(checkpoint, f"{type(module).__name__} has mathematics of its own")
        module.hook, module.layer = hook, checkpoint.family.layer_index(name)
        if not hasattr(module, "has_gate"):
            block = model.get_submodule(name.rpartition(".")[0])
            block.forward = partial(_llama4_forward, block)
    model.base_model.register_forward_pre_hook(hook.before_step, with_kwargs=True)
