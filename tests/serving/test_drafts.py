"""Drafts with experts: by the no-GPU engine, and by vLLM's own drafter in its GPU model runner."""

import shutil

import pytest
import torch

from support.engines import ENGINE, PROMPTS, engine, generate, tokens
from support.models import tiny_model
from support.prediction import with_prediction_layer
from support.sources import FORMATS, save_quantised
from support.text import byte_tokenizer, made_up_lines
from vllm_hybrid_moe.cli import main
from vllm_hybrid_moe.layout import TokenFlag

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the platform yields to a GPU")

SETTINGS = {"dense": "source", "threads": 1}
ON_A_DEVICE = SETTINGS | {"device_budget": "50%", "stream_from": 32}
DRAFTS = 3
# Of log-probabilities whose spread is 1.1.
TIE = 0.1
FEW = "--windows", "8", "--workers", "1"
OPTIONS = {"max_model_len": 256, "worker_extension_cls": "support.drafting.DraftReport"}
MTP = OPTIONS | {"speculative_config": {"method": "mtp", "num_speculative_tokens": DRAFTS}}


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


@pytest.fixture
def on_the_gpus_runner(in_this_process, spawned_ranks, monkeypatch):
    from support.drafting import INTERPRETED

    for name, value in {**INTERPRETED, "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}.items():
        monkeypatch.setenv(name, value)
    return {"worker_cls": "support.drafting.GpuRunnerWorker"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return with_prediction_layer(tmp_path_factory.mktemp("model"))


def answers(llm):
    """Seeded, and as far as the context goes."""
    return tokens(llm, temperature=0.3, seed=1), tokens(llm, [PROMPTS[1] + PROMPTS[1][:95]])


def without_drafts(model, settings=SETTINGS):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        with engine(model, settings, **OPTIONS) as llm:
            return generate(llm, logprobs=4), answers(llm)


@pytest.fixture(scope="module")
def plain(model):
    return without_drafts(model)


def verdicts(llm):
    """The rounds of drafting so far, and how many tokens were accepted in each place."""
    metrics = {m.name.removeprefix("vllm:spec_decode_num_"): m for m in llm.get_metrics()}
    return metrics["drafts"].value, metrics["accepted_tokens_per_pos"].values


def check_text(llm, greedy, tie=None):
    """A device rounds otherwise than the pool, so there a text may part at a near `tie`."""
    prompts = [result.prompt_token_ids for result in greedy]
    for ours, result in zip(tokens(llm, prompts), greedy, strict=True):
        theirs = result.outputs[0]
        for token, best, chances in zip(ours, theirs.token_ids, theirs.logprobs, strict=True):
            if token != best:
                assert tie and chances[best].logprob - chances[token].logprob < tie
                break


def check_mtp(llm, greedy, tie=None, least=2 / 3):
    """`least` is a share of first draft tokens. With the wrong experts DeepSeek's is under half."""
    check_text(llm, greedy, tie)
    rounds, accepted = verdicts(llm)
    assert rounds > accepted[0] > least * rounds and accepted[0] > accepted[-1] > 0
    report = llm.collective_rpc("draft_report")[0]
    assert report["layers"] == [1] and report["shares_pool"]
    # Neither a prompt, nor a rejected or made-up token: one row a pass for each request in a step.
    chunks = len(PROMPTS) + sum(map(len, PROMPTS)) // ENGINE["max_num_batched_tokens"] + 1
    assert report["prefill"] == 0 and 0 < report["decode"] - DRAFTS * rounds <= DRAFTS * chunks
    # What a graph would add to the last pass.
    assert sum(flag != TokenFlag.PADDING for flag in report["flags"]) <= len(PROMPTS)
    return rounds, accepted


def test_mtp_changes_no_token(model, plain):
    with engine(model, SETTINGS, **MTP) as llm:
        check_mtp(llm, plain[0])
        assert answers(llm) == plain[1]


@pytest.mark.slow
def test_vllms_drafter_makes_the_same_drafts_as_ours_with_experts_for_every_row(
    model, plain, request, monkeypatch
):
    def for_every_row(draft, _):
        draft.hybrid_moe.flags.fill_(TokenFlag.DECODE.value)

    monkeypatch.setattr("vllm_hybrid_moe.cpu_engine.prediction.flag_first_pass", for_every_row)
    with engine(model, SETTINGS, **MTP) as llm:
        tokens(llm)
        ours = verdicts(llm)
    with engine(model, SETTINGS, **MTP, **request.getfixturevalue("on_the_gpus_runner")) as llm:
        assert check_mtp(llm, plain[0]) == ours


@pytest.mark.slow
def test_mtp_on_the_emulated_device(model, plain):
    with engine(model, ON_A_DEVICE, **MTP) as llm:
        check_mtp(llm, plain[0], TIE)


@pytest.mark.slow
def test_vllms_drafter_on_interpreted_kernels(model, plain, on_the_gpus_runner):
    with engine(model, ON_A_DEVICE, **MTP, **on_the_gpus_runner) as llm:
        check_mtp(llm, plain[0][::2], TIE)


@pytest.mark.slow
def test_a_draft_model_has_its_own_pool_and_prefills_its_prompts(request, tmp_path, monkeypatch):
    tiny_model(model := tmp_path / "target")
    greedy = without_drafts(model)[0]
    monkeypatch.setattr("vllm_hybrid_moe.cpu_engine.platform.refuse", lambda _: None)
    speculation = {
        "method": "draft_model",
        "model": str(shutil.copytree(model, tmp_path / "draft")),
        "num_speculative_tokens": DRAFTS,
        "draft_load_config": {"load_format": "safetensors"},
    }
    options = OPTIONS | request.getfixturevalue("on_the_gpus_runner")
    with engine(model, SETTINGS, speculative_config=speculation, **options) as llm:
        check_text(llm, greedy)
        rounds, accepted = verdicts(llm)
        report = llm.collective_rpc("draft_report")[0]
    assert accepted[-1] > rounds / 2
    assert report["layers"] == [0, 1] and not report["shares_pool"]
    assert report["prefill"] >= sum(map(len, PROMPTS)) and report["decode"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "form"), [("glm4_moe", "ct-fp8-block"), ("glm4_moe_lite", "prepared")]
)
def test_other_families_and_forms(family, form, tmp_path):
    source, served = with_prediction_layer(tmp_path / "source", family), tmp_path / form
    if form == "prepared":
        byte_tokenizer().save_pretrained(source)
        (text := tmp_path / "text").write_text("\n".join(made_up_lines(80, 0)), encoding="utf-8")
        main(["prepare", *map(str, (source, "-o", served, "--calibration", text)), *FEW])
    else:
        save_quantised(source, served, FORMATS[form])
    greedy = without_drafts(served, {"threads": 1})[0]
    with engine(served, {"threads": 1}, **MTP) as llm:
        check_mtp(llm, greedy, least=1 / 3)
