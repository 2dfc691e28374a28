"""The adapter and the staged model, against plain Transformers."""

import pytest
import torch

from support.layers import relative_error
from support.models import tiny_model
from support.text import byte_tokenizer
from vllm_hybrid_moe.adapters.transformers import from_pretrained
from vllm_hybrid_moe.calibrate import generation
from vllm_hybrid_moe.calibrate.model import StagedModel
from vllm_hybrid_moe.calibrate.record import last_stream, record_gradients, record_inputs
from vllm_hybrid_moe.calibrate.source import unquantised
from vllm_hybrid_moe.calibrate.work import WorkFolder
from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.layout import TokenFlag

CPU = torch.device("cpu")
TOKENS = torch.randint(3, 259, (2, 40), generator=torch.Generator().manual_seed(0))


def staged(folder):
    checkpoint = Checkpoint(folder)
    return StagedModel(checkpoint, unquantised(checkpoint), CPU)


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "qwen3_moe"])
def test_stage_by_stage_and_split_follow_transformers(family, tmp_path):
    with torch.no_grad():
        exact = tiny_model(tmp_path, family)(TOKENS).logits
    byte_tokenizer().save_pretrained(tmp_path)
    model = staged(tmp_path)
    stream = model.finish(model.advance(model.embed(TOKENS), range(1)), start=1)
    assert torch.allclose(
        torch.cat(list(model.log_probabilities(stream)), 1), exact.log_softmax(-1), atol=1e-4
    )

    split = from_pretrained(tmp_path, recipe="4+3", critical="all", threads=1)
    assert not any("experts" in name for name, _ in split.named_parameters())
    # A few tokens change experts in the second layer.
    assert ((split(TOKENS).logits - exact).norm(dim=-1) / exact.norm(dim=-1)).median() < 0.06


def test_the_adapter_flags_padding_first_tokens_and_decoding(tiny):
    model, seen = from_pretrained(tiny.folder, threads=1), []
    experts = model.model.layers[0].mlp.experts
    experts.register_forward_hook(lambda module, *_: seen.append(module.hook.flags.tolist()))
    mask = torch.tensor([[1, 1, 1], [0, 1, 1]])
    model.generate(TOKENS[:, :3], attention_mask=mask, max_new_tokens=2, do_sample=False)
    first, decode, padding = TokenFlag.FIRST, TokenFlag.DECODE, TokenFlag.PADDING
    assert seen == [[first, 0, 0, padding, first, 0], [decode, decode]]


def test_the_record_holds_what_autograd_finds_in_the_whole_model(tiny, tmp_path):
    model, work = staged(tiny.folder), WorkFolder(tmp_path)
    record_inputs(model, TOKENS, 1, work)
    record_gradients(model, 1, work)

    seen = []
    experts = tiny.model.model.layers[0].mlp.experts
    with experts.register_forward_hook(lambda _, inputs, y: seen.append((*inputs, y))):
        logs = tiny.model(TOKENS[:1]).logits[0].log_softmax(-1)
    drawn = torch.multinomial(logs.exp(), 1, generator=torch.Generator().manual_seed(0))
    ((x, chosen, _, y),) = seen
    (gradients,) = torch.autograd.grad(logs.gather(1, drawn).sum(), y)

    assert relative_error(work.load("inputs-0")["x"][:40].float(), x.detach()) < 0.005
    assert torch.equal(work.load("inputs-0")["experts"][:40].long(), chosen)
    assert relative_error(work.load("gradients-0")["gradients"].float(), gradients) < 0.005
    assert torch.allclose(last_stream(model, work), model.finish(model.embed(TOKENS)), atol=1e-5)


def test_ragged_generation_equals_transformers_one_prompt_at_a_time(tiny, monkeypatch):
    monkeypatch.setattr(generation, "BATCH_ROWS", 2)
    prompts = [
        [5, 6, 7, *TOKENS[0, start : start + size].tolist()]
        for start, size in ((0, 9), (9, 1), (12, 4))
    ]
    expected = [
        tiny.model.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)[
            0, len(prompt) :
        ].tolist()
        for prompt in prompts
    ]
    stop = expected[1][2]
    expected = [row[: row.index(stop) + 1] if stop in row else row for row in expected]
    answers = generation.generate(staged(tiny.folder).model, prompts, 6, {stop}, CPU)
    assert dict(answers) == dict(enumerate(expected))
