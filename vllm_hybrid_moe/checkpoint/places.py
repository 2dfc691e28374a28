"""Where each expert's tensors lie in a checkpoint."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from vllm_hybrid_moe.checkpoint.families import LAYER, Family, MoeSpec
from vllm_hybrid_moe.errors import HybridMoEError

# Granite and Step stack their experts in the block itself.
_EXPERT_TENSOR = re.compile(
    LAYER.pattern + r"\.(?:.+\.)?(?:experts\.(?:(?P<expert>\d+)\.)?|"
    r"block_sparse_moe\.(?=input_linear|output_linear)|moe\.(?=(?:gate|up|down)_proj\.))"
    # Some routers keep their bias among the experts.
    r"(?!e_score_correction_bias$|expert_bias$)(?P<rest>.+)"
)
_PROJECTION = re.compile(r"(?P<alias>.+?)(?:[._]weight|(?P<bias>[._]bias))?")
_ALIASES = {
    "gate": ("gate_proj", "w1"),
    "up": ("up_proj", "w3"),
    "down": ("down_proj", "w2", "fc2", "output_linear"),
    "gate_up": ("gate_up_proj", "w13", "fc1", "input_linear"),
}
# By `model_type`: gate and up take turns, row by row.
_INTERLEAVED = "gpt_oss", "inkling"
_PART_OF = {alias: part for part, aliases in _ALIASES.items() for alias in aliases}

Shapes = Mapping[str, tuple[int, ...]]
# A layer's tensor names by part and expert. The expert is None for a tensor that stacks them all.
_Names = dict[tuple[str, int | None], str]


class Place(NamedTuple):
    """Where one matrix or bias of one expert lies."""

    name: str
    # The index in a tensor that stacks all experts.
    expert: int | None
    # Stored as [in, out].
    transposed: bool
    # Of the [out, in] matrix, or of the bias.
    rows: slice


def is_expert_tensor(name: str) -> bool:
    return bool(_EXPERT_TENSOR.search(name))


def _sizes(spec: MoeSpec) -> dict[str, tuple[int, ...]]:
    """Of each part of an expert."""
    inward = spec.intermediate, spec.hidden
    sizes: dict[str, tuple[int, ...]] = {"gate": inward} if spec.activation_spec.gated else {}
    sizes |= {"up": inward, "down": inward[::-1]}
    if spec.activation_spec.biased:
        sizes |= {f"{part}_bias": size[:1] for part, size in sizes.items()}
    return sizes


class Finder:
    def __init__(self, family: Family) -> None:
        self._family = family

    def places(self, shapes: Shapes) -> dict[int, list[dict[str, Place]]]:
        """By layer, expert and part, from the shapes of a checkpoint's unquantised tensors."""
        layers: dict[int, _Names] = defaultdict(dict)
        for name in shapes:
            if not (match := _EXPERT_TENSOR.search(name)):
                continue
            projection = _PROJECTION.fullmatch(match["rest"])
            assert projection
            part = _PART_OF.get(projection["alias"], "")
            expert = int(match["expert"]) if match["expert"] else None
            key = part + "_bias" * bool(projection["bias"]), expert
            layer = self._family.layer_index(name)
            names, spec = layers[layer], self._family.spec_of(layer)
            # A tensor that was passed over would change the answer unseen.
            is_expected = key[0].replace("gate_up", "gate") in _sizes(spec)
            is_beyond = layer < self._family.depth and (expert or 0) >= spec.experts
            if not is_expected or key in names or is_beyond:
                raise self._family.unsupported(f"the expert tensor {name}")
            names[key] = name
        return {layer: self._layer(layer, names, shapes) for layer, names in sorted(layers.items())}

    def _layer(self, layer: int, names: _Names, shapes: Shapes) -> list[dict[str, Place]]:
        spec = self._family.spec_of(layer)
        if layer >= self._family.depth:  # Only its tensors say how many a prediction layer has.
            counts = (sum(shapes[n][:1]) if e is None else e + 1 for (_, e), n in names.items())
            spec = spec._replace(experts=max(1, *counts))
        return [self._expert(layer, spec, n, names, shapes) for n in range(spec.experts)]

    def _expert(
        self, layer: int, spec: MoeSpec, expert: int, names: _Names, shapes: Shapes
    ) -> dict[str, Place]:
        places = {part: self._find(layer, expert, part, names) for part in _sizes(spec)}
        # Publishers stack either way round. Gate/up or down may be square, but not both.
        flipped = {
            part: place._replace(transposed=place.expert is not None and "bias" not in part)
            for part, place in places.items()
        }
        misfit = self._misfit(spec, places, shapes)
        if misfit and self._misfit(spec, flipped, shapes):
            raise self._family.unsupported(misfit)
        return flipped if misfit else places

    def _find(self, layer: int, expert: int, part: str, names: _Names) -> Place:
        sources = {part: slice(None)}
        if (projection := part.removesuffix("_bias")) != "down":
            half, neurons = int(projection == "up"), self._family.intermediate
            sources[part.replace(projection, "gate_up")] = (
                slice(half, None, 2)
                if self._family.model_type.startswith(_INTERLEAVED)
                else slice(half * neurons, (half + 1) * neurons)
            )
        for source, rows in sources.items():
            if name := names.get((source, expert)):
                return Place(name, None, False, rows)
            if name := names.get((source, None)):
                return Place(name, expert, False, rows)
        raise HybridMoEError(
            f"{self._family.name} lacks the {part} weights of expert {expert} in layer {layer}. "
            "Fetch the model again."
        )

    def _misfit(self, spec: MoeSpec, places: dict[str, Place], shapes: Shapes) -> str | None:
        sizes = _sizes(spec)
        for part, place in places.items():
            rows, *columns = sizes[part]
            size = (rows if place.rows == slice(None) else 2 * rows, *columns)
            size = size[::-1] if place.transposed else size
            size = size if place.expert is None else (spec.experts, *size)
            if (stored := tuple(shapes[place.name])) != size:
                return f"{place.name} of shape {stored}, where config.json implies {size}"
        return None
