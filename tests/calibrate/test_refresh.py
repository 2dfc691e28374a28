"""From a server's counts, through the warning and the saved file, to new tiers."""

import logging
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from support.layers import generator, random_input
from support.servers import client_of, serve
from vllm_hybrid_moe.calibrate.sample import Sample
from vllm_hybrid_moe.config import Settings
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.layout import TokenFlag
from vllm_hybrid_moe.moe.experts import open_experts
from vllm_hybrid_moe.moe.monitor import RoutingMonitor
from vllm_hybrid_moe.moe.rules import follows_profile
from vllm_hybrid_moe.routing.count_file import KIND, read_counts
from vllm_hybrid_moe.routing.plan import make_plan
from vllm_hybrid_moe.routing.profile import Profile
from vllm_hybrid_moe.routing.usage import Usage

TOKENS = 2048
# Its couples are (7, 0) and (6, 1).
NARROW = torch.tensor([[7, 6, 1, 0]]), torch.tensor([[0.4, 0.3, 0.2, 0.1]])


class Server:
    def __init__(self, folder, **settings):
        self.experts = open_experts(folder, Settings(pool="local", threads=1, **settings))
        self.pack = self.experts.pack
        self.layers = [self.experts.layer(index, None) for index in self.pack.layers]

    def route(self, experts, gates, tokens=TOKENS, flag=0):
        """Either is [1, top_k] or [layer, tokens, top_k]."""
        x, flags = random_input(tokens, 128), torch.full((tokens,), flag, dtype=torch.uint8)
        routing = (part.expand(2, tokens, 4) for part in (experts, gates))
        for layer, *chosen in zip(self.layers, *routing, strict=True):
            layer.routed(x, *chosen, flags)

    def watch(self, file, *routing, layers=slice(None), **options):
        monitor = RoutingMonitor(self.pack, self.layers[layers], file)
        self.route(*routing, **options)
        monitor.close()
        return monitor


@pytest.fixture
def warnings(caplog, monkeypatch):
    # An engine in this process would have sent the package's log to vLLM's alone.
    monkeypatch.setattr(logging.getLogger("vllm_hybrid_moe"), "propagate", True)
    return lambda: [record.message for record in caplog.records if "monitor" in record.name]


def test_only_another_workload_brings_a_warning_and_tune_ends_it(own_copy, command, warnings):
    server, sample, file = Server(own_copy), Sample.load(own_copy), own_copy / "seen counts"
    before, weights = Profile.load(own_copy / "profile.json"), server.pack.path.read_bytes()
    usual = server.watch(None, sample.experts[:, :TOKENS], sample.gates[:, :TOKENS])
    assert server.watch(None, *NARROW, tokens=100).drift is None
    assert usual.drift < before.drift_limit and not warnings()

    expected = np.mean(
        [1 - sum(row[n] for n in (0, 1, 6, 7)) for row in before.frequencies.values()]
    )
    assert server.watch(file, *NARROW).drift >= expected - 1e-4 > before.drift_limit
    assert len(warnings()) == 1 and f"tune {own_copy} --routing {file}" in warnings()[0]

    command("tune", own_copy, "--routing", file)
    after = Profile.load(own_copy / "profile.json")
    assert replace(after, tiers=before.tiers, frequencies=before.frequencies) == before
    assert [rows[7][0] + rows[1][6] + rows[2][3].upper() for rows in after.tiers.values()] == [
        "HHW"
    ] * 2
    assert server.watch(None, *NARROW).drift == 0 and len(warnings()) == 1

    command("tune", own_copy, "--read-bits", 3)
    assert Profile.load(own_copy / "profile.json").tiers == after.tiers
    assert server.pack.path.read_bytes() == weights


def test_a_server_that_follows_no_profile_does_not_read_it(own_copy):
    (own_copy / "profile.json").write_text("{}")
    server, follows = Server(own_copy, critical="all"), follows_profile(Settings(critical="all"))
    assert RoutingMonitor(server.pack, server.layers, None, follows).drift is None
    with pytest.raises(HybridMoEError, match="profile"):
        RoutingMonitor(server.pack, server.layers, None)


def test_stages_and_runs_add_to_one_file_that_holds_only_sums(prepared, tmp_path):
    server, file = Server(prepared), tmp_path / "counts"
    for stage, tokens in ((slice(0, 1), 3), (slice(1, 2), 5), (slice(None), 10)):
        server.watch(file, *NARROW, layers=stage, tokens=tokens)
    expected = np.zeros((8, 8), int)
    expected[[7, 6], [0, 1]] = 1
    counts = read_counts(file, server.pack)
    assert [counts[n].tolist() for n in (0, 1)] == [(expected * n).tolist() for n in (13, 15)]
    assert file.stat().st_size < 2 * expected.nbytes + 400


def test_totals_agree_with_the_plans(prepared):
    server, usage = Server(prepared, width="tiers"), Usage()
    gates, experts = torch.rand(2, 50, 8, generator=generator(0)).topk(4)
    server.route(experts, gates, 50)
    totals = server.watch(None, experts, gates, tokens=50, flag=TokenFlag.DECODE.value).totals()
    flags = torch.full((50,), TokenFlag.DECODE.value, dtype=torch.uint8)
    for index, layer in server.pack.layers.items():
        plan = make_plan(experts[index], gates[index], flags, server.experts.rules[index], 2)
        assert set(plan.blocks.flatten().tolist()) == {0, 1, 2}
        usage.add(index, layer.shape, plan)
    assert totals[:4] == (0, 100, 0, round(100 * usage.mean_critical))
    assert totals.bytes_read == round(usage.read_bits / 8 * 400 * layer.shape.expert_weights)


def test_a_failed_save_warns_and_spares_the_server(prepared, tmp_path, warnings):
    server = Server(prepared)
    monitor = RoutingMonitor(server.pack, server.layers, tmp_path / "counts")
    (tmp_path / "counts.part").mkdir()
    server.route(*NARROW, tokens=4)
    monitor.close()
    assert len(warnings()) == 1 and "Cannot save routing counts" in warnings()[0]


@pytest.mark.parametrize(
    ("tensors", "facts", "cause"),
    [
        (None, {}, "not such a file"),
        ({}, {"kind": "weights"}, "did not write it"),
        ({}, {"pack": "another"}, "another pack"),
        ({"0": np.ones((8, 9), int)}, {}, "'0' does not fit"),
        ({"2": np.ones((8, 8), int)}, {}, "'2' does not fit"),
        ({"0": -np.ones((8, 8), int)}, {}, "impossible count"),
    ],
)
def test_any_other_file_is_refused_and_kept(own_copy, command, tensors, facts, cause):
    server, file = Server(own_copy), own_copy / "notes"
    file.write_text("My only copy of something.")
    if tensors is not None:
        save_file(tensors, file, {"kind": KIND, "pack": server.pack.fingerprint} | facts)
    before = file.read_bytes()
    with pytest.raises(HybridMoEError, match=cause):
        RoutingMonitor(server.pack, server.layers, file)
    with pytest.raises(SystemExit, match=cause):
        command("tune", own_copy, "--routing", file)
    assert file.read_bytes() == before


def test_too_few_counts_are_refused(own_copy, command):
    Server(own_copy).watch(own_copy / "counts", *NARROW, tokens=7)
    with pytest.raises(SystemExit, match="counted 7 tokens"):
        command("tune", own_copy, "--routing", own_copy / "counts")


def test_tiers_need_a_profile_that_has_them(tiny, own_copy):
    path = own_copy / "profile.json"
    replace(Profile.load(path), tiers={}).save(path)
    for folder in (own_copy, tiny.folder):
        with pytest.raises(HybridMoEError, match=r"no profile with tiers\. `hybrid-moe tune`"):
            Server(folder, width="tiers")


@pytest.mark.slow
@pytest.mark.parametrize("device_budget", ["auto", "50%"])
def test_vllm_serves_tiers_warns_of_drift_and_saves_counts(own_copy, command, device_budget):
    file, log = own_copy / "counts", own_copy / "server.log"
    settings = {"width": "tiers", "routing_file": str(file), "device_budget": device_budget}
    pack, expected = Server(own_copy).pack, [2 * 3 * 702] * 2

    def saved():
        return [int(couples.sum()) for couples in read_counts(file, pack).values()]

    with serve(own_copy, own_copy, **settings) as server:
        client, options = client_of(server), {"max_tokens": 3, "extra_body": {"ignore_eos": True}}
        for letter in "xyz":
            client.completions.create(model=str(own_copy), prompt=letter * 700, **options)
        deadline = time.monotonic() + 60
        while saved() != expected and time.monotonic() < deadline:
            time.sleep(0.2)
    assert saved() == expected and log.read_text().count("Routing has drifted") == 1
    assert command("tune", own_copy, "--routing", file)["tiers_read_bits"] > 0
