"""A prompt and its decoding through several layers, for each placement of their experts.

Prints JSON, an object a line, and fails if a placement's answers are not those of the pool alone.
With no GPU the CPU emulates the device, which checks the script and the bytes, but no speed.
"""

import argparse
import gc
import json
import math
import mmap
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median

import torch

from vllm_hybrid_moe.bench.device import elapsed, find_device, link_speed, split_workspace
from vllm_hybrid_moe.bench.synthetic import LAYER_MAKERS, SHAPE_HELP, model_named
from vllm_hybrid_moe.config import Settings
from vllm_hybrid_moe.layout import TokenFlag
from vllm_hybrid_moe.machine import cpu_name, usable_cores
from vllm_hybrid_moe.moe.cpu_layer import CpuMoELayer
from vllm_hybrid_moe.moe.gpu.emulated import EmulatedDevice
from vllm_hybrid_moe.moe.gpu.layer import HybridMoELayer
from vllm_hybrid_moe.moe.gpu.workspace import DeviceSpec
from vllm_hybrid_moe.moe.rules import fixed_rule
from vllm_hybrid_moe.native.memory import map_file
from vllm_hybrid_moe.pack.container import ALIGNMENT
from vllm_hybrid_moe.pool.local import LocalPool
from vllm_hybrid_moe.routing.counts import Counts
from vllm_hybrid_moe.routing.router import Router
from vllm_hybrid_moe.routing.usage import block_costs

PERCENTS = (0, 10, 25, 100)
# The spread of the experts' popularity, beside a token's own of 1.
SKEW = 0.5
# After so many decode steps, popularity owes nothing to the prompt's.
DRIFT_STEPS = 256
PROMPTS = 3
# Rounding tips some rows, which costs the worst of many tokens 5 %. A wrong pair costs over 10 %.
TOLERANCE = 0.1


def mapped_layers(path, make, count):
    """Planes laid out and mapped as a pack's are. Its header would need the gguf package."""
    layers, spans = [], []
    with path.open("wb") as file:
        for layer in map(make, range(count)):
            layers.append(replace(layer, planes=()))
            spans.append([])
            for plane in layer.planes:
                start = file.seek(-file.tell() % ALIGNMENT, 1)
                spans[-1].append(slice(start, start + file.write(plane.numpy())))
    data = map_file(path)
    data[:: mmap.PAGESIZE].sum()  # so that no timed step takes a page fault
    with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors
        planes = [tuple(torch.from_numpy(data[span]) for span in own) for own in spans]
    return {n: replace(layer, planes=planes[n]) for n, layer in enumerate(layers)}


def request(model, layers, tokens, steps):
    """The prompt's x and logits [layer, token, expert], and the same for each decode step."""
    torch.manual_seed(0)
    angles = (torch.arange(-tokens, steps).clamp(min=0) * math.pi / 2 / DRIFT_STEPS)[:, None]
    first, later = torch.randn(2, layers, 1, model.experts) * SKEW
    popularity = first * angles.cos() + later * angles.sin()
    # No two are close, since sound routers may settle a near tie differently.
    coarse = ((popularity + torch.randn_like(popularity)) * 16).round()
    logits = (coarse + torch.arange(model.experts) / model.experts) / 16
    x = torch.randn(tokens + steps, model.hidden, dtype=torch.bfloat16)
    return (x[:tokens], logits[:, :tokens]), (
        x[tokens:, None],
        logits[:, tokens:, None].movedim(1, 0),
    )


class Step:
    """Every layer in turn, on inputs that never move. With no attention, each gets the same x."""

    def __init__(self, device, layers, inputs, flag):
        self.layers, self.outputs, self.decoding_end = layers, [], int(bool(flag))
        self.inputs = [given.contiguous().clone().to(device.place) for given in inputs]
        self.flags = torch.full((len(inputs[0]),), flag, dtype=torch.uint8, device=device.place)

    def __call__(self):
        x, logits = self.inputs
        for layer in self.layers:
            layer.decoding_end = self.decoding_end
        self.outputs = [layer(x, logits[layer.index], self.flags) for layer in self.layers]


class Placement:
    """Some layers, and the pools and workspaces behind them. Both phases also return their y."""

    def __init__(self, device, layers, pools, works, prompt, decoding):
        self.device, self.layers, self.pools, self.works = device, layers, pools, works
        self.decoding = [given.contiguous().to(device.place) for given in decoding]
        self.prompt = Step(device, layers, prompt, 0)
        self.token = Step(device, layers, [given[0] for given in decoding], TokenFlag.DECODE.value)
        self.token()  # which compiles
        self.replay = device.capture(self.token)

    def run(self, step):
        """The seconds of the CPU's work before it, and its own."""
        start = time.perf_counter()
        for work in self.works:
            work.before_step()
        taken = time.perf_counter() - start, elapsed(self.device, step)
        for work in self.works:
            work.check()
        return taken

    def sent_bytes(self):
        return sum(work.streamer.sent_bytes for work in self.works if work.streamer)

    def pool_bytes(self):
        """As the server's `pool_read_bytes_total`. Only with the device idle."""
        size = -sum(pool.channel.unread_bytes() for pool in self.pools)
        size -= sum(work.scratch.totals.tolist()[0] for work in self.works)
        for layer in self.layers:
            counts = Counts.of(layer.counts)
            (shape,) = (p.layers[layer.index].shape for p in self.pools if layer.index in p.layers)
            base, residual = block_costs(shape)
            size += int(counts.blocks @ base + counts.critical_blocks @ residual)
        return size

    def prefill(self):
        self.run(self.prompt)  # which compiles, and fills the cache
        before = self.sent_bytes()
        taken = fmean(self.run(self.prompt)[1] for _ in range(PROMPTS))
        figures = {"us": taken * 1e6, "sent_bytes": (self.sent_bytes() - before) / PROMPTS}
        return figures, torch.stack(self.prompt.outputs)

    def decode(self):
        before, times, outputs = self.pool_bytes(), [], []
        copies = sum(work.cache.copies for work in self.works)
        for inputs in zip(*self.decoding, strict=True):
            for buffer, given in zip(self.token.inputs, inputs, strict=True):
                buffer.copy_(given)
            times.append(self.run(self.replay))
            outputs.append(torch.stack(self.token.outputs))
        chores, steps = zip(*times, strict=True)
        return {
            "us": fmean(steps) * 1e6,
            "median_us": median(steps) * 1e6,
            "before_step_us": fmean(chores) * 1e6,
            "pool_bytes": (self.pool_bytes() - before) / len(steps),
            "cache_copies": sum(work.cache.copies for work in self.works) - copies,
        }, torch.cat(outputs, 1)


def errors(y, expected):
    """Of the tokens in all layers. One whose output happens to be small is judged by the mean."""
    sizes = (expected := expected.to(y.device).float()).norm(dim=-1)
    misses = (y.float() - expected).norm(dim=-1) / sizes.clamp_min(sizes.mean())
    misses = misses.nan_to_num(math.inf, math.inf)
    return {"mean_error": misses.mean().item(), "worst_error": misses.max().item()}


def placements(layers):
    """Each is groups of layers, with the share of each group that the device holds."""
    everything = range(layers)
    yield from ((f"cache_{percent}", {everything: percent / 100}) for percent in PERCENTS)
    for count in sorted({math.ceil(layers * percent / 100) for percent in PERCENTS} - {0, layers}):
        # In a workspace of their own, whole layers make no hand-off.
        yield f"static_{count}_of_{layers}", {everything[:count]: 1, everything[count:]: 0}


def measure(model, packed, tokens, steps, threads):
    device, router, size = find_device(), Router(model.top_k), packed[0].shape.nbytes
    device_spec, link = DeviceSpec(device, tokens, torch.bfloat16), link_speed(device, size)
    rule = fixed_rule(model.top_k, Settings(), packed[0].shape)
    inputs = request(model, len(packed), tokens, steps)
    yield {"device": device.name, "layer_bytes": size, "link_gb_s": link / 1e9}
    with LocalPool(packed, model.top_k, threads) as pool:
        layers = [CpuMoELayer(pool, index, rule, router) for index in packed]
        alone = Placement(EmulatedDevice(), layers, [pool], [], *inputs)
        expected = {"prefill": alone.prefill(), "decode": alone.decode()}
    yield {"all_cpu": {phase: figures for phase, (figures, _) in expected.items()}}

    def compare(groups, stack):
        works = []
        for indices, share in groups.items():
            own = {index: packed[index] for index in indices}
            opening = split_workspace(device_spec, own, model.top_k, rule, share, threads)
            works.append(stack.enter_context(opening))
        layers = [HybridMoELayer(work, index, router) for work in works for index in work.layouts]
        placement = Placement(device, layers, [work.pool for work in works], works, *inputs)
        found, last = {}, works[-1]
        for phase, (on_cpu, answers) in expected.items():
            figures, y = getattr(placement, phase)()
            figures["over_all_cpu"] = on_cpu["us"] / figures["us"]
            found[phase] = figures | errors(y, answers)
        prefill, decode = found.values()
        decode["pool_share"] = decode["pool_bytes"] / expected["decode"][0]["pool_bytes"]
        if last.streamer:
            prefill["of_link"] = prefill["sent_bytes"] / prefill["us"] * 1e6 / link
            found |= {"registered": last.link.is_direct, "costs": last.costs._asdict()}
        return found | {
            "held_share": sum(work.cache.nbytes for work in works) / size / len(packed),
            "summary": [work.summary() for work in works],
        }

    wrong = []
    for name, groups in placements(len(packed)):
        with ExitStack() as stack:
            yield {name: (found := compare(groups, stack))}
        if max(found[phase]["worst_error"] for phase in expected) > TOLERANCE:
            wrong.append(name)
        gc.collect()  # which gives the device its memory back
    if wrong:
        sys.exit(f"These differ from the pool alone by over {TOLERANCE:.0%}: {', '.join(wrong)}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=model_named, default="qwen3-30b", help=SHAPE_HELP)
    parser.add_argument("--format", choices=LAYER_MAKERS, default="trellis")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=4096, help="in the prompt")
    parser.add_argument("--steps", type=int, default=DRIFT_STEPS, help="of decoding")
    parser.add_argument("--threads", type=int, default=max(1, usable_cores() - 1))
    args = parser.parse_args()
    torch.set_num_threads(1)  # Its others would spin on the pool's cores.
    model, make = args.shape, LAYER_MAKERS[args.format]
    with tempfile.TemporaryDirectory() as folder:
        # Whether a mapping can be registered may depend on it.
        kind = subprocess.check_output(["stat", "-fc", "%T", folder], text=True).strip()
        machine = {"cpu": cpu_name(), "file_system": kind}
        print(json.dumps(vars(args) | {"shape": model._asdict()} | machine), flush=True)
        packed = mapped_layers(Path(folder, "pack"), lambda n: make(model, seed=n), args.layers)
        for figures in measure(model, packed, args.tokens, args.steps, args.threads):
            print(json.dumps(figures), flush=True)
