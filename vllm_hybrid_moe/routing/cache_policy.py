"""What the device should hold: that which saves the pool most bytes for each byte held.

Arrays are [tier, layer, expert], and an entry is a flat index into one. admission.Tiers says what
the two tiers are.
"""

from typing import NamedTuple

import numpy as np

from vllm_hybrid_moe.routing.admission import RecentUse

VACANT = -1
# A newcomer must promise this many more uses a token than the entry that it displaces.
MIN_GAIN = 0.07
# A new division of the arena must save the pool what it has to copy, within so many tokens.
PAYBACK_TOKENS = 100
# Dividing sorts every entry, so it is tried at doubling intervals, up to this many turns.
DIVISION_TURNS = 128
# What one turn may move: this share of the arena, or of a small one so many entries.
TURN_SHARE, TURN_ENTRIES = 1 / 16, 8
# Skipped after one that moves nothing, since a turn takes the CPU a millisecond or two.
QUIET_TURNS = 3
ALIGNMENT = 128


class Moves(NamedTuple):
    incoming: np.ndarray  # entries, the most promising first
    starts: np.ndarray  # their places in the arena
    outgoing: np.ndarray  # the entries that were there, and the residuals of such bases


def _best_first(merits: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The entries that have a size. Equals are dealt to the layers in turn."""
    in_turn = np.arange(sizes.size).reshape(sizes.shape).swapaxes(-1, -2).ravel()
    in_turn = in_turn[sizes.flat[in_turn] > 0]
    return in_turn[np.argsort(-merits.flat[in_turn], kind="stable")]


def likeliest(shares: np.ndarray, sizes: np.ndarray, budget: float) -> np.ndarray:
    """A mask [layer, expert] of those with the highest shares that fit."""
    order, chosen = _best_first(shares, sizes), np.zeros(sizes.shape, bool)
    chosen.flat[order] = sizes.flat[order].cumsum() <= round(budget)
    return chosen


class CachePolicy:
    """An arena of `budget` bytes, cut into slots. An entry takes only a slot of its own size.

    `savings` is what one use of an entry saves the pool. One of no size is never held.
    """

    def __init__(
        self, sizes: np.ndarray, savings: np.ndarray, budget: int, recent: RecentUse
    ) -> None:
        self.sizes, self.recent = sizes, recent
        self.budget = min(budget // ALIGNMENT * ALIGNMENT, int(sizes.sum()))
        self._densities = (savings / np.maximum(sizes, 1)).astype(np.float32)
        self._tier_entries = sizes[0].size
        tiers = np.arange(sizes.size) // self._tier_entries
        keys, self._kind_of = np.unique(sizes.ravel() + tiers * 2**62, return_inverse=True)
        self._kind_sizes, self._kind_tiers = keys % 2**62, keys // 2**62
        self._members = [np.flatnonzero(self._kind_of == kind) for kind in range(len(keys))]
        # Where each entry lies, or is on its way to.
        self.starts = np.full(sizes.shape, VACANT)
        self._slots = [np.empty(0, np.int64)] * len(keys)
        self._turn_bytes = max(TURN_SHARE * self.budget, TURN_ENTRIES * sizes.max())
        self._turns, self._turn_due, self._division_due = 0, 1, 1

    @property
    def held(self) -> np.ndarray:
        return self.starts != VACANT

    def fill(self) -> Moves:
        """The first entries."""
        self._divide()
        return self.offer(may_enter=True, may_leave=False)

    def turn(self, most_bytes: float = np.inf) -> Moves:
        """The next swaps, of up to `most_bytes` or one entry."""
        self._turns, evicted = self._turns + 1, np.empty(0, np.int64)
        if self._turns < self._turn_due:
            return Moves(evicted, evicted, evicted)
        if self._turns >= self._division_due:
            self._division_due += min(self._turns, DIVISION_TURNS)
            evicted = self._divide()
        moves = self._admit(min(most_bytes, self._turn_bytes), True, True)
        self._turn_due = self._turns + 1 + (0 if len(moves.incoming) else QUIET_TURNS)
        return moves._replace(outgoing=np.concatenate([evicted, moves.outgoing]))

    def offer(self, may_enter: np.ndarray | bool, may_leave: np.ndarray | bool) -> Moves:
        """All the swaps among these entries that pay."""
        may_leave = self.held & may_leave
        # A residual enters only after its base.
        both = [self._admit(np.inf, may_enter, may_leave) for _ in range(2)]
        return Moves(*map(np.concatenate, zip(*both, strict=True)))

    def _divide(self) -> np.ndarray:
        """Gives each size its number of slots, if that pays. Returns the entries that lose theirs.

        Bases are laid from the bottom up and residuals from the top down, so that few slots move.
        """
        merits = self._densities * self.recent.chances
        order = _best_first(merits, self.sizes)
        kinds, values = self._kind_of[order], merits.flat[order] * self.sizes.flat[order]
        fits = self.sizes.flat[order].cumsum() <= self.budget
        counts = np.bincount(kinds[fits], minlength=len(self._slots))
        ends, slots, evicted, gain = [0, 0], [], [], values[fits].sum()
        for kind, (size, tier) in enumerate(zip(self._kind_sizes, self._kind_tiers, strict=True)):
            starts = ends[tier] + np.arange(counts[kind]) * size
            slots.append(self.budget - starts - size if tier else starts)
            ends[tier] += counts[kind] * size
            present = self._present(kind)
            evicted.append(present[~np.isin(self.starts.flat[present], slots[kind])])
            gain -= values[kinds == kind][: len(self._slots[kind])].sum()
        outgoing = np.concatenate(evicted)
        if gain * PAYBACK_TOKENS < self.sizes.flat[outgoing].sum():
            return outgoing[:0]
        self._slots, self.starts.flat[outgoing] = slots, VACANT
        return outgoing

    def _admit(
        self, most_bytes: float, may_enter: np.ndarray | bool, may_leave: np.ndarray | bool
    ) -> Moves:
        merits, held = (self._densities * self.recent.chances).ravel(), self.held
        enters, leaves = ~held & may_enter, held & may_leave
        leaves[0] &= leaves[1] | ~held[1]
        enters[1] &= held[0]
        bars = merits + self._densities.ravel() * MIN_GAIN
        found = [self._candidates(n, merits, bars, enters, leaves) for n in range(len(self._slots))]
        incoming, starts, outgoing, gains = map(np.concatenate, zip(*found, strict=True))
        taken = np.argsort(-gains, kind="stable")
        # A residual whose base is about to leave must wait.
        taken = taken[~np.isin(incoming[taken] - self._tier_entries, outgoing[outgoing != VACANT])]
        sizes = self.sizes.flat[incoming[taken]]
        taken = taken[(sizes.cumsum() <= most_bytes) | (np.arange(len(taken)) == 0)]
        outgoing = outgoing[taken][outgoing[taken] != VACANT]
        orphans = outgoing[outgoing < self._tier_entries] + self._tier_entries
        outgoing = np.union1d(outgoing, orphans[held.flat[orphans]])
        moves = Moves(incoming[taken], starts[taken], outgoing)
        self.starts.flat[moves.outgoing] = VACANT
        self.starts.flat[moves.incoming] = moves.starts
        return moves

    def _present(self, kind: int) -> np.ndarray:
        return self._members[kind][self.starts.flat[self._members[kind]] != VACANT]

    def _candidates(
        self,
        kind: int,
        merits: np.ndarray,
        bars: np.ndarray,
        enters: np.ndarray,
        leaves: np.ndarray,
    ) -> tuple[np.ndarray, ...]:
        members, vacant, present = self._members[kind], self._slots[kind], self._present(kind)
        is_full = len(present) == len(vacant)
        vacant = vacant[:0] if is_full else np.setdiff1d(vacant, self.starts.flat[present], True)
        best, worst = members[enters.ravel()[members]], present[leaves.ravel()[present]]
        # Few entries are near enough to a swap to be worth sorting.
        worst = worst[bars[worst] < merits[best].max(initial=0)]
        if is_full:
            best = best[merits[best] > bars[worst].min(initial=np.inf)]
        best = best[np.lexsort((best % self.sizes.shape[2], -merits[best]))]
        worst = worst[bars[worst].argsort(kind="stable")]
        outgoing = np.concatenate([np.full(len(vacant), VACANT), worst])
        starts = np.concatenate([vacant, self.starts.flat[worst]])
        costs = np.concatenate([np.full(len(vacant), -1.0), bars[worst]])
        gains = merits[best[: len(costs)]] - costs[: len(best)]
        count = (gains > 0).sum()
        return best[:count], starts[:count], outgoing[:count], gains[:count]
