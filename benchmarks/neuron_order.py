"""What the order of the neurons is worth, with nothing quantised.

    python benchmarks/neuron_order.py MODEL --calibration FILE --text FILE

All variants go up the model together, so only one layer's experts are in memory.
"""

import argparse
from functools import partial
from pathlib import Path

import torch

from vllm_hybrid_moe.calibrate.evaluation import divergence
from vllm_hybrid_moe.calibrate.model import StagedModel
from vllm_hybrid_moe.calibrate.source import neurons, unquantised
from vllm_hybrid_moe.calibrate.statistics import Routed, arrange
from vllm_hybrid_moe.calibrate.text import read_windows
from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.layout import TokenFlag

CPU = torch.device("cpu")
ORDERS = ("checkpoint", "random", "activation", "activation x down norm", "prepare")
# The width of a token's stronger half of experts, and of its weaker half.
VARIANTS = [
    ("checkpoint", 1, 1),
    ("prepare", 1, 1),
    *((order, 1, 0.5) for order in ORDERS),
    ("prepare", 0.75, 0.75),
]


def order_layer(source, ordered, layer, x, chosen, gates, _flags):
    """Runs the calibration text through a layer, and leaves its experts in every order."""
    y, sample = torch.zeros_like(x), x[1 :: len(x) // 256 | 1]
    activation_spec = source.family.activation_spec
    for index in range(source.family.experts):
        expert = source.expert(layer, index)
        tokens, slots = (chosen == index).nonzero(as_tuple=True)
        routed = Routed(x[tokens], gates[tokens, slots], x[:0])
        y.index_add_(0, tokens, expert.run(routed.x, routed.gates, activation_spec))
        size = neurons(expert, routed.x, activation_spec).abs().sum(0)
        scores = torch.zeros_like(size), torch.rand_like(size), size, size * expert.down.norm(dim=0)
        for name, score in zip(ORDERS, scores, strict=False):
            ordered[name, index] = expert.reordered(score.argsort(descending=True, stable=True))
        ordered["prepare", index] = arrange(expert, routed, sample, activation_spec).expert
    return y


def run_narrowed(source, ordered, variant, _layer, x, chosen, gates, flags):
    name, strong, weak = variant
    is_weak = gates.argsort(descending=True, stable=True).argsort() >= gates.shape[1] / 2
    shares = torch.where(is_weak, weak, strong).masked_fill(flags[:, None] == TokenFlag.FIRST, 1)
    y, widths = torch.zeros_like(x), shares * source.family.intermediate
    for index in chosen.unique().tolist():
        pairs = (chosen == index).nonzero(as_tuple=True)
        expert, tokens = ordered[name, index], pairs[0]
        output = expert.run(x[tokens], gates[pairs], source.family.activation_spec, widths[pairs])
        y.index_add_(0, tokens, output)
    return y


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--calibration-windows", type=int, default=8, choices=range(1, 9))
    parser.add_argument("--windows", type=int, default=4)
    args = parser.parse_args()

    torch.manual_seed(0)
    source, ordered = Checkpoint(args.model), {}
    model = StagedModel(source, unquantised(source), CPU)
    windows = read_windows(args.calibration, model.tokenizer, 512, args.calibration_windows)
    calibration = model.embed(windows)
    start = model.embed(read_windows(args.text, model.tokenizer, 512, args.windows))
    streams = dict.fromkeys(VARIANTS, start)
    for index in range(len(model.layers)):
        layer = range(index, index + 1)
        with model.using(partial(order_layer, source, ordered)):
            calibration = model.advance(calibration, layer)
        for variant, stream in streams.items():
            with model.using(partial(run_narrowed, source, ordered, variant)):
                streams[variant] = model.advance(stream, layer)

    kls, differences = [], []
    for parts in zip(*map(model.log_probabilities, streams.values()), strict=True):
        kls.append(torch.stack([divergence(parts[0], part) for part in parts[1:]]))
        differences.append(torch.stack([(part - parts[0]).abs().max() for part in parts[1:]]))
    print("| Order | Stronger half | Weaker half | KL | Largest change of a log-probability |")
    figures = torch.cat(kls, -1).mean((1, 2)), torch.stack(differences).amax(0)
    for (name, strong, weak), kl, difference in zip(VARIANTS[1:], *figures, strict=True):
        print(f"| {name} | {strong:.0%} | {weak:.0%} | {kl:.3g} | {difference:.2g} |")


if __name__ == "__main__":
    main()
