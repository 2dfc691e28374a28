"""The model in float32, a stage at a time, with only the weights in use held in memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.nn.utils import parametrize
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from vllm_hybrid_moe.adapters.skeleton import RunExperts, load_skeleton
from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.errors import HybridMoEError

BATCH_TOKENS = 4096
LOGIT_ROWS = 256
TRIAL_TOKENS = 4


def load_tokenizer(checkpoint: Checkpoint) -> PreTrainedTokenizerBase:
    if not any(checkpoint.folder.glob("tokenizer*")):
        raise HybridMoEError(f"{checkpoint.name} has no tokenizer. Save one in its folder.")
    try:
        return AutoTokenizer.from_pretrained(
            checkpoint.folder, clean_up_tokenization_spaces=False, trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        raise HybridMoEError(
            f"The tokenizer of {checkpoint.name} does not load, or needs code of its own, which is "
            f"never run ({error}). Save a tokenizer.json in its folder."
        ) from None


def batches(windows: Tensor) -> tuple[Tensor, ...]:
    return windows.split(max(1, BATCH_TOKENS // windows.shape[1]))


class _Widened(nn.Module):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def forward(self, weight: Tensor) -> Tensor:
        return weight.to(self.device).float()


def _logits(head: nn.Linear, x: Tensor) -> Tensor:
    """By oneDNN: on an AMD CPU, MKL takes twice as long over a product so wide."""
    return linear(x.to_mkldnn(), head.weight, head.bias).to_dense()


class _Stop(Exception):
    """Carries the stream out of a forward pass."""


class StagedModel:
    """A stream is the residual stream [windows, tokens, hidden] between two decoder layers."""

    def __init__(self, checkpoint: Checkpoint, experts: RunExperts, device: torch.device) -> None:
        self.device = device
        self.tokenizer = load_tokenizer(checkpoint)
        self.model, self.hook = load_skeleton(checkpoint, experts, "auto")
        name = next(name for name, module in self.model.named_modules() if hasattr(module, "hook"))
        self.layers = self.model.get_submodule(name.partition("layers.")[0] + "layers")
        # How many values a layer returns after the stream. `_obstacle` finds out.
        self._extras = 0
        # These two are used too often to widen them at each use, and are a fixed cost.
        head = self.model.get_output_embeddings()
        for module in (self.model.get_input_embeddings(), head):
            module.to(device, torch.float32)
        if (
            type(head) is nn.Linear
            and device.type == "cpu"
            and torch.backends.mkldnn.is_available()
        ):
            head.forward = partial(_logits, head)  # type: ignore[method-assign]
        for module in list(self.model.modules()):
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.to(device))
            for name, _ in list(module.named_parameters(recurse=False)):
                parametrize.register_parametrization(module, name, _Widened(device), unsafe=True)
        if obstacle := self._obstacle():
            raise HybridMoEError(
                f"{checkpoint.name} ({checkpoint.family.model_type}) cannot be calibrated or "
                f"evaluated, since it does not run a layer at a time: {obstacle}. `vllm serve` "
                "converts it with no calibration."
            )

    def _obstacle(self) -> str | None:
        """Tries a few tokens both ways: layers may hand each other more than the stream."""
        window = torch.arange(TRIAL_TOKENS, device=self.device)[None]

        def count_extras(_layer: nn.Module, _inputs: Any, output: Any) -> None:
            self._extras = len(output) - 1 if isinstance(output, tuple) else 0

        with self.using(lambda _layer, x, _experts, gates, _flags: x * gates[:, :1]):
            with self.layers[0].register_forward_hook(count_extras):
                whole = self.model(input_ids=window, use_cache=False).logits.log_softmax(-1)
            try:
                stream = self.embed(window)
                for layer in range(len(self.layers)):
                    stream = self.advance(stream, range(layer, layer + 1))
                staged = next(self.log_probabilities(stream))
            except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
                return f"{type(error).__name__}: {error}"
        agree = torch.allclose(staged, whole, atol=1e-3, equal_nan=True)
        return None if agree else "its answer changes"

    @property
    def stop_tokens(self) -> set[int]:
        given = self.model.generation_config.eos_token_id
        return {self.tokenizer.eos_token_id, *(given if isinstance(given, list) else [given])}

    @contextmanager
    def using(self, experts: RunExperts) -> Iterator[None]:
        usual, self.hook.run = self.hook.run, experts
        try:
            yield
        finally:
            self.hook.run = usual

    def embed(self, windows: Tensor) -> Tensor:
        """The stream that enters layer 0."""
        return self._run(None, range(0), input_ids=windows.to(self.device))

    def advance(self, stream: Tensor, layers: range, phases: Tensor | int = 0) -> Tensor:
        """The stream after `layers`. `phases` gives TokenFlag.DECODE by position."""
        stream = stream.to(self.device)
        return self._run(stream, layers, inputs_embeds=stream.detach(), token_phases=phases)

    def finish(self, stream: Tensor, start: int = 0, phases: Tensor | int = 0) -> Tensor:
        """The last stream, from the one that enters layer `start`."""
        rest = range(start, len(self.layers))
        return torch.cat([self.advance(batch, rest, phases).cpu() for batch in batches(stream)])

    def log_probabilities(self, last_stream: Tensor) -> Iterator[Tensor]:
        """[windows, a few tokens, vocabulary] at a time."""
        for part in last_stream.split(max(1, LOGIT_ROWS // len(last_stream)), 1):
            part = part.to(self.device).contiguous()
            with self._only(part, range(0), stop=False):
                logits = self.model(inputs_embeds=part.detach(), use_cache=False).logits
            yield logits.log_softmax(-1)

    def _run(self, stream: Tensor | None, layers: range, **inputs: Any) -> Tensor:
        try:
            with self._only(stream, layers, stop=True):
                self.model.base_model(**inputs, use_cache=False)
        except _Stop as stop:
            return stop.args[0]
        raise AssertionError("the last layer stops the pass")

    @contextmanager
    def _only(self, stream: Tensor | None, layers: range, stop: bool) -> Iterator[None]:
        """The model's own forward still makes the masks and positions that each layer takes."""

        def forward(index: int, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
            layer = self.layers[index]
            if index == 0 and stream is not None:
                hidden = stream
            output: Any = (hidden, *[None] * self._extras) if self._extras else hidden
            if index in layers:
                output = type(layer).forward(layer, hidden, *args, **kwargs)
            if stop and index == len(self.layers) - 1:
                raise _Stop(output[0] if self._extras else output)
            return output

        for index, layer in enumerate(self.layers):
            layer.forward = partial(forward, index)
        try:
            yield
        finally:
            for layer in self.layers:
                del layer.forward
