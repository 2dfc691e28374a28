"""Starting on a pretended card with 1.5 GiB in use: models of true size, with no weights."""

import json
import os
from pathlib import Path

import pytest

from support.pretended_gpu import reports, started
from support.pretended_gpu.weightless import save_weightless

GIB = 2**30
MOST_IDLE = 1.5 * GIB
EXAMPLES = Path(__file__).parents[2] / "examples" / "models"
LAYERS = {"Qwen3-235B-A22B": 12, "DeepSeek-V3": 5}
LONGEST, QWEN_TOKEN_BYTES = 40960, 12 * 4 * 256 * 2
SMALL = {
    "auto": {"card": {"size": 10}, "builder": True},
    "short": {"card": {"size": 8}},
    "short, exact": {"card": {"size": 8}, "settings": {"dense": "source"}},
    "flags": {
        "card": {"size": 10},
        "max_model_len": LONGEST,
        "max_num_batched_tokens": 512,
        "max_cudagraph_capture_size": 256,
    },
    "heavier than thought": {"card": {"size": 10, "graphs": 3.25}},
    "too heavy": {"card": {"size": 10, "activations": 20}},
    "fixed KV": {"card": {"size": 10}, "kv_cache_memory_bytes": GIB // 2},
    # With no virtual memory, as under WSL, and no streaming.
    "plain": {
        "card": {"maps": False},
        "settings": {"stream_from": "never"},
    },
    "half of the card": {"card": {"size": 24}, "gpu_memory_utilization": 0.5},
    "shared": {"card": {"size": 16, "in_use": 6}},
    "any length": {"card": {"size": 10}, "max_model_len": -1},
    "busy": {"card": {"in_use": 22}},
    "late": {"card": {"in_use": 22}, "_api_process_count": 2, "_api_process_rank": 1},
    "greedy": {"settings": {"device_budget": "20GiB"}},
    "close": {"card": {"size": 10}, "settings": {"device_budget": "4.5GiB"}, "fetched": False},
    "latent": {"model": "DeepSeek-V3", "card": {"size": 16}},
}
# A folder for each published model, named as on the hub with -- for /, that holds its config.json.
CONFIGS = os.environ.get("HYBRID_MOE_CONFIGS")
QWEN_30B, QWEN_235B = "Qwen--Qwen3-30B-A3B", "Qwen--Qwen3-235B-A22B"
GPT_OSS, DEEPSEEK = "openai--gpt-oss-120b", "deepseek-ai--DeepSeek-V3"
FITTING = [
    *((model, size, "") for model in (QWEN_30B, GPT_OSS) for size in (12, 16, 24)),
    (QWEN_235B, 24, ""),
    (DEEPSEEK, 32, ""),
    (DEEPSEEK, 80, "pipeline_parallel_size"),
    (DEEPSEEK, 80, "tensor_parallel_size"),
]
WITH_STATE = "Qwen3-Next-80B-A3B", 16, "no virtual memory"
TOO_LARGE = [(QWEN_235B, 12, ""), (DEEPSEEK, 24, "")]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    root, models = tmp_path_factory.mktemp("small"), {}
    for name, layers in LAYERS.items():
        config = json.loads((EXAMPLES / name / "config.json").read_text())
        config |= {"num_hidden_layers": layers, "vocab_size": 16384}
        models[name] = save_weightless(config, root / name)
    chosen = {name: models[case.get("model", "Qwen3-235B-A22B")] for name, case in SMALL.items()}
    return reports({name: case | {"model": chosen[name]} for name, case in SMALL.items()}, root)


def is_rounded(report):
    methods = {layer["method"] for layer in started(report)[0]["linear"].values()}
    is_logged = "rounded to 8 bits" in report["log"]
    assert is_logged == ("Fp8PerTensorOnlineLinearMethod" in methods)
    return is_logged


def assert_filled(report):
    for worker in started(report):
        assert worker["idle"] < MOST_IDLE and worker["experts"] > 0
        assert report["expected"] == worker["expected"] <= worker["experts"]
    largest = max(worker["dense"] for worker in report["workers"])
    assert report["estimate"]["dense"] == pytest.approx(largest, rel=0.03)
    assert min(worker["experts"] for worker in report["workers"]) == pytest.approx(
        report["estimate"]["experts"], abs=GIB, rel=0.03
    )


def assert_refused(report, cause):
    assert not report["converted"]
    refusal = report["error"].splitlines()[-1]
    assert "HybridMoEError" in refusal and cause in refusal, refusal


@pytest.mark.parametrize("name", ["auto", "short", "flags", "fixed KV", "latent"])
def test_the_card_is_filled_as_forecast_and_the_largest_step_still_fits(small, name):
    assert_filled(small[name])


def test_with_no_length_given_the_experts_get_most_and_the_log_says_so(small):
    (worker,), context = started(report := small["auto"]), report["context"]
    assert 8192 < context < LONGEST and f"may have {context} tokens" in report["log"]
    assert context * QWEN_TOKEN_BYTES <= worker["kv"] < worker["experts"] / 2


def test_dense_layers_are_rounded_only_where_the_card_is_short_and_that_is_allowed(small):
    assert [is_rounded(small[n]) for n in ("auto", "short", "short, exact")] == [False, True, False]
    assert started(small["short"])[0]["experts"] > started(small["short, exact"])[0]["experts"]


def test_a_length_of_minus_one_is_chosen_as_if_left_out(small):
    assert small["any length"]["context"] == small["auto"]["context"]
    assert not is_rounded(small["any length"])


def test_the_recipe_does_not_count_on_memory_that_others_have(small):
    assert_filled(small["shared"])
    assert small["shared"]["expected"] > 0


def test_a_second_api_server_is_not_refused_the_card_that_its_engine_fills(small):
    assert "error" not in small["late"] and not small["late"]["converted"]


def test_flags_win(small):
    assert [small["flags"][key] for key in ("context", "batch", "captured")] == [LONGEST, 512, 256]
    assert started(small["fixed KV"])[0]["kv"] == pytest.approx(GIB / 2, rel=0.01)
    # vLLM's share holds neither the CUDA context nor what others use.
    (half,) = started(small["half of the card"])
    assert half["idle"] == pytest.approx((12 - 1.5 - 0.6) * GIB, abs=GIB / 4)
    assert half["expected"] <= half["experts"]


def test_steps_are_long_enough_to_stream_where_there_is_room(small):
    sizes = {name: (report.get("batch"), report.get("captured")) for name, report in small.items()}
    assert sizes["half of the card"] == (8192, 128)
    assert sizes["auto"] == (4096, 128)
    assert sizes["plain"][0] == 2048


def test_a_hopeful_estimate_shortens_the_context_and_does_not_fail(small):
    started(report := small["heavier than thought"])
    assert report["context"] < small["auto"]["context"]


def test_a_driver_with_no_virtual_memory_leaves_the_experts_their_share(small):
    (worker,) = started(report := small["plain"])
    assert worker["kv"] >= report["context"] * QWEN_TOKEN_BYTES
    assert worker["experts"] > 0.9 * report["estimate"]["experts"] and worker["idle"] < MOST_IDLE


def test_the_pretended_card_runs_out_of_memory(small):
    assert "OutOfMemoryError" in small["too heavy"]["error"].splitlines()[-1]


def test_what_cannot_fit_is_refused_before_conversion(small):
    assert_refused(small["busy"], "stop the programs")
    assert_refused(small["greedy"], "`device_budget` asks for")
    assert_refused(small["close"], "It is close")


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    if not CONFIGS:
        pytest.skip("needs the published configurations: set HYBRID_MOE_CONFIGS")
    root, cases = tmp_path_factory.mktemp("published"), {}
    for model, size, split in [*FITTING, WITH_STATE, *TOO_LARGE]:
        if not (root / model).exists():
            config = json.loads(Path(CONFIGS, model, "config.json").read_text())
            save_weightless(config, root / model)
        case = {"model": str(root / model), "card": {"size": size, "maps": "virtual" not in split}}
        cases[f"{model} {size} {split}"] = case | ({split: 2} if "parallel" in split else {})
    return reports(cases, root)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "size", "split"), FITTING)
def test_a_published_model_starts(published, model, size, split):
    assert_filled(report := published[f"{model} {size} {split}"])
    assert report["context"] >= 8192
    assert is_rounded(report) == ((model, size) in [(QWEN_235B, 24), (GPT_OSS, 12)])
    for worker in report["workers"]:
        sizes = (f"{key} {worker[key] / GIB:.2f}" for key in ("dense", "kv", "experts", "idle"))
        print(model, size, split, f"context {report['context']}", *sizes)


@pytest.mark.slow
def test_a_fixed_kv_cache_has_a_state_for_each_request(published):
    (worker,) = started(report := published["{} {} {}".format(*WITH_STATE)])
    # The estimate counts one request's state, and 32 requests' take 1.2 GiB.
    assert worker["kv"] > report["estimate"]["kv"] + GIB
    assert worker["idle"] < MOST_IDLE and report["expected"] <= worker["experts"]


@pytest.mark.slow
@pytest.mark.parametrize(("model", "size", "split"), TOO_LARGE)
def test_a_published_model_that_is_too_large_is_refused(published, model, size, split):
    assert_refused(published[f"{model} {size} {split}"], "It would fit with")
