"""Tuning a pack with a row for each neuron, whose one knob is the price of decoding."""

import logging
import math
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from vllm_hybrid_moe.adapters.transformers import split_layers
from vllm_hybrid_moe.calibrate.evaluation import Judge
from vllm_hybrid_moe.calibrate.modulators import row_beta
from vllm_hybrid_moe.calibrate.report import Point
from vllm_hybrid_moe.calibrate.sample import Sample
from vllm_hybrid_moe.calibrate.tuning import FIRST_OMEGA, READ_MARGIN, Latency, Tuner
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.layout import TokenFlag
from vllm_hybrid_moe.pack.layer import Plane, bits_for_each_weight
from vllm_hybrid_moe.routing.plan import Rule
from vllm_hybrid_moe.routing.profile import Profile
from vllm_hybrid_moe.routing.usage import Usage

logger = logging.getLogger(__name__)

# With no target, decoding reads so many bits a weight beyond as many as the bases and scales take.
DEFAULT_EXTRA_BITS = 0.56
# From reading nearly everything to reading little more than the base of gate and up.
LOWEST_PRICE, HIGHEST_PRICE = 1e-6, 1.0
# On each side of the usual targets: about 3.3 and 1.9 bits.
LADDER = (0.002, 0.06)
# What a price reads is found by running every so many of the held-out tokens again.
REPLAYED_EVERY = 8
MAX_REPLAYS, SAME_BITS = 12, 0.01


class Pass(NamedTuple):
    """Over the held-out windows."""

    # What each layer's experts were given, for the tokens that are run again.
    inputs: dict[int, list[Tensor]]
    last_stream: Tensor


class RowTuner(Tuner):
    # A price narrows an expert better than a width does, so ω is not searched, and not used.
    omegas = (FIRST_OMEGA,)

    def __init__(self, judge: Judge, sample: Sample) -> None:
        super().__init__(judge, sample)
        self._base_bits = bits_for_each_weight(
            list(judge.shapes.values()), Plane.BASE, Plane.SCALES
        )
        self._replays: dict[tuple[Rule, ...], Usage] = {}
        self._read: dict[float, float] = {}

    def _all_critical(self) -> Profile:
        return Profile(self.judge.experts.pack.fingerprint, 0.0, 1.0, row_beta(self.divergences))

    @cached_property
    def _precise(self) -> Pass:
        model, run = self.judge.model, split_layers(self.judge.experts, self.all_critical.rules())
        inputs = {}

        def watched(layer: int, *given: Tensor) -> Tensor:
            inputs[layer] = [values[1::REPLAYED_EVERY].clone() for values in given]
            inputs[layer][-1].fill_(TokenFlag.DECODE.value)
            return run(layer, *given)

        with model.using(watched):
            last = model.advance(model.embed(self.sample.windows), range(len(model.layers)))
        return Pass(inputs, last.cpu())

    def usage(self, rules: dict[int, Rule], decode: bool) -> Usage:
        if not decode or not any(rule.price for rule in rules.values()):
            return super().usage(rules, decode)
        if (key := tuple(rules.values())) not in self._replays:
            run = split_layers(self.judge.experts, rules, usage := Usage())
            for layer, given in self._precise.inputs.items():
                run(layer, *given)
            self._replays[key] = usage
        return self._replays[key]

    def divergences_of(self, profile: Profile) -> Tensor:
        given = self.sample.windows, self.sample.reference
        if profile == self.all_critical:
            result = self.judge.compare_streams(*given, self._precise.last_stream)
        else:
            result = self.judge.compare(*given, profile.rules(), TokenFlag.DECODE.value)
        return result.kl.mean().repeat(2)

    def _bits_at(self, price: float) -> float:
        rules = replace(self.all_critical, price=price).rules()
        self._read[price] = self.usage(rules, decode=True).read_bits
        return self._read[price]

    def least_bits(self, omega: float) -> float:
        return self._bits_at(HIGHEST_PRICE)

    def climb_ladder(self) -> None:
        """The level `fast` adds a point on the other side."""
        for price in (0.0, LADDER[0]):
            self.measure(replace(self.all_critical, price=price))

    def at_bits(self, bits: float, omega: float) -> Point | None:
        if bits >= self.usage(self.all_critical.rules(), decode=True).read_bits:
            return self.measure(self.all_critical)
        more, fewer = map(self._bits_at, LADDER)
        # Any price skips the neurons that are 0, which with ReLU are many.
        if bits >= more and bits >= self._bits_at(LOWEST_PRICE):
            return self.measure(replace(self.all_critical, price=LOWEST_PRICE))
        if bits < fewer and bits < self._bits_at(HIGHEST_PRICE):
            return None
        for _ in range(MAX_REPLAYS):
            price = min(price for price, read in self._read.items() if read <= bits)
            if self._read[price] > bits - SAME_BITS:
                break
            prices = sorted(self._read, reverse=True)
            known = [self._read[price] for price in prices], np.log(prices)
            self._bits_at(float(f"{math.exp(np.interp(bits - SAME_BITS / 2, *known)):.4g}"))
        return self.measure(replace(self.all_critical, price=price))

    def like(self, rules: dict[int, Rule]) -> Point:
        return self.for_read_bits(self.usage(rules, decode=True).read_bits)

    def for_max_kl(self, limit: float | None) -> Point:
        if limit:
            self.measure(replace(self.all_critical, price=LADDER[1]))
            return super().for_max_kl(limit)
        return self.for_read_bits((self._base_bits + DEFAULT_EXTRA_BITS) * READ_MARGIN)

    def for_latency(self, latency: Latency) -> tuple[Point, dict[str, Any]]:
        """A price counts as so many critical experts as read the same bits."""
        if latency.decode >= 1 > latency.prefill:
            raise HybridMoEError(
                "Prefill reads every plane of this pack, so no profile shortens it. Give "
                "--decode-latency, or prepare a tiled pack with --recipe 2.4+2.1."
            )
        if latency.prefill < 1:
            logger.warning("Prefill reads every plane of this pack, so its limit is not kept.")
        top_k, (estimator, facts) = self.judge.checkpoint.family.top_k, self.estimator(latency)
        counts = np.linspace(0, top_k, 257)
        times = np.array([estimator.decode(count) / estimator.decode(top_k) for count in counts])
        if times.min() > latency.decode:
            raise HybridMoEError(
                f"No profile is that fast. With no critical expert, a layer takes {times[0]:.2f} "
                "of its full time in decoding. Raise the limit."
            )
        last = np.flatnonzero(times <= latency.decode)[-1]
        most = self.usage(self.all_critical.rules(), decode=True).read_bits
        point = self.for_read_bits(np.linspace(self._base_bits, most, len(counts))[last])
        return point, facts | {"prefill_latency": 1.0, "decode_latency": float(times[last])}


def tuner_for(judge: Judge, sample: Sample) -> Tuner:
    return (RowTuner if judge.by_neuron else Tuner)(judge, sample)
