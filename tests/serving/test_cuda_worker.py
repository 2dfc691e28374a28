"""The CUDA platform on a pretended GPU: the flags that it refuses, and its worker's warm-up."""

from importlib.metadata import version

import pytest

from support.models import tiny_model
from support.pretended_gpu import reports, started
from vllm_hybrid_moe.layout import TokenFlag

TWO_GPUS = {"tensor_parallel_size": 2}
ONCE_PER_REGIME = "VLLM_CUDAGRAPH_WARMUP_ONCE_PER_REGIME"
# With whatever vLLM itself demands beside each, so that the refusal is ours.
REFUSED = {
    "--enable-expert-parallel": {"enable_expert_parallel": True},
    "--enable-eplb": {"enable_eplb": True, "enable_expert_parallel": True, **TWO_GPUS},
    "--data-parallel-size": {"data_parallel_size": 2},
    "--prefill-context-parallel-size": {"prefill_context_parallel_size": 2},
    "--monokernel": {"kernel_config": {"monokernel": True}},
    "--enable-dbo": {"enable_dbo": True, "all2all_backend": "deepep_low_latency"},
    "--enable-lora": {"enable_lora": True},
    "--enable-sleep-mode": {"enable_sleep_mode": True},
    "--enable-return-routed-experts": {"enable_return_routed_experts": True},
    "--load-format dummy": {"load_format": "dummy"},
    "--config-format mistral": {"config_format": "mistral"},
    "--quantization experts_int8": {"quantization": "experts_int8"},
}
if not version("vllm").startswith("0.35."):
    REFUSED[f"{ONCE_PER_REGIME}=1"] = {
        "environment": {ONCE_PER_REGIME: "1"},
    }

STARTED = {
    "roomy": {},
    "tight": {"card": {"size": 4.25}},
    "stated": {"settings": {"device_budget": "50%"}},
}


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    tiny_model(folder := tmp_path_factory.mktemp("model"))
    cases = REFUSED | STARTED
    return reports({name: {"model": str(folder), **case} for name, case in cases.items()}, folder)


@pytest.mark.parametrize("flag", REFUSED)
def test_a_flag_that_cannot_work_is_refused_by_name(report, flag):
    error = report[flag]["error"]
    refusal = error.splitlines()[-1]
    assert "HybridMoEError: --moe-backend hybrid does not work with" in refusal, error
    assert flag in refusal and not report[flag]["converted"]


def test_our_classes_extend_vllms(report):
    workers, runners = started(report["roomy"])[0]["classes"]
    assert workers[1:4] == ["HybridCudaWorker", "HybridWorker", "Worker"]
    assert runners[:3] == ["HybridRunner", "Runner", "GPUModelRunner"]


def test_only_real_steps_reach_the_experts(report):
    """Among the others are the profile run, autotuning, capture and vLLM's own sizing steps."""
    *made_up, real = [flags for _, flags in started(report["roomy"])[0]["events"] if flags]
    assert len(made_up) > 6 and all(flags == [TokenFlag.PADDING] * 2 for flags in made_up)
    assert real == [TokenFlag.DECODE, TokenFlag.PADDING]


@pytest.mark.parametrize(
    ("name", "order"),
    [
        ("roomy", ["reserve", "self-test", "capture"]),
        ("tight", ["capture", "reserve", "self-test"]),
        ("stated", ["reserve", "self-test", "capture"]),
    ],
)
def test_the_cache_is_filled_once_and_then_tested(report, name, order):
    (worker,) = started(report[name])
    assert [event for event, _ in worker["events"] if event != "step"] == order
    assert worker["experts"] > 0
    assert (worker["experts"] == worker["pack"]) == (name != "stated")
