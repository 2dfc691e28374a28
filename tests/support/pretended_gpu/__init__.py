"""Starts vLLM's CUDA engine, as far as a sized KV cache, for GPUs that are not there.

vLLM's configuration, executor, worker, loaders, choice of kernels and sizing are the real ones.
Device tensors are meta tensors, which `card` counts. No model is run: `worker` models its memory.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from support.servers import user_environment


def reports(cases, folder, module="engine"):
    """`cases` has EngineArgs by name, each with an optional `card` (see Card) and `environment`.

    Each report has the `log`, whether the engine `converted`, and an `error` or its `workers`.
    """
    command = [sys.executable, "-Pm", f"{__name__}.{module}", json.dumps(cases), folder]
    path = os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])
    done = subprocess.run(
        command, env=user_environment(PYTHONPATH=path), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return {
        name: json.loads((folder / f"{number}.json").read_text())
        | {"log": (folder / f"{number}.log").read_text()}
        for number, name in enumerate(cases)
    }


def started(report):
    """Its workers."""
    assert "error" not in report, report["log"] + report["error"]
    return report["workers"]
