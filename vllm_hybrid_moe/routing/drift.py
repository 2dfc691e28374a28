"""How far recent routing is from what a profile was made for."""

import numpy as np

# In tokens. A few hundred say more about their subject than about the workload.
MIN_TOKENS, HALF_LIFE = 2048, 2048


def distance(uses: np.ndarray, expected: np.ndarray) -> float:
    """The share of pairs that would have to go to other experts, for both to be in proportion.

    Both are [layer, expert], and the result is the mean over the layers.
    """
    seen, wanted = (part / part.sum(-1, keepdims=True).clip(1e-30) for part in (uses, expected))
    return float(np.abs(seen - wanted).sum(-1).mean() / 2)


class Drift:
    def __init__(self, expected: np.ndarray) -> None:
        self._expected, self._recent = expected, np.zeros(expected.shape)
        self._tokens = np.zeros(len(expected))
        self.value: float | None = None

    def note(self, uses: np.ndarray, tokens: np.ndarray) -> None:
        """What has been routed since the last call. Within a step, later layers have less."""
        kept = 0.5 ** (tokens[:, None] / HALF_LIFE)
        self._recent = kept * self._recent + (1 - kept) * uses / tokens[:, None].clip(1)
        self._tokens += tokens
        if self._tokens.min() >= MIN_TOKENS:
            self.value = distance(self._recent, self._expected)
