"""The expert bytes that neighbouring tokens read when they are verified together.

Each pair's rows are those that `moe/selection.py` chooses when decoding, on the model's own inputs.
A row's plane counts once if any of the tokens wants it, as the pool reads it.
"""

import argparse
from pathlib import Path

import torch

from vllm_hybrid_moe.adapters.skeleton import load_skeleton
from vllm_hybrid_moe.adapters.transformers import split_layers
from vllm_hybrid_moe.calibrate.model import load_tokenizer
from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.config import Settings
from vllm_hybrid_moe.layout import GROUP, TokenFlag
from vllm_hybrid_moe.moe.experts import open_experts
from vllm_hybrid_moe.moe.selection import run_selectively
from vllm_hybrid_moe.routing.plan import make_plan

TOGETHER = (1, 2, 3, 4)
PROMPT_TOKENS, DECODED_TOKENS = 64, 384


def planes_read(layer, rule, x, chosen, gates):
    """For each count in TOGETHER."""
    flags = torch.full((len(x),), TokenFlag.DECODE.value, dtype=torch.uint8)
    plan, totals = make_plan(chosen, gates, flags, rule, layer.shape.blocks), 0
    for expert in chosen.unique().tolist():
        pairs = tokens, _ = (chosen == expert).nonzero(as_tuple=True)
        given = x[tokens], plan.gates[pairs], plan.blocks[pairs] * GROUP, plan.prices[pairs]
        own = run_selectively(layer, expert, *given).depths.flatten(1)
        depths = own.new_zeros(len(x), own.shape[1]).index_copy(0, tokens, own)
        totals += torch.stack([depths.unflatten(0, (-1, n)).amax(1).sum() for n in TOGETHER])
    return totals


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--every", type=int, default=4, help="take one layer in so many")
    args = parser.parse_args()

    checkpoint = Checkpoint(args.model)
    experts = open_experts(checkpoint, Settings())
    split, counts = split_layers(experts, experts.rules), []

    def run(index, x, chosen, gates, flags):
        if index % args.every == args.every // 2:
            decoded = (values[PROMPT_TOKENS:] for values in (x, chosen, gates))
            counts.append(planes_read(experts.pack.layers[index], experts.rules[index], *decoded))
        return split(index, x, chosen, gates, flags)

    ids = load_tokenizer(checkpoint)(args.text.read_text()[:20_000]).input_ids
    with experts.pool, torch.inference_mode():
        model = load_skeleton(checkpoint, run, torch.float32)[0].base_model
        model(torch.tensor([ids[: PROMPT_TOKENS + DECODED_TOKENS]]))
    totals = sum(counts)
    for tokens, total in zip(TOGETHER, totals, strict=True):
        print(f"{tokens} together read {tokens * total / totals[0]:.2f} times one token's bytes")


if __name__ == "__main__":
    main()
