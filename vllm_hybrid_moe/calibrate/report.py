"""The report beside a pack: quality against speed, and β by layer."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vllm_hybrid_moe.routing.profile import Profile
from vllm_hybrid_moe.routing.usage import Usage

PLOTS_FILE, FIGURES_FILE = "report.png", "report.json"


class Point(NamedTuple):
    """A profile, measured."""

    profile: Profile
    prefill_kl: float
    decode_kl: float
    prefill: Usage
    decode: Usage

    @property
    def kl(self) -> float:
        return (self.prefill_kl + self.decode_kl) / 2

    @property
    def read_bits(self) -> float:
        return self.decode.read_bits

    def figures(self) -> dict[str, float]:
        return {
            "kl": self.kl,
            "read_bits": self.read_bits,
            "mean_critical": self.decode.mean_critical,
            "prefill_read_bits": self.prefill.read_bits,
            "prefill_mean_critical": self.prefill.mean_critical,
            "theta": self.profile.theta,
            "alpha": self.profile.alpha,
            "omega": self.profile.omega,
            "price": self.profile.price,
        }


def _undominated(points: list[Point]) -> list[Point]:
    kept: list[Point] = []
    for point in sorted(points, key=lambda point: (point.read_bits, point.kl)):
        if not kept or point.kl < kept[-1].kl:
            kept.append(point)
    return kept


def write_report(
    folder: Path, points: list[Point], chosen: Point, divergences: dict[int, float]
) -> None:
    from matplotlib.figure import Figure

    edge, beta = _undominated(points), chosen.profile.beta
    figures = {
        "chosen": chosen.figures(),
        "frontier": [point.figures() for point in edge],
        "layers": [{"layer": n, "kl": kl, "beta": beta[n]} for n, kl in divergences.items()],
    }
    (folder / FIGURES_FILE).write_text(json.dumps(figures, indent=1))

    slowest = max(point.read_bits for point in points)

    def coordinates(some: list[Point]) -> tuple[list[float], list[float]]:
        return [slowest / point.read_bits for point in some], [point.kl for point in some]

    figure = Figure(figsize=(11, 4), layout="constrained")
    quality, layers = figure.subplots(1, 2)
    quality.plot(*coordinates(points), ".", color="silver", label="tried")
    quality.plot(*coordinates(edge), "o-", label="frontier")
    quality.plot(*coordinates([chosen]), "r*", markersize=16, label="chosen")

    def converted(values: np.ndarray) -> np.ndarray:
        return slowest / np.maximum(values, 1e-9)

    quality.secondary_xaxis("top", (converted, converted)).set_xlabel("Bits read for each weight")
    quality.legend()
    quality.set(
        title="Quality against speed",
        xlabel="Speed of reading a token's experts (every expert critical = 1)",
        ylabel="KL on held-out text, nats",
        yscale="log",
    )
    layers.bar(list(beta), list(beta.values()))
    layers.set(title="β by layer", xlabel="Layer", ylabel="β (higher: less is read)")
    figure.savefig(folder / PLOTS_FILE, dpi=110)
