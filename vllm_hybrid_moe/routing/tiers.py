"""CRISP's tiers: how much of its auxiliary expert each couple of experts runs.

A layer's table has a row for the stronger expert of a couple, and a letter for the weaker: H, W or
C for Hot, Warm or Cold. The stronger is dominant, unless the letter is a small one.
"""

from collections.abc import Sequence

import numpy as np

LETTERS = "HWCwc"
# The most frequent couples are Hot up to this share of all, then Warm up to this one.
HOT_SHARE, WARM_SHARE = 0.6, 0.9
# A letter's place is also the number of halves cut from its auxiliary expert.
_TIERS = np.frombuffer(b"HWC", np.uint8)
_SMALL = ord("a") - ord("A")


def make_tiers(counts: np.ndarray, weaker_dominates: np.ndarray) -> tuple[str, ...]:
    """Both are [stronger, weaker]. A couple's tier does not depend on which is the stronger."""
    upper = np.triu_indices(len(counts), 1)
    seen = (counts + counts.T)[upper]
    order = np.argsort(-seen, kind="stable")
    ahead = np.empty(len(seen))
    ahead[order] = (seen[order].cumsum() - seen[order]) / max(seen.sum(), 1)
    tiers = np.zeros(counts.shape, int)
    # A couple that was never seen is Warm: nothing says that either expert can be spared.
    tiers[upper] = np.where(seen, np.searchsorted([HOT_SHARE, WARM_SHARE], ahead, "right"), 1)
    tiers += tiers.T
    letters = _TIERS[tiers] + _SMALL * (weaker_dominates & (tiers > 0))
    return tuple(row.tobytes().decode() for row in letters.astype(np.uint8))


def cut_table(rows: Sequence[str]) -> bytes:
    """The form that `Rule.tiers` takes."""
    letters = np.frombuffer("".join(rows).encode(), np.uint8).reshape(len(rows), len(rows))
    weaker_dominates = letters >= ord("a")
    cuts = (letters[..., None] - _SMALL * weaker_dominates[..., None] == _TIERS).argmax(-1)
    np.fill_diagonal(cuts, 0)
    return np.array([cuts * weaker_dominates, (cuts * ~weaker_dominates).T], np.uint8).tobytes()
