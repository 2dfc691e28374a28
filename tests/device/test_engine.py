"""The device inside real vLLM, against Transformers with the reference for its experts."""

import gc
import os
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

from support.devices import FREE_LINK
from support.models import GRANITE, tiny_model
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.layout import TokenFlag
from vllm_hybrid_moe.native.channel import Status
from vllm_hybrid_moe.routing.router import select_experts

PROMPT = [5, 77, 301, 12, 9, 140]
# Of a log-probability, as a share of their spread. Running the wrong planes costs over 10 %.
ROUNDING = 0.03


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tiny_model(folder := tmp_path_factory.mktemp("model"), intermediate_size=128)
    return folder


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")


@contextmanager
def engine(model, options=None, **settings):
    from vllm import LLM

    llm = LLM(
        str(model),
        moe_backend="hybrid",
        additional_config={"hybrid_moe": {"dense": "source", "threads": 1, **settings}},
        **{
            "skip_tokenizer_init": True,
            "max_logprobs": -1,
            "max_model_len": 256,
            **(options or {}),
        },
    )
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        del llm
        gc.collect()


def worker_of(llm):
    return llm.collective_rpc(lambda worker: worker)[0]


def served(llm):
    return worker_of(llm).get_model().hybrid_moe


def generate(llm, prompt, tokens, logprobs=-1, temperature=0):
    from vllm import SamplingParams

    params = SamplingParams(
        temperature=temperature, seed=0, max_tokens=tokens, ignore_eos=True, logprobs=logprobs
    )
    return llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)[0].outputs[0]


def log_probabilities(output):
    return torch.tensor([[step[n].logprob for n in range(len(step))] for step in output.logprobs])


def record_routing(llm):
    """From now on: each layer's experts and gates for every token, from the engine's logits."""
    routing = {layer.index: [] for layer in served(llm).layers}

    def recording(layer, forward, x, route, logits, flags):
        routing[layer.index].extend(zip(*select_experts(logits, layer.router), strict=True))
        return forward(x, route, logits, flags)

    for layer in served(llm).layers:
        layer._forward = partial(recording, layer, layer._forward)
    return routing


def from_reference(model, prompt, output, routing=None, **settings):
    from vllm_hybrid_moe.adapters.skeleton import load_skeleton
    from vllm_hybrid_moe.checkpoint.reader import Checkpoint
    from vllm_hybrid_moe.config import Settings
    from vllm_hybrid_moe.moe.experts import open_experts
    from vllm_hybrid_moe.moe.reference import reference
    from vllm_hybrid_moe.routing.plan import make_plan

    experts = open_experts(model, Settings.parse({"threads": 1, **settings}))

    def run(index, x, chosen, gates, flags):
        if routing:
            theirs, their_gates = map(torch.stack, zip(*routing[index][: len(x)], strict=True))
            # A tipped tie swaps two ranks or the last expert, and leaves each rank's gate alone.
            assert (theirs[:, :, None] != chosen[:, None]).all(2).sum(1).max() <= 1
            torch.testing.assert_close(their_gates, gates, rtol=0, atol=0.02)
            chosen = theirs
        layer = experts.pack.layers[index]
        plan = make_plan(chosen, gates, flags, experts.rules[index], layer.shape.blocks)
        return reference(x, plan, layer)

    ids = torch.tensor([[*prompt, *output.token_ids[:-1]]])
    phases = (torch.arange(ids.shape[1]) >= len(prompt)) * TokenFlag.DECODE.value
    logits = load_skeleton(Checkpoint(model), run, torch.float32)[0](
        ids, token_phases=phases
    ).logits
    return logits[0, len(prompt) - 1 :].log_softmax(-1)


def miss(output, right):
    """Of the worst token."""
    return ((log_probabilities(output) - right).std(-1) / right.std(-1)).max().item()


def test_the_emulated_device_caches_streams_and_decodes(model, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    prompt = list(range(20, 36))
    with engine(model, device_budget="25%", critical=1, stream_from=12) as llm:
        work = served(llm).experts.workspace
        work.costs, sent = FREE_LINK, work.streamer.sent_bytes
        output = generate(llm, prompt, 10)
        assert work.streamer.sent_bytes > sent
        generate(llm, prompt, 24, None)
        assert 0 < work.cache.hits < work.cache.lookups
    assert miss(output, from_reference(model, prompt, output, critical=1)) < ROUNDING
    assert miss(output, from_reference(model, prompt, output, critical="all")) > ROUNDING


# A count of critical experts gets tiles. "auto" gets rows, but only if the cache has no tiles.
@pytest.mark.slow
@pytest.mark.usefixtures("empty_cache")
@pytest.mark.parametrize(
    ("budget", "share", "critical"),
    [(0, 0, 1), ("25%", 0.25, 1), ("100%", 1, 1), ("25%", 0.25, "auto")],
)
def test_triton_kernels_and_a_ray_pool(model, budget, share, critical, record_property):
    with engine(model, pool="ray", device_budget=budget, critical=critical, stream_from=12) as llm:
        assert served(llm).experts.pack.origin.recipe == ("6bit" if critical == "auto" else "3+2")
        work = served(llm).experts.workspace
        assert "Triton" in work.device.kernels.name and work.pool.kind == "ray"
        assert work.cache.nbytes == share * work.cache.base_bytes
        work.costs, sent = FREE_LINK, work.streamer.sent_bytes
        short = generate(llm, PROMPT, 3)
        assert work.streamer.sent_bytes == sent
        long = generate(llm, long_prompt := list(range(20, 36)), 1)
        assert 0 < work.streamer.sent_bytes - sent <= served(llm).experts.host_bytes
    for prompt, output in (PROMPT, short), (long_prompt, long):
        record_property(
            "miss", error := miss(output, from_reference(model, prompt, output, critical=critical))
        )
        assert error < ROUNDING
    assert miss(short, from_reference(model, PROMPT, short, critical="all")) > ROUNDING


# A budget of 0 would leave the emulated device out altogether, and one byte holds no base either.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("budget", "share", "recipe"),
    [("1b", 0, "3+2"), ("25%", 0.25, "3+2"), ("100%", 1, "3+2"), ("25%", 0.25, "6bit")],
)
def test_granite_on_the_emulated_device(budget, share, recipe, monkeypatch, record_property):
    from transformers import AutoTokenizer

    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    prompt = AutoTokenizer.from_pretrained(GRANITE)("The capital of France is").input_ids
    with engine(GRANITE, recipe=recipe, device_budget=budget, stream_from=len(prompt)) as llm:
        work = served(llm).experts.workspace
        work.costs, sent = FREE_LINK, work.streamer.sent_bytes
        # Among 24 layers some top-k is nearly a tie, and which way it tips differs by CPU.
        routing = record_routing(llm)
        output = generate(llm, prompt, 4)
        assert work.streamer.sent_bytes > sent
        generate(llm, prompt[:2], 24, None)
        assert work.cache.nbytes / work.cache.base_bytes == pytest.approx(share, abs=0.01)
        if 0 < share < 1:
            assert (
                work.cache.copies
                and work.cache.hits > work.cache.lookups * work.cache.held[0].mean()
            )
    right = from_reference(GRANITE, prompt, output, routing, recipe=recipe)
    divergence = (right.exp() * (right - log_probabilities(output))).sum(-1)
    record_property("kl", divergence.tolist())
    # With tiles, rounding gives 0.00013, and quantising the experts 0.05.
    # Rows round coarser and can tip: the pool is 0.001 from itself when its inputs move by 0.1 %.
    assert divergence.mean() < {"3+2": 0.0005, "6bit": 0.005}[recipe]
    assert right.argmax(-1).tolist() == list(output.token_ids)


def bytes_read(llm):
    """By the pool, and in all, as /metrics would have them."""
    from vllm_hybrid_moe.plugin.metrics import _terms

    terms = list(_terms(llm.collective_rpc("hybrid_moe_reading")))
    names = "pool_read_bytes", "read_bytes"
    return np.array([sum(value for series, value in terms if series == (n,)) for n in names])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("budgets", "most"),
    [
        ({"device_budget": "200MB"}, 0.5),
        ({"device_budget": "1GB"}, 0),
        ({"device_budget": "455MB", "host_budget": "50%"}, 0.6),
    ],
    ids=["a fifth", "all", "half and half"],
)
def test_granites_device_takes_bytes_off_the_pool(budgets, most, monkeypatch, record_property):
    from transformers import AutoTokenizer

    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    prompt = AutoTokenizer.from_pretrained(GRANITE)("The history of Paris begins").input_ids
    with engine(GRANITE, recipe="6bit", **budgets) as llm:
        generate(llm, prompt, 24, None)
        before = bytes_read(llm), psutil.Process().io_counters().read_bytes
        # Greedy text repeats itself, which flatters a cache.
        generate(llm, prompt[:1], 128, None, temperature=1)
        by_pool, in_all = bytes_read(llm) - before[0]
        from_disk = psutil.Process().io_counters().read_bytes - before[1]
        assert served(llm).experts.disk is None
        output = generate(llm, prompt, 4)
    right = from_reference(GRANITE, prompt, output, recipe="6bit")
    divergence = (right.exp() * (right - log_probabilities(output))).sum(-1).mean().item()
    bits = in_all * 8 / (128 * 24 * 8 * 3 * 1024 * 512)
    record_property("figures", [*map(float, (by_pool / in_all, bits, from_disk, divergence))])
    assert by_pool <= most * in_all and 2.4 < bits < 3.3
    assert from_disk == 0 and divergence < 0.005


@pytest.mark.slow
def test_speculation_gives_greedy_text_and_verifies_as_decode(model, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    settings, prompt = {"device_budget": "25%", "critical": 1}, PROMPT * 3
    with engine(model, **settings) as llm:
        plain = generate(llm, prompt, 80, None).token_ids
    ngram = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
    with engine(
        model, {"speculative_config": {**ngram, "prompt_lookup_min": 1}}, **settings
    ) as llm:
        layer, steps = served(llm).layers[0], []
        forward = layer._forward
        layer._forward = lambda *inputs: steps.append(inputs[-1].tolist()) or forward(*inputs)
        assert generate(llm, prompt, 80, None).token_ids == plain
    assert steps[0] == [TokenFlag.FIRST] + [0] * (len(prompt) - 1)
    assert {flag for step in steps[1:] for flag in step} == {TokenFlag.DECODE}
    assert max(map(len, steps[1:])) == 4


@pytest.mark.slow
@pytest.mark.usefixtures("empty_cache", "spawned_ranks")
@pytest.mark.parametrize("critical", [1, "auto"])
def test_tensor_parallel_ranks_and_the_loss_of_one_pool(model, critical, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", "120")
    if critical == "auto":
        # The same rounding on every machine. On rows this short AVX2's step is a third coarser.
        monkeypatch.setenv("HYBRID_MOE_ISA", "scalar")
    tiny_model(wide := model.parent / "wide", intermediate_size=384, num_key_value_heads=2)
    options, prompt = {"tensor_parallel_size": 2}, list(range(20, 36))
    with engine(wide, options, device_budget="50%", critical=critical, stream_from=12) as llm:
        output = generate(llm, prompt, 4)

        def lose_pool_in_the_next_step(worker):
            work = worker.get_model().hybrid_moe.experts.workspace
            if worker.rank == 1:
                work.cache.between_steps = lambda: work.pool.channel.end(Status.LOST)

        llm.collective_rpc(lose_pool_in_the_next_step)
        with pytest.raises(RuntimeError):
            generate(llm, PROMPT, 1)
        rank = llm.llm_engine.model_executor.workers[1].proc
        rank.join(30)
        assert rank.exitcode == os.EX_SOFTWARE
    # Rounding tips some choices of rows: one unit with no device misses by 0.05 here.
    bound = 2 * ROUNDING if critical == "auto" else ROUNDING
    assert miss(output, from_reference(wide, prompt, output, critical=critical)) < bound
    assert miss(output, from_reference(wide, prompt, output, critical="all")) > bound


@pytest.mark.slow
@pytest.mark.usefixtures("empty_cache")
def test_a_failed_step_is_refused(model, monkeypatch):
    """What a GPU's worker does, on the emulated device."""
    from vllm.v1.outputs import AsyncModelRunnerOutput

    from vllm_hybrid_moe.plugin.worker import CheckedOutput

    monkeypatch.setattr("vllm_hybrid_moe.plugin.configuration.interprets_triton", lambda: True)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with engine(model, device_budget=0) as llm:
        work = served(llm).experts.workspace
        generate(llm, PROMPT, 2)

        def fail_on_the_device():
            work.pool.channel.end(Status.LOST)

        pending = CheckedOutput(SimpleNamespace(get_output=fail_on_the_device), [work])
        assert isinstance(pending, AsyncModelRunnerOutput)
        with pytest.raises(HybridMoEError, match="has died"):
            pending.get_output()
        with pytest.raises(HybridMoEError, match="has died"):
            generate(llm, PROMPT, 2)
