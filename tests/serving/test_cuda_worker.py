"""The CUDA platform on a pretended GPU: the flags that it refuses, and its worker's warm-up."""

from importlib.metadata import version

import pytest

from support.models import tiny_model
from support.pretended_gpu import reports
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
    "--quantization experts_int8": {"quantization": "experts_int8"},
}
if not version("vllm").startswith("0.35."):
    REFUSED[f"{ONCE_PER_REGIME}=1"] = {
        "environment": {ONCE_PER_REGIME: "1"},
        "enforce_eager": False,
    }


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    tiny_model(folder := tmp_path_factory.mktemp("model"))
    cases = REFUSED | {"worker": {"warms_up": True}}
    return reports({name: {"model": str(folder), **case} for name, case in cases.items()}, folder)


@pytest.fixture
def worker(report):
    assert "error" not in report["worker"], report["worker"]["error"]
    return report["worker"]


@pytest.mark.parametrize("flag", REFUSED)
def test_a_flag_that_cannot_work_is_refused_by_name(report, flag):
    error = report[flag]["error"]
    refusal = error.splitlines()[-1]
    assert "HybridMoEError: --moe-backend hybrid does not work with" in refusal, error
    assert flag in refusal


def test_our_classes_extend_vllms(worker):
    workers, runners = worker["classes"]
    assert workers[1:4] == ["HybridCudaWorker", "HybridWorker", "Worker"]
    assert runners[:2] == ["HybridRunner", "GPUModelRunner"]


def test_only_real_steps_reach_the_experts(worker):
    padding, decode = [TokenFlag.PADDING], [TokenFlag.DECODE]
    assert worker["flags"] == {
        **dict.fromkeys(("profile", "sizing step", "dummy run"), padding * 4),
        "after warm-up": decode * 4,
        "step": decode * 3 + padding,
    }


def test_the_bases_take_their_memory_from_the_kv_cache(worker):
    sizes = worker["bytes"]
    assert sizes["taken"] == sizes["cached"] == sizes["bases"] > 0
