"""Every code and the families' mathematics, split between a device and the pool."""

from dataclasses import replace

import pytest

from support.devices import FAST_DEVICES, RULE, expected, make_device, random_step, split_model
from support.layers import (
    ACTIVATION_ROUNDING,
    ACTIVATION_SPECS,
    WEIGHT_FORMATS,
    random_coded_layer,
    relative_error,
)
from vllm_hybrid_moe.native.unit import Shard

NARROWING = replace(RULE, width_thresholds=(0.0, 0.3, 0.45))
CASES = [
    ("nested", "gpt-oss"),
    ("nested", "ungated-biased"),
    ("mxfp4", "gpt-oss"),
    ("int4-64-fp32-zeros", "gate-on-input-biased"),
    ("int4-32-bf16", "ungated"),
    ("paper", "gelu-tanh"),
]


@pytest.mark.parametrize(("code", "activation_spec"), CASES)
@pytest.mark.parametrize(("shards", "stream_from"), [(1, "never"), (2, "never"), (2, 1)])
@pytest.mark.parametrize("device", FAST_DEVICES)
def test_place_and_shards_change_only_rounding(device, shards, stream_from, code, activation_spec):
    if code == "paper":
        pytest.importorskip("gguf")
    packed = random_coded_layer(
        WEIGHT_FORMATS[code], 4, 200, 300, activation_spec=ACTIVATION_SPECS[activation_spec]
    )
    total = 0
    for number in range(shards):
        options = stream_from, Shard(number, shards), NARROWING
        with split_model(make_device(device), [packed], 0.6, *options) as (layer,):
            step = random_step(layer, 20)
            total += layer(*step).cpu()
            assert layer.workspace.cache.resident(0).any()
    assert relative_error(total, expected(layer, *step)) < ACTIVATION_ROUNDING
