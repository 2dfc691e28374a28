"""One MoE layer on the pool, in turns with the peers."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count, starmap
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch

from vllm_hybrid_moe.bench.limits import Limits
from vllm_hybrid_moe.bench.peer import Q4_K_BITS, Peer, PeerLayer
from vllm_hybrid_moe.bench.synthetic import (
    MODELS,
    Model,
    bytes_read,
    critical_share,
    plan_for,
    random_routing,
    synthetic_layer,
    synthetic_trellis_layer,
)
from vllm_hybrid_moe.layout import Work
from vllm_hybrid_moe.pack.layer import GATE_UP, Plane, bits_for_each_weight
from vllm_hybrid_moe.pool.base import Pool
from vllm_hybrid_moe.pool.local import LocalPool
from vllm_hybrid_moe.routing.usage import Usage

# Far beyond any CPU's cache.
COLD_BYTES = 2**29
# Bits read for each routed weight. At the first of each, Granite is as accurate as with Q4_K.
ROW_PROFILES, PROFILES = {"neurons": 2.8}, {"matched": 4.28, "fast": 2.63}
# A longer batch is a prefill, which reads every plane of a row.
MAX_DECODING_TOKENS = 64
# The pool's share when a device holds every base, and a quarter of the pairs are critical.
RESIDUAL_ONLY = "residual only"
_RESIDUAL_ONLY_SHARE = 1 / 4
# Over the experts, by a lone token, before its plans repeat.
_PASSES = 8
_TURN_SECONDS = 0.15
# Lets one contender's threads stop spinning before the next begins.
_PAUSE_SECONDS = 0.06


class Sample(NamedTuple):
    seconds: float
    bytes_read: int


# Runs the given step: each number has its own routing, the same for every contender.
Contender = Callable[[int], Sample]


def take_turns(
    contenders: Mapping[str, Contender], turns: int, between: Callable[[], object] = tuple
) -> dict[str, Sample]:
    """The median, over the turns, of each contender's mean step."""
    means: dict[str, list[np.ndarray]] = defaultdict(list)
    steps = {name: count() for name in contenders}
    for _ in range(turns):
        between()
        for name, contender in contenders.items():
            time.sleep(_PAUSE_SECONDS)
            end = time.perf_counter() + _TURN_SECONDS
            samples = [contender(next(steps[name]))]
            while time.perf_counter() < end:
                samples.append(contender(next(steps[name])))
            # The first step wakes the threads.
            means[name].append(np.mean(samples[len(samples) > 2 :], 0))
    return {name: Sample(*np.median(values, 0).tolist()) for name, values in means.items()}


def copies_of(model: Model) -> int:
    return -(-COLD_BYTES * 2 // (model.experts * model.expert_weights))


def _routings(model: Model, tokens: int) -> list[np.ndarray]:
    """Made ahead, so that steps follow each other as closely as a model's layers do."""
    if tokens > 1:
        random = np.random.default_rng(0)
        return [random_routing(model, tokens, random) for _ in range(max(4, 512 // tokens))]
    # A lone token takes the experts in order, so that none is read again while it is cached.
    rows = np.arange(model.experts, dtype=np.int32).reshape(-1, 1, model.top_k)
    return list(rows.repeat(copies_of(model), 0)) * _PASSES


def _input(model: Model, tokens: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((tokens, model.hidden), np.float32)


def _price_for(pool: Pool, model: Model, x: np.ndarray, read_bits: float) -> float:
    """By bisection, on the very input that will be timed."""
    shape, low, high = pool.layers[0].shape, 1e-6, 10.0
    plan = plan_for(shape, random_routing(model, len(x), np.random.default_rng(1)), share=1)
    for _ in range(12):
        price, before, usage = (low * high) ** 0.5, pool.channel.unread_bytes(), Usage()
        pool.run(0, torch.from_numpy(x), plan._replace(prices=plan.prices + price))
        usage.add(0, shape, plan, pool.channel.unread_bytes() - before)
        low, high = (price, high) if usage.read_bits > read_bits else (low, price)
    return low


def on_pool(pool: Pool, model: Model, tokens: int, read_bits: float | None) -> Contender:
    """With no `read_bits`, the pool only finishes the critical pairs."""
    x, shape, channel = _input(model, tokens), pool.layers[0].shape, pool.channel
    share = critical_share(shape, read_bits) if read_bits else _RESIDUAL_ONLY_SHARE
    price, chosen = 0.0, 1.0
    if read_bits and shape.format.by_neuron:
        share = 1
        if tokens <= MAX_DECODING_TOKENS:
            price = _price_for(pool, model, x, read_bits)
            # Too few where tokens share an expert, but not their rows.
            chosen = read_bits / bits_for_each_weight([shape], *Plane)

    def prepare(step: int, routing: np.ndarray) -> tuple[list[np.ndarray], int]:
        plan = plan_for(shape, routing, share, step)
        # So that each of the recipes is critical as often as another.
        plan = plan._replace(critical=plan.critical.roll(step // 3, 1))
        work, size = plan.pool_work(), round(chosen * bytes_read(shape, plan))
        if not read_bits:
            work = plan.critical * Work.FINISH.value
            parts = shape.part_bytes[:, plan.experts[plan.critical].numpy()] * shape.blocks
            size = parts.sum() - parts[Plane.BASE, :, GATE_UP].sum()
        return [
            x,
            routing,
            *map(np.asarray, (plan.gates, plan.blocks, plan.prices + price, work)),
        ], size

    steps = list(starmap(prepare, enumerate(_routings(model, tokens))))

    def run(step: int) -> Sample:
        (fields, size), start = steps[step % len(steps)], time.perf_counter()
        for first in range(0, tokens, channel.shape.max_num_tokens):
            rows = min(tokens - first, channel.shape.max_num_tokens)
            for buffer, values in zip(channel.inputs(rows), fields, strict=True):
                buffer[:] = values[first : first + rows]
            channel.post(step % len(pool.layers), rows)
            channel.collect(rows)
        return Sample(time.perf_counter() - start, size)

    return run


def _on_peer(layer: PeerLayer, model: Model, tokens: int) -> Contender:
    run_layer = layer.runner(_input(model, tokens))
    expert_bytes = model.expert_weights * Q4_K_BITS / 8
    steps = [(routing, len(np.unique(routing))) for routing in _routings(model, tokens)]

    def run(step: int) -> Sample:
        (routing, experts), start = steps[step % len(steps)], time.perf_counter()
        run_layer(step, routing)
        return Sample(time.perf_counter() - start, int(experts * expert_bytes))

    return run


class LayerBench(NamedTuple):
    threads: int
    turns: int
    peers: Sequence[Peer]
    # Each peer runs with its weights interleaved (True), as stored (False), or both ways.
    repacking: Sequence[bool]

    def rows(self, model_name: str, batches: Sequence[int]) -> Iterator[dict[str, Any]]:
        model, limits = MODELS[model_name], Limits(self.threads, COLD_BYTES)
        copies = copies_of(model)
        layers = {copy: synthetic_layer(model, seed=copy) for copy in range(copies)}
        trellises = {copy: synthetic_trellis_layer(model, seed=copy) for copy in range(copies)}
        peer_layers = {
            label: layer
            for peer in self.peers
            for label, layer in peer.layers(model, copies, self.threads, self.repacking).items()
        }
        pool, rows = (LocalPool(each, model.top_k, self.threads) for each in (layers, trellises))
        with pool, rows:
            for tokens in batches:
                profiles = {**PROFILES, **({RESIDUAL_ONLY: None} if tokens == 1 else {})}
                contenders = {
                    **{name: on_pool(rows, model, tokens, n) for name, n in ROW_PROFILES.items()},
                    **{name: on_pool(pool, model, tokens, bits) for name, bits in profiles.items()},
                    **{name: _on_peer(peer, model, tokens) for name, peer in peer_layers.items()},
                }
                for row in self._compare(contenders, limits, tokens, model):
                    yield {"shape": model_name, "tokens": tokens, **row}

    def _compare(
        self, contenders: Mapping[str, Contender], limits: Limits, tokens: int, model: Model
    ) -> Iterator[dict[str, Any]]:
        probes: list[tuple[float, float]] = []
        results = take_turns(
            contenders, self.turns, lambda: probes.append((limits.bandwidth(), limits.int8_peak()))
        )
        bandwidth, peak = map(median, zip(*probes, strict=True))
        # A peer is judged by its better way.
        peer_seconds = {
            peer.name: min(s.seconds for name, s in results.items() if name.startswith(peer.name))
            for peer in self.peers
        }
        for name, (seconds, size) in results.items():
            share = _RESIDUAL_ONLY_SHARE if name == RESIDUAL_ONLY else 1
            products = tokens * model.top_k * model.expert_weights * share
            yield {
                "contender": name,
                "ms": seconds * 1e3,
                "of_bandwidth": size / seconds / bandwidth,
                "of_int8_peak": products / seconds / peak,
                **{f"x {peer}": theirs / seconds for peer, theirs in peer_seconds.items()},
                "bandwidth_gb_s": bandwidth / 1e9,
                "int8_peak_gmac_s": peak / 1e9,
            }
