"""Which bases the device should hold. Arrays are [layers, experts]; an entry is a flat index."""

import numpy as np

# In decode steps of one token.
HALF_LIFE = 24.0
# A newcomer must promise this many more hits a token than the base that it displaces.
MIN_GAIN = 0.07
# Bounds the CPU's work between two steps.
MAX_SWAPS = 32


def first_residents(sizes: np.ndarray, budget: int) -> np.ndarray:
    """Entries within `budget` bytes: the same share of every layer, and of every size of slot."""
    flat, order = sizes.ravel(), np.arange(sizes.size).reshape(sizes.shape).T.ravel()
    turn = np.empty(sizes.size)
    for size in np.unique(flat):
        alike = order[flat[order] == size]
        turn[alike] = (np.arange(len(alike)) + 0.5) / len(alike)
    order = turn.argsort(kind="stable")
    return order[flat[order].cumsum() <= budget]


class RecentUse:
    """Estimates the chance that the next token is routed to each expert."""

    def __init__(self, sizes: np.ndarray, top_k: int) -> None:
        self._top_k = top_k
        self._chances = np.full(sizes.shape, top_k / sizes.shape[1], np.float32)
        # A base can only take the slot of one of its own size.
        self._classes = [np.flatnonzero(sizes == size) for size in np.unique(sizes)]

    def note(self, uses: np.ndarray) -> None:
        """`uses` counts the pairs since the last call, prefill's included."""
        tokens = uses.sum(1, keepdims=True, dtype=np.float32) / self._top_k
        # Many tokens at once say more than one, but less than as many steps would.
        kept = 0.5 ** (np.sqrt(tokens) / HALF_LIFE)
        self._chances *= kept
        self._chances += uses * ((1 - kept) / np.maximum(tokens, 1))

    def swaps(self, resident: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Entries to bring in, the most promising first, and the ones whose slots they take."""
        chances, held = self._chances.ravel(), resident.ravel()
        pairs = []
        for entries in self._classes:
            absent, present = entries[~held[entries]], entries[held[entries]]
            count = min(len(absent), len(present), MAX_SWAPS)
            pairs.append([_lowest(absent, -chances, count), _lowest(present, chances, count)])
        incoming, outgoing = np.concatenate(pairs, axis=1)
        gains = chances[incoming] - chances[outgoing]
        best = np.argsort(-gains, kind="stable")[:MAX_SWAPS]
        best = best[gains[best] > MIN_GAIN]
        return incoming[best], outgoing[best]


def _lowest(entries: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    if count < len(entries):
        entries = entries[values[entries].argpartition(count)[:count]]
    return entries[values[entries].argsort(kind="stable")]
