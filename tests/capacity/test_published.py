"""`plan` beside `vllm serve`, for every published configuration. With -s it lists those refused."""

import os
import shlex
from pathlib import Path

import pytest

from support.families import build
from support.pretended_gpu import reports
from vllm_hybrid_moe.cli import plan as command
from vllm_hybrid_moe.plugin.description import describe

CONFIGS = os.environ.get("HYBRID_MOE_CONFIGS")
# Each gets the models that the one before refuses.
MACHINES = [
    {"gpu_memory": 24, "gpu_capability": "8.9", "ram": 128},
    {"gpu_memory": 180, "gpu_capability": "10.0", "ram": 1024},
]


@pytest.fixture
def planned(plan, monkeypatch):
    """With the flags that it prints, and the dense bytes that it goes by."""
    models = []

    def noting(*args, **kwargs):
        models.append(describe(*args, **kwargs))
        return models[-1]

    def run(folder, machine):
        try:
            figures = plan(folder, **machine)
        except SystemExit as refusal:
            return {"error": str(refusal), "words": ["--moe-backend", "hybrid"]}
        words = shlex.split(figures["command"])[3:]
        return figures | {"words": words, "dense": models[-1].dense}

    monkeypatch.setattr(command, "describe", noting)
    return run


def faults_of(plan, start):
    if ("error" in plan) != ("error" in start):
        yield plan.get("error") or start["error"]
    elif "error" not in plan:
        if (dense := plan["dense"].stored_bytes) != pytest.approx(start["parameters"], rel=0.03):
            yield f"{dense:,} dense bytes for {start['parameters']:,}"
        tables = 0 if start["tables_on_disk"] else plan["dense"].tables_in_ram.nbytes
        if plan["ram"]["dense"] != tables:
            yield "the tables lie elsewhere"
        if plan["max_model_len"] != start["context"]:
            yield f"a context of {plan['max_model_len']} for {start['context']}"


@pytest.mark.slow
def test_both_refuse_experts_that_vllm_would_not_clamp(planned, tmp_path):
    build("minimax_m3_vl_text").save_pretrained(folder := tmp_path / "model")
    plan = planned(folder, MACHINES[0])
    case = {"model": str(folder), "words": plan["words"], **MACHINES[0]}
    start = reports({"text only": case}, tmp_path, "verdict")["text only"]
    assert "leave out the clamp" in plan["error"] and "leave out the clamp" in start["error"]


@pytest.mark.slow
@pytest.mark.skipif(not CONFIGS, reason="set HYBRID_MOE_CONFIGS to a folder of configurations")
def test_plan_and_serve_agree_and_nine_in_ten_are_served(planned, tmp_path):
    left = [str(file.parent) for file in sorted(Path(CONFIGS).glob("*/config.json"))]
    total, faults = len(left), []
    for machine in MACHINES:
        plans = {name: planned(name, machine) for name in left}
        cases = {name: {"model": name, "words": plans[name]["words"], **machine} for name in left}
        for name, start in reports(cases, tmp_path, "verdict").items():
            faults += [f"{name}, {machine}: {fault}" for fault in faults_of(plans[name], start)]
        left = [name for name in left if "error" in plans[name]]
    print(f"Refused, of {total}:", *(plans[name]["error"] for name in left), sep="\n")
    assert not faults, "\n".join(faults)
    assert len(left) <= total / 10
