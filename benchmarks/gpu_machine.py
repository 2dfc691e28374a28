"""Everything that needs a GPU, in one command: build, self-test, benchmarks and `gpu` tests.

It runs from a checkout, and installs nothing. It needs a C++20 compiler, Python's headers, 8 GB in
the temporary folder, and torch, Triton, numpy, cuda-bindings, nanobind, cmake, ninja, pytest,
pytest-xdist, hypothesis, psutil and Transformers. The report is written after each stage. Its aims:

    of_bandwidth        0.7 or more: a decode step's bytes a second, over those of a plain sum
    hand_off_round_us   15 or less
    waves_of_link       0.85 or more: streaming, over a plain copy from pinned memory
    prefill.of_link     0.85 or more in cache_0
    registered          true; otherwise `errors` says why copies are staged
    decode.pool_share   below a static placement's of the same held_share, and 0 in cache_100
    over_all_cpu        above a static placement's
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
from contextlib import suppress
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SECONDS = 465
# Of those, kept for the tests.
TEST_SECONDS = 135
# Of the time that is left until then. A stage that hangs must leave some for the rest.
STAGE_SHARE = 0.6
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
MODEL, LAYER = "benchmarks/device_model.py", "benchmarks/device_layer.py"
GPT_OSS = "--shape", "gpt-oss", "--format", "mxfp4-rows"
BENCHMARKS = {
    "qwen_layer": (LAYER, "--shape", "qwen3-30b", "--experts", "128"),
    "qwen_model": (MODEL, "--shape", "qwen3-30b"),
    "gpt_oss_layer": (LAYER, *GPT_OSS, "--experts", "32"),
    "gpt_oss_model": (MODEL, *GPT_OSS, "--layers", "4"),
    "deepseek_layer": (LAYER, "--shape", "deepseek-v3"),
}
# A short run of each fills Triton's cache. They go side by side, since a compiler takes one core.
REHEARSAL = {
    LAYER: ("--threads", "1", "--brief"),
    MODEL: ("--threads", "2", "--layers", "1", "--tokens", "256", "--steps", "2"),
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

    def run(self, *command, is_last=False, **variables):
        start = time.monotonic()
        left = self.deadline - start
        limit = left if is_last else (left - TEST_SECONDS) * STAGE_SHARE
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
            output, errors = process.communicate(timeout=max(0, limit))
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=GRACE_SECONDS)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            output, errors = process.communicate()
            errors += "\nStopped: out of time."
        result = {"ok": process.returncode == 0, "seconds": round(time.monotonic() - start)}
        # An object a line, so that a crash loses none that came before it.
        result |= {"figures": {}, "output": ""}
        for line in output.splitlines(keepends=True):
            try:
                result["figures"] |= json.loads(line)
            except (ValueError, TypeError):
                result["output"] = (result["output"] + line)[-KEPT_CHARACTERS:]
        # A stage that passes may still warn, as when weights cannot be registered.
        return result | {"errors": errors[-KEPT_CHARACTERS:]}


def stages(runner, benchmark_arguments):
    for name, command in BUILD.items():
        yield name, (result := runner.run(*command))
        if not result["ok"]:
            return
    with ThreadPoolExecutor(2 + len(BENCHMARKS)) as threads:
        start = partial(threads.submit, runner.python)
        tests = {
            "self_test": start("-c", SELF_TEST),
            "self_test_host_function": start("-c", SELF_TEST, HYBRID_MOE_HANDOFF="function"),
        }
        for command in BENCHMARKS.values():
            start(*command, *REHEARSAL[command[0]], *benchmark_arguments, OMP_NUM_THREADS="1")
        yield from ((name, test.result()) for name, test in tests.items())
    for name, command in BENCHMARKS.items():
        yield name, runner.python(*command, *benchmark_arguments)
    yield "tests", runner.python(*PYTEST, is_last=True, OMP_NUM_THREADS="1")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags, such as --threads, go to each benchmark."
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
