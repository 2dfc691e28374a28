"""Tensor parallelism: the router and the weight kernels agree on which blocks are whose."""

import pytest
import torch

from support.kernels import DEVICES, ROUNDING, base_store, begin, both_forms, make_store, routes_of
from support.layers import (
    ACTIVATION_SPECS,
    random_input,
    random_layer,
    random_trellis_layer,
    relative_error,
)
from vllm_hybrid_moe.layout import GROUP, TokenFlag, Work
from vllm_hybrid_moe.moe.reference import reference
from vllm_hybrid_moe.routing.plan import Rule, make_plan
from vllm_hybrid_moe.triton_kernels.expert_pass import ExpertPass
from vllm_hybrid_moe.triton_kernels.operands import DeviceLayer, Routes
from vllm_hybrid_moe.triton_kernels.router import DeviceRouter

SHARDS, BLOCKS, OWN_BLOCKS = 2, 3, 2


def shard_stores(layer, number, device):
    def blocks_of(expert):
        own = [block for block in range(BLOCKS) if (expert + block) % SHARDS == number]
        return (own * OWN_BLOCKS)[:OWN_BLOCKS]

    return [make_store(layer, device, None, slot, blocks_of) for slot in range(2)]


@pytest.mark.parametrize("device", DEVICES)
@both_forms
@pytest.mark.parametrize(("make", "bits"), [(random_layer, (3, 2)), (random_trellis_layer, None)])
def test_shards_add_up_to_the_whole_with_each_bias_once(device, grouped, make, bits):
    layer = make(3, GROUP, BLOCKS * GROUP, bits, activation_spec=ACTIVATION_SPECS["gpt-oss"])
    x = random_input(2, GROUP).to(device)
    rule = Rule(count=1, width_thresholds=(0.0, 0.2, 0.42), price=0.01)
    experts = torch.tensor([[0, 1], [1, 2]], dtype=torch.int32)
    gates = torch.tensor([[0.9, 0.1], [0.55, 0.45]])
    flags = torch.tensor([0, TokenFlag.DECODE], dtype=torch.uint8)
    plan = make_plan(experts, gates, flags, rule, BLOCKS)
    partial, whole_partial = torch.zeros(2, 2, 2, BLOCKS, 2, GROUP, device=device)
    whole = routes_of(plan, Work.FINISH, device)
    begin(layer, x, whole, grouped).write_partials(base_store(layer, device), whole_partial)

    outputs = torch.empty(SHARDS, 2, GROUP, device=device)
    for number, y in enumerate(outputs):
        shard, (bases, residuals) = (number, SHARDS), shard_stores(layer, number, device)
        offsets = torch.stack([bases.offsets, torch.full_like(bases.offsets, -1)])
        routes, sent = Routes.empty(2, 2, device), Routes.empty(2, 2, device)
        router = DeviceRouter(None, rule, 3, 2, BLOCKS, device, shard)
        router.plan(whole.experts, whole.gates, flags.to(device), offsets, routes, None, sent)
        assert all(map(torch.equal, sent[:3], whole[:3]))
        # torch divides a number by a tensor through its reciprocal, which rounds twice.
        assert torch.allclose(sent.prices, whole.prices, rtol=1e-6, atol=0)
        assert torch.equal(sent.pool_work.cpu(), plan.critical.byte() * Work.FINISH.value)
        own = DeviceLayer.of(device, layer, shard)
        scratch = ExpertPass(2, 2, 3, GROUP, OWN_BLOCKS, x.dtype, device)
        step = scratch.begin(x, own, routes, grouped=grouped)
        step.write_partials(bases, partial)
        step.run_base(bases, residuals)
        step.finish(None, y)

    assert relative_error(partial, whole_partial) < 1e-6
    expected = reference(x.cpu(), plan._replace(blocks=plan.blocks * ~plan.critical), layer)
    assert relative_error(outputs.sum(0), expected) < ROUNDING[grouped]
