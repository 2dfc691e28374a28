"""What one request may ask of a server, and that no other suffers for it."""

import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from itertools import islice

import pytest

from support.fuzz import PATIENCE_SECONDS, Fuzzer, post
from support.models import GRANITE, tiny_model
from support.servers import client_of, serve
from vllm_hybrid_moe.plugin import door

STORY = "The lighthouse keeper woke before dawn, and"


def complete(server, **fields):
    body = {"model": GRANITE, "prompt": STORY, "max_tokens": 2, "temperature": 0} | fields
    status, text = post(server, "/v1/completions", body)
    return status, json.loads(text)


def chances(server, level=None, **fields):
    extra = {"vllm_xargs": {"hybrid_moe_quality": level}} if level else {}
    _, reply = complete(server, max_tokens=12, ignore_eos=True, logprobs=0, **extra, **fields)
    return reply["choices"][0]["logprobs"]["token_logprobs"]


def test_levels_in_one_batch_give_their_solo_answers(granite_server):
    levels = "best", "balanced", "fast"
    alone = [chances(granite_server, level) for level in levels]
    assert len(set(map(tuple, alone))) == 3 and chances(granite_server) == alone[1]
    assert chances(granite_server, " Fast") == alone[2]
    with ThreadPoolExecutor(3) as clients:
        assert list(clients.map(lambda level: chances(granite_server, level), levels)) == alone


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"vllm_xargs": {"hybrid_moe_quality": "bets"}}, "one of best, balanced, fast"),
        ({"vllm_xargs": {"hybrid_moe_critical": 2}}, "Only hybrid_moe_quality"),
        ({"vllm_xargs": {"critical": "all"}}, "Only hybrid_moe_quality"),
        ({"logit_bias": dict.fromkeys(map(str, range(1025)), 1)}, "at most 1024"),
        ({"allowed_token_ids": list(range(1025))}, "at most 1024"),
        ({"min_tokens": 1, "stop_token_ids": list(range(1, 129))}, "at most 128"),
        ({"repetition_penalty": 1e39}, "must be from"),
    ],
)
def test_what_would_fail_in_a_worker_is_refused_at_the_door(granite_server, fields, advice):
    status, reply = complete(granite_server, **fields)
    assert status == 400 and advice in reply["error"]["message"]


def test_what_is_at_a_limit_is_served(granite_server):
    fields = {"min_tokens": 1, "stop_token_ids": list(range(128)), "repetition_penalty": 1e30}
    fields |= {"logit_bias": dict.fromkeys(map(str, range(1024)), 1)}
    assert complete(granite_server, allowed_token_ids=list(range(1024)), **fields)[0] == 200


@pytest.mark.parametrize("module", ["cpu.logits_processors", "gpu.sample.logit_bias"])
def test_the_limits_are_those_of_vllms_samplers(module):
    theirs = import_module(f"vllm.v1.worker.{module}")
    assert theirs.MAX_NUM_ALLOWED_TOKEN_IDS == door.MAX_TOKEN_IDS
    assert theirs.MAX_NUM_LOGIT_BIAS_TOKENS == door.MAX_TOKEN_IDS
    assert theirs.MAX_NUM_STOP_TOKEN_IDS == door.MAX_STOP_TOKENS


def test_a_long_prompt_is_cut_up_while_another_request_decodes(granite_server):
    create = client_of(granite_server).completions.create
    options = {"model": GRANITE, "max_tokens": 10_000, "extra_body": {"ignore_eos": True}}
    with create(prompt=STORY, stream=True, **options) as stream, ThreadPoolExecutor() as clients:
        next(stream)
        # One step could hold it, and chunks start small and at most double.
        long = clients.submit(complete, granite_server, prompt=list(range(100, 2000)), max_tokens=1)
        steps = next(count for count, _ in enumerate(stream) if long.done())
    assert long.result()[0] == 200 and steps > 3


def fuzz_beside_a_stream(server, count):
    requests = list(islice(Fuzzer(server, GRANITE, random.Random(count)).requests(), count))
    answer = chances(server)
    with ThreadPoolExecutor(4) as clients:
        sent = [clients.submit(post, server, *request, PATIENCE_SECONDS) for request in requests]
        while not sent[-1].done():
            assert chances(server) == answer
    statuses = Counter(reply.result()[0] for reply in sent)
    print(statuses)
    assert chances(server) == answer
    assert min(statuses[200], statuses[400]) > count / 10


def test_no_request_harms_a_steady_stream(granite_server):
    fuzz_beside_a_stream(granite_server, 150)


@pytest.mark.slow
def test_nor_do_five_thousand(tmp_path):
    from transformers import AutoTokenizer

    (tokenizer := AutoTokenizer.from_pretrained(GRANITE)).save_pretrained(tmp_path)
    tiny_model(tmp_path, "qwen3_moe", vocab_size=len(tokenizer))
    tools = "--enable-auto-tool-choice", "--tool-call-parser", "granite"
    with serve(str(tmp_path), tmp_path, "--served-model-name", GRANITE, *tools) as server:
        fuzz_beside_a_stream(server, 5000)
