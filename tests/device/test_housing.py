"""RAM and the device add up: an expert that lives on the device takes no RAM."""

import logging
import shutil
from dataclasses import replace

import psutil
import pytest
import torch

from support.devices import FAST_DEVICES, FREE_LINK, assert_right, held, make_device, random_step
from support.disks import page_cache_bytes
from support.models import tiny_model
from vllm_hybrid_moe.checkpoint.reader import PACK_FILE, Checkpoint
from vllm_hybrid_moe.config import Budget, Settings
from vllm_hybrid_moe.moe.experts import open_experts
from vllm_hybrid_moe.moe.gpu.workspace import DeviceSpec
from vllm_hybrid_moe.moe.housing import house
from vllm_hybrid_moe.native.memory import forget_file
from vllm_hybrid_moe.native.unit import Shard
from vllm_hybrid_moe.pack import store
from vllm_hybrid_moe.pack.reader import Pack
from vllm_hybrid_moe.routing.router import Router


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    pytest.importorskip("gguf")
    tiny_model(folder := tmp_path_factory.mktemp("housing"), intermediate_size=1024)
    return folder


@pytest.fixture
def pack(model, tmp_path):
    """A copy of its own, which no other test has mapped."""
    shutil.copytree(model, folder := tmp_path / "prepared")
    shutil.copy(store.open_pack(Checkpoint(model), Settings()).path, folder / PACK_FILE)
    pack = Pack(folder / PACK_FILE)
    forget_file(pack.path, pack.data)
    if page_cache_bytes(pack.path):
        pytest.skip("this file system keeps its files in RAM")
    return pack


def opened(pack, device, ram, on_device, expected=None):
    """The sizes are shares of the pack."""
    budgets = [Budget(round(share * pack.nbytes)) for share in (ram, on_device or expected)]
    settings = Settings(threads=1, host_budget=budgets[0], stream_from=20, critical="all")
    settings = replace(settings, device_budget=budgets[1]) if on_device else settings
    device_spec = DeviceSpec(make_device(device), 64, torch.float32)
    return open_experts(
        pack.path.parent, settings, device_spec=device_spec, devices=store.Devices(budgets[1])
    )


def run_steps(experts, *sizes):
    layers = [experts.layer(index, Router(2)) for index in experts.pack.layers]
    for seed, tokens in enumerate(sizes):
        experts.workspace.before_step()
        for layer in layers:
            layer(*random_step(layer, tokens, seed, favoured=[7]))
    experts.workspace.device.record_event().synchronize()
    experts.workspace.check()
    return layers


@pytest.mark.parametrize("on_device", [0.5, 0.7])
@pytest.mark.parametrize("device", FAST_DEVICES)
def test_half_on_the_device_and_half_in_ram_needs_no_disk(pack, device, on_device):
    experts = opened(pack, device, 0.5, on_device)
    work = experts.workspace
    assert experts.disk is None and experts.host_bytes == pack.nbytes / 2
    work.costs = FREE_LINK
    run_steps(experts, 3, 40)
    in_ram, read = page_cache_bytes(pack.path), psutil.Process().io_counters().read_bytes
    layers = run_steps(experts, *[3] * 12, 40)
    assert page_cache_bytes(pack.path) == in_ram
    assert psutil.Process().io_counters().read_bytes == read
    assert work.link.is_direct or device != "native"
    assert (work.cache.copies > 0) == (on_device > 0.5)
    assert in_ram < 0.6 * pack.nbytes
    for layer, for_good in zip(layers, work.for_good, strict=True):
        assert held(layer)[:, for_good].all()
        assert_right(layer, random_step(layer, 5))


def test_what_neither_holds_comes_from_disk_and_the_devices_experts_never_do(pack):
    experts = opened(pack, "native", 0.25, 0.5)
    layers = run_steps(experts, 3)
    assert [held(layer).all(0).mean() for layer in layers] == [0.5, 0.5]
    before = experts.disk_counts().streamed_bytes
    for layer in layers:
        assert_right(layer, random_step(layer, 5, favoured=held(layer)[0].nonzero()[0]))
    assert experts.disk_counts().streamed_bytes == before > 0


@pytest.mark.parametrize("room", [0, 0.25])
def test_a_device_with_less_room_than_expected_is_reported(pack, room, monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("vllm_hybrid_moe"), "handlers", [caplog.handler])
    experts = opened(pack, "late", 0.5, None, expected=0.6)
    experts.workspace.reserve(round(room * pack.nbytes))
    assert "less room than was expected" in caplog.text
    experts.workspace.costs = FREE_LINK
    for layer in run_steps(experts, 3):
        assert_right(layer, random_step(layer, 40))


@pytest.mark.parametrize(("ram", "workers_here", "kept"), [(1, 4, 0), (0.2, None, 0.375)])
def test_a_rank_keeps_only_what_ram_lacks_and_its_slots_hold(pack, ram, workers_here, kept):
    """Three ranks have slots of 3 blocks for the 8 of an expert."""
    settings, shard = Settings(host_budget=Budget(share=ram)), Shard(0, 3)
    devices = store.Devices(Budget(pack.nbytes * 3 // 8 * 3 // 8), ranks=3)
    housed = house(
        Checkpoint(pack.path.parent), pack, settings, [0, 1], shard, devices, workers_here
    )
    assert housed[1].for_good.mean() == kept


def test_the_recipe_is_the_best_that_both_hold(model, empty_cache):
    checkpoint = Checkpoint(model)
    whole = store.open_pack(checkpoint, Settings()).nbytes
    shutil.rmtree(empty_cache)
    settings = Settings(host_budget=Budget(whole // 2))
    assert (
        store.open_pack(checkpoint, settings, store.Devices(Budget(whole * 2 // 5))).origin.recipe
        == "5bit"
    )
