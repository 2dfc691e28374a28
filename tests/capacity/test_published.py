"""`plan` beside `vllm serve`, for every published configuration."""

import os
from pathlib import Path

import pytest

from support.pretended_gpu import reports
from vllm_hybrid_moe.plugin.description import describe

CONFIGS = os.environ.get("HYBRID_MOE_CONFIGS")
# Each gets the models that the one before refuses.
MACHINES = [
    {"gpu_memory": 24, "gpu_capability": "8.9", "ram": 192},
    {"gpu_memory": 180, "gpu_capability": "10.0", "ram": 1024},
]


def planned(plan, folder, machine):
    try:
        return plan(folder, **machine)
    except SystemExit as refusal:
        return {"error": str(refusal)}


@pytest.mark.slow
@pytest.mark.skipif(not CONFIGS, reason="set HYBRID_MOE_CONFIGS to a folder of configurations")
def test_plan_and_serve_agree_and_nine_in_ten_are_served(plan, tmp_path):
    left = [str(file.parent) for file in sorted(Path(CONFIGS).glob("*/config.json"))]
    total, faults = len(left), []
    for machine in MACHINES:
        starts = reports({name: {"model": name, **machine} for name in left}, tmp_path, "verdict")
        plans = {name: planned(plan, name, machine) for name in left}
        left = [name for name in left if "error" in plans[name]]
        for name, start in starts.items():
            if ("error" in start) != (name in left):
                faults.append((name, machine, plans[name].get("error"), start.get("error")))
            elif name not in left:
                capability = tuple(map(int, machine["gpu_capability"].split(".")))
                dense = describe(name, [capability]).dense.stored_bytes
                print(Path(name).name, plans[name]["recipe"], dense, start["dense"])
                if dense != pytest.approx(start["dense"], rel=0.03):
                    faults.append((name, dense, start["dense"]))
    print(*(plans[name]["error"] for name in left), sep="\n")
    assert not faults, "\n".join(map(str, faults))
    assert len(left) <= total / 10
