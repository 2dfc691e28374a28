"""Everything that needs a GPU, in one command: build, self-test, layer benchmark and `gpu` tests.

It runs from a checkout, and installs nothing. docs/gpu.md lists what it needs.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SECONDS = 465
# Of the time that is left. A stage that hangs must leave some for the rest.
STAGE_SHARE = 0.4
BUILD = {
    "configure": ("cmake", "-Bbuild/in-place", "-GNinja", f"-DPython_EXECUTABLE={sys.executable}"),
    "build": ("cmake", "--build", "build/in-place"),
}
SELF_TEST = """
import json
from vllm_hybrid_moe.bench.device import find_device, self_test
print(json.dumps(figures := self_test(find_device(), threads=2)))
raise SystemExit(not figures["passed"])
"""
LAYERS = {
    "layer": ("--shape", "deepseek-v3"),
    "small_layer": ("--shape", "qwen3-30b", "--experts", "128"),
    "mxfp4_layer": ("--shape", "gpt-oss", "--experts", "32", "--format", "mxfp4-rows"),
}
# Side by side, since most of their time goes to compiling.
PYTEST = (
    *("-m", "pytest", "tests/gpu_kernels", "tests/device", "-m", "gpu and not slow"),
    *("-p", "xdist", "-n", "logical", "--dist", "worksteal", "-p", "no:cacheprovider"),
    *("-q", "--tb=short", "--durations=5"),
)
# For an interrupted stage to report what it has.
GRACE_SECONDS = 15
KEPT_CHARACTERS = 100_000


class Runner:
    def __init__(self, folder):
        # The checkout itself stays off the path, where its triton_kernels would hide torch's.
        Path(folder, "vllm_hybrid_moe").symlink_to(ROOT / "vllm_hybrid_moe")
        paths = folder, os.environ.get("PYTHONPATH")
        self.environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
        # For cmake and ninja from pip, in an environment that is not activated.
        self.environment["PATH"] += os.pathsep + str(Path(sys.executable).parent)
        self.environment.pop("TRITON_INTERPRET", None)
        self.environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        self.deadline = time.monotonic() + SECONDS

    def python(self, *arguments, **options):
        return self.run(sys.executable, "-P", *arguments, **options)

    def run(self, *command, share=STAGE_SHARE, **variables):
        start = time.monotonic()
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=self.environment | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        try:
            output, errors = process.communicate(timeout=max(0, self.deadline - start) * share)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=GRACE_SECONDS)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            output, errors = process.communicate()
            errors += "\nStopped: out of time."
        result = {"ok": process.returncode == 0, "seconds": round(time.monotonic() - start)}
        try:
            result["figures"] = json.loads(output)
        except ValueError:
            result["output"] = output[-KEPT_CHARACTERS:]
        return result if result["ok"] else result | {"errors": errors[-KEPT_CHARACTERS:]}


def stages(runner, benchmark_arguments):
    for name, command in BUILD.items():
        yield name, (result := runner.run(*command))
        if not result["ok"]:
            return
    yield "self_test", runner.python("-c", SELF_TEST)
    yield "self_test_host_function", runner.python("-c", SELF_TEST, HYBRID_MOE_HANDOFF="function")
    for name, shape in LAYERS.items():
        yield name, runner.python("benchmarks/device_layer.py", *shape, *benchmark_arguments)
    yield "tests", runner.python(*PYTEST, share=1, OMP_NUM_THREADS="1")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to device_layer.py."
    )
    parser.add_argument("--output", type=Path, default=Path("gpu-report.json"))
    args, others = parser.parse_known_args()
    report = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, result in stages(Runner(folder), others):
            report[name] = result
            args.output.write_text(json.dumps(report, indent=2))
            print(
                f"{'ok    ' if result['ok'] else 'FAILED'} {result['seconds']:4} s  {name}",
                flush=True,
            )
    if report.get("self_test", {}).get("figures", {}).get("device") == "host":
        sys.exit("torch found no GPU: the CPU emulated one, and the `gpu` tests were skipped.")
    sys.exit(not all(result["ok"] for result in report.values()))
