"""From a target to a profile, with a handful of evaluations on held-out windows."""

import hashlib
import json
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from vllm_hybrid_moe.calibrate.ablation import ablations
from vllm_hybrid_moe.calibrate.evaluation import Judge
from vllm_hybrid_moe.calibrate.modulators import (
    block_factors,
    layer_divergences,
    paper_beta,
    priced_beta,
)
from vllm_hybrid_moe.calibrate.report import Point, write_report
from vllm_hybrid_moe.calibrate.sample import FOLDER, WINDOW, Sample
from vllm_hybrid_moe.calibrate.search import (
    THETAS,
    Limits,
    Routing,
    first_within,
    latency_limits,
    read_limits,
    relative_latency,
)
from vllm_hybrid_moe.calibrate.timing import DECODE, PREFILL, layer_times
from vllm_hybrid_moe.calibrate.work import WorkFolder, writing_in
from vllm_hybrid_moe.calibrate.workload import for_workload
from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.config import Settings
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.layout import FAST_DISCOUNT, TokenFlag
from vllm_hybrid_moe.machine import usable_cores
from vllm_hybrid_moe.moe.rules import fixed_rule, profile_for, with_tiers
from vllm_hybrid_moe.pack.store import profile_folder
from vllm_hybrid_moe.routing.latency import Estimator
from vllm_hybrid_moe.routing.plan import Rule
from vllm_hybrid_moe.routing.profile import PROFILE_FILE, Profile
from vllm_hybrid_moe.routing.usage import Usage

# With no target, KL may be this many times that with every expert critical.
DEFAULT_KL_RATIO = 1.5
# From full width to narrow experts that are precise. A search starts at the best guess.
OMEGAS, FIRST_OMEGA = (0.0, 0.3, 0.5, 0.7, 1.0, 1.4), 0.5
# Where the frontier is always measured, from the base alone (0) to every expert critical (1).
LADDER = (0.1, 0.4, 0.7)
# Other text routes a little differently, and should still keep to the bits that were asked for.
READ_MARGIN = 0.99
BETA_TOKENS = 192
MAX_REFINEMENTS = 4
# Points nearer than this are the same point, as far as a few windows can tell.
CLOSE_BITS = 0.03
MEASUREMENTS = f"{FOLDER}/measurements"


class Latency(NamedTuple):
    """Limits, as shares of a layer's time with every expert critical."""

    prefill: float
    decode: float
    # None: fit one to this machine.
    estimator: Estimator | None = None


@dataclass(frozen=True)
class Target:
    """At most one is given."""

    read_bits: float | None = None
    max_kl: float | None = None
    latency: Latency | None = None


def open_judge(checkpoint: Checkpoint, source: str | None = None, recipe: Any = "auto") -> Judge:
    threads = min(torch.get_num_threads(), usable_cores())
    settings = Settings(critical="all", recipe=recipe, pool="local", threads=threads)
    return Judge(checkpoint, settings, source)


def config_digest(checkpoint: Checkpoint) -> str:
    """A pack outlives an edit to config.json, and what was measured with it does not."""
    return hashlib.sha256(json.dumps(checkpoint.config, sort_keys=True).encode()).hexdigest()


class Tuner:
    """Every measurement is kept in the folder, so a second search repeats none."""

    omegas: tuple[float, ...] = OMEGAS

    def __init__(self, judge: Judge, sample: Sample) -> None:
        self.judge, self.sample = judge, sample
        pack, shapes = judge.experts.pack, judge.shapes
        self.folder = profile_folder(pack.path)
        self.kept = WorkFolder(self.folder / MEASUREMENTS)
        config = config_digest(judge.checkpoint)
        text = hashlib.sha256(sample.windows.numpy().tobytes()).hexdigest()
        self.kept.start({"pack": pack.fingerprint, "text": text, "config": config})

        self.routing = Routing(shapes, sample.experts, sample.gates, WINDOW)
        self.divergences = layer_divergences(judge, sample.windows[:, :BETA_TOKENS], self.kept)
        self.ablations = ablations(judge, sample.windows, self.kept)
        self.all_critical = self._all_critical()
        self.points: list[Point] = []

    def _all_critical(self) -> Profile:
        shapes = self.judge.shapes
        precision = {n: self.ablations[n].precision_worth(shape) for n, shape in shapes.items()}
        width = {n: self.ablations[n].width_worth(shape) for n, shape in shapes.items()}
        energies = dict(zip(shapes, self.sample.block_energy, strict=False))
        return Profile(
            self.judge.experts.pack.fingerprint,
            theta=0.0,
            alpha=1.0,
            beta=priced_beta(self.divergences, self.routing),
            block_factors={n: block_factors(precision[n], width[n], energies[n]) for n in shapes},
            precision_weights={layer: worth.weights for layer, worth in precision.items()},
            width_weights={layer: worth.weights for layer, worth in width.items()},
        )

    def with_levels(self, profile: Profile) -> Profile:
        # What the flag FAST does to a token's shares.
        alpha, price = profile.alpha * FAST_DISCOUNT, profile.price * FAST_DISCOUNT**2
        fast = replace(profile, alpha=alpha, price=price)
        points = map(self.measure, (self.all_critical, profile, fast))
        levels = {
            # Rounding can leave a KL just below 0.
            name: {"read_bits": point.read_bits, "kl": max(0.0, point.decode_kl)}
            for name, point in zip(("best", "balanced", "fast"), points, strict=True)
        }
        return replace(profile, levels=levels, levels_for=profile.rules_digest())

    def save(self, profile: Profile, counts: Mapping[int, np.ndarray]) -> dict[str, float]:
        profile = for_workload(profile, counts, self.ablations, self.routing)
        with writing_in(self.folder):
            profile.save(self.folder / PROFILE_FILE)
        tiered = self.usage(with_tiers(profile.rules(), profile), decode=True)
        return {"tiers_read_bits": tiered.read_bits, "drift_limit": profile.drift_limit}

    def usage(self, rules: dict[int, Rule], decode: bool) -> Usage:
        return self.routing.usage(rules, decode)

    def divergences_of(self, profile: Profile) -> torch.Tensor:
        """Of prefill and of decoding: the second half of each window is decoded, teacher-forced."""
        phases = (torch.arange(WINDOW) >= WINDOW // 2) * TokenFlag.DECODE.value
        windows, reference = self.sample.windows, self.sample.reference
        result = self.judge.compare(windows, reference, profile.rules(), phases)
        return result.kl.unflatten(1, (2, -1)).mean((0, 2))

    def measure(self, profile: Profile) -> Point:
        step = "point-" + hashlib.sha256(repr(profile.rules()).encode()).hexdigest()[:16]
        if not self.kept.has(step):
            self.kept.save(step, kl=self.divergences_of(profile))
        prefill, decode = (self.usage(profile.rules(), decode) for decode in (False, True))
        prefill_kl, decode_kl = self.kept.load(step)["kl"].tolist()
        self.points.append(Point(profile, prefill_kl, decode_kl, prefill, decode))
        return self.points[-1]

    def best(self, candidates: list[Profile]) -> Point:
        return min(map(self.measure, candidates), key=lambda point: point.kl)

    def at_bits(self, bits: float, omega: float) -> Point | None:
        """None if no threshold reads so few with this ω."""
        form = replace(self.all_critical, omega=omega)
        if bits >= self.routing.usage(self.all_critical.rules()).read_bits:
            return self.measure(form)
        found = first_within(form, self.routing, read_limits(bits))
        return self.measure(found) if found else None

    def for_read_bits(self, bits: float) -> Point:
        """The best mix of width and precision: ω moves each way for as long as KL falls."""
        if not (best := self.at_bits(bits, FIRST_OMEGA)):
            least = self.least_bits(FIRST_OMEGA)
            raise HybridMoEError(
                "This pack cannot be read at so few bits a weight: the least is "
                f"{math.ceil(least / READ_MARGIN * 100) / 100}. Raise --read-bits."
            )
        start = self.omegas.index(FIRST_OMEGA)
        for omegas in (self.omegas[start + 1 :], reversed(self.omegas[:start])):
            for omega in omegas:
                if not (point := self.at_bits(bits, omega)) or point.kl >= best.kl:
                    break
                best = point
        return best

    def rules_in_use(self) -> dict[int, Rule]:
        with suppress(HybridMoEError):  # A profile that cannot be used is about to be replaced.
            if profile := profile_for(self.judge.experts.pack, self.judge.shapes):
                return profile.rules()
        top_k = self.judge.checkpoint.family.top_k
        return {n: fixed_rule(top_k, Settings(), shape) for n, shape in self.judge.shapes.items()}

    def like(self, rules: dict[int, Rule]) -> Point:
        """Reading no more than these do, in either phase."""
        prefill, decode = (self.usage(rules, decode).read_bits for decode in (False, True))
        limits = Limits(lambda use: use.read_bits <= prefill, lambda use: use.read_bits <= decode)
        narrows = any(rule.width_thresholds for rule in rules.values())
        form = replace(self.all_critical, omega=FIRST_OMEGA if narrows else 0.0)
        found = first_within(form, self.routing, limits)
        return self.measure(found) if found else self.for_read_bits(decode)

    def least_bits(self, omega: float) -> float:
        cheapest = replace(self.all_critical, theta=THETAS[-1], omega=omega)
        return self.routing.usage(cheapest.rules()).read_bits

    def climb_ladder(self) -> None:
        most = self.measure(self.all_critical).read_bits
        least = self.least_bits(omega=0.0)
        for rung in LADDER:
            self.at_bits(least + rung * (most - least), FIRST_OMEGA)

    def for_max_kl(self, limit: float | None) -> Point:
        """Narrows the gap between the nearest points measured on each side of the limit."""
        floor = self.measure(self.all_critical).kl
        limit = limit or DEFAULT_KL_RATIO * floor
        if all(point.kl > limit for point in self.points):
            raise HybridMoEError(
                f"With every expert critical KL is {floor:.4f}, which is above {limit:g}. Raise "
                "--max-kl, or prepare the model at a larger --recipe."
            )

        def cheapest() -> Point:
            return min((p for p in self.points if p.kl <= limit), key=lambda p: p.read_bits)

        omega = self.for_read_bits(cheapest().read_bits).profile.omega
        for _ in range(MAX_REFINEMENTS):
            good = cheapest()
            if not (below := [p for p in self.points if p.read_bits < good.read_bits - CLOSE_BITS]):
                self.at_bits(self.least_bits(omega), omega)
                continue
            bad = max(below, key=lambda point: point.read_bits)
            if good.kl > 0.96 * limit:
                break
            part = math.log(bad.kl / (0.99 * limit)) / math.log(bad.kl / max(good.kl, 1e-9))
            self.at_bits(bad.read_bits + part * (good.read_bits - bad.read_bits), omega)
        return cheapest()

    def estimator(self, latency: Latency) -> tuple[Estimator, dict[str, Any]]:
        """And its figures."""
        if latency.estimator:
            return latency.estimator, dict(vars(latency.estimator))
        top_k = self.judge.checkpoint.family.top_k
        times = (layer_times(self.judge.experts, top_k, *phase) for phase in (PREFILL, DECODE))
        estimator, miss = Estimator.fit(*times)
        return estimator, {"estimator_miss": miss, **vars(estimator)}

    def for_latency(self, latency: Latency) -> tuple[Point, dict[str, Any]]:
        """Widths stay full, since the estimator knows only r."""
        top_k, (estimator, facts) = self.judge.checkpoint.family.top_k, self.estimator(latency)

        def latencies(profile: Profile) -> list[float]:
            return [
                relative_latency(estimate, self.routing.usage(profile.rules(), decode), top_k)
                for estimate, decode in ((estimator.prefill, False), (estimator.decode, True))
            ]

        forms = self.all_critical, replace(self.all_critical, beta=paper_beta(self.divergences))
        limits = latency_limits(estimator, top_k, latency.prefill, latency.decode)
        found = (first_within(form, self.routing, limits) for form in forms)
        if not (candidates := [profile for profile in found if profile]):
            prefill, decode = latencies(replace(self.all_critical, theta=1e9))
            raise HybridMoEError(
                f"No profile is that fast. With no critical expert, a layer takes {prefill:.2f} of "
                f"its full time in prefill and {decode:.2f} in decoding. Raise the limit."
            )
        point = self.best(candidates)
        facts["prefill_latency"], facts["decode_latency"] = latencies(point.profile)
        return point, facts

    def refresh(self, profile: Profile, counts: Mapping[int, np.ndarray]) -> dict[str, Any]:
        """Writes `profile` with new tiers and frequencies, and returns its figures."""
        return self.measure(profile).figures() | self.save(self.with_levels(profile), counts)

    def tune(self, target: Target, counts: Mapping[int, np.ndarray]) -> dict[str, Any]:
        """Writes the profile and the report, and returns the chosen point's figures."""
        facts: dict[str, Any] = {}
        # A cached pack is in service already, so with no target its speed stays.
        keeps_speed = target == Target() and self.folder != self.judge.checkpoint.folder
        if keeps_speed:
            chosen = self.like(self.rules_in_use())
        elif target.read_bits:
            chosen = self.for_read_bits(target.read_bits * READ_MARGIN)
        elif target.latency:
            chosen, facts = self.for_latency(target.latency)
        self.climb_ladder()
        if not (keeps_speed or target.read_bits or target.latency):
            chosen = self.for_max_kl(target.max_kl)
        profile = self.with_levels(chosen.profile)
        with writing_in(self.folder):
            write_report(self.folder, self.points, chosen, self.divergences)
        return chosen.figures() | facts | self.save(profile, counts)
