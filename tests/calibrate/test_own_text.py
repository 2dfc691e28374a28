import pytest
import torch

from support.models import GRANITE, tiny_model
from support.text import CHAT_TEMPLATE, byte_tokenizer
from vllm_hybrid_moe.calibrate import own_text
from vllm_hybrid_moe.calibrate.model import StagedModel, load_tokenizer
from vllm_hybrid_moe.calibrate.sample import HELD_OUT, WINDOW
from vllm_hybrid_moe.calibrate.source import unquantised
from vllm_hybrid_moe.calibrate.tool_chats import CHATS, tool_prompts
from vllm_hybrid_moe.checkpoint.reader import Checkpoint

CALL = '{"name": "stockQuote", "arguments": {"ticker": "IBM"}}'


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr(own_text, "NEW_TOKENS", 32)
    tiny_model(tmp_path, vocab_size=259)
    byte_tokenizer().save_pretrained(tmp_path)
    source = Checkpoint(tmp_path)
    return StagedModel(source, unquantised(source), torch.device("cpu"))


def with_tools(model, count):
    windows = own_text.write_windows(model, count, WINDOW)
    assert windows.shape == (count, WINDOW)
    return ['"type"' in text for text in model.tokenizer.batch_decode(windows)]


def chats(template):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    return tokenizer.batch_decode(list(tool_prompts(tokenizer)))


@pytest.mark.parametrize("count", [8, 9, 40])
def test_the_fitted_windows_have_tools_after_one_batch(count, model, monkeypatch):
    batches = []

    def generate(_model, prompts, new_tokens, *_):
        batches.append(prompts)
        return [(n, [9] * new_tokens) for n in range(len(prompts))]

    monkeypatch.setattr(own_text, "generate", generate)
    found = with_tools(model, count)
    assert any(found[:HELD_OUT]) and not any(found[-HELD_OUT:])
    assert count / 5 <= sum(found) <= count / 3
    assert len(batches) == 1


def test_answers_that_end_at_once_are_made_up_for(model, monkeypatch):
    monkeypatch.setattr(own_text, "NEW_TOKENS", 256)
    monkeypatch.setattr(StagedModel, "stop_tokens", set(range(259)))
    assert sum(with_tools(model, 8)) == 2


@pytest.mark.parametrize(
    "template",
    [
        None,
        CHAT_TEMPLATE.replace("tools or []", "[]"),
        "{% if tools %}{{ raise_exception('No tools') }}{% endif %}" + CHAT_TEMPLATE,
    ],
    ids=["none", "ignores", "refuses"],
)
def test_a_model_that_takes_no_tools_writes_prose_alone(template, model):
    model.tokenizer.chat_template = template
    assert not any(with_tools(model, 5))


def test_a_template_that_refuses_a_role_keeps_the_other_chats():
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('No') }}{% endif %}"
    assert len(chats(refusal + CHAT_TEMPLATE)) == sum(not chat.system for chat in CHATS)


def test_an_earlier_call_takes_the_templates_own_form():
    calls = "{% for call in message.tool_calls %}<call>{{ call.function | tojson }}{% endfor %}"
    template = CHAT_TEMPLATE.replace("{{ message.content }}", "{{ message.content }}" + calls)
    assert any(f'<assistant><call>{CALL}<tool>{{"price"' in text for text in chats(template))


def test_granite_shows_every_chat_and_its_earlier_call():
    tokenizer = load_tokenizer(Checkpoint(GRANITE))
    texts = tokenizer.batch_decode(list(tool_prompts(tokenizer)))
    assert len(texts) == len(CHATS)
    assert all(text.endswith("assistant<|end_of_role|>") for text in texts)
    assert any(f"<|tool_call|>[{CALL}]" in text for text in texts)
