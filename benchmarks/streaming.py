"""Streaming experts from disk, beside the same engine with its mechanisms switched off.

`decode` serves a model through vLLM with no GPU. `order` runs a Mixtral-shaped layer from a cold
cache, over the real disk and over a slower link that is simulated by holding reads back.
"""

import argparse
import os
import tempfile
import time
from itertools import count
from pathlib import Path

import numpy as np
import torch

from vllm_hybrid_moe.bench.report import table
from vllm_hybrid_moe.bench.synthetic import MODELS, synthetic_layer
from vllm_hybrid_moe.machine import cpu_name, usable_cores
from vllm_hybrid_moe.native.disk import DiskCounts, Policy
from vllm_hybrid_moe.native.team import shared_team
from vllm_hybrid_moe.native.unit import WHOLE, Unit
from vllm_hybrid_moe.native.weights import stream_weights
from vllm_hybrid_moe.pack.container import Origin
from vllm_hybrid_moe.pack.reader import Pack
from vllm_hybrid_moe.pack.scan import scan
from vllm_hybrid_moe.pack.writer import write_pack
from vllm_hybrid_moe.pool.local import LocalPool
from vllm_hybrid_moe.routing.plan import Plan

BASELINE = "whole experts, LRU"
# Each row adds one mechanism to those above it.
LADDER = {
    name: Policy(*(mechanism < rung for mechanism in range(5)))
    for rung, name in enumerate(
        (BASELINE, "+ planes", "+ prefix", "+ frequency", "+ overlap", "+ widest first")
    )
}
ORDERS = {
    "sequential": Policy(overlap=False, widest_first=False),
    "fifo": Policy(widest_first=False),
    "widest first": Policy(),
}
PROMPT_TOKENS, UNTIMED_TOKENS = 64, 8
# Every round names another layer with the same bytes, so none finds anything cached.
ALIASES = 256


def measured(pool, work):
    """The seconds that `work` takes, and what it adds to the counts."""
    before, start = np.array(DiskCounts.of(pool.channel.counters)), time.perf_counter()
    work()
    seconds = time.perf_counter() - start
    return seconds, DiskCounts(*(DiskCounts.of(pool.channel.counters) - before).tolist())


def shares(seconds, counts):
    return {
        "overlap %": 100 * counts.overlap_ns / min(counts.compute_ns, counts.read_ns),
        "scheduling %": 100 * counts.schedule_ns / 1e9 / seconds,
    }


def start_engine(model):
    """In this process, so that its unit can be given another policy."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM

    settings = {"hybrid_moe": {"recipe": "3+2", "host_budget": "10%", "pool": "local"}}
    options = {"max_model_len": 1024, "enable_prefix_caching": False}
    llm = LLM(model, moe_backend="hybrid", additional_config=settings, **options)
    return llm, llm.apply_model(lambda model: model.hybrid_moe.experts)[0]


def replace_unit(pool, disk):
    tables = {index: layer.table() for index, layer in pool.layers.items()}
    weights, team = stream_weights(disk, tables, WHOLE), shared_team(pool.threads)
    pool.unit = Unit(pool.channel, 0, tables, weights, team, WHOLE, pool.instruction_set)
    pool.channel.inline_unit = pool.unit.handle


def decode(llm, experts, prompt, tokens, share, policy):
    """From an empty cache. It samples, since greedy text repeats itself and flatters a cache."""
    from vllm import SamplingParams

    replace_unit(
        experts.pool,
        experts.disk._replace(budget=round(share * experts.pack.nbytes), policy=policy),
    )
    engine, outputs = llm.llm_engine, []
    sampling = SamplingParams(seed=0, max_tokens=UNTIMED_TOKENS + tokens, ignore_eos=True)
    engine.add_request(str(time.time()), {"prompt_token_ids": prompt}, sampling)

    def generate_until(length):
        while not outputs or len(outputs[-1].outputs[0].token_ids) < length:
            outputs.extend(engine.step())

    generate_until(UNTIMED_TOKENS)
    seconds, counts = measured(experts.pool, lambda: generate_until(UNTIMED_TOKENS + tokens))
    return outputs[-1].outputs[0].text, {
        "tokens/s": tokens / seconds,
        "MB a token": counts.streamed_bytes / tokens / 1e6,
        "hit %": 100 * counts.hit_bytes / (counts.hit_bytes + counts.streamed_bytes),
        "disk GB/s": counts.streamed_bytes / counts.read_ns,
        **shares(seconds, counts),
    }


def decode_rows(llm, experts, text, tokens):
    prompt = llm.get_tokenizer().encode(text[:10_000])[:PROMPT_TOKENS]
    ends = {BASELINE: LADDER[BASELINE], "all": Policy()}
    texts = set()
    for share, policies in ((0.1, LADDER), (0.3, ends), (0.5, ends)):
        for name, policy in policies.items():
            answer, figures = decode(llm, experts, prompt, tokens, share, policy)
            texts.add(answer)
            if name == BASELINE:
                slowest = figures["tokens/s"]
            speed = {"speed": figures["tokens/s"] / slowest}
            yield {"budget": f"{share:.0%}", "policy": name, **speed, **figures}
    if len(texts) > 1:
        raise SystemExit(f"The policies gave different answers: {texts}")


def tiered_plan(shape, tokens, seed):
    """A token's stronger expert is critical and whole, the other a base at half width.

    Experts are chosen with unequal chances, as real routers choose them.
    """
    random = np.random.default_rng(seed)
    chances = random.dirichlet(np.full(shape.experts, 2.0))
    experts = np.array([random.choice(shape.experts, 2, False, chances) for _ in range(tokens)])
    fields = [0.7, 0.3], [True, False], [shape.blocks, shape.blocks // 2]
    return Plan.unpriced(
        torch.from_numpy(experts), *(torch.tensor([field] * tokens) for field in fields)
    )


def order_rows(pack, batches, link):
    """`batches` maps a number of tokens to how many plans of it are run."""
    layer, turns = pack.layers[0], count()
    disk = scan(pack, [0], pack.nbytes // 2)
    disk = disk._replace(pieces=dict.fromkeys(range(ALIASES), disk.pieces[0]))
    layers = dict.fromkeys(range(ALIASES), layer)
    for label, speed in (("disk", 0), (f"simulated {link / 1e6:.0f} MB/s", link)):
        options = {"by_frequency": False, "bytes_a_second": speed}
        pools = {
            name: LocalPool(
                layers, 2, usable_cores(), disk=disk._replace(policy=policy._replace(**options))
            )
            for name, policy in ORDERS.items()
        }

        def run(pool, tokens, seed):
            x, plan = torch.ones(tokens, layer.shape.hidden), tiered_plan(layer.shape, tokens, seed)
            seconds, counts = measured(pool, lambda: pool.run(next(turns) % ALIASES, x, plan))
            return seconds, *counts

        for pool in pools.values():
            run(pool, 16, 0)  # so that the cache's pages exist
        for tokens, plans in batches.items():
            runs = {name: [] for name in pools}
            for seed in range(plans):
                # In turns, since a virtual disk is quicker for whoever reads the same bytes next.
                for name in np.roll(list(pools), seed).tolist():
                    runs[name].append(run(pools[name], tokens, seed))
            for name in pools:
                seconds, *counts = np.mean(runs[name], 0).tolist()
                counts = DiskCounts(*counts)
                times = {
                    "ms": seconds * 1e3,
                    "reading": counts.read_ns / 1e6,
                    "computing": counts.compute_ns / 1e6,
                }
                yield {
                    "link": label,
                    "tokens": tokens,
                    "order": name,
                    **times,
                    **shares(seconds, counts),
                }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    command = commands.add_parser("decode")
    command.add_argument("model")
    command.add_argument("text", type=Path, help="its start is the prompt")
    command.add_argument("--tokens", type=int, default=64)
    command = commands.add_parser("order")
    command.add_argument("folder", help="on the disk to measure; 0.8 GB are written there")
    command.add_argument("--link", type=float, default=500, help="MB/s")
    args = parser.parse_args()
    if args.command == "decode":
        rows = list(decode_rows(*start_engine(args.model), args.text.read_text(), args.tokens))
    else:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            layers = {0: synthetic_layer(MODELS["mixtral"])}
            write_pack(path := Path(folder, "pack.gguf"), Origin("", "", ""), layers)
            rows = list(order_rows(Pack(path), {1: 16, 128: 4}, args.link * 1e6))
    print(cpu_name(), table(rows), sep="\n")
