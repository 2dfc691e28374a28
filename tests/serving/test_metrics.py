"""Our series on /metrics, and the trace, against what the requests were."""

import json
import time
from collections import Counter

import pytest

from support.models import GRANITE, tiny_model
from support.servers import client_of, metric, serve, user_environment
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.moe.trace import clear_trace

PROMPT, NEW = 40, 9


def ours(server, name, **labels):
    return metric(server, f"vllm:hybrid_moe_{name}_total", **labels)


def request_and_wait(server, model):
    """Returns what each series gained."""

    def read():
        found = {
            (name, phase): ours(server, name, phase=phase)
            for name in ("tokens", "critical_experts")
            for phase in ("prefill", "decode")
        }
        return found | {
            name: ours(server, name)
            for name in ("read_bytes", "pool_read_bytes", "pool_busy_seconds")
        }

    def wait_until_current():
        computed = metric(server, "vllm:prompt_tokens_by_source_total", source="local_compute")
        later = metric(server, "vllm:generation_tokens_total")
        later -= metric(server, "vllm:request_success_total")
        deadline = time.monotonic() + 60
        while ours(server, "tokens") < computed + later - 0.5:
            assert time.monotonic() < deadline
            time.sleep(0.2)

    wait_until_current()
    before = read()
    client_of(server).completions.create(
        model=model, prompt=list(range(7, 7 + PROMPT)), max_tokens=NEW, extra_body={"ignore_eos": 1}
    )
    wait_until_current()
    return {key: value - before[key] for key, value in read().items()}


def check_counts(gained, critical, top_k):
    assert gained["tokens", "prefill"] == pytest.approx(PROMPT)
    assert gained["tokens", "decode"] == pytest.approx(NEW - 1)
    # Every expert of the first token is critical.
    assert gained["critical_experts", "prefill"] == pytest.approx(top_k + critical * (PROMPT - 1))
    assert gained["critical_experts", "decode"] == pytest.approx(critical * (NEW - 1))
    assert gained["pool_busy_seconds"] > 0
    assert gained["pool_read_bytes"] == gained["read_bytes"]


def test_granite(granite_server):
    gained = request_and_wait(granite_server, GRANITE)
    check_counts(gained, critical=8, top_k=8)
    bits = gained["read_bytes"] * 8 / (24 * 8 * 3 * 1024 * 512)
    # The prompt reads every plane, and a decoded token its base and some rows.
    assert 2.1 < (bits - PROMPT * (6 + 1 / 64)) / (NEW - 1) < 4
    assert ours(granite_server, "unit_restarts") == 0
    best, balanced, fast = (
        metric(granite_server, "vllm:hybrid_moe_level_read_bits", level=level)
        for level in ("best", "balanced", "fast")
    )
    assert best == pytest.approx(6 + 1 / 64, abs=0.01) and 2 < fast < 0.8 * balanced < 2.4


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        ("--pipeline-parallel-size", "2", "--distributed-executor-backend", "ray"),
        ("--tensor-parallel-size", "2"),
    ],
    ids=["pipeline", "tensor"],
)
def test_two_workers_count_each_token_once_and_share_a_trace(tmp_path, flags):
    tiny_model(model := tmp_path / "model")
    environment = user_environment(VLLM_LOG_STATS_INTERVAL="0.5")
    trace = tmp_path / "a trace.json"
    settings = {"critical": 1, "trace_file": str(trace), "host_budget": "50%"}
    flags = *flags, "--skip-tokenizer-init"
    with serve(model, tmp_path, *flags, environment=environment, **settings) as server:
        check_counts(request_and_wait(server, str(model)), critical=1, top_k=2)
        assert 0 < ours(server, "cache_hits", cache="host") < ours(server, "cache_lookups")
        assert ours(server, "streamed_bytes", to="host") > 0
        for worker in "01":
            assert ours(server, "pool_busy_seconds", worker=worker, unit="0") > 0
    events = json.loads(trace.read_text().rstrip(",\n") + "]")
    spans = [event for event in events if event["ph"] == "X"]
    assert Counter(span["pid"] for span in spans if span["name"] == "step") == {1: NEW, 2: NEW}
    for layer in (span for span in spans if span["name"] in ("layer 0", "layer 1")):
        assert any(
            step["ts"] <= layer["ts"] and layer["ts"] + layer["dur"] <= step["ts"] + step["dur"]
            for step in spans
            if step["name"] == "step" and step["pid"] == layer["pid"]
        )
    assert {"layer 0", "layer 1", "layer 1 with the pool"} <= {span["name"] for span in spans}


def test_only_an_earlier_trace_is_replaced(tmp_path):
    (trace := tmp_path / "trace.json").write_text('[\n{"ph": "M"},\n')
    (other := tmp_path / "notes.json").write_text("[1]")
    clear_trace(trace)
    with pytest.raises(HybridMoEError, match="is not a trace"):
        clear_trace(other)
    assert not trace.exists() and other.read_text() == "[1]"
