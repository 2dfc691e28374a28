"""hybrid-moe inspect: what a pack holds, and whether it is whole."""

import argparse
import json
import logging
from typing import Any

from vllm_hybrid_moe.checkpoint.reader import PACK_FILE
from vllm_hybrid_moe.config import Settings
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.layout import SWIGLU, ActivationSpec
from vllm_hybrid_moe.moe.levels import Level, levels_of
from vllm_hybrid_moe.moe.rules import fixed_rule, profile_for
from vllm_hybrid_moe.pack.container import FORMAT_VERSION
from vllm_hybrid_moe.pack.layer import Plane, bits_for_each_weight
from vllm_hybrid_moe.pack.reader import Pack
from vllm_hybrid_moe.paths import cache_folder, expanded

logger = logging.getLogger(__name__)

# Given for the first layer, and again for each that is unlike it.
_MAY_DIFFER = "experts", "code", "mathematics"
# A pack does not say how many experts a token has. Only the estimates for tiles depend on it.
_ANY_TOP_K = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=expanded, help="a pack, or a folder that `prepare` wrote")


def _activation_spec(activation_spec: ActivationSpec) -> str:
    """The activation, and whatever else differs from plain SwiGLU."""
    fields = zip(ActivationSpec._fields[1:], activation_spec[1:], SWIGLU[1:], strict=True)
    changes = [f"{name}={value}" for name, value, plain in fields if value != plain]
    return " ".join([activation_spec.activation.name.lower(), *changes])


def _levels(pack: Pack) -> dict[str, Level | None]:
    """With the default settings."""
    rules = {n: fixed_rule(_ANY_TOP_K, Settings(), own.shape) for n, own in pack.layers.items()}
    try:
        profile = profile_for(pack)
    except HybridMoEError as error:  # The pack is still worth describing.
        logger.warning("%s", error)
        profile = None
    rules |= profile.rules() if profile else {}
    is_priced = all(rule.price for rule in rules.values())
    return {
        name: level if is_priced or name == "best" or level.kl is not None else None
        for name, level in levels_of(pack, rules, _ANY_TOP_K, profile).items()
    }


def _describe(pack: Pack) -> dict[str, Any]:
    shapes = [layer.shape for layer in pack.layers.values()]
    return {
        "path": str(pack.path),
        "format_version": FORMAT_VERSION,
        **pack.origin._asdict(),
        "fingerprint": pack.fingerprint,
        "experts": shapes[0].experts,
        "hidden": shapes[0].hidden,
        "intermediate": shapes[0].intermediate,
        "code": shapes[0].format.name,
        "mathematics": _activation_spec(shapes[0].activation_spec),
        "bytes": pack.nbytes,
        "base_bits": bits_for_each_weight(shapes, Plane.BASE, Plane.SCALES),
        "stored_bits": bits_for_each_weight(shapes, *Plane),
        "checksums": "ok",
        "layers": [
            {
                "layer": index,
                "experts": shape.experts,
                "code": shape.format.name,
                "mathematics": _activation_spec(shape.activation_spec),
                "base_bits": bits_for_each_weight([shape], Plane.BASE, Plane.SCALES),
                "stored_bits": bits_for_each_weight([shape], *Plane),
            }
            for index, shape in zip(pack.layers, shapes, strict=True)
        ],
    }


def run(args: argparse.Namespace) -> None:
    if not (path := args.path / PACK_FILE if args.path.is_dir() else args.path).exists():
        raise HybridMoEError(
            f"There is no pack at {path}. Those of stock checkpoints are in {cache_folder()}."
        )
    pack = Pack(path)
    pack.verify()
    facts, levels = _describe(pack), _levels(pack)
    if args.json:
        unknown = dict.fromkeys(Level._fields)
        figures = {name: level._asdict() if level else unknown for name, level in levels.items()}
        print(json.dumps(facts | {"levels": figures}, indent=2))
        return
    layers = facts.pop("layers")
    for name, value in facts.items():
        print(f"{name:15}{round(value, 3) if isinstance(value, float) else value}")
    print("\nlevel          read for each weight when decoding")
    for name, level in levels.items():
        print(f"{name:15}{level or 'as the log of its server says'}")
    print("\nlayer  base bits  stored bits")
    for row in layers:
        own = (f"  {key} {row[key]}" for key in _MAY_DIFFER if row[key] != facts[key])
        print(f"{row['layer']:5}{row['base_bits']:11.2f}{row['stored_bits']:13.2f}", *own, sep="")
