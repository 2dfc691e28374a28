"""The hybrid layer against the reference, on every kind of device."""

import math
import threading
from dataclasses import replace

import pytest
import torch

from support.devices import (
    DEVICES,
    FAST_DEVICES,
    ROUTER,
    RULE,
    expected,
    held,
    make_device,
    mixed_layer,
    plan_of,
    random_step,
    split_model,
)
from support.layers import ACTIVATION_ROUNDING, random_layer, relative_error
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.layout import Work
from vllm_hybrid_moe.moe.gpu import self_test
from vllm_hybrid_moe.moe.gpu.emulated_kernels import EmulatedStep
from vllm_hybrid_moe.moe.gpu.layer import HybridMoELayer
from vllm_hybrid_moe.moe.gpu.self_test import require_sound
from vllm_hybrid_moe.moe.reference import reference
from vllm_hybrid_moe.native.channel import Status
from vllm_hybrid_moe.native.unit import Shard, Unit
from vllm_hybrid_moe.routing.router import select_experts

SMALL = mixed_layer(experts=4, hidden=128, intermediate=128)
ODD = mixed_layer(experts=6, hidden=200, intermediate=300, seed=1)
NARROWING = replace(RULE, width_thresholds=(0.0, 0.3, 0.45))


@pytest.mark.parametrize("share", [0, 0.5, 1])
@pytest.mark.parametrize("device", DEVICES)
def test_place_changes_only_rounding(device, share):
    with split_model(make_device(device), [SMALL], share) as (layer,):
        step = random_step(layer, 4)
        assert relative_error(layer(*step), expected(layer, *step)) < ACTIVATION_ROUNDING
        assert held(layer).any() == (share > 0)


@pytest.mark.parametrize("tokens", [1, 16, 50])
@pytest.mark.parametrize("device", FAST_DEVICES)
def test_odd_sizes_widths_and_several_rounds(device, tokens):
    model = split_model(make_device(device), [ODD, ODD], 0.6, rule=NARROWING, round_tokens=16)
    with model as (_, layer):
        x, logits, flags = step = random_step(layer, tokens)
        assert relative_error(layer(*step), expected(layer, *step)) < ACTIVATION_ROUNDING
        chosen = [part.to(x.device) for part in select_experts(logits.cpu(), ROUTER)]
        unrouted = HybridMoELayer(layer.workspace, 1, None)
        y = unrouted.routed(x, *chosen, flags)
        assert relative_error(y, expected(layer, *step)) < ACTIVATION_ROUNDING


@pytest.mark.parametrize("stream_from", ["never", 1])
@pytest.mark.parametrize("shards", [2, 4])
@pytest.mark.parametrize("device", FAST_DEVICES)
def test_tensor_parallel_shards_add_up(device, shards, stream_from):
    total = 0
    for number in range(shards):
        options = stream_from, Shard(number, shards), NARROWING
        with split_model(make_device(device), [ODD], 0.6, *options) as (layer,):
            step = random_step(layer, 20)
            total += layer(*step).cpu()
    assert relative_error(total, expected(layer, *step)) < ACTIVATION_ROUNDING


def test_device_runs_its_experts_while_the_pool_holds_the_request(monkeypatch):
    """The unit starts only once the device has run its pairs, so any other order would stall."""
    device_is_done, seen = threading.Event(), []
    serve, run_base = Unit.serve, EmulatedStep.run_base

    def run_and_look(step, *stores):
        run_base(step, *stores)
        seen.extend([channel.requests[0, 0], channel.work[:5].copy(), step.total.clone()])
        device_is_done.set()

    monkeypatch.setattr(Unit, "serve", lambda *args: device_is_done.wait() and serve(*args))
    monkeypatch.setattr(EmulatedStep, "run_base", run_and_look)
    bases_only = (
        packed := random_layer(6, 200, 300, (3, 2))
    ).shape.base_bytes / packed.shape.nbytes
    rule = replace(RULE, count=1, decode_threshold=math.inf)
    with split_model(make_device("native"), [packed], bases_only, rule=rule, shares=1) as (layer,):
        channel = layer.workspace.pool.channel
        x, logits, flags = step = random_step(layer, 5)
        y = layer(*step)
        layer.workspace.check()
    request, pool_work, device_sum = seen
    plan = plan_of(layer, logits, flags)
    assert request == 5
    assert (pool_work == plan.critical.numpy() * Work.FINISH).all()
    base_only = reference(x, plan._replace(blocks=plan.blocks * ~plan.critical), packed)
    assert base_only.any()
    assert relative_error(device_sum[:, :200], base_only) < ACTIVATION_ROUNDING
    assert relative_error(y, expected(layer, *step)) < ACTIVATION_ROUNDING


@pytest.mark.parametrize("why", [Status.LOST, Status.STALLED])
@pytest.mark.parametrize("device", FAST_DEVICES)
def test_watchdog_frees_the_device_and_the_step_is_refused(device, why, monkeypatch):
    monkeypatch.setattr(Unit, "serve", lambda *_: None)
    with split_model(make_device(device), [SMALL] * 3, 0.5) as layers:
        work = layers[0].workspace
        work.pool.watch(patience=0.2)
        if why == Status.LOST:
            work.pool.channel.end(why)
        for layer in layers:
            layer(*random_step(layer, 2))
        work.device.record_event().synchronize()
        assert work.pool.channel.status() == why
        for refusing in (work.check, work.before_step):
            with pytest.raises(HybridMoEError, match="was dropped"):
                refusing()


@pytest.mark.parametrize("device", FAST_DEVICES)
def test_self_test_passes_and_notices_a_wrong_slot(device):
    with split_model(make_device(device), [ODD], 0.4, stream_from=100) as (layer,):
        require_sound(layer)
        assert layer.workspace.streamer.sent_bytes
        assert layer.workspace.stream_from == 100
        for _ in range(3):
            layer.workspace.before_step()
            layer.workspace.device.record_event().synchronize()
        assert layer.workspace.cache.lookups == 0
        arena = layer.workspace.cache._arena
        arena.copy_(arena ^ 1)
        with pytest.raises(HybridMoEError, match="self-test failed"):
            require_sound(layer)


def test_self_test_does_not_blame_the_device_for_the_pools_rounding(monkeypatch):
    with split_model(make_device("native"), [ODD], 0.4) as (layer,):
        pool, run = layer.workspace.pool, layer.workspace.pool.run

        def with_a_coarse_token(*arguments):
            y = run(*arguments)
            y[y.norm(dim=1).argmax()] *= 1.08
            return y

        monkeypatch.setattr(pool, "run", with_a_coarse_token)
        require_sound(layer)
        monkeypatch.setattr(self_test, "SECOND_OPINIONS", 0)
        with pytest.raises(HybridMoEError, match="self-test failed"):
            require_sound(layer)


@pytest.mark.parametrize("fault", ["no post", "frozen graph"])
def test_self_test_notices_a_broken_hand_off(fault, monkeypatch):
    with split_model(device := make_device("native"), [ODD], 0.4) as (layer,):
        handoff = layer.workspace.handoff
        if fault == "frozen graph":
            monkeypatch.setattr(device, "capture", lambda work: (work(), lambda: None)[1])
        else:
            # The pool's buffer still holds an earlier round.
            monkeypatch.setattr(handoff, "post", lambda *_: None)
        with pytest.raises(HybridMoEError, match="self-test failed"):
            require_sound(layer)


@pytest.mark.parametrize("device", FAST_DEVICES)
def test_result_has_the_type_of_the_input(device):
    with split_model(make_device(device), [SMALL], 0.5) as (layer,):
        x, logits, flags = random_step(layer, 3)
        assert layer(x.bfloat16(), logits, flags).dtype == torch.bfloat16
        assert layer(x[:0], logits[:0], flags[:0]).shape == (0, 128)
