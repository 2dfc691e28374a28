"""The small file beside a pack that says how to spend its bits. docs/profile-format.md has it."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from vllm_hybrid_moe.pack.layer import LayerShape
from vllm_hybrid_moe.routing.plan import Rule

PROFILE_FILE, FORMAT_VERSION = "profile.json", 2

ByLayer = dict[int, tuple[float, ...]]
# The fields that `rules` is made from, and those that format 1 lacks.
_DECIDING = (
    *("theta", "alpha", "beta", "omega", "price"),
    *("block_factors", "precision_weights", "width_weights"),
)
_NEW_IN_2 = "price", "levels", "levels_for"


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
    # For a pack with a row for each neuron: times β, it is Rule.price.
    price: float = 0.0
    # Each level's read_bits and kl, and the `rules_digest` that they were measured with.
    levels: dict[str, dict[str, float]] = field(default_factory=dict)
    levels_for: str = ""

    def rules_digest(self) -> str:
        # By way of JSON, so that it is the same after saving and loading.
        values = json.loads(json.dumps([vars(self)[name] for name in _DECIDING]), parse_int=float)
        return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]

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
        del tables["levels"]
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
        fields = {key: value for key, value in fields.items() if value or key not in _NEW_IN_2}
        if fields.keys().isdisjoint(_NEW_IN_2):  # Then older releases can read it.
            fields["format"] = 1
        unfinished = path.with_name(path.name + ".part")
        unfinished.write_text(json.dumps(fields, indent=1))
        unfinished.replace(path)

    @classmethod
    def load(cls, path: Path) -> Self:
        # It needs pydantic, which the core runs without.
        from vllm_hybrid_moe.routing.profile_reader import read_fields

        return cls(**read_fields(path, FORMAT_VERSION))
