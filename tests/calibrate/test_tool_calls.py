import shutil

import pytest
import torch

from support.text import byte_tokenizer
from vllm_hybrid_moe.adapters.transformers import from_pretrained
from vllm_hybrid_moe.calibrate import tool_calls
from vllm_hybrid_moe.calibrate.tool_calls import SETS, render, tools_of, well_formed

CALL = '{"name": "read_file", "arguments": {"path": "a"}}'


@pytest.mark.parametrize(
    ("text", "fits"),
    [
        (f"<|tool_call|>[{CALL}]<|end_of_text|>", True),
        (f"<tool_call>\n{CALL}\n</tool_call><tool_call>{CALL}</tool_call>", True),
        (CALL, False),
        (f"<tool_call>{CALL}", False),
        (f"<|tool_call|>[{CALL[:-1]}]", False),
        (f"<|tool_call|>[{CALL}, {CALL.replace('read', 'open')}]", False),
        (f"<|tool_call|>[{CALL.replace('path', 'file')}]", False),
        ("<|tool_call|>[]", False),
    ],
)
def test_a_call_must_be_marked_whole_and_fit_a_tool(text, fits):
    assert well_formed(text, tools_of(SETS["coding"])) == fits


def test_the_figures_are_those_of_two_whole_models(tiny, command, monkeypatch, caplog):
    group = SETS["coding"] | {"requests": SETS["coding"]["requests"][:6]}
    monkeypatch.setattr(tool_calls, "SETS", {"coding": group})
    monkeypatch.setattr(tool_calls, "NEW_TOKENS", 6)
    words = "eval", tiny.folder, "--tool-calls", "--set", "recipe=2+2", "--set", "critical=1"
    figures = command(*words)
    assert figures["well_formed"] is None and "made no call" in caplog.text

    split, same, kls = from_pretrained(tiny.folder, recipe="2+2", critical=1), [], []
    for prompt in render(byte_tokenizer(), group):
        exact, ours = (
            model.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)
            for model in (tiny.model, split)
        )
        same.append(exact.tolist() == ours.tolist())
        with torch.no_grad():
            logs = [
                model(exact).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
                for model in (split, tiny.model)
            ]
        kls.append(torch.nn.functional.kl_div(*logs, log_target=True, reduction="none").sum(1))
    assert (figures["tool_prompts"], figures["same_answer"]) == (6, sum(same) / 6)
    assert figures["assistant_kl"] == pytest.approx(torch.cat(kls).mean().item(), rel=0.02)

    monkeypatch.setattr(tool_calls, "well_formed", lambda *_: True)
    assert command(*words)["well_formed_interval"] == [0, 0]


@pytest.mark.parametrize("body", ["messages[-1].content", "raise_exception('No system role')"])
def test_a_template_that_shows_no_tools_is_refused(tiny, command, tmp_path, body):
    folder = shutil.copytree(tiny.folder, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ " + body + " }}")
    with pytest.raises(SystemExit, match="no chat template that shows tools"):
        command("eval", folder, "--tool-calls")
