"""Granite as users meet it: a server with the `openai` client, and `LLM()`."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.models import GRANITE
from support.servers import client_of, metric, serve, url_of, user_environment
from vllm_hybrid_moe.bench.serving import WORKLOADS, compare
from vllm_hybrid_moe.native.library import instruction_set

EXAMPLES = Path(__file__).parents[2] / "examples"
CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Italy": "Rome",
    "Spain": "Madrid",
    "Germany": "Berlin",
    "Egypt": "Cairo",
    "Russia": "Moscow",
    "Greece": "Athens",
}


@pytest.fixture(scope="module", params=["local", pytest.param("ray", marks=pytest.mark.slow)])
def pool(request):
    return request.param


@pytest.fixture(scope="module")
def server(pool, request, tmp_path_factory):
    if pool == "local":
        yield request.getfixturevalue("granite_server")
        return
    with serve(GRANITE, tmp_path_factory.mktemp("server"), pool=pool) as server:
        yield server


def say(role, content):
    return {"role": role, "content": content}


def chat(server, messages, stream=False):
    reply = client_of(server).chat.completions.create(
        model=GRANITE, messages=messages, temperature=0, max_tokens=24, stream=stream
    )
    if stream:
        return "".join(piece.choices[0].delta.content or "" for piece in reply)
    return reply.choices[0].message.content


def run_example(name, *arguments):
    command = [sys.executable, EXAMPLES / name, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, env=user_environment())
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("stream", [False, True])
def test_eight_at_once_get_right_answers(server, stream):
    def ask(country):
        return chat(server, [say("user", f"What is the capital of {country}?")], stream)

    with ThreadPoolExecutor(len(CAPITALS)) as clients:
        for answer, capital in zip(clients.map(ask, CAPITALS), CAPITALS.values(), strict=True):
            assert capital in answer


def test_a_second_turn_hits_the_prefix_cache(server):
    story = "My dog is called Biscuit. " + "We walk by the river every morning. " * 40
    messages = [say("user", story + "Say hello.")]
    messages += [say("assistant", chat(server, messages)), say("user", "What is my dog called?")]
    before = metric(server, "vllm:prefix_cache_hits_total")
    assert "Biscuit" in chat(server, messages)
    assert metric(server, "vllm:prefix_cache_hits_total") - before >= 256


def test_one_line_says_what_runs_where(server, pool):
    (line,) = re.findall("Hybrid MoE: (.*)", server.log.read_text())
    sizes = r"recipe 6bit, 0\.00 GB on the device, 0\.91 GB on the host"
    assert re.match(rf"{sizes}, pool {pool}, units \d+, threads \d+, {instruction_set()}", line)


def test_the_client_example(granite_server):
    assert "Paris" in run_example("chat_client.py", "--url", url_of(granite_server))


def test_the_benchmark_drives_a_real_server(granite_server):
    before = metric(granite_server, "vllm:generation_tokens_total")
    rows = list(compare({"ours": granite_server}, {}, peers=["ours"], turns=1))
    assert [(row["work"], row["x ours"]) for row in rows] == [(work, 1) for work in WORKLOADS]
    assert all(row["tokens_s"] > 0 and row["first_token_p50_ms"] > 0 for row in rows)
    asked = sum(workload.requests * workload.new_tokens for workload in WORKLOADS.values())
    assert metric(granite_server, "vllm:generation_tokens_total") - before >= asked


@pytest.mark.slow
@pytest.mark.parametrize("chosen", ["local", "ray"])
def test_the_offline_example(chosen):
    output = run_example("offline_batch.py", "--pool", chosen)
    assert f"pool {chosen}" in output
    for country, capital in CAPITALS.items():
        assert re.search(f"^{country}: .*{capital}", output, re.MULTILINE)


@pytest.mark.slow
def test_the_transformers_example():
    assert "scatter" in run_example("transformers_generate.py").lower()
