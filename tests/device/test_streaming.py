"""Long batches, with experts moved to the device in waves."""

from itertools import product

import numpy as np
import pytest

from support.devices import (
    DEVICES,
    FAST_DEVICES,
    FREE_LINK,
    LATENESS,
    LateDevice,
    assert_as_the_pool_alone,
    expected,
    make_device,
    mixed_layer,
    plan_of,
    random_step,
    split_model,
)
from support.layers import ACTIVATION_ROUNDING, relative_error
from vllm_hybrid_moe.layout import TokenFlag
from vllm_hybrid_moe.moe.gpu.slots import SlotLayout
from vllm_hybrid_moe.moe.gpu.streaming import GpuStreamer
from vllm_hybrid_moe.native.unit import WHOLE, Shard
from vllm_hybrid_moe.pack.layer import Plane
from vllm_hybrid_moe.routing.placement import Costs
from vllm_hybrid_moe.routing.plan import Rule

PACKED = [mixed_layer(16, 128, 256, seed=seed) for seed in range(2)]
EVEN = Costs(link_byte=1e-4, pool_byte=0, pool_pair=1)
DEAD_LINK = Costs(link_byte=1, pool_byte=0, pool_pair=1e-9)


@pytest.mark.parametrize("device", DEVICES)
def test_streamed_batch_matches_the_reference(device):
    with split_model(make_device(device), [mixed_layer(4, 128, 128)], 0.3, 8) as (layer,):
        work = layer.workspace
        work.costs, before = EVEN, work.streamer.sent_bytes
        step = random_step(layer, 10)
        assert relative_error(layer(*step), expected(layer, *step)) < ACTIVATION_ROUNDING
        assert work.streamer.sent_bytes > before


@pytest.mark.parametrize("costs", [FREE_LINK, EVEN, DEAD_LINK], ids=["free", "even", "dead"])
@pytest.mark.parametrize("share", [0, 0.4, 1])
@pytest.mark.parametrize("device", FAST_DEVICES)
def test_any_division_gives_the_same_answer_and_counts(device, share, costs):
    with split_model(make_device(device), PACKED, share, 8, round_tokens=32) as (_, layer):
        layer.workspace.costs = costs
        _, logits, flags = step = random_step(layer, 100)
        assert relative_error(layer(*step), expected(layer, *step)) < ACTIVATION_ROUNDING
        plan = plan_of(layer, logits, flags)
        counts = plan.experts[plan.blocks > 0].bincount(minlength=16)
        assert layer.workspace.cache.uses(1).tolist() == counts.tolist()


@pytest.mark.parametrize("device", FAST_DEVICES)
def test_only_what_the_plan_needs_is_sent_and_only_once(device, monkeypatch):
    with split_model(make_device(device), PACKED[:1], 0.4, 8, round_tokens=8) as (layer,):
        work, packed, gathered, pieces = layer.workspace, PACKED[0], [], SlotLayout.pieces

        def note(layout, expert, planes, slot):
            gathered.extend(product([expert], planes))
            return pieces(layout, expert, planes, slot)

        monkeypatch.setattr(SlotLayout, "pieces", note)
        work.costs, before = FREE_LINK, work.streamer.sent_bytes
        _, logits, flags = step = random_step(layer, 20)
        layer(*step)
    plan = plan_of(layer, logits, flags)
    absent = [e for e in plan.experts[plan.blocks > 0].tolist() if not work.cache.resident(0)[e]]
    needed = {
        *product(absent, (Plane.SCALES, Plane.BASE)),
        *product(plan.experts[plan.critical].tolist(), [Plane.RESIDUAL]),
    }
    sizes = {(expert, plane): len(packed.expert_bytes(plane, expert)) for expert, plane in needed}
    assert sorted(gathered) == sorted(key for key, size in sizes.items() if size)
    assert work.streamer.sent_bytes - before == sum(sizes.values()) > 2 * work.streamer.wave_bytes
    # A quarter of a layer, and the tables.
    assert work.streamer.wave_bytes <= packed.shape.nbytes // 4 + 256


@pytest.mark.parametrize("shard", [WHOLE, Shard(1, 2)])
@pytest.mark.parametrize("device", DEVICES)
def test_experts_go_widest_first_and_only_as_far_as_any_pair_runs(device, shard, monkeypatch):
    packed, waves, send = mixed_layer(6, 128, 512), [], GpuStreamer.send
    rule = Rule(decode_threshold=0.7, width_thresholds=(0, 0.3, 0.6, 0.85))
    with split_model(make_device(device), [packed], 0, 2, shard, rule) as (layer,):
        work = layer.workspace
        work.costs, before = FREE_LINK, work.streamer.sent_bytes
        monkeypatch.setattr(GpuStreamer, "send", lambda *args: waves.append(args[2]) or send(*args))
        x, logits, flags = random_step(layer, 5)
        flags.fill_(TokenFlag.DECODE.value)
        y, plan = layer(x, logits, flags), plan_of(layer, logits, flags)
        assert relative_error(y, work.pool.run(0, x.cpu(), plan)) < 2 * ACTIVATION_ROUNDING

    runs, widest = np.zeros(6, int), np.zeros((2, 6), int)
    for expert, _, critical, blocks, _ in zip(*(f.flatten().tolist() for f in plan), strict=True):
        own = sum((expert + block) % shard.shards == shard.number for block in range(blocks))
        runs[expert] += own
        widest[:, expert] = np.maximum(widest[:, expert], [own, own * critical])
    sent, (base, residual, scales) = np.concatenate(waves), packed.shape.block_bytes
    assert runs[sent].tolist() == sorted(runs[runs > 0], reverse=True)
    assert sent.tolist() != sorted(sent)
    needed = widest[0] @ base + widest[1] @ residual + (runs > 0) @ scales * 4 // shard.shards
    assert work.streamer.sent_bytes - before == needed
    assert (widest[0, sent] < 4 // shard.shards).any()


@pytest.mark.parametrize("eagerness", LATENESS)
def test_no_buffer_is_refilled_while_in_use(eagerness):
    device = LateDevice(eagerness, seed=1)
    with split_model(device, PACKED, 0.3, 8) as layers:
        results = []
        for seed, (costs, layer, tokens) in enumerate(product((FREE_LINK, EVEN), layers, (60, 3))):
            layer.workspace.costs = costs
            step = random_step(layer, tokens, seed)
            results.append((layer, step, layer(*step)))
        device.record_event().synchronize()
        assert_as_the_pool_alone(results)


@pytest.mark.parametrize("reason", ["short", "capturing"])
def test_short_or_captured_steps_never_stream(reason, monkeypatch):
    with split_model(device := make_device("native"), PACKED[:1], 0.3, 20) as (layer,):
        monkeypatch.setattr(device, "is_capturing", lambda: reason == "capturing")
        monkeypatch.setattr(device, "record_event", lambda: pytest.fail("the host waited"))
        layer.workspace.costs = FREE_LINK
        step = random_step(layer, 19 if reason == "short" else 40)
        assert relative_error(layer(*step), expected(layer, *step)) < ACTIVATION_ROUNDING
