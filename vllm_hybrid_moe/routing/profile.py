"""The small file beside a pack that says how to spend its bits. docs/profile-format.md has it."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from vllm_hybrid_moe.pack.layer import LayerShape
from vllm_hybrid_moe.routing.plan import Rule

PROFILE_FILE, FORMAT_VERSION = "profile.json", 2

ByLayer = dict[int, tuple[float, ...]]


@dataclass(frozen=True)
class Profile:
    """A pair is critical if its share of the gates reaches Θ·β(layer), times α when decoding."""

    pack: str  # Pack.fingerprint
    theta: float
    alpha: float
    beta: dict[int, float]
    # A layer's block b runs if the share reaches ω·Θ·β(layer)·block_factors[layer][b].
    omega: float = 0.0
    block_factors: ByLayer = field(default_factory=dict)
    # What each expert's shares are multiplied by before either test.
    precision_weights: ByLayer = field(default_factory=dict)
    width_weights: ByLayer = field(default_factory=dict)
    # Each expert's part in the routing that the profile was made for, and how far it may drift.
    frequencies: ByLayer = field(default_factory=dict)
    drift_limit: float = 1.0
    # For width="tiers": see routing/tiers.py.
    tiers: dict[int, tuple[str, ...]] = field(default_factory=dict)
    note: str = ""
    # For a pack with a row for each neuron: times β, it is Rule.price. Format 1 lacks it.
    price: float = 0.0

    def rules(self) -> dict[int, Rule]:
        def rule(layer: int, threshold: float) -> Rule:
            factors = self.block_factors.get(layer, ()) if self.omega * threshold else ()
            return Rule(
                prefill_threshold=threshold,
                decode_threshold=threshold * self.alpha,
                width_thresholds=tuple(self.omega * threshold * factor for factor in factors),
                precision_weights=self.precision_weights.get(layer, ())
                if threshold or self.price
                else (),
                price=self.price * self.beta[layer],
                width_weights=self.width_weights.get(layer, ()) if factors else (),
            )

        return {layer: rule(layer, self.theta * beta) for layer, beta in self.beta.items()}

    def misfit(
        self, fingerprint: str, shapes: Mapping[int, LayerShape], needed: Iterable[int] = ()
    ) -> str | None:
        """Why it cannot be for this pack, if so. It may leave out layers that are not `needed`."""
        if self.pack != fingerprint:
            return f"it is for the pack {self.pack}, and this is {fingerprint}"
        if self.price and not all(shape.format.by_neuron for shape in shapes.values()):
            return "it has a price, and this pack has no row for each neuron"
        layers = {*needed, *self.beta} & shapes.keys()
        tables = {name: table for name, table in vars(self).items() if isinstance(table, dict)}
        for name, table in tables.items():
            if (table or name == "beta") and (odd := table.keys() ^ layers):
                return f"{name} {'lacks' if min(odd) in layers else 'has a'} layer {min(odd)}"
            for layer, values in table.items():
                size = shapes[layer].blocks if name == "block_factors" else shapes[layer].experts
                if name != "beta" and len(values) not in (0, size):
                    return f"{name} has {len(values)} entries for layer {layer}, and not {size}"
        return None

    def save(self, path: Path) -> None:
        fields = {"format": FORMAT_VERSION, **asdict(self)}
        if not self.price:  # Then older releases can read it.
            del fields["price"]
            fields["format"] = 1
        unfinished = path.with_name(path.name + ".part")
        unfinished.write_text(json.dumps(fields, indent=1))
        unfinished.replace(path)

    @classmethod
    def load(cls, path: Path) -> Self:
        # It needs pydantic, which the core runs without.
        from vllm_hybrid_moe.routing.profile_reader import read_fields

        return cls(**read_fields(path, FORMAT_VERSION))
