"""Well-formed tool calls and KL on the assistant's tokens, against the unquantised model.

The prompts of one tool set go as one batch, so that their system prompt and tools are read once.
"""

import json
import logging
import re
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from vllm_hybrid_moe.calibrate.evaluation import Judge, divergence, reference_cache
from vllm_hybrid_moe.calibrate.generation import Row, generate, step
from vllm_hybrid_moe.calibrate.gsm8k import paired_accuracy
from vllm_hybrid_moe.calibrate.model import StagedModel
from vllm_hybrid_moe.calibrate.source import unquantised
from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.errors import HybridMoEError

logger = logging.getLogger(__name__)

NEW_TOKENS = 64
SETS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))

Tokens = list[list[int]]


def schema(name: str, description: str, types: dict[str, str]) -> dict[str, Any]:
    parameters = {
        "type": "object",
        "properties": {key.removesuffix("?"): {"type": kind} for key, kind in types.items()},
        "required": [key for key in types if not key.endswith("?")],
    }
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def well_formed(text: str, tools: list[dict[str, Any]]) -> bool:
    """Whether there are calls and all fit. JSON with no marker is no call to a server."""
    offered = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}

    def fits(call: Any) -> bool:
        match call:
            case {"name": str(name), "arguments": dict(given)} if name in offered:
                return {*offered[name]["required"]} <= {*given} <= {*offered[name]["properties"]}
        return False

    calls: list[Any] = []
    for marked in re.split(r"<\|tool_call\|>|<tool_call>", text)[1:]:
        try:
            found, _ = json.JSONDecoder().raw_decode(marked.lstrip())
        except json.JSONDecodeError:
            return False
        # Granite's list has no closing tag, and a single call needs one.
        calls += found if isinstance(found, list) else [found if "</tool_call>" in marked else None]
    return bool(calls) and all(map(fits, calls))


def tools_of(group: dict[str, Any]) -> list[dict[str, Any]]:
    return [schema(tool, *details) for tool, details in group["tools"].items()]


def render(tokenizer: PreTrainedTokenizerBase, group: dict[str, Any]) -> Tokens:
    tools, system = tools_of(group), {"role": "system", "content": group["system"]}
    chats = [[system, {"role": "user", "content": request}] for request in group["requests"]]
    with suppress(TemplateError, TypeError, ValueError):
        prompts = tokenizer.apply_chat_template(
            chats, tools, add_generation_prompt=True, enable_thinking=False, return_dict=False
        )
        if tools[0]["function"]["name"] in tokenizer.decode(prompts[0]):
            return prompts
    raise HybridMoEError(
        "This model has no chat template that shows tools after a system prompt. Drop --tool-calls."
    )


def answer(model: StagedModel, prompts: Tokens) -> Tokens:
    answers = generate(model.model, prompts, NEW_TOKENS, model.stop_tokens, model.device)
    return [tokens for _, tokens in sorted(answers)]


def forced_stream(model: StagedModel, prompts: Tokens, answers: Tokens) -> Tensor:
    """The last stream [tokens, hidden] at each position that predicts a token of an answer."""
    streams: list[Tensor] = []

    def keep(_layer: Any, _inputs: Any, output: Any) -> None:
        streams.append((output[0] if isinstance(output, tuple) else output)[0])

    columns = enumerate(zip(*prompts, strict=False))
    shared = next(position for position, column in columns if len(set(column)) > 1)
    step(model.model, [prefix := Row(-1, prompts[0][:shared])], model.device)
    rows = [Row(-1, prompt[shared:], shared, cache=dict(prefix.cache)) for prompt in prompts]
    ends = torch.tensor([len(row.unread) for row in rows]).cumsum(0) - 1
    with model.layers[-1].register_forward_hook(keep):
        step(model.model, rows, model.device)
        for row, tokens in zip(rows, answers, strict=True):
            # The tokens of a row that has an answer are flagged as decode.
            row.unread = row.answer = tokens[:-1]
        if rows := [row for row in rows if row.unread]:
            step(model.model, rows, model.device)
    return torch.cat([streams[0][ends], *streams[1:]]).cpu()


def reference(model: StagedModel, source: Checkpoint, prompts: Tokens) -> tuple[Tokens, Tensor]:
    cache, name = reference_cache(source, json.dumps(["calls", NEW_TOKENS, prompts]).encode())
    if not cache.has(name):
        with model.using(unquantised(source)):
            answers = answer(model, prompts)
            stream = forced_stream(model, prompts, answers)
        cache.save(name, stream=stream, **{str(n): torch.tensor(a) for n, a in enumerate(answers)})
    kept = cache.load(name)
    return [kept[str(n)].tolist() for n in range(len(prompts))], kept["stream"]


def tool_prompts_of(tokenizer: PreTrainedTokenizerBase) -> dict[str, Tokens]:
    return {name: render(tokenizer, group) for name, group in SETS.items()}


def evaluate_calls(judge: Judge, sets: dict[str, Tokens]) -> dict[str, Any]:
    model, source = judge.model, judge.source()
    marks: list[list[bool]] = []
    kls: list[Tensor] = []
    for name, prompts in tqdm(sets.items(), "Calling tools", unit="set"):
        answers, exact = reference(model, source, prompts)
        streams = torch.stack([exact, forced_stream(model, prompts, answers)])
        kls += [divergence(*both) for both in model.log_probabilities(streams)]
        tools = tools_of(SETS[name])
        for both in zip(answer(model, prompts), answers, strict=True):
            calls = (well_formed(model.tokenizer.decode(tokens), tools) for tokens in both)
            marks.append([*calls, both[0] == both[1]])
    ours, theirs, same = map(list, zip(*marks, strict=True))
    shares = paired_accuracy(ours, theirs)
    if not any(theirs):
        logger.warning(
            "The unquantised model made no call as JSON in Granite's or Hermes's form, which are "
            "the two known here. Go by same_answer and assistant_kl."
        )
        shares = dict.fromkeys(shares)
    return {
        "tool_prompts": len(marks),
        **{key.replace("accuracy", "well_formed"): value for key, value in shares.items()},
        "same_answer": sum(same) / len(same),
        "assistant_kl": float(torch.cat(kls).mean()),
    }
