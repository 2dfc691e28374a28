"""Quality on the real kernels, against the unquantised model."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from vllm_hybrid_moe.adapters.transformers import split_layers
from vllm_hybrid_moe.calibrate.model import StagedModel, batches
from vllm_hybrid_moe.calibrate.source import best_device, unquantised
from vllm_hybrid_moe.calibrate.work import WorkFolder
from vllm_hybrid_moe.checkpoint.reader import PACK_FILE, Checkpoint
from vllm_hybrid_moe.config import Settings
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.layout import TokenFlag
from vllm_hybrid_moe.moe.experts import open_experts
from vllm_hybrid_moe.pack.layer import Plane, bits_for_each_weight
from vllm_hybrid_moe.pack.origin import source_of
from vllm_hybrid_moe.paths import cache_folder
from vllm_hybrid_moe.routing.plan import Rule
from vllm_hybrid_moe.routing.profile import PROFILE_FILE
from vllm_hybrid_moe.routing.usage import Usage


class Comparison(NamedTuple):
    """Each field is [windows, tokens], and speaks of the prediction made at that token."""

    kl: Tensor
    same_choice: Tensor
    surprise: Tensor
    reference_surprise: Tensor


def divergence(reference: Tensor, variant: Tensor) -> Tensor:
    """KL(reference ‖ variant) of each row of log-probabilities."""
    return (reference - variant).mul_(reference.exp()).sum(-1)


def reference_cache(source: Checkpoint, question: bytes) -> tuple[WorkFolder, str]:
    """Where the unquantised model's answer to `question` is kept, since it is slow to give."""
    folder = cache_folder() / "reference" / source.stamp
    config = json.dumps(source.config, sort_keys=True).encode()
    return WorkFolder(folder), hashlib.sha256(config + question).hexdigest()[:32]


class Judge:
    """One set of dense layers, run with the split experts or with the unquantised ones."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings, source: str | None = None):
        experts = open_experts(checkpoint, settings)
        self.checkpoint, self.experts, self._source = checkpoint, experts, source
        self.model = StagedModel(checkpoint, split_layers(experts, experts.rules), best_device())
        # Of the layers that the model runs: prediction layers are only for drafts.
        self.shapes = {
            n: layer.shape
            for n, layer in experts.pack.layers.items()
            if n < checkpoint.family.depth
        }

    @property
    def by_neuron(self) -> bool:
        return all(shape.format.by_neuron for shape in self.shapes.values())

    def source(self) -> Checkpoint:
        if not self._source and not (self.checkpoint.folder / PACK_FILE).exists():
            return self.checkpoint
        cure = "Name the unquantised model with --reference."
        try:
            name, revision = source_of(self.experts.pack, self._source)
            source = Checkpoint(name, revision, config=self.checkpoint.folder)
        except HybridMoEError as error:
            raise HybridMoEError(f"{error}\nThe pack was made from it. {cure}") from None
        if source.identity != self.checkpoint.identity or not source.layers:
            raise HybridMoEError(f"{name} is not what {self.checkpoint.name} was made from. {cure}")
        return source

    def _last_streams(self, windows: Tensor, title: str, phases: Tensor | int = 0) -> tqdm:
        model = self.model
        runs = (model.finish(model.embed(batch), phases=phases) for batch in batches(windows))
        streams = (stream for run in runs for stream in run)
        return tqdm(streams, title, len(windows), unit="window", leave=False, delay=1)

    def reference(self, windows: Tensor) -> Tensor:
        """The unquantised model's last stream."""
        source = self.source()
        places = [reference_cache(source, window.numpy().tobytes()) for window in windows]
        missing = [n for n, (folder, step) in enumerate(places) if not folder.has(step)]
        with self.model.using(unquantised(source)):
            streams = self._last_streams(windows[missing], "Reference") if missing else ()
            for number, stream in zip(missing, streams, strict=True):
                folder, step = places[number]
                folder.save(step, stream=stream)
        return torch.stack([folder.load(step)["stream"] for folder, step in places])

    def compare(
        self,
        windows: Tensor,
        reference: Tensor,
        rules: dict[int, Rule],
        phases: Tensor | int = 0,
        usage: Usage | None = None,
    ) -> Comparison:
        """`reference` is the last stream to compare with."""
        with self.model.using(split_layers(self.experts, rules, usage)):
            variants = self._last_streams(windows, "Evaluating", phases)
            return self.compare_streams(windows, reference, variants)

    def compare_streams(
        self, windows: Tensor, reference: Tensor, variants: Iterable[Tensor]
    ) -> Comparison:
        parts = [
            self._compare_window(window, exact, variant)
            for variant, window, exact in zip(variants, windows, reference, strict=True)
        ]
        return Comparison(*map(torch.stack, zip(*parts, strict=True)))

    def _compare_window(self, window: Tensor, reference: Tensor, variant: Tensor) -> list[Tensor]:
        parts, following = [], window.roll(-1)[:, None].to(self.model.device)
        for both in self.model.log_probabilities(torch.stack([reference, variant])):
            exact, split = both
            actual, following = following[: len(exact)], following[len(exact) :]
            surprises = (-logs.gather(1, actual)[:, 0] for logs in (split, exact))
            parts.append((divergence(exact, split), exact.argmax(1) == split.argmax(1), *surprises))
        return [torch.cat(part).cpu() for part in zip(*parts, strict=True)]

    @property
    def _usual_phase(self) -> str:
        """Tiles with a stated `critical` or a prepared profile keep their released default."""
        settings, profile = self.experts.settings, self.checkpoint.folder / PROFILE_FILE
        is_as_released = not self.by_neuron and (settings.critical != "auto" or profile.exists())
        # Only decoding knows `fast`.
        return "prefill" if is_as_released and settings.quality != "fast" else "decode"

    def evaluate(self, windows: Tensor, phase: str | None = None) -> dict[str, Any]:
        """Every token but the first counts as of this phase."""
        phase = phase or self._usual_phase
        flags = TokenFlag.DECODE.value * (phase == "decode")
        usage, reference = Usage(), self.reference(windows)
        result = self.compare(windows, reference, self.experts.rules, flags, usage)
        shapes = [layer.shape for layer in self.experts.pack.layers.values()]
        return {
            "kl": float(result.kl.mean()),
            "ppl": float(result.surprise[:, :-1].mean().exp()),
            "reference_ppl": float(result.reference_surprise[:, :-1].mean().exp()),
            "top1": float(result.same_choice.float().mean()),
            "mean_critical": usage.mean_critical,
            "stored_bits": bits_for_each_weight(shapes, *Plane),
            "read_bits": usage.read_bits,
            "phase": phase,
            "window_kl": result.kl.mean(1).tolist(),
        }
