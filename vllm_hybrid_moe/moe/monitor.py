"""Watching a server's routing from a thread: totals, a warning on drift, and saved counts."""

import logging
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vllm_hybrid_moe.checkpoint.reader import PACK_FILE
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.moe.experts import MoELayer
from vllm_hybrid_moe.moe.rules import profile_for
from vllm_hybrid_moe.pack.layer import by_layer
from vllm_hybrid_moe.pack.reader import Pack
from vllm_hybrid_moe.routing.count_file import add_counts
from vllm_hybrid_moe.routing.counts import Counts
from vllm_hybrid_moe.routing.drift import Drift
from vllm_hybrid_moe.routing.usage import block_costs

logger = logging.getLogger(__name__)

LOOK_SECONDS = 1.0
# vLLM may kill its engine with no notice, so counts are saved as often as this spares the disk.
SAVED_BYTES_A_SECOND = 500_000
# After a warning, drift must fall to this share of its limit before there is another.
CALM_SHARE = 0.7


class Totals(NamedTuple):
    """Sums over the layers, so a token counts once in each."""

    prefill_tokens: int
    decode_tokens: int
    prefill_critical: int
    decode_critical: int
    bytes_read: int


class RoutingMonitor:
    """What the layers have counted before, in a warm-up, is left out."""

    def __init__(
        self,
        pack: Pack,
        layers: Sequence[MoELayer],
        routing_file: Path | None,
        follows_profile: bool = True,
    ) -> None:
        self._pack, self._layers, self._file = pack, layers, routing_file
        self._costs = [block_costs(pack.layers[layer.index].shape) for layer in layers]
        self._first_totals, self._looked = self._totals(), self._uses()
        self._saved = self._couples() if routing_file else {}
        self._has_warned = self._save_has_failed = False
        self._drift, self._limit = None, 1.0
        if follows_profile and (profile := profile_for(pack)) and profile.frequencies:
            self._drift = Drift(by_layer([np.array(profile.frequencies[n.index]) for n in layers]))
            self._limit = profile.drift_limit
        if routing_file:
            add_counts(routing_file, pack, {})
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="routing monitor", daemon=True)
        if self._drift or routing_file:
            self._thread.start()

    @property
    def drift(self) -> float | None:
        """From 0 to 1. None for the first tokens, and if no profile gives frequencies."""
        return self._drift.value if self._drift else None

    def totals(self) -> Totals:
        return Totals(*(self._totals() - self._first_totals).tolist())

    def close(self) -> None:
        """Takes a last look, and saves what is left."""
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join()

    def _counts(self) -> list[Counts]:
        return [Counts.of(layer.counts) for layer in self._layers]

    def _totals(self) -> np.ndarray:
        rows = [
            [*c.tokens, *c.critical, c.blocks @ base + c.critical_blocks @ residual]
            for c, (base, residual) in zip(self._counts(), self._costs, strict=True)
        ]
        return np.sum(rows, 0)

    def _uses(self) -> tuple[np.ndarray, np.ndarray]:
        counts = self._counts()
        return by_layer([c.uses for c in counts]), np.array([c.tokens.sum() for c in counts])

    def _couples(self) -> dict[int, np.ndarray]:
        both = zip(self._layers, self._counts(), strict=True)
        return {layer.index: counts.couples.copy() for layer, counts in both}

    def _watch(self) -> None:
        size = sum(couples.nbytes for couples in self._saved.values())
        pause, due, is_last = size / SAVED_BYTES_A_SECOND, 0.0, False
        is_unsaved = False
        while not is_last:
            is_last = self._closed.wait(LOOK_SECONDS)
            is_unsaved |= self._look()
            if self._file and is_unsaved and (is_last or time.monotonic() >= due):
                is_unsaved, due = not self._save(self._file), time.monotonic() + pause

    def _look(self) -> bool:
        """Whether anything was routed since the last look."""
        (old_uses, old_tokens), (uses, tokens) = self._looked, self._uses()
        if np.array_equal(uses, old_uses):
            return False
        self._looked = uses, tokens
        if self._drift:
            self._drift.note(uses - old_uses, tokens - old_tokens)
            self._judge(self._drift.value or 0.0)
        return True

    def _judge(self, drift: float) -> None:
        if drift > self._limit and not self._has_warned:
            path = self._pack.path
            folder = path.parent if path.name == PACK_FILE else path
            counted = f", or `hybrid-moe tune {folder} --routing {self._file}`" * bool(self._file)
            logger.warning(
                "Routing has drifted from the profile: by %.3f, and its limit is %.3f. To fit it "
                "to this workload, run `hybrid-moe tune %s --calibration TEXT`%s, and restart.",
                *(drift, self._limit, folder, counted),
            )
        self._has_warned = drift > self._limit * (CALM_SHARE if self._has_warned else 1)

    def _save(self, path: Path) -> bool:
        """Serving goes on if this fails, and the next try has the same counts and more."""
        now = self._couples()
        try:
            add_counts(path, self._pack, {n: now[n] - old for n, old in self._saved.items()})
        except HybridMoEError as error:
            if not self._save_has_failed:
                logger.warning("%s", error)
            self._save_has_failed = True
            return False
        self._saved, self._save_has_failed = now, False
        return True
