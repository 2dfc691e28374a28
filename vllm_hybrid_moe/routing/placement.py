"""Near-data placement: move an expert's weights to the device, or its activations to the units."""

import math
from typing import NamedTuple

import numpy as np

from vllm_hybrid_moe.layout import GATE_UP, Work
from vllm_hybrid_moe.native.unit import WHOLE, Shard
from vllm_hybrid_moe.pack.layer import LayerShape, Plane

# Below this, a step belongs in a CUDA graph, where nothing can be streamed.
MIN_STREAMED_TOKENS = 129
# Link and pool draw on the same memory, so streaming must promise a clear gain: it starts where
# the link takes this share of the pool's work off it.
MIN_LINK_SHARE = 1 / 3
# So many experts around the greedy cut are tried in every combination.
CORE = 10
_COMBINATIONS = (np.arange(2**CORE)[:, None] >> np.arange(CORE) & 1).astype(float)


class Costs(NamedTuple):
    """Seconds, for one worker. The pool's hold when every unit is busy: the slowest sets them."""

    link_byte: float
    pool_byte: float  # reading, for a lone token
    pool_pair: float  # multiplying
    pool_unpacking: float = 0.0  # of a byte: the cores do this and the multiplying in turn
    pool_token: float = 0.0  # sending a token's activations, and collecting its result
    pool_round: float = 0.0  # a round with nothing to do
    device_pair: float = 0.0
    units: int = 1

    def on_pool(self, pairs: np.ndarray, read: np.ndarray, unpacked: np.ndarray) -> np.ndarray:
        computing = pairs * self.pool_pair + unpacked * self.pool_unpacking
        return np.maximum(computing, read * self.pool_byte)

    def to_reach_pool(self, tokens: int, rounds: int) -> float:
        return tokens * self.pool_token + rounds * self.pool_round


class Demand:
    """What one step asks of one layer. The arguments are [tokens, top_k], as in a Plan.

    In its methods, `held` is bool [base or residual slot, experts]: what the device has.
    """

    def __init__(
        self,
        shape: LayerShape,
        experts: np.ndarray,
        critical: np.ndarray,
        blocks: np.ndarray,
        shard: Shard = WHOLE,
        chosen: float = 1.0,
    ) -> None:
        """A critical pair reads its scales, its base gate/up, and `chosen` of the other rows."""
        self.shape, self.shard, self.tokens, self.chosen = shape, shard, len(experts), chosen
        live, size = blocks > 0, (2, shape.experts, shape.blocks)
        kinds = np.ravel_multi_index((critical[live], experts[live], blocks[live] - 1), size)
        by_width = np.bincount(kinds, minlength=math.prod(size)).reshape(size)
        runs = by_width[..., ::-1].cumsum(-1)[..., ::-1]
        # int [base or residual, experts]: the longest prefix of blocks that any pair needs.
        self.widths = np.stack([runs.any(0), runs[1] > 0]).sum(-1)
        # int [experts, blocks]: the pairs that run each of the shard's blocks.
        self.plain, self.critical = runs * self._blocks_of(shard)

    def _blocks_of(self, shard: Shard) -> np.ndarray:
        first = shard.first_block(np.arange(self.shape.experts))
        return np.arange(self.shape.blocks) % shard.shards == first[:, None]

    def pairs(self, runs: np.ndarray) -> np.ndarray:
        """From runs of blocks, in pairs of full width."""
        return runs.sum(-1) * self.shard.shards / self.shape.blocks

    def on_device(self, held: np.ndarray) -> np.ndarray:
        """bool [plain or critical, experts]: the pairs that it can run whole."""
        whole = held.all(0)
        return np.stack([held[0] if self.shape.format.with_base[0] == Work.BASE else whole, whole])

    def missing_bytes(self, held: np.ndarray) -> np.ndarray:
        """[slot, experts]: what the device lacks to run all of their pairs."""
        blocks = (self.plain + self.critical > 0).sum(1), (self.critical > 0).sum(1)
        needed = [
            sum(part.size * blocks[part.plane == Plane.RESIDUAL] for part in parts)
            for parts in self.shape.slot_parts
        ]
        return np.stack(needed) * ~held

    def reading(
        self, plain: np.ndarray, critical: np.ndarray, rounds: int, has_partial: np.ndarray | bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """The bytes [experts, blocks] that these runs read, and those that they unpack."""
        base, full = self.shape.read_bytes[..., None]
        gate_up = self.shape.part_bytes[Plane.BASE, :, GATE_UP, None]
        rows = full - gate_up - self.shape.block_bytes[Plane.SCALES, :, None]
        # As if each pair drew its rows at random.
        unread = rows * (1 - self.chosen) ** np.maximum(critical, 1)
        full = full - unread - gate_up * np.reshape(has_partial, (-1, 1))
        # A round unpacks a block once for each precision, and reads it once for both.
        coarse, precise = np.minimum(plain, rounds), np.minimum(critical, rounds)
        read = full * precise + base * np.minimum(coarse, rounds - precise)
        return read, full * precise + base * coarse

    def near_seconds(
        self, held: np.ndarray, costs: Costs, rounds: int = 1, partials: bool = False
    ) -> np.ndarray:
        """[units, experts], if nothing is moved.

        With `partials`, the device computes the base gate/up of critical pairs where it can.
        """
        plain, critical = [self.plain, self.critical] * ~self.on_device(held)[..., None]
        read, unpacked = self.reading(plain, critical, rounds, held[0] * partials)
        owned = np.stack(
            [self._blocks_of(self.shard.part(unit, costs.units)) for unit in range(costs.units)]
        )
        pairs, sizes = self.pairs((plain + critical) * owned), (read * owned, unpacked * owned)
        return costs.units * costs.on_pool(pairs, *(size.sum(-1) for size in sizes))


class Loads(NamedTuple):
    """Seconds for each expert. Link, device and units all work at once."""

    near: np.ndarray  # [units, experts], if it stays
    link: np.ndarray  # if it is moved
    device: np.ndarray  # if it is moved
    on_device: float = 0.0  # whatever is moved
    to_reach_pool: float = 0.0  # unless all are moved

    @classmethod
    def of(cls, demand: Demand, held: np.ndarray, costs: Costs, round_tokens: int) -> "Loads":
        rounds, on_device = -(-demand.tokens // round_tokens), demand.on_device(held)
        seconds = demand.pairs(np.stack([demand.plain, demand.critical])) * costs.device_pair
        return cls(
            demand.near_seconds(held, costs, rounds),
            demand.missing_bytes(held).sum(0) * costs.link_byte,
            seconds.sum(0, where=~on_device),
            float(seconds[on_device].sum()),
            costs.to_reach_pool(demand.tokens, rounds),
        )

    def seconds(self, moved: np.ndarray) -> float:
        """When the layer finishes."""
        return float(self._finish(moved @ self._changes()))

    def _changes(self) -> np.ndarray:
        """[experts, ...]: what moving each adds to link and device, and takes off the units."""
        return np.vstack([self.link, self.device, self.near.any(0), self.near]).T

    def _finish(self, changes: np.ndarray) -> np.ndarray:
        link, device, count, *relieved = changes.T
        left = [whole - part for whole, part in zip(self.near.sum(1), relieved, strict=True)]
        pool = (np.max(left, 0) + self.to_reach_pool) * (count < self.near.any(0).sum())
        return np.maximum(np.maximum(link, device + self.on_device), pool)

    def best(self) -> np.ndarray:
        """bool [experts]: those to move. Never slower than moving all, or none.

        Experts move in the order of the pool's time that each saves for what it costs. That is
        the best but for the few at the cut, which are then settled exactly.
        """
        needed, changes = np.flatnonzero(self.near.any(0)), self._changes()

        def settle(price: np.ndarray) -> np.ndarray:
            order = needed[np.argsort(price[needed] / self.near[:, needed].sum(0), kind="stable")]
            prefixes = np.pad(changes[order].cumsum(0), ((1, 0), (0, 0)))
            cut = int(self._finish(prefixes).argmin())
            moved = np.zeros(len(changes), bool)
            moved[order[:cut]] = True
            last = max(0, len(order) - CORE)
            starts = [max(0, min(cut - CORE // 2, last))]
            # Among few experts each one matters, however far it is from the cut.
            if 0 < last <= 2 * CORE:
                starts += [*range(0, last, CORE // 2), last]
            for core in (order[start : start + CORE] for start in starts):
                moved[core], choices = False, _COMBINATIONS[: 2 ** len(core), : len(core)]
                times = self._finish(moved @ changes + choices @ changes[core])
                moved[core] = choices[times.argmin()]
            return moved

        # Which of link and device is the scarcer depends on the choice itself.
        prices = (self.link, self.link + self.device, self.device) if self.device.any() else ()
        return min(map(settle, prices or [self.link]), key=self.seconds)


def place(demand: Demand, held: np.ndarray, costs: Costs, round_tokens: int) -> np.ndarray:
    """bool [experts]: those to move, so that the layer finishes as early as it can."""
    return Loads.of(demand, held, costs, round_tokens).best()


def break_even(costs: Costs, experts: int, top_k: int, expert_bytes: float) -> int:
    """The fewest tokens in a step for which streaming pays, if they spread evenly."""
    odds = MIN_LINK_SHARE / (1 - MIN_LINK_SHARE)
    token = costs.pool_pair * top_k + costs.pool_token
    tokens = odds * experts * expert_bytes * costs.link_byte / token
    return max(MIN_STREAMED_TOKENS, math.ceil(tokens))
