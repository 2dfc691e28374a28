"""Each layer's rule, from the settings and the profile beside the pack."""

import logging
import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.config import Settings
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.layout import GROUP
from vllm_hybrid_moe.pack.layer import LayerShape
from vllm_hybrid_moe.pack.reader import Pack
from vllm_hybrid_moe.pack.store import profile_folder
from vllm_hybrid_moe.routing.plan import Rule
from vllm_hybrid_moe.routing.profile import PROFILE_FILE, Profile
from vllm_hybrid_moe.routing.tiers import cut_table

logger = logging.getLogger(__name__)

# When decoding, with no profile to say better: the share of a token's experts that is critical,
SAFE_CRITICAL_SHARE = 5 / 8
# or with a row for each neuron, Rule.price. A trellis that lacks some planes makes up for part of
# that by reading more of the others. A source's own 4 bits have no error at full depth.
SAFE_PRICE, SHORT_PACK_PRICE, FOUR_BIT_PRICE = 0.0115, 0.0046, 0.0142
# Of the residual: a pack with no more than this is short.
SHORT_PACK_SHARE = 7 / 8


def follows_profile(settings: Settings) -> bool:
    return settings.critical != "all" or settings.width == "tiers"


def profile_path(pack: Pack) -> Path:
    return profile_folder(pack.path) / PROFILE_FILE


def profile_for(pack: Pack, needed: Iterable[int] = ()) -> Profile | None:
    path = profile_path(pack)
    if not (path.exists() or path.is_symlink()):
        return None
    profile = Profile.load(path)
    shapes = {index: layer.shape for index, layer in pack.layers.items()}
    if misfit := profile.misfit(pack.fingerprint, shapes, needed):
        raise HybridMoEError(
            f"The profile {path} was not made for the pack beside it: {misfit}. `hybrid-moe tune` "
            "makes one."
        )
    return profile


def _at_full_width(rule: Rule) -> Rule:
    return replace(rule, width_thresholds=(), width_weights=())


def with_tiers(rules: dict[int, Rule], profile: Profile) -> dict[int, Rule]:
    return rules | {
        index: replace(_at_full_width(rules[index]), tiers=cut_table(rows))
        for index, rows in profile.tiers.items()
    }


def _with_count(rule: Rule, count: int) -> Rule:
    return Rule(count, width_thresholds=rule.width_thresholds, width_weights=rule.width_weights)


def fixed_rule(top_k: int, settings: Settings, shape: LayerShape) -> Rule:
    """Every layer's rule when there is no profile."""
    if settings.critical == "auto":
        if shape.format.by_neuron:
            if shape.format.keeps_codes:
                return Rule(top_k, price=FOUR_BIT_PRICE)
            stored = shape.bits.mean() / GROUP
            price = np.interp(stored, (SHORT_PACK_SHARE, 1), (SHORT_PACK_PRICE, SAFE_PRICE))
            return Rule(top_k, price=float(price))
        return Rule(math.ceil(top_k * SAFE_CRITICAL_SHARE), prefill_threshold=0.0)
    count = top_k if settings.critical == "all" else settings.critical
    if count > top_k:
        raise HybridMoEError(
            f"`critical` is {count}, but a token of this model has {top_k} experts. "
            f'Use 0 to {top_k}, or "all".'
        )
    return Rule(count)


def with_averaging(rules: dict[int, Rule], top_k: int, settings: Settings) -> dict[int, Rule]:
    if not settings.token_averaged:
        return rules
    if top_k == 1:
        raise HybridMoEError(
            "`token_averaged` would change nothing, since a token of this model has one expert. "
            "Leave it out."
        )
    if not any(0 < rule.prefill_threshold < math.inf for rule in rules.values()):
        raise HybridMoEError(
            "`token_averaged` would change nothing, since no threshold decides which experts are "
            "critical. It needs a folder that `hybrid-moe prepare --recipe 2.4+2.1` calibrated, "
            'with `critical` at "auto" and a `theta` above 0 in its profile.'
        )
    return {index: replace(rule, token_averaged=True) for index, rule in rules.items()}


def choose_rules(checkpoint: Checkpoint, pack: Pack, settings: Settings) -> dict[int, Rule]:
    critical, width = settings.critical, settings.width
    top_k = checkpoint.family.top_k
    rules = {n: fixed_rule(top_k, settings, layer.shape) for n, layer in pack.layers.items()}
    by_neuron = any(layer.shape.format.by_neuron for layer in pack.layers.values())
    if by_neuron and isinstance(critical, int) and critical < top_k:
        logger.warning(
            "With `critical` at %d, a token's other experts read only this pack's 2-bit base. "
            "Leave it out, for more accuracy from fewer bytes.",
            critical,
        )
    # Calibration cannot run prediction layers, so they keep the fixed rule.
    needed = range(checkpoint.family.depth)
    profile = profile_for(pack, needed) if follows_profile(settings) else None
    if profile and critical != "all":
        rules |= profile.rules()
        if critical != "auto":
            rules = {index: _with_count(rule, critical) for index, rule in rules.items()}
    rules = with_averaging(rules, top_k, settings)

    if width == "tiers":
        if not profile or not profile.tiers:
            raise HybridMoEError(
                f'`width` is "tiers", but {checkpoint.name} has no profile with tiers. '
                "`hybrid-moe tune` makes one."
            )
        return with_tiers(rules, profile)
    if width == "full":
        return {index: _at_full_width(rule) for index, rule in rules.items()}
    return rules
