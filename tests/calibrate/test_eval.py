import json

import pytest
import torch

from support.text import byte_tokenizer
from vllm_hybrid_moe.adapters.transformers import from_pretrained
from vllm_hybrid_moe.calibrate.gsm8k import final_number, paired_accuracy, read_problems
from vllm_hybrid_moe.calibrate.text import read_windows
from vllm_hybrid_moe.errors import HybridMoEError


def test_the_figures_are_those_of_two_whole_models(tiny, command):
    words = "eval", tiny.folder, "--text", tiny.fresh, "--windows", 3, "--window", 150
    figures = command(*words, "--set", "critical=1", "--set", "recipe=3+2")

    windows = read_windows(tiny.fresh, byte_tokenizer(), 150, 3)
    split = from_pretrained(tiny.folder, critical=1, recipe="3+2")
    with torch.no_grad():
        exact, variant = (model(windows, labels=windows) for model in (tiny.model, split))
    logs = [output.logits.log_softmax(-1).flatten(0, 1) for output in (variant, exact)]
    kl = torch.nn.functional.kl_div(*logs, log_target=True, reduction="batchmean")
    critical = (4 + 149) / 150
    assert figures.pop("phase") == "prefill"
    assert figures.pop("window_kl") and figures == pytest.approx(
        {
            "kl": kl.item(),
            "ppl": variant.loss.exp().item(),
            "reference_ppl": exact.loss.exp().item(),
            "top1": (logs[0].argmax(1) == logs[1].argmax(1)).float().mean().item(),
            "mean_critical": critical,
            "stored_bits": 5.0625,
            "read_bits": 3.0625 + 2 * critical / 4,
        },
        rel=1e-3,
    )


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("So 3 + 4 = 7. The answer is $1,250.50 for 2 days.", 1250.5),
        ("16-3 is 13\n#### -13", -13),
        ("She has 20-12", 12),
        ("It is 8. The answer is", 8),
        ("The answer is 5 100-dollar bills", 5),
        ("The answer is $18/2 weeks", 18),
        ("No idea.", None),
    ],
)
def test_the_final_number_is_found(text, number):
    assert final_number(text) == number


@pytest.mark.parametrize(
    ("answer", "number"),
    [
        *((0.00001, 0.00001), (1e21, 1e21), ("#### .5", 0.5), ("#### \u22125", -5)),
        *(("#### 3/4", 0.75), ("#### 1 250", 1250), ("2 and 3\n#### 1,250,000.", 1_250_000)),
        *(("-1 000", -1000), ("$1 000.5", 1000.5), ("16-3 = 13", 13), ("So it is 7 eggs", 7)),
        *(("The answer is 1 000", None), ("3/4 cup", None), ("2 1/2", None), ("1,5", None)),
        *(("#### 1,5", None), ("#### 2 1/2", None), ("7\n#### seven", None), ([1, 2], None)),
        *(("5/2 = 2 1/2", None), ("3/2 = 1,5", None), ("2 1/2 * 2 = 5", 5)),
        *(("The answer is 2 1/2", None), ("The answer is 1,5", None), ("#### 1,500kg", 1500)),
        *(("At (3,4), with 2 1/2 cups, the answer is 5", 5), ("The answer is 1,5 (x = 3)", None)),
        *(("1,250,5", None), ("So it is 1,250,5", None), ("So it is 1,00,000", None)),
        *(("x = 12,34,567", None), ("x = 2,5e3", None), ("x = 1,5e-3", None), ("x = 2e-1,5", None)),
        *(("3,4,5", None), ("(3,4) 5", None), ("2 1/2 5", None), ("x = 1,5 000", None)),
        *(("#### .5,5", None), ("x = .5 1/2", None), ("The answer is 12 500,75", None)),
        *(("The answer is 1 000 1/2", None), ("x = 1/1,000", None), ("#### 0,125", None)),
        *(("x = 1.250,500", None), ("x = 1.250.000", None), ("x = 2\u00a01/2", None)),
        *(("x = 2\u00bd", None), ("100/2.5 = 40", 40), ("On 1.2.2020 it is 1,250.50.", 1250.5)),
        *(("3 127/128", None), ("x = 2\u00bd1,5", None), ("#### 1 200/month", 1200)),
    ],
)
def test_a_right_answer_is_its_value_or_refused(tmp_path, answer, number):
    record = json.dumps({"question": "How many?", "answer": answer})
    (path := tmp_path / "problems.jsonl").write_text(f"{record}\n{record}")
    if number is None:
        with pytest.raises(HybridMoEError, match=r"Line 1 .* ending in one number"):
            read_problems(path)
    else:
        assert read_problems(path)[0].answer == number


def test_the_levels_are_in_order_and_best_is_every_plane(tiny, command):
    def figures(setting):
        settings = "--set", "recipe=6bit", "--set", setting
        return command("eval", tiny.folder, "--text", tiny.fresh, "--windows", 1, *settings)

    best, balanced, fast = (figures(f"quality={level}") for level in ("best", "balanced", "fast"))
    assert best == figures("critical=all")
    assert best["read_bits"] > balanced["read_bits"] > fast["read_bits"]
    assert best["kl"] < balanced["kl"] < fast["kl"]


def test_the_interval_is_of_paired_differences():
    figures = paired_accuracy([True] * 60 + [False] * 40, [True] * 70 + [False] * 30)
    assert figures["accuracy_interval"] == pytest.approx([-0.1591, -0.0409], abs=1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("empty_cache")
def test_word_problems_run_on_both_models(tiny, command, tmp_path):
    problems = [{"question": f"What is {n}+1?", "answer": f"#### {n + 1}"} for n in range(3)]
    (path := tmp_path / "problems.jsonl").write_text("\n".join(map(json.dumps, problems)))
    figures = command("eval", tiny.folder, "--gsm8k", path)
    low, high = figures["accuracy_interval"]
    assert low <= figures["accuracy"] - figures["reference_accuracy"] <= high


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "nothing to measure"),
        (["--text", "x", "--set", "critical"], "KEY=VALUE"),
        (["--text", "x", "--set", "critcal=2"], "Did you mean 'critical'"),
    ],
)
def test_bad_arguments_are_explained(tiny, command, words, message):
    with pytest.raises(SystemExit, match=message):
        command("eval", tiny.folder, *words)
