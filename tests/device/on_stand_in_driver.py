"""Run by test_handoff.py, in a process whose libcuda is stand_in_driver.cpp."""

import gc

import pytest

from support.devices import expected, make_device, mixed_layer, random_step, split_model
from support.layers import ACTIVATION_ROUNDING, relative_error
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.moe.gpu.cuda import connect
from vllm_hybrid_moe.native.cuda import Driver

# The stand-in has stream memory operations on this stream, and none on stream 0.
STREAM = 0x7ABC00000010
LAYERS = [mixed_layer(4, 128, 256, seed=seed) for seed in range(2)]


@pytest.mark.parametrize(
    ("stream", "wanted", "kind"),
    [(STREAM, "auto", "memory"), (0, "auto", "function"), (STREAM, "function", "function")],
)
def test_hand_offs_through_the_drivers_interface(stream, wanted, kind, caplog):
    gc.collect()  # the stand-in takes one registration at a time, so each must have been undone
    device = make_device("native")
    device.connect = lambda channel: connect(channel, Driver(), lambda: stream, wanted)
    with split_model(device, LAYERS, 0.5) as layers:
        assert kind in layers[0].workspace.handoff.kind
        for tokens, layer in enumerate(layers * 2, 1):
            step = random_step(layer, tokens, tokens)
            layer.workspace.before_step()
            assert relative_error(layer(*step), expected(layer, *step)) < ACTIVATION_ROUNDING
    assert ("no stream memory operations" in caplog.text) == (stream == 0)


@pytest.mark.parametrize(
    ("wanted", "message"), [("memory", "CUDA_ERROR_NOT_SUPPORTED"), ("fast", "Use auto, memory")]
)
def test_a_hand_off_that_cannot_be_had(wanted, message):
    gc.collect()
    device = make_device("native")
    device.connect = lambda channel: connect(channel, Driver(), lambda: 0, wanted)
    with pytest.raises(HybridMoEError, match=message), split_model(device, LAYERS, 0):
        pass
