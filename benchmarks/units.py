"""Two units of half the threads against one: speed, balance, memory, and what idle ones cost."""

import argparse
import json
import tempfile
import time
from pathlib import Path

from vllm_hybrid_moe.bench.layers import PROFILES, copies_of, on_pool, take_turns
from vllm_hybrid_moe.bench.synthetic import MODELS, synthetic_layer
from vllm_hybrid_moe.machine import cpu_name, usable_cores
from vllm_hybrid_moe.pack.container import Origin
from vllm_hybrid_moe.pack.reader import Pack
from vllm_hybrid_moe.pack.writer import write_pack
from vllm_hybrid_moe.pool.base import FOR_CPU, FOR_GPU
from vllm_hybrid_moe.pool.ray_pool import RayPool

THREADS = max(2, usable_cores())
# An eighth of DeepSeek's experts, so that the temporary pack is small.
SHAPES = {"granite": MODELS["granite"], "deepseek-v3": MODELS["deepseek-v3"]._replace(experts=32)}


def write(folder, model, layers):
    path = Path(folder, "pack.gguf")
    write_pack(path, Origin("", "", ""), {n: synthetic_layer(model, seed=n) for n in range(layers)})
    return Pack(path)


def busy_nanoseconds(pool):
    return [unit.busy_ns for unit in pool.channel.totals()]


def two_against_one(model, turns):
    with tempfile.TemporaryDirectory() as folder:
        pack, figures = write(folder, model, copies_of(model)), {}
        one, two = (RayPool(pack, pack.layers, model.top_k, THREADS, units=n) for n in (1, 2))
        for tokens in (1, 8, 512):
            before = busy_nanoseconds(two)
            pools = {"one": one, "two": two}
            runs = {
                n: on_pool(pool, model, tokens, PROFILES["matched"]) for n, pool in pools.items()
            }
            times = take_turns(runs, turns if tokens < 512 else 3)
            busy = [now - then for now, then in zip(busy_nanoseconds(two), before, strict=True)]
            figures[f"batch of {tokens}"] = {
                "speed": times["one"].seconds / times["two"].seconds,
                "first unit's share of the busy time": busy[0] / sum(busy),
            }
        one.close()
        while one.members[0].is_alive():
            time.sleep(0.1)
        # Each page counts once, divided among the processes that map it.
        maps = [m for unit in two.members for m in unit.process.memory_maps()]
        held = sum(
            m.pss for m in maps if m.path == two.weights_path or "hybrid-moe-weights" in m.path
        )
        figures["copies of the weights"] = held / pack.nbytes
        figures["other private MB a unit"] = sum(m.anonymous for m in maps) / 2e6
        two.close()
        return figures


def idle(seconds):
    model, waitings = SHAPES["granite"], {"with no GPU": FOR_CPU, "with a GPU": FOR_GPU}
    with tempfile.TemporaryDirectory() as folder:
        pack = write(folder, model, 1)
        pools = {
            n: RayPool(pack, [0], model.top_k, THREADS, waiting=w) for n, w in waitings.items()
        }

        def used():
            return {n: sum(pool.members[0].process.cpu_times()[:2]) for n, pool in pools.items()}

        time.sleep(2)
        before = used()
        time.sleep(seconds)
        return {name: 100 * (now - before[name]) / seconds for name, now in used().items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--idle-seconds", type=float, default=30)
    arguments = parser.parse_args()
    figures = {"cpu": cpu_name()}
    if arguments.turns:
        figures |= {name: two_against_one(model, arguments.turns) for name, model in SHAPES.items()}
    if arguments.idle_seconds:
        figures["an idle unit's % of a core"] = idle(arguments.idle_seconds)
    print(json.dumps(figures, indent=1))
