"""What the pool itself costs: the channel, Ray against threads, long batches, many experts."""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np

from vllm_hybrid_moe.bench.layers import PROFILES, copies_of, on_pool, take_turns
from vllm_hybrid_moe.bench.synthetic import MODELS, synthetic_layer
from vllm_hybrid_moe.machine import cpu_name, usable_cores
from vllm_hybrid_moe.pack.container import Origin
from vllm_hybrid_moe.pack.reader import Pack
from vllm_hybrid_moe.pack.writer import write_pack
from vllm_hybrid_moe.pool.local import LocalPool
from vllm_hybrid_moe.pool.ray_pool import RayPool

BITS, THREADS = PROFILES["matched"], usable_cores()


def cold_layers(model):
    return {copy: synthetic_layer(model, seed=copy) for copy in range(copies_of(model))}


def round_trip(pool, rounds=20_000):
    """Of a round with no work in it, back to back, from Python."""
    pool.channel.work[:] = 0
    seconds = np.empty(rounds)
    for index in range(rounds):
        start = time.perf_counter()
        pool.channel.post(0, 1)
        pool.channel.collect(1)
        seconds[index] = time.perf_counter() - start
    return {f"p{point}_us": np.percentile(seconds, point) * 1e6 for point in (50, 99)}


def ray_against_local(model, turns):
    with tempfile.TemporaryDirectory() as folder:
        write_pack(path := Path(folder, "pack.gguf"), Origin("", "", ""), cold_layers(model))
        (pack := Pack(path)).verify()
        with (
            LocalPool(pack.layers, model.top_k, THREADS) as local,
            RayPool(pack, pack.layers, model.top_k, THREADS) as ray,
        ):
            figures = {"round trip": round_trip(ray)}
            for tokens in (1, 8):
                pools = {pool.kind: on_pool(pool, model, tokens, BITS) for pool in (local, ray)}
                times = take_turns(pools, turns)
                ratio = times["local"].seconds / times["ray"].seconds
                figures[f"ray's speed over local's, batch of {tokens}"] = ratio
            return figures


def long_batches(turns):
    model = MODELS["granite"]
    with LocalPool(cold_layers(model), model.top_k, THREADS) as pool:
        times = take_turns({n: on_pool(pool, model, n, BITS) for n in (512, 5120)}, turns)
        return {"us a token": {tokens: times[tokens].seconds / tokens * 1e6 for tokens in times}}


def many_experts(turns):
    models = {count: MODELS["granite"]._replace(experts=count) for count in (32, 320)}
    contenders = {
        count: on_pool(LocalPool(cold_layers(model), model.top_k, THREADS), model, 1, BITS)
        for count, model in models.items()
    }
    return {count: sample.seconds * 1e6 for count, sample in take_turns(contenders, turns).items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=7)
    turns = parser.parse_args().turns
    figures = {
        "cpu": cpu_name(),
        # An eighth of the experts, so that the temporary pack is small.
        "deepseek-v3": ray_against_local(MODELS["deepseek-v3"]._replace(experts=32), turns),
        "mixtral": ray_against_local(MODELS["mixtral"], turns),
        "long batches": long_batches(turns),
        "one token's us, by the number of experts": many_experts(turns),
    }
    print(json.dumps(figures, indent=1))
