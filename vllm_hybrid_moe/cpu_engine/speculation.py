"""N-gram drafts, and the test of any draft: a token is accepted if the sampler draws it in its
place, so the output is the same as without speculation, seed for seed."""

import numpy as np


def propose(history: np.ndarray, shortest: int, longest: int, count: int) -> list[int]:
    """What followed the longest earlier match of the history's end; of equals, the earliest."""
    ends = np.arange(len(history) - 1)
    best = None
    for size in range(1, min(longest, len(history) - 1) + 1):
        ends = ends[ends >= size - 1]
        ends = ends[history[ends - size + 1] == history[-size]]
        if not len(ends):
            break
        if size >= shortest:
            best = ends[0]
    return [] if best is None else history[best + 1 :][:count].tolist()


def accept(drawn: list[int], drafts: list[int]) -> list[int]:
    """`drawn` has a token for each draft's place, and one for the place after them."""
    misses = (place for place, draft in enumerate(drafts) if drawn[place] != draft)
    return drawn[: next(misses, len(drafts)) + 1]
