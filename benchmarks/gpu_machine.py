"""Everything that needs a GPU, in one command: build, self-test, layer benchmark and `gpu` tests.

It runs from a checkout with torch, Triton, numpy and a C++20 compiler, and installs nothing. The
tests also need pytest, here or in build/pytest (`pip install --target build/pytest pytest`).
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SECONDS = 465
# Of the time that is left. A stage that hangs must leave some for the rest.
STAGE_SHARE = 0.4
TEST_FOLDERS = ("gpu_kernels", "device")
SELF_TEST = """
import json
from vllm_hybrid_moe.bench.device import find_device, self_test
print(json.dumps(figures := self_test(find_device(), threads=2)))
raise SystemExit(not figures["passed"])
"""
GPT_OSS = "--shape", "gpt-oss", "--experts", "32", "--mxfp4"
PYTEST = "-m", "pytest", "-m", "gpu", "-q", "--tb=short", "-p", "no:cacheprovider"
NO_TESTS_COLLECTED = 5


class Runner:
    def __init__(self, folder):
        # The checkout itself stays off the path, where its triton_kernels would hide torch's.
        Path(folder, "vllm_hybrid_moe").symlink_to(ROOT / "vllm_hybrid_moe")
        paths = folder, str(ROOT / "build" / "pytest"), os.environ.get("PYTHONPATH")
        self.environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
        self.environment.pop("TRITON_INTERPRET", None)
        self.environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        self.deadline = time.monotonic() + SECONDS

    def python(self, *arguments, share=STAGE_SHARE, good=(0,), **variables):
        start = time.monotonic()
        process = subprocess.Popen(
            [sys.executable, "-P", *map(str, arguments)],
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
            os.killpg(process.pid, signal.SIGKILL)
            output, errors = process.communicate()
            errors += "\nStopped: out of time."
        result = {"ok": process.returncode in good, "seconds": round(time.monotonic() - start)}
        try:
            result["figures"] = json.loads(output)
        except ValueError:
            result["output"] = output[-4000:]
        return result if result["ok"] else result | {"errors": errors[-4000:]}


def stages(runner, benchmark_arguments):
    yield "build", (build := runner.python("setup.py", "-q", "build_ext", "--inplace"))
    if not build["ok"]:
        return
    yield "self_test", runner.python("-c", SELF_TEST)
    yield "self_test_host_function", runner.python("-c", SELF_TEST, HYBRID_MOE_HANDOFF="function")
    yield "layer", runner.python("benchmarks/device_layer.py", *benchmark_arguments)
    yield "mxfp4_layer", runner.python("benchmarks/device_layer.py", *GPT_OSS, *benchmark_arguments)

    # Side by side, since most of their time goes to compiling.
    def test(path):
        return runner.python(
            *PYTEST, path, share=1, good=(0, NO_TESTS_COLLECTED), OMP_NUM_THREADS="1"
        )

    paths = sorted(path for name in TEST_FOLDERS for path in ROOT.glob(f"tests/{name}/test_*.py"))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        yield from zip(
            (str(p.relative_to(ROOT)) for p in paths), threads.map(test, paths), strict=True
        )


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
        sys.exit("torch found no GPU: the host stood in for it, and the `gpu` tests were skipped.")
    sys.exit(not all(result["ok"] for result in report.values()))
