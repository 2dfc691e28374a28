"""The share of the bytes that the pool still reads, on a model's own routing, by what is cached.

Each text is a topic: its start is one prefill step, and its other tokens are decode steps. The
cache is simulated, with the delays that it has under vLLM's asynchronous scheduling. What a pair
reads is measured, on the same texts.
"""

import argparse
from pathlib import Path

import numpy as np
import torch

from vllm_hybrid_moe.adapters.skeleton import load_skeleton
from vllm_hybrid_moe.adapters.transformers import split_layers
from vllm_hybrid_moe.bench.report import table
from vllm_hybrid_moe.calibrate.model import load_tokenizer
from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.cli.options import add_settings, parse_settings
from vllm_hybrid_moe.layout import GATE_UP, GROUP, TokenFlag, Work
from vllm_hybrid_moe.moe.experts import open_experts
from vllm_hybrid_moe.moe.selection import run_selectively
from vllm_hybrid_moe.pack.layer import Plane
from vllm_hybrid_moe.plugin.description import describe
from vllm_hybrid_moe.routing.admission import RecentUse, Tiers, slot_savings
from vllm_hybrid_moe.routing.cache_policy import CachePolicy
from vllm_hybrid_moe.routing.plan import make_plan

SHARES = (0.05, 0.1, 0.25, 0.5)
PROMPT_TOKENS, DECODED_TOKENS = 128, 512
# The worker learns of a step's routing while it queues the step after next.
STEPS_UNSEEN = 2


def pair_savings(layer, x, plan):
    """[slot, token, rank]: the bytes that each of the expert's slots would spare the pool."""
    shape, (experts, _, critical, blocks, _) = layer.shape, (field.numpy() for field in plan)
    read = (shape.read_bytes[critical * 1, experts] * blocks).astype(float)
    gate_up = (shape.part_bytes[Plane.BASE, experts, GATE_UP] * blocks).astype(float)
    for expert in np.unique(experts) if plan.prices.any() else ():
        pairs = np.nonzero(experts == expert)
        own = x[pairs[0]], plan.gates[pairs], plan.blocks[pairs] * GROUP, plan.prices[pairs]
        depths, row = run_selectively(layer, expert, *own).depths.numpy(), shape.padded_hidden // 4
        scales = shape.block_bytes[Plane.SCALES, expert] * blocks[pairs]
        read[pairs] = depths.sum((1, 2)) * row + scales
        if shape.format.keeps_codes:  # A row that is refined is read again from its base.
            gate_up[pairs] -= (depths[:, :-1] > 1).sum((1, 2)) * row
    on_plain, on_critical = (work != Work.SKIP for work in shape.format.with_base)
    by_base = np.where(critical, gate_up * on_critical, read * on_plain)
    return np.stack([by_base, read - by_base])


def record(checkpoint, experts, texts):
    """Each step's uses [layer, expert], and if it decodes, its savings [slot, layer, expert]."""
    split, seen = split_layers(experts, experts.rules), []

    def run(index, x, chosen, gates, *rest):
        layer, flags = experts.pack.layers[index], torch.full((len(x),), TokenFlag.DECODE.value)
        plan = make_plan(chosen, gates, flags.byte(), experts.rules[index], layer.shape.blocks)
        is_chosen = np.eye(layer.shape.experts)[plan.experts]
        savings = np.einsum("stk,tke->tse", pair_savings(layer, x, plan), is_chosen)
        seen.append((is_chosen.sum(1), savings))
        return split(index, x, chosen, gates, *rest)

    model, tokenizer = load_skeleton(checkpoint, run, torch.float32)[0], load_tokenizer(checkpoint)
    length = PROMPT_TOKENS + DECODED_TOKENS
    ids = [tokenizer(text.read_text()[:20_000]).input_ids[:length] for text in texts]
    model.base_model(torch.tensor(ids))
    by_text = (np.split(np.stack(field, -2), len(texts)) for field in zip(*seen, strict=True))
    for uses, savings in zip(*by_text, strict=True):
        yield uses[:PROMPT_TOKENS].sum(0), 0 * savings[0]
        yield from zip(uses[PROMPT_TOKENS:], savings[PROMPT_TOKENS:], strict=True)


def cached(steps, tiers, budget, top_k):
    """The bytes saved, and those copied. A slot is empty for the step in which it is filled."""
    recent = RecentUse(np.ones(tiers.is_joined.shape), top_k)
    policy, saved, copied = CachePolicy(*tiers[:2], budget, recent), 0, 0
    policy.fill()
    for number, (_, savings) in enumerate(steps):
        if number >= STEPS_UNSEEN:
            recent.note(steps[number - STEPS_UNSEEN][0])
        before = policy.held
        incoming = policy.turn().incoming
        before.flat[incoming] = False
        base, residual = before & policy.held
        saved += savings[0, base].sum() + savings[1, base & (residual | tiers.is_joined)].sum()
        copied += tiers.sizes.flat[incoming].sum()
    return saved, copied


def rows(steps, shapes, rules, top_k):
    layers = list(zip(shapes, rules, strict=True))
    ours = Tiers.stacked(Tiers.of(shape, rule, top_k, shape.blocks) for shape, rule in layers)
    sizes = np.stack([shape.slot_bytes * shape.blocks for shape in shapes], 1)
    savings = np.stack([slot_savings(*layer, top_k) * layer[0].blocks for layer in layers], 1)
    first, never = np.array([1, 0])[:, None, None], np.zeros_like(ours.is_joined)
    policies = {
        "two tiers": ours,
        "bases only": Tiers(sizes * first, savings * first, never),
        "whole experts only": Tiers(sizes.sum(0) * first, savings.sum(0) * first, ~never),
    }
    by_layer = sum(savings for _, savings in steps).sum((0, 2))
    for name, tiers in policies.items():
        row = {"policy": name}
        for share in SHARES:
            saved, copied = cached(steps, tiers, int(share * sizes.sum()), top_k)
            row[f"pool {share:.0%}"] = float(1 - saved / by_layer.sum())
            row[f"copied {share:.0%}"] = float(copied / by_layer.sum())
        yield row
    # The layers that read most, in hindsight, and a part of the next.
    order = np.argsort(-by_layer / sizes.sum((0, 2)))
    held, saved = (np.r_[0, a[order].cumsum()] / a.sum() for a in (sizes.sum((0, 2)), by_layer))
    yield {"policy": "whole layers"} | {
        f"pool {share:.0%}": float(1 - np.interp(share, held, saved)) for share in SHARES
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+", type=Path)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    add_settings(parser)
    args = parser.parse_args()
    checkpoint = Checkpoint(args.model)
    layers = describe(args.model).layers
    experts = open_experts(checkpoint, parse_settings(args.set), layers)
    with experts.pool, torch.no_grad():
        steps = list(record(checkpoint, experts, args.texts))
    shapes, rules = [experts.pack.layers[n].shape for n in layers], map(experts.rules.get, layers)
    print(table(list(rows(steps, shapes, list(rules), checkpoint.family.top_k))))
