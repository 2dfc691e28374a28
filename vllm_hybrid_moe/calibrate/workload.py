"""The parts of a profile that follow the workload's routing: tiers, frequencies, drift's limit."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from vllm_hybrid_moe.calibrate.ablation import Ablation
from vllm_hybrid_moe.calibrate.search import Routing
from vllm_hybrid_moe.routing.counts import count_couples, expert_uses
from vllm_hybrid_moe.routing.drift import distance
from vllm_hybrid_moe.routing.profile import Profile
from vllm_hybrid_moe.routing.tiers import make_tiers

DRIFT_MARGIN = 1.25
MIN_DRIFT_LIMIT = 0.05


def drift_limit(routing: Routing) -> float:
    """A little more than one window of the text typically differs from all the others."""
    size = max(shape.experts for shape in routing.shapes.values())
    windows = routing.experts.long().split(routing.window, 1)
    uses = np.array([[row.flatten().bincount(minlength=size) for row in part] for part in windows])
    usual = np.median([distance(own, uses.sum(0) - own) for own in uses])
    return round(float(np.clip(DRIFT_MARGIN * usual, MIN_DRIFT_LIMIT, 1)), 3)


def for_workload(
    profile: Profile,
    served: Mapping[int, np.ndarray],
    ablations: Mapping[int, Ablation],
    routing: Routing,
) -> Profile:
    """By a server's counts, or for a layer that has none, by `routing`."""
    rows = zip(routing.shapes.items(), routing.experts, routing.gates, strict=True)
    own = {n: count_couples(experts, gates, shape.experts) for (n, shape), experts, gates in rows}
    couples = {layer: served.get(layer, counts) for layer, counts in own.items()}

    def frequencies(counts: np.ndarray) -> tuple[float, ...]:
        uses = expert_uses(counts)
        return tuple((uses / uses.sum()).round(6).tolist())

    return replace(
        profile,
        frequencies={layer: frequencies(counts) for layer, counts in couples.items()},
        drift_limit=drift_limit(routing),
        tiers={
            layer: make_tiers(counts, ablations[layer].weaker_dominates(len(counts)))
            for layer, counts in couples.items()
        },
    )
