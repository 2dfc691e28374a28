"""`host_budget`, from the setting to the answers: in-process, on Ray, and beside a device."""

import logging
import os
import shutil

import psutil
import pytest
import torch

from support.devices import FAST_DEVICES, make_device, plan_of, random_step
from support.disks import cache_resident_bytes, page_cache_bytes
from support.layers import ACTIVATION_ROUNDING, random_input, random_plan, relative_error
from support.models import tiny_model
from vllm_hybrid_moe.checkpoint.reader import PACK_FILE, Checkpoint
from vllm_hybrid_moe.config import Settings
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.moe.experts import open_experts
from vllm_hybrid_moe.moe.gpu.workspace import DeviceSpec
from vllm_hybrid_moe.native.unit import WHOLE, Shard
from vllm_hybrid_moe.pack import store
from vllm_hybrid_moe.pool.cluster import start_ray
from vllm_hybrid_moe.routing.placement import Costs
from vllm_hybrid_moe.routing.router import Router

GB = 10**9
UNIT = GB // 10


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tiny_model(folder := tmp_path_factory.mktemp("budget"), intermediate_size=512)
    return folder


def opened(model, *args, **settings):
    return open_experts(model, Settings.parse({"threads": 2, **settings}), *args)


@pytest.fixture
def prepared(model, tmp_path):
    """A folder with its own copy of the pack, which a test may damage."""
    shutil.copytree(model, folder := tmp_path / "prepared")
    shutil.copy(store.open_pack(Checkpoint(model), Settings()).path, folder / PACK_FILE)
    return folder


@pytest.fixture
def log(monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("vllm_hybrid_moe"), "handlers", [caplog.handler])
    return caplog


def run(experts, tokens=30):
    layer = experts.pack.layers[1]
    return experts.pool.run(1, random_input(tokens, layer.shape.hidden), random_plan(layer, tokens))


@pytest.mark.parametrize(
    ("settings", "spare", "expected"),
    [
        ({}, 600, ("6bit", 600, False)),
        ({}, 599, ("5.5bit", 550, False)),
        ({}, 400, ("4bit", 400, False)),
        ({}, 399, ("3+2", 399, True)),
        ({"critical": 2}, 600, ("3+2", 500, False)),
        ({"critical": 2}, 499, ("2+2", 400, False)),
        ({"recipe": "3+2"}, 450, ("3+2", 450, True)),
        ({"host_budget": "90%"}, 0, ("5bit", 500, False)),
        ({"host_budget": "10%"}, 900, ("3+2", 50, True)),
        ({"host_budget": "4GB", "recipe": "2+1"}, 900, ("2+1", 40, True)),
        ({"units": 1, "remote_units": 1}, 300, ("6bit", 300, False)),
    ],
)
def test_the_choice_of_recipe_and_streaming(settings, spare, expected):
    memory = store.RESERVED_BYTES + spare * UNIT + GB
    fit = store.fit_host(
        lambda bits: int(sum(bits) * 100) * UNIT, Settings.parse(settings), memory, GB
    )
    assert (str(fit.recipe), fit.ram_bytes / UNIT, fit.streams) == expected


@pytest.mark.parametrize(("spare", "recipe"), [(400, "exact"), (399, "source")])
def test_a_four_bit_source_streams_as_tiles(spare, recipe):
    memory = store.RESERVED_BYTES + spare * UNIT
    assert store.fit_host(lambda _: 400 * UNIT, Settings(), memory, 0, True).recipe == recipe


@pytest.mark.parametrize("folder", ["model", "prepared"])
def test_too_little_ram_streams_and_says_so(folder, request, monkeypatch, log):
    folder = request.getfixturevalue(folder)
    roomy = opened(folder)
    assert roomy.disk_counts() is None
    assert opened(folder, host_budget="30%").disk
    assert "DO NOT FIT" not in log.text
    monkeypatch.setattr(store, "total_memory", lambda: 2 * roomy.pack.nbytes)
    short = opened(folder)
    assert "THE EXPERTS DO NOT FIT IN RAM" in log.text
    assert "and the rest on disk" in short.summary()
    assert short.host_bytes == roomy.pack.nbytes // 4
    assert relative_error(run(short), run(roomy)) < 1e-5
    assert short.disk_counts().misses > 0


def test_a_budget_of_nothing_is_refused_before_converting(model, empty_cache):
    with pytest.raises(HybridMoEError, match=r"`host_budget` is 0\.00 MB.*one expert"):
        opened(model, host_budget=0)
    assert not empty_cache.exists()


def test_stages_and_ranks_divide_the_budget(model):
    whole = opened(model, host_budget="60%")
    ranks = [opened(model, [1], Shard(n, 2), host_budget="60%") for n in range(2)]
    assert [rank.host_bytes for rank in ranks] == [whole.host_bytes // 4] * 2
    assert relative_error(sum(map(run, ranks)), run(whole)) < 1e-5


def test_a_stage_on_a_machine_of_its_own_has_the_whole_budget(model):
    assert opened(model, [1], host_budget="60%").disk
    assert opened(model, [1], WHOLE, None, 1, host_budget="60%").disk is None
    short = opened(model, [1], WHOLE, None, 1, host_budget="30%")
    assert short.disk.budget == opened(model, host_budget="30%").disk.budget


@pytest.mark.parametrize(
    ("finished", "budget", "streams", "better"),
    [
        ("3+2", "90%", True, "5bit"),
        ("2+2", "auto", False, "6bit"),
        ("2+2", "90%", False, "5bit"),
        ("4bit", "auto", False, "6bit"),
        ("4bit", "90%", False, "5bit"),
        ("6bit", "90%", True, "5bit"),
        ("6bit", "30%", True, "3+2"),
    ],
)
def test_a_finished_pack_serves_with_nothing_written(
    model, empty_cache, monkeypatch, log, finished, budget, streams, better
):
    """In an empty cache, this budget would get the other recipe."""
    path = opened(model, recipe=finished).pack.path
    before = sorted(empty_cache.iterdir())
    # A read-only folder would not stop root.
    monkeypatch.setattr(store, "FileLock", None)
    experts = opened(model, host_budget=budget)
    assert (experts.pack.path, bool(experts.disk)) == (path, streams)
    assert sorted(empty_cache.iterdir()) == before
    assert f'start once with recipe="{better}"' in log.text and "RAM is short" not in log.text
    assert ("less accurate" in log.text) == (finished in ("2+2", "4bit"))


@pytest.fixture(scope="module")
def cluster():
    yield (ray := start_ray())
    ray.shutdown()


@pytest.mark.parametrize("budget", ["20%", "auto"])
def test_ray_units_stream_and_report_a_truncated_pack(cluster, prepared, budget):
    right = run(opened(prepared))
    experts = opened(prepared, pool="ray", units=2, host_budget=budget)
    assert relative_error(run(experts), right) < 1e-5
    if budget != "auto":
        children = psutil.Process().children(recursive=True)
        held = sum(cache_resident_bytes(child.pid) for child in children)
        assert 0 < held <= experts.disk_counts().cached_bytes <= 0.2 * experts.pack.nbytes
    os.truncate(experts.pack.path, 10_000)
    with pytest.raises(HybridMoEError, match="was truncated"):
        run(experts)


@pytest.mark.parametrize("budget", ["20%", "auto"])
@pytest.mark.parametrize("device", FAST_DEVICES)
def test_beside_a_device(prepared, device, budget, log):
    engine, mapped = DeviceSpec(make_device(device), 64, torch.float32), opened(prepared)
    settings = {"host_budget": budget, "device_budget": "40%", "stream_from": 16, "critical": 1}
    experts = opened(prepared, None, WHOLE, engine, **settings)
    layer, work, results = experts.layer(1, Router(2)), experts.workspace, []
    work.costs, before = Costs(link_byte=2e-5, pool_byte=0, pool_pair=1), work.streamer.sent_bytes
    for tokens in (1, 10, 60):
        step = random_step(layer, tokens)
        results.append((step, layer(*step).cpu()))
    assert work.streamer.sent_bytes > before
    if experts.disk and page_cache_bytes(experts.pack.path) < experts.pack.nbytes:
        assert page_cache_bytes(experts.pack.path) == 0
    for (x, logits, flags), y in results:
        alone = mapped.pool.run(1, x.cpu(), plan_of(layer, logits, flags))
        assert relative_error(y, alone) < 2 * ACTIVATION_ROUNDING

    # With nothing left to the pool, only the copying to the device can notice.
    work.costs = Costs(link_byte=0, pool_byte=1, pool_pair=1)
    os.truncate(prepared / PACK_FILE, 10_000)
    with pytest.raises(HybridMoEError, match="truncated"):
        layer(*step)
    with pytest.raises(HybridMoEError, match="pack"):
        work.check()
