"""What Python and the extension must agree on, and how native objects end."""

import subprocess
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from support.layers import random_layer
from vllm_hybrid_moe import layout
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.formats import mxfp4, paper
from vllm_hybrid_moe.native.library import cpu_ext
from vllm_hybrid_moe.native.tables import native_layer

NUMBERS = (
    "GROUP TILE_ROWS CHUNK LARGEST_SCALE_BYTE PLANE_BITS MAX_DEPTH TRELLIS_SPREAD FOUR_BIT_SPREAD "
    "FAST_DISCOUNT"
)


def test_the_extension_has_the_numbers_of_the_layout():
    for name in NUMBERS.split():
        assert getattr(cpu_ext, name) == getattr(layout, name), name
    for name in ("TRELLIS_LEVELS", "TRELLIS_ERRORS", "FOUR_BIT_ERRORS"):
        assert np.array_equal(getattr(cpu_ext, name), np.float32(getattr(layout, name))), name
    assert tuple(cpu_ext.MXFP4_LEVELS) == mxfp4.LEVELS
    assert tuple(cpu_ext.MXFP4_BASE_LEVELS[:8]) == mxfp4.BASE_LEVELS
    assert (cpu_ext.MXFP4_UNIT, cpu_ext.MXFP4_BASE_UNIT) == (mxfp4.UNIT, mxfp4.BASE_UNIT)
    assert cpu_ext.SUPERBLOCK == paper.SUPERBLOCK
    for name in ("Activation", "FormatKind", "ScaleType", "TokenFlag", "Work"):
        assert dict(getattr(cpu_ext, name).__members__) == getattr(layout, name).__members__
    assert (cpu_ext.Projection.GATE_UP, cpu_ext.Projection.DOWN) == (layout.GATE_UP, layout.DOWN)


def test_an_unknown_format_is_refused():
    unknown = SimpleNamespace(kind=len(cpu_ext.FormatKind))
    with pytest.raises(HybridMoEError, match="do not know the weight format"):
        native_layer(random_layer(1).table()._replace(format=unknown))


def test_a_struct_refuses_what_it_cannot_hold():
    with pytest.raises(AttributeError, match="gate"):
        cpu_ext.Round(gate=np.zeros(4))
    with pytest.raises(ValueError, match="contiguous"):
        cpu_ext.Round(gates=np.zeros(4)[::2])


def test_a_numpy_integer_is_an_address():
    assert cpu_ext.Round(gates=np.int64(4096)).gates == 4096


def test_a_struct_keeps_alive_what_it_was_built_from():
    given, read = np.zeros(4), np.zeros(4)
    references = weakref.ref(given), weakref.ref(read)
    like = SimpleNamespace(carried=read, feedback=None, cost=None)
    reading = cpu_ext.Reading(like, weights=given)
    del given, read, like
    assert all(reference() is not None for reference in references)
    del reading
    assert all(reference() is None for reference in references)


BUSY = """
import os, sys, threading
from vllm_hybrid_moe.native.channel import Channel, ChannelShape
from vllm_hybrid_moe.native.team import Team

channel = Channel(ChannelShape(1, 1, 1, 1, 1))
team, watchdog = Team(3), channel.start_watchdog(patience_ms=60_000)
"""
ENDINGS = {
    "a daemon thread comes back from native code during the exit": """
import time
class Slow:
    def __del__(self, sleep=time.sleep):
        sleep(0.2)
sys.slow = Slow()
threading.Thread(target=channel.take, args=(0, 100, 5000, 100), daemon=True).start()
""",
    "a forked child drops objects whose threads it lacks": """
if os.fork() == 0:
    del team, watchdog
    sys.exit()
assert os.wait()[1] == 0
""",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_process_ends_quietly(ending):
    command = [sys.executable, "-PW", "ignore", "-c", BUSY + ENDINGS[ending]]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, "")


def test_dropping_an_object_ends_its_threads():
    count = "len(os.listdir('/proc/self/task'))"
    program = f"before = {count}; del team, watchdog\nwhile {count} != before - 3: pass"
    subprocess.run([sys.executable, "-Pc", BUSY + program], check=True, timeout=60)
