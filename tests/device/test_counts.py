"""A hybrid layer's routing counts: each token once, on every path, and no wait to read them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support.devices import FAST_DEVICES, LateDevice, make_device, plan_of, random_step, split_model
from support.layers import random_layer
from vllm_hybrid_moe.routing.counts import add_plan, counts_size
from vllm_hybrid_moe.routing.placement import Costs

PACKED = random_layer(8, 128, 256, (2, 2))


def counts_of(layer, *steps):
    counts = torch.zeros(counts_size(8), dtype=torch.int64)
    for _, logits, flags in steps:
        add_plan(counts, plan_of(layer, logits, flags), flags.cpu())
    return counts.tolist()


@pytest.mark.parametrize("device", FAST_DEVICES)
@pytest.mark.parametrize("link_byte", [0, 1], ids=["streamed", "not worth streaming"])
def test_replays_and_long_steps_count_each_token_once(device, link_byte):
    with split_model(device := make_device(device), [PACKED], 0.25, stream_from=20) as (layer,):
        layer.workspace.costs = Costs(link_byte, 1e-9, 1e-3)
        short, long = random_step(layer, 4), random_step(layer, 40, seed=1)
        layer(*short)
        replay = device.capture(lambda: layer(*short))
        replay()
        replay()
        before = layer.workspace.streamer.sent_bytes
        layer(*long)
        assert (layer.workspace.streamer.sent_bytes > before) == (link_byte == 0)
        device.record_event().synchronize()
        with ThreadPoolExecutor(1) as monitor:
            counts = monitor.submit(lambda: layer.counts).result()
        assert counts.tolist() == counts_of(layer, short, short, short, long)


def test_reading_neither_waits_for_the_device_nor_queues_work():
    with split_model(device := LateDevice((0.0, 0.0), seed=0), [PACKED], 0.5) as (layer,):
        first, second = random_step(layer, 4), random_step(layer, 7, seed=1)
        layer(*first)
        device.record_event().synchronize()
        layer(*second)
        queued, earlier = len(device.stream), layer.counts
        assert len(device.stream) == queued > 0
        device.record_event().synchronize()
        assert earlier.tolist() == counts_of(layer, first)
        assert layer.counts.tolist() == counts_of(layer, first, second)
