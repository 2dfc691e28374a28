import json

import pytest

from vllm_hybrid_moe.capacity import simulator, trace
from vllm_hybrid_moe.cli import main

DESKTOP = {"gpu-memory": "24GB", "ram": "128GB", "cores": 16, "bandwidth": 80, "numa-nodes": 1}


@pytest.fixture
def plan(capsys, monkeypatch):
    """`hybrid-moe plan --json`, for a desktop unless told otherwise, with a short simulation."""
    monkeypatch.setattr(simulator, "DECODE_STEPS", 2 * simulator.TIMED_EVERY)
    monkeypatch.setattr(trace, "DRAWN_LAYERS", 2)

    def run(model, *words, **machine):
        machine = DESKTOP | {key.replace("_", "-"): value for key, value in machine.items()}
        flags = [f"--{key}={value}" for key, value in machine.items()]
        capsys.readouterr()
        main(["plan", str(model), "--json", *flags, *map(str, words)])
        return json.loads(capsys.readouterr().out)

    return run
