"""A pack that is cut, overwritten or unreadable while it serves."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.disks import counts, stored, streaming_pool
from support.layers import random_input, random_layer, random_plan, relative_error
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.native.disk import Policy
from vllm_hybrid_moe.pool.base import FOR_CPU
from vllm_hybrid_moe.pool.local import LocalPool

LAYER = random_layer(8, 256, 256, bits=(3, 2))
STEP = 0, random_input(64, 256), random_plan(LAYER, 64, widths=False)


@pytest.fixture
def pack(tmp_path):
    return stored(tmp_path, {0: LAYER})


def start_of(pack, plane):
    return pack.layers[0].planes[plane].data_ptr() - pack.data.ctypes.data


def flip_a_bit(pack, offset):
    with pack.path.open("r+b") as file:
        (byte,) = os.pread(file.fileno(), 1, offset)
        os.pwrite(file.fileno(), bytes([byte ^ 4]), offset)


DAMAGE = {
    "emptied": lambda pack: os.truncate(pack.path, 0),
    "halved": lambda pack: os.truncate(pack.path, start_of(pack, 1) + 1000),
    "cut within its last page": lambda pack: os.truncate(pack.path, len(pack.data) - 100),
    **{
        f"a bit of plane {plane}": lambda pack, n=plane: flip_a_bit(pack, start_of(pack, n) + 9999)
        for plane in range(3)
    },
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("waiting", [None, FOR_CPU], ids=["inline", "own threads"])
@pytest.mark.parametrize("way", ["streamed", "mapped"])
def test_damage_while_serving_fails_every_later_round(pack, way, waiting, damage, capfd):
    if way == "streamed":
        # LRU holds nothing that the next round starts with, so all is read again.
        policy = Policy(by_frequency=False, overlap=False)
        pool = streaming_pool(pack, 0.14, policy=policy, waiting=waiting)
    else:
        pool = LocalPool(pack.layers, 2, 2, waiting=waiting)
    with pool:
        right = pool.run(*STEP)
        DAMAGE[damage](pack)
        with pytest.raises(HybridMoEError, match="truncated, overwritten or damaged"):
            assert pool.run(*STEP).equal(right)  # only if the damaged piece was still cached
            pool.run(*STEP)
        with pytest.raises(HybridMoEError, match="truncated, overwritten or damaged"):
            pool.run(*STEP)
    assert str(pack.path) in capfd.readouterr().err


def test_damage_before_the_start_is_found_then(pack):
    flip_a_bit(pack, start_of(pack, 1) + len(pack.layers[0].planes[1]) - 1)
    with pytest.raises(HybridMoEError, match=r"expert 7 of blk\.0 does not match"):
        streaming_pool(pack, 0.5)
    os.truncate(pack.path, start_of(pack, 0) + 5000)
    with pytest.raises(HybridMoEError, match="has been truncated"):
        streaming_pool(pack, 0.5)


@pytest.mark.parametrize("share", [0.2, None], ids=["streamed", "mapped"])
def test_a_pack_that_is_deleted_or_replaced_by_renaming_serves_on(pack, share, tmp_path):
    pool = streaming_pool(pack, share) if share else LocalPool(pack.layers, 2, 1)
    right = pool.run(*STEP)
    (tmp_path / "other").write_text("something else")
    (tmp_path / "other").replace(pack.path)
    assert pool.run(*STEP).equal(right)


def test_a_read_error_is_named(pack, tmp_path, capfd):
    pool = streaming_pool(pack, 0.2)
    folder = os.open(tmp_path, os.O_RDONLY)
    for link in Path("/proc/self/fd").iterdir():
        if link.resolve() == pack.path and os.O_DIRECT & flags_of(link.name):
            os.dup2(folder, int(link.name))
    os.close(folder)
    with pytest.raises(HybridMoEError, match="could not be read from its disk"):
        pool.run(*STEP)
    assert f"{pack.path} cannot be read at byte" in (log := capfd.readouterr().err)
    assert "Is a directory" in log


def flags_of(descriptor):
    return int(Path("/proc/self/fdinfo", descriptor).read_text().split()[3], 8)


def test_a_slow_disk_is_no_stall(pack):
    """Each expert takes three times as long as the watchdog would wait."""
    policy = Policy(bytes_a_second=pack.nbytes / 8 / 1.5)
    _, x, plan = STEP
    plan = plan._replace(experts=plan.experts * 0)
    with streaming_pool(pack, 0.5, policy=policy, waiting=FOR_CPU) as pool:
        pool.watch(patience=0.5)
        y = pool.run(0, x, plan)
    assert relative_error(y, LocalPool(pack.layers, 2, 1).run(0, x, plan)) < 1e-5
    assert counts(pool).streamed_bytes == pack.nbytes // 8


def test_a_disk_that_never_answers_is_given_up(pack, capfd):
    pool = streaming_pool(pack, 0.5, policy=Policy(bytes_a_second=1, patience_seconds=0.2))
    with pytest.raises(HybridMoEError, match="could not be read from its disk"):
        pool.run(*STEP)
    assert "has stopped answering" in capfd.readouterr().err
    del pool  # which must not wait for the read


TOUCHING = """
import faulthandler, mmap, os, sys
from vllm_hybrid_moe.native.memory import map_file
ours, other, touched, handler = sys.argv[1:]
if handler == "before": faulthandler.enable()
data = {"ours": map_file(ours), "other": mmap.mmap(os.open(other, os.O_RDWR), 0)}
if handler == "after": faulthandler.enable()
os.truncate(ours, 0), os.truncate(other, 0)
print(data[touched][5000])
"""


@pytest.mark.parametrize("handler", ["none", "before", "after"])
@pytest.mark.parametrize("touched", ["ours", "other"])
def test_outside_a_round_it_ends_with_a_message_and_leaves_other_files_alone(
    tmp_path, touched, handler
):
    files = [tmp_path / "ours", tmp_path / "other"]
    for file in files:
        file.write_bytes(bytes(8192))
    command = [sys.executable, "-c", TOUCHING, *files, touched, handler]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, cwd=tmp_path)
    assert result.returncode == (os.EX_IOERR if touched == "ours" else -signal.SIGBUS)
    assert (f"{files[0]} was truncated" in result.stderr) == (touched == "ours")
    assert not result.stdout
