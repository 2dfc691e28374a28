"""Granite behind real servers: stages, ranks and units; faults; and what is left afterwards."""

import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest

from support.answers import assert_same_up_to_rounding, complete
from support.models import GRANITE, tiny_model
from support.processes import family_of, is_running, listeners, units_of, wait_until
from support.servers import serve, user_environment
from vllm_hybrid_moe.bench.servers import running, vllm_command
from vllm_hybrid_moe.machine import physical_cores

pytestmark = pytest.mark.slow

KILLS = 20
IDLE_SECONDS = 15
SHORT = "--max-model-len", "512"
STAGES = [str(Path(__file__).parents[2] / "examples" / "serve_one_machine.sh")]
# Each rank would round its own slices of the dense layers to 8 bits, which is no matter of sums.
RANKS = vllm_command(GRANITE, "--tensor-parallel-size", "2", pool="ray", dense="source")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(GRANITE, tmp_path_factory.mktemp("units"), *SHORT, units=2, threads=2) as server:
        yield server


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    tiny_model(folder := tmp_path_factory.mktemp("tiny"))
    return folder


def test_two_units_give_one_units_answer(server, granite_server):
    assert len(units_of(server.process.pid)) == 2
    assert_same_up_to_rounding(server, granite_server)


def test_a_server_and_its_ray_listen_on_loopback_only(server):
    found = listeners(family_of(server.process.pid))
    assert "gcs_server" in {name for name, *_ in found}
    assert [listener for *listener, is_loopback in found if not is_loopback] == []


def answer_despite(server, fault, unit):
    """Strikes once the first token has come. Also returns the longest wait for another."""
    pieces, times = [], []
    for piece in complete(server, max_tokens=12, logprobs=0, stream=True):
        if not pieces:
            (victim := wait_until(lambda: units_of(server.process.pid)[unit:])[0]).send_signal(
                fault
            )
        pieces += zip(
            piece.choices[0].logprobs.tokens, piece.choices[0].logprobs.token_logprobs, strict=True
        )
        times.append(time.monotonic())
    assert fault == signal.SIGCONT or not is_running(victim)
    return pieces, max(np.diff(times))


@pytest.mark.parametrize(("fault", "times"), [(signal.SIGKILL, KILLS), (signal.SIGSTOP, 1)])
def test_a_fault_in_mid_generation_changes_no_bit_of_the_answer(server, fault, times):
    complete(server, max_tokens=1)  # which fills the prefix cache
    right, _ = answer_despite(server, signal.SIGCONT, 0)
    restarts = server.log.read_text().count("Restarting unit")
    answers, waits = zip(*(answer_despite(server, fault, n % 2) for n in range(times)), strict=True)
    print(f"Waits of {np.median(waits):.1f} s, and at most {max(waits):.1f} s")
    assert list(answers) == [right] * times
    assert server.log.read_text().count("Restarting unit") == restarts + times
    assert server.is_healthy()


@pytest.fixture
def exact_dense_server(tmp_path_factory):
    with serve(GRANITE, tmp_path_factory.mktemp("exact"), *SHORT, dense="source") as server:
        yield server


@pytest.mark.parametrize(
    ("command", "single"),
    [(STAGES, "granite_server"), (RANKS, "exact_dense_server")],
    ids=["stages", "ranks"],
)
def test_two_workers_give_one_workers_answer_on_cores_of_their_own(
    request, tmp_path, command, single
):
    single = request.getfixturevalue(single)
    before = set(Path("/dev/shm").iterdir())
    environment = user_environment(PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    with running([*command, *SHORT], tmp_path / "server.log", environment) as server:
        assert_same_up_to_rounding(server, single)
        first, second = (set(unit.cpu_affinity()) for unit in units_of(server.process.pid))
        assert not first & second or len(physical_cores()) == 1
        exposed = [name for name, _, local in listeners(family_of(server.process.pid)) if not local]
        # torch's rendezvous store, which vLLM's Ray executor opens on every address.
        assert exposed == (["ray::RayWorkerProc.run"] if command is STAGES else [])
        assert_nothing_is_left(server, signal.SIGKILL, before)


def assert_nothing_is_left(server, how, shared_before):
    family, start = family_of(server.process.pid), time.monotonic()
    mapped = {Path(m.path) for process in filter(is_running, family) for m in process.memory_maps()}
    # A terminal sends Ctrl-C to the whole group.
    (os.killpg if how == signal.SIGINT else os.kill)(server.process.pid, how)
    wait_until(lambda: not any(map(is_running, family)))
    print(f"All {len(family)} processes had gone after {time.monotonic() - start:.1f} s")
    assert not mapped & set(Path("/dev/shm").iterdir()) - shared_before


def serve_tiny(tiny, folder, **options):
    return serve(tiny, folder, "--skip-tokenizer-init", pool="ray", **options)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_a_server_and_its_neighbour_serves_on(tiny, tmp_path, server, how):
    before = set(Path("/dev/shm").iterdir())
    with serve_tiny(tiny, tmp_path) as other, ThreadPoolExecutor() as clients:
        answer = clients.submit(complete, server, max_tokens=4)
        assert complete(other, [1, 2, 3], max_tokens=1).usage.completion_tokens == 1
        assert_nothing_is_left(other, how, before)
        assert complete(server, max_tokens=4).choices[0].text == answer.result().choices[0].text


@pytest.mark.parametrize("is_busy", [True, False])
def test_a_unit_that_cannot_come_back_turns_health_bad(tiny, tmp_path, empty_cache, is_busy):
    with serve_tiny(tiny, tmp_path) as server:
        (unit,) = units_of(server.process.pid)
        for pack in empty_cache.rglob("*.gguf"):
            pack.unlink()
        family, start = family_of(server.process.pid), time.monotonic()
        unit.kill()
        if is_busy:
            with pytest.raises(openai.InternalServerError):
                complete(server, [1, 2, 3], max_tokens=8)
        wait_until(lambda: not server.is_healthy())
        print(f"Health was bad after {time.monotonic() - start:.1f} s")
        wait_until(lambda: not any(map(is_running, family)))
        assert is_busy or "so the engine stops" in server.log.read_text()
        assert "could not be restarted" in server.log.read_text()
        assert "deleted or replaced" in server.log.read_text()


def test_a_small_dev_shm_is_enough_and_idle_units_sleep(tiny, tmp_path):
    mount = 'mount -t tmpfs -o size=64m none /dev/shm && exec "$@"'
    confined = ["unshare", "--mount", "sh", "-c", mount, "sh"]
    if not shutil.which("unshare") or subprocess.run([*confined, "true"]).returncode:
        pytest.skip("needs the right to make a mount namespace")
    command = vllm_command(tiny, "--skip-tokenizer-init", units=2, threads=2)
    with running([*confined, *command], tmp_path / "server.log", user_environment()) as server:
        assert complete(server, [1] * 1500, max_tokens=2).usage.completion_tokens == 2
        units = units_of(server.process.pid)
        query = f"nsenter --mount --target {units[0].pid} df -B1 --output=size,used /dev/shm"
        size, taken = map(int, subprocess.check_output(query.split()).split()[-2:])
        assert size == 64 * 2**20
        before = [sum(unit.cpu_times()[:2]) for unit in units]
        time.sleep(IDLE_SECONDS)
        used = np.subtract([sum(unit.cpu_times()[:2]) for unit in units], before) / IDLE_SECONDS
        print(f"{taken} bytes of /dev/shm are used, and idle units take {used} of a core")
        assert used.max() < 0.01
