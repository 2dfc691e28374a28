"""Calibration text that the model writes itself."""

from collections.abc import Iterator
from itertools import cycle, islice

import torch
from torch import Tensor
from tqdm import tqdm

from vllm_hybrid_moe.calibrate.generation import generate
from vllm_hybrid_moe.calibrate.model import StagedModel
from vllm_hybrid_moe.calibrate.sample import HELD_OUT
from vllm_hybrid_moe.calibrate.tool_chats import tool_prompts

NEW_TOKENS = 256
# Far apart, so that between them they reach every expert.
REQUESTS = (
    "Write an encyclopedia article about a battle, with dates and places.",
    "Write a Python function that parses a log file, with tests.",
    "Pose a word problem about money, then solve it step by step.",
    "Tell a short story with plenty of dialogue.",
    "Explain how a vaccine trains the immune system.",
    "Implement a hash table in C++.",
    "Écris une lettre pour réserver un hôtel à Lyon.",
    "Call a weather API: give the JSON request, a JSON reply, and then a summary.",
    "Write a news report about a merger, with figures and quotations.",
    "请介绍一下中国古代的四大发明。",
    "Prove that the square root of a prime is irrational, in LaTeX.",
    "Give a recipe for bread, with a table of quantities.",
    "Write SQL for a shop's orders, and a shell script that backs it up.",
    "Erkläre, wie eine Wärmepumpe funktioniert.",
    "Write the biography of a composer, with a list of works.",
    "Draft the termination clause of a lease.",
    "Build a to-do list in HTML and JavaScript.",
    "Describe la geografía y la economía de Chile.",
    "I slept badly and have an interview tomorrow. What should I do?",
    "Review a film, then compare it with the novel.",
)


def write_windows(model: StagedModel, count: int, length: int) -> Tensor:
    """[count, length] tokens of requests and sampled answers."""
    tokenizer = model.tokenizer

    def prompt(request: str) -> list[int]:
        if not tokenizer.chat_template:
            return tokenizer.encode(f"{request}\n\n")
        chat = [{"role": "user", "content": request}]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)

    chats = list(tool_prompts(tokenizer))
    # None is held out: the KL on a list of tools, which is never sampled, would drown the rest.
    has_tools = [bool(chats) and n % 3 == 0 and n < count - HELD_OUT for n in range(count)]
    kinds = ["tools" if has else "prose" for has in has_tools]
    supplies = {"prose": cycle(map(prompt, REQUESTS)), "tools": cycle(chats)}
    sizes = {kind: kinds.count(kind) * length for kind in supplies}
    texts: dict[str, list[int]] = {kind: [] for kind in supplies}

    def lacking() -> Iterator[tuple[str, list[int]]]:
        for kind, supply in supplies.items():
            expected = len(texts[kind])
            while expected < sizes[kind]:
                yield kind, (tokens := next(supply))
                # A call is short, so only its prompt can be counted on.
                expected += len(tokens) if kind == "tools" else NEW_TOKENS

    stop, sampler = model.stop_tokens, torch.Generator().manual_seed(0)
    with tqdm(desc="Writing calibration text", total=count * length, unit="token") as bar:
        # One batch for both kinds, since a step reads the experts however few its rows.
        while asked := list(lacking()):
            prompts, answers = [tokens for _, tokens in asked], {}
            for index, answer in generate(
                model.model, prompts, NEW_TOKENS, stop, model.device, sampler
            ):
                answers[index] = answer
                bar.update(min(len(prompts[index] + answer), bar.total - bar.n))
            # As asked and not as finished, or the held-out windows would get no short answer.
            for index, (kind, tokens) in enumerate(asked):
                texts[kind] += tokens + answers[index]
    streams = {kind: iter(text) for kind, text in texts.items()}
    return torch.tensor([list(islice(streams[kind], length)) for kind in kinds])
