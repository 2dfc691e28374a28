"""Every code and the families' mathematics, split between a device and the pool."""

from dataclasses import replace

import pytest

from support.devices import (
    FAST_DEVICES,
    FREE_LINK,
    RULE,
    assert_right,
    expected,
    held,
    make_device,
    plan_of,
    random_step,
    split_model,
)
from support.layers import (
    ACTIVATION_SPECS,
    WEIGHT_FORMATS,
    exact_input,
    random_coded_layer,
    relative_error,
    rounding_of,
)
from vllm_hybrid_moe.moe.gpu.self_test import require_sound
from vllm_hybrid_moe.moe.reference import reference
from vllm_hybrid_moe.moe.rules import FOUR_BIT_PRICE
from vllm_hybrid_moe.native.unit import Shard
from vllm_hybrid_moe.routing.plan import Plan, Rule

NARROWING = replace(RULE, width_thresholds=(0.0, 0.3, 0.45))
CASES = [
    ("nested", "gpt-oss"),
    ("nested", "ungated-biased"),
    ("mxfp4", "gpt-oss"),
    ("int4-64-fp32-zeros", "gate-on-input-biased"),
    ("int4-32-bf16", "ungated"),
    ("paper", "gelu-tanh"),
    ("trellis", "gpt-oss"),
    ("mxfp4-rows", "gate-on-input-biased"),
    ("int4-64-fp32-zeros-rows", "ungated-biased"),
    ("nvfp4-rows", "ungated"),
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
            assert held(layer).any()
    assert relative_error(total, expected(layer, *step)) < rounding_of(packed)


@pytest.mark.parametrize(
    "code", ["trellis", "mxfp4-rows", "nvfp4-rows", "int4-128-fp16-zeros-rows"]
)
@pytest.mark.parametrize("stream_from", ["never", 1])
@pytest.mark.parametrize("device", FAST_DEVICES)
def test_a_priced_pair_selects_its_rows_wherever_its_base_is(device, stream_from, code):
    packed = random_coded_layer(WEIGHT_FORMATS[code], 4, 256, 256)
    rule = Rule(count=2, price=0.05)
    with split_model(make_device(device), [packed], 0.5, stream_from, rule=rule) as (layer,):
        layer.workspace.costs = FREE_LINK
        x, logits, flags = random_step(layer, 10)
        x.copy_(exact_input(packed, 10))
        y, plan = layer(x, logits, flags), plan_of(layer, logits, flags)
        assert relative_error(y, reference(x.cpu(), plan, packed)) < rounding_of(packed)
        unpriced = reference(x.cpu(), Plan.unpriced(*plan[:4]), packed)
        assert relative_error(y, unpriced) > 4 * rounding_of(packed)
        require_sound(layer)


@pytest.mark.parametrize(("share", "stream_from"), [(0.5, "never"), (0.5, 8), (1, 8)])
@pytest.mark.parametrize("device", FAST_DEVICES)
def test_layers_may_differ_in_format_experts_and_activation(device, share, stream_from):
    # Not plain GELU: the stand-in cannot follow threads that part, as they do in erf.
    kinds = ("mxfp4", 3, "gpt-oss"), ("nvfp4-rows", 8, "clamped"), ("trellis", 5, "gelu-tanh")
    packed = [
        random_coded_layer(
            WEIGHT_FORMATS[code], n, 256, 256, activation_spec=ACTIVATION_SPECS[name]
        )
        for code, n, name in kinds
    ]
    with split_model(make_device(device), packed, share, stream_from) as layers:
        work = layers[0].workspace
        work.costs = FREE_LINK
        for turn in range(12):
            work.before_step()
            for layer in layers:
                assert_right(layer, random_step(layer, 20 if turn % 4 == 3 else 2, turn, [2]))
        assert work.hands_off == (share < 1)
        assert all(held(layer)[0, 2] for layer in layers)


@pytest.mark.parametrize(
    ("price", "energy"), [(FOUR_BIT_PRICE, 0), (0.05, 0), (0.06, 0), (0.01, 1e3)]
)
def test_start_up_tries_a_price_unless_it_leaves_few_rows(price, energy):
    packed = random_coded_layer(WEIGHT_FORMATS["trellis"], 4, 256, 256)
    packed.row_tables.energy.fill_(energy)
    rule = Rule(count=2, price=price)
    with split_model(make_device(FAST_DEVICES[0]), [packed], 0.5, rule=rule) as (layer,):
        require_sound(layer)
        assert (layer.workspace.pool.channel.unread_bytes() > 0) == (price <= 0.05 and not energy)
