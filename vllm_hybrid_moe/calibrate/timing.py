"""The micro-benchmark behind the latency estimator."""

import time
from itertools import cycle
from statistics import median

import torch

from vllm_hybrid_moe.moe.experts import Experts
from vllm_hybrid_moe.routing.plan import Rule, make_plan

# Tokens, and rounds.
PREFILL, DECODE = (256, 7), (1, 101)


def layer_times(experts: Experts, top_k: int, tokens: int, rounds: int) -> list[float]:
    """Median seconds at r = 0…k. The values of r take turns, so that drift hits all alike."""
    generator = torch.Generator().manual_seed(0)
    # Moving on through the layers keeps their weights out of the CPU's cache.
    layers = cycle(experts.pack.layers.items())
    flags = torch.zeros(tokens, dtype=torch.uint8)
    times: list[list[float]] = [[] for _ in range(top_k + 1)]
    for _ in range(rounds):
        for critical in torch.randperm(top_k + 1, generator=generator).tolist():
            index, layer = next(layers)
            x = torch.randn(tokens, layer.shape.hidden, generator=generator)
            gates, chosen = torch.rand(tokens, layer.shape.experts, generator=generator).topk(top_k)
            plan = make_plan(chosen, gates, flags, Rule(critical), layer.shape.blocks)
            start = time.perf_counter()
            experts.pool.run(index, x, plan)
            times[critical].append(time.perf_counter() - start)
    return [median(samples) for samples in times]
