"""A profile with every key of format 1. As a program: fuzz the reader with damaged copies."""

import copy
import json
import random
import resource
import sys
from pathlib import Path

import psutil
import torch

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.moe.rules import with_tiers
from vllm_hybrid_moe.pack.layer import LayerShape
from vllm_hybrid_moe.routing.plan import make_plan
from vllm_hybrid_moe.routing.profile import Profile
from vllm_hybrid_moe.routing.profile_reader import MAX_BYTES, MAX_VALUES

# Frozen: every later release must read this as it is.
FORMAT_1 = {
    "format": 1,
    "pack": "abc",
    "theta": 0.25,
    "alpha": 2,
    "beta": {"1": 0.5, "3": 2},
    "omega": 0.5,
    "block_factors": {"1": [0, 1], "3": [0, 0.5]},
    "precision_weights": {"1": [1, 1, 1], "3": [1, 2, 0.5]},
    "width_weights": {"1": [1, 1, 1], "3": [3, 1, 1]},
    "frequencies": {"1": [0.5, 0.25, 0.25], "3": [0, 0.5, 0.5]},
    "drift_limit": 0.125,
    "tiers": {"1": ["HHW", "HHc", "wCH"], "3": ["HWW", "WHH", "WHH"]},
    "note": "Für Prosa",
}
SHAPES = dict.fromkeys((1, 3), LayerShape.uniform(3, 128, 256, (2, 2)))

SPARE_BYTES, CPU_SECONDS = 2**29, 30
_NUMBERS = 0, -1, 0.5, 1e9, 1e39, 1e-320, 10**400, float("nan"), float("-inf"), "1e9", "nan", "٣"
_OTHERS = None, True, "", "HWC", "H\0H", "\ud800", [], {}, [[]], {"1": {}}, [1e9] * 3, ["ccc"] * 3


def _places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


def _damaged(chance):
    values = copy.deepcopy(FORMAT_1)
    for _ in range(chance.randrange(4)):
        holder, key = chance.choice(list(_places(values)))
        old = holder.pop(key)
        odd = copy.deepcopy(chance.choice(_NUMBERS + _OTHERS))
        if isinstance(holder, list):
            holder[key:key] = chance.choice([[], [odd], [odd], [old, copy.deepcopy(old)]])
        else:
            holder |= chance.choice([{}, {key: odd}, {key: odd}, {str(odd): old}])
    data = bytearray(json.dumps(values).encode(chance.choice(["utf-8", "utf-8-sig", "utf-16"])))
    for _ in range(chance.choice([0, 0, 1, 3])):
        start = chance.randrange(len(data) + 1)
        data[start : start + chance.choice([0, 1, 1, 900])] = chance.randbytes(chance.randrange(2))
    return data


def _largest():
    """Each is just within the reader's limits."""
    yield b"[" + b"{}," * (MAX_VALUES // 2 - 2) + b"0]"
    yield b'{"format": 1, "theta": ' + b"9" * (MAX_BYTES - 99) + b"}"
    yield json.dumps(FORMAT_1 | {"beta": dict.fromkeys(range(MAX_VALUES - 99), 1)}).encode()
    yield json.dumps(FORMAT_1 | {"tiers": {"1": ["W" * 8000] * 8000, "3": ["H"]}}).encode()


def _works(path, data):
    path.write_bytes(data)
    try:
        profile = Profile.load(path)
    except HybridMoEError as error:
        assert str(path) in str(error) and len(str(error).encode()) < 600, bytes(data[:999])
        return False
    if profile.misfit("abc", SHAPES):
        return False
    rules, flags = profile.rules(), torch.zeros(1, dtype=torch.uint8)
    for rule in (*rules.values(), *(with_tiers(rules, profile) if profile.tiers else {}).values()):
        rule.require_fit(3, 2)
        plan = make_plan(torch.tensor([[2, 1]]), torch.tensor([[0.7, 0.3]]), flags, rule, 2)
        assert plan.blocks.min() >= 0 and plan.blocks.max() <= 2
    return True


def main(path, cases):
    process = psutil.Process()
    memory, seconds = process.memory_info().vms + SPARE_BYTES, int(sum(process.cpu_times()[:2]))
    resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    resource.setrlimit(resource.RLIMIT_CPU, (seconds + CPU_SECONDS,) * 2)
    assert not any(_works(path, data) for data in _largest())
    worked = sum(_works(path, _damaged(random.Random(seed))) for seed in range(cases))
    print(worked, cases - worked)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
