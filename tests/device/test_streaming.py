"""Long batches, with experts moved to the device in waves."""

from itertools import product

import numpy as np
import pytest
import torch

from support.devices import (
    DEVICES,
    FAST_DEVICES,
    FREE_LINK,
    LATENESS,
    LateDevice,
    assert_as_the_pool_alone,
    assert_right,
    expected,
    held,
    make_device,
    mixed_layer,
    plan_of,
    random_step,
    split_model,
)
from support.layers import ACTIVATION_ROUNDING, random_trellis_layer, relative_error
from vllm_hybrid_moe.layout import TokenFlag
from vllm_hybrid_moe.moe.gpu.link import Link
from vllm_hybrid_moe.moe.gpu.streaming import GpuStreamer
from vllm_hybrid_moe.native.unit import WHOLE, Shard
from vllm_hybrid_moe.pack.layer import Plane
from vllm_hybrid_moe.routing.placement import Costs
from vllm_hybrid_moe.routing.plan import Rule

PACKED = [mixed_layer(16, 128, 256, seed=seed) for seed in range(2)]
ROWS = [random_trellis_layer(16, 128, 256, (64, 0), seed=seed) for seed in range(3)]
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
@pytest.mark.parametrize("share", [0, 0.4, 0.9])
@pytest.mark.parametrize("device", FAST_DEVICES)
def test_any_division_gives_the_same_answer_and_counts(device, share, costs):
    with split_model(make_device(device), PACKED, share, 8, round_tokens=32) as (_, layer):
        layer.workspace.costs = costs
        layer.workspace.before_step()
        _, logits, flags = step = random_step(layer, 100)
        assert relative_error(layer(*step), expected(layer, *step)) < ACTIVATION_ROUNDING
        plan = plan_of(layer, logits, flags)
        counts = plan.experts[plan.blocks > 0].bincount(minlength=16)
        assert layer.workspace.streamer.for_routing(len(counts))[1].tolist() == counts.tolist()
        assert layer.workspace.cache.lookups == counts.sum()


@pytest.fixture
def crossings(monkeypatch):
    """(layout, expert, plane, block, first column) of all that is sent from now on."""
    seen, send = [], Link.send

    def note(link, copies, *rest):
        seen.extend((*c[:3], block, c.columns.start) for c in copies for block in c.blocks)
        send(link, copies, *rest)

    monkeypatch.setattr(Link, "send", note)
    return seen


@pytest.mark.parametrize("device", FAST_DEVICES)
def test_only_what_the_plan_needs_is_sent_and_only_once(device, crossings):
    with split_model(make_device(device), PACKED[:1], 0.3, 8, round_tokens=8) as (layer,):
        work, packed = layer.workspace, PACKED[0]
        work.costs, before = FREE_LINK, work.streamer.sent_bytes
        crossings.clear()
        _, logits, flags = step = random_step(layer, 20)
        layer(*step)
    plan, (base, residual) = plan_of(layer, logits, flags), held(layer)
    needed = {
        *product(
            (e for e in plan.experts[plan.blocks > 0].tolist() if not base[e]),
            (Plane.SCALES, Plane.BASE),
        ),
        *((e, Plane.RESIDUAL) for e in plan.experts[plan.critical].tolist() if not residual[e]),
    }
    sizes = {(expert, plane): len(packed.expert_bytes(plane, expert)) for expert, plane in needed}
    wanted = [(*key, block) for key, size in sizes.items() if size for block in range(2)]
    assert sorted(crossing[1:4] for crossing in crossings) == sorted(wanted)
    assert work.streamer.sent_bytes - before == sum(sizes.values()) > 2 * work.streamer.wave_bytes
    assert work.streamer.wave_bytes <= packed.shape.nbytes * 3 // 16


@pytest.mark.parametrize("device", FAST_DEVICES)
def test_the_next_layer_is_sent_ahead_and_the_best_of_a_prompt_is_kept(device, crossings):
    with split_model(make_device(device), ROWS, 0.1, 8, rule=Rule(2), shares=1) as layers:
        work = layers[0].workspace
        work.costs = FREE_LINK
        work.before_step()
        crossings.clear()
        for layer in layers:
            early = [crossing for crossing in crossings if crossing[0] is layer.layout]
            assert bool(early) == (layer.index > 0)
            step = random_step(layer, 60, layer.index, favoured=[15])
            assert_right(layer, step)
        assert len(set(crossings)) == len(crossings) and work.link.staged_bytes == 0
        # The first layer has none before it to take a slot from.
        assert [held(layer)[0, 15] for layer in layers] == [False, True, True]
        step = random_step(layers[2], 2, favoured=[15])
        assert_right(layers[2], step)


def test_only_the_pools_tokens_cross_the_link(monkeypatch):
    with split_model(make_device("native"), PACKED[:1], 0, 8) as (layer,):
        work, given, run = layer.workspace, [], layer.workspace.pool.run
        monkeypatch.setattr(
            work.pool, "run", lambda *a, **k: given.append(a[1].clone()) or run(*a, **k)
        )
        work.costs = Costs(link_byte=2e-4, pool_byte=0, pool_pair=1)
        x, logits, flags = random_step(layer, 100, favoured=[3, 4])
        logits[[5, 72], [7, 9]] = 20
        logits[5, 3] = logits[72, 4] = 0
        flags.zero_()
        assert_as_the_pool_alone([(layer, (x, logits, flags), layer(x, logits, flags))])
    assert torch.equal(given[0], x[[5, 72]])


def test_a_refused_pin_is_a_warning_and_the_weights_are_staged(caplog):
    with split_model(LateDevice((1, 1), 0, registers=False), PACKED, 0.3, 8) as (layer, _):
        work = layer.workspace
        work.costs, before = FREE_LINK, (work.streamer.sent_bytes, work.link.staged_bytes)
        step = random_step(layer, 60)
        assert_as_the_pool_alone([(layer, step, layer(*step))])
    assert work.streamer.sent_bytes - before[0] == work.link.staged_bytes - before[1] > 0
    assert "cannot be locked in RAM" in caplog.text and "staged" in work.summary()


@pytest.mark.parametrize("shard", [WHOLE, Shard(1, 2)])
@pytest.mark.parametrize("device", DEVICES)
def test_experts_go_widest_first_and_only_as_far_as_any_pair_runs(device, shard, monkeypatch):
    packed, waves, send = mixed_layer(6, 128, 512), [], GpuStreamer.send
    rule = Rule(decode_threshold=0.7, width_thresholds=(0, 0.3, 0.6, 0.85))
    with split_model(make_device(device), [packed], 0, 2, shard, rule) as (layer,):
        work = layer.workspace
        work.costs, before = FREE_LINK, work.streamer.sent_bytes
        monkeypatch.setattr(
            GpuStreamer, "send", lambda *args: waves.append(args[2].experts) or send(*args)
        )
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
    needed = widest[0] @ (base + scales) + widest[1] @ residual
    assert work.streamer.sent_bytes - before == needed
    assert (widest[0, sent] < 4 // shard.shards).any()


@pytest.mark.parametrize("eagerness", LATENESS)
@pytest.mark.parametrize("is_direct", [True, False], ids=["in place", "staged"])
def test_no_buffer_or_slot_is_refilled_while_in_use(eagerness, is_direct):
    device = LateDevice(eagerness, seed=1, registers=is_direct)
    with split_model(device, PACKED * 2, 0.3, 8) as layers:
        results = []
        for seed, (costs, tokens, layer) in enumerate(
            product((FREE_LINK, EVEN), (60, 3, 40), layers)
        ):
            layer.workspace.costs = costs
            if layer.index == 0:
                layer.workspace.before_step()
            step = random_step(layer, tokens, seed, favoured=[seed % 16])
            results.append((layer, step, layer(*step)))
        device.record_event().synchronize()
        assert layer.workspace.cache.copies > 5
        assert_as_the_pool_alone(results)


@pytest.mark.parametrize("reason", ["short", "capturing"])
def test_short_or_captured_steps_never_stream(reason, monkeypatch):
    with split_model(device := make_device("native"), PACKED[:1], 0.3, 20) as (layer,):
        monkeypatch.setattr(device, "is_capturing", lambda: reason == "capturing")
        monkeypatch.setattr(device, "record_event", lambda: pytest.fail("the host waited"))
        layer.workspace.costs = FREE_LINK
        step = random_step(layer, 19 if reason == "short" else 40)
        assert relative_error(layer(*step), expected(layer, *step)) < ACTIVATION_ROUNDING
