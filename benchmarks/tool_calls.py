"""Well-formed tool calls and KL on the assistant's tokens, against the unquantised model.

    python benchmarks/tool_calls.py MODEL... [--set KEY=VALUE] [--answers]

The prompts, in tool_calls.toml, are model-written. Those of one tool set go as one batch, so that
their system prompt and tools are read once. The unquantised model's results are kept in the cache.
"""

import argparse
import json
import re
import tomllib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from vllm_hybrid_moe.calibrate.evaluation import Judge, divergence, reference_cache
from vllm_hybrid_moe.calibrate.generation import Row, _step, generate
from vllm_hybrid_moe.calibrate.gsm8k import paired_accuracy
from vllm_hybrid_moe.calibrate.model import StagedModel
from vllm_hybrid_moe.calibrate.source import unquantised
from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.cli.options import add_settings, parse_settings
from vllm_hybrid_moe.errors import HybridMoEError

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


def render(model: StagedModel, group: dict[str, Any], tools: list[dict[str, Any]]) -> Tokens:
    tokenizer, system = model.tokenizer, {"role": "system", "content": group["system"]}
    chats = [[system, {"role": "user", "content": request}] for request in group["requests"]]
    prompts = tokenizer.chat_template and tokenizer.apply_chat_template(
        chats, tools, add_generation_prompt=True, enable_thinking=False, return_dict=False
    )
    if not prompts or tools[0]["function"]["name"] not in tokenizer.decode(prompts[0]):
        raise HybridMoEError("This model has no chat template that shows tools. Name another.")
    return prompts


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
    _step(model.model, [prefix := Row(-1, prompts[0][:shared])], model.device)
    rows = [Row(-1, prompt[shared:], shared, cache=dict(prefix.cache)) for prompt in prompts]
    ends = torch.tensor([len(row.unread) for row in rows]).cumsum(0) - 1
    with model.layers[-1].register_forward_hook(keep):
        _step(model.model, rows, model.device)
        for row, tokens in zip(rows, answers, strict=True):
            # The tokens of a row that has an answer are flagged as decode.
            row.unread = row.answer = tokens[:-1]
        if rows := [row for row in rows if row.unread]:
            _step(model.model, rows, model.device)
    return torch.cat([streams[0][ends], *streams[1:]]).cpu()


def reference(model: StagedModel, source: Checkpoint, prompts: Tokens) -> tuple[Tokens, Tensor]:
    cache, step = reference_cache(source, json.dumps(["calls", NEW_TOKENS, prompts]).encode())
    if not cache.has(step):
        with model.using(unquantised(source)):
            answers = answer(model, prompts)
            stream = forced_stream(model, prompts, answers)
        cache.save(step, stream=stream, **{str(n): torch.tensor(a) for n, a in enumerate(answers)})
    kept = cache.load(step)
    return [kept[str(n)].tolist() for n in range(len(prompts))], kept["stream"]


def measure(judge: Judge, show_answers: bool) -> dict[str, Any]:
    model, source = judge.model, judge.source()
    records: list[dict[str, Any]] = []
    kls: dict[str, Tensor] = {}

    def marked(tokens: list[int], tools: list[dict[str, Any]]) -> dict[str, Any]:
        ended = tokens[-1] in model.stop_tokens
        text = model.tokenizer.decode(tokens[:-1] if ended else tokens)
        return {"text": text, "well_formed": well_formed(text, tools), "cut_short": not ended}

    for name, group in tqdm(SETS.items(), judge.checkpoint.name, unit="set"):
        tools = [schema(tool, *details) for tool, details in group["tools"].items()]
        prompts = render(model, group, tools)
        answers, exact = reference(model, source, prompts)
        streams = torch.stack([exact, forced_stream(model, prompts, answers)])
        kls[name] = torch.cat([divergence(*both) for both in model.log_probabilities(streams)])
        records += [
            {"request": request, "split": marked(ours, tools), "reference": marked(theirs, tools)}
            for request, ours, theirs in zip(
                group["requests"], answer(model, prompts), answers, strict=True
            )
        ]

    def both(key: str) -> list[list[bool]]:
        return [[record[side][key] for record in records] for side in ("split", "reference")]

    shares, kl = paired_accuracy(*both("well_formed")), torch.cat(list(kls.values()))
    return {
        "prompts": len(records),
        **{key.replace("accuracy", "well_formed"): value for key, value in shares.items()},
        **dict(zip(("cut_short", "reference_cut_short"), map(sum, both("cut_short")), strict=True)),
        "assistant_tokens": len(kl),
        "assistant_kl": float(kl.mean()),
        "set_kl": {name: float(values.mean()) for name, values in kls.items()},
    } | ({"answers": records} if show_answers else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", metavar="MODEL", help="stock or prepared")
    parser.add_argument("--reference", help="the unquantised model, if it has moved")
    parser.add_argument("--answers", action="store_true", help="also print every answer")
    add_settings(parser)
    args = parser.parse_args()

    try:
        settings = parse_settings(args.set)
        for checkpoint in [Checkpoint(name) for name in args.models]:
            judge = Judge(checkpoint, settings, args.reference)
            with judge.experts.pool:
                figures = {"model": checkpoint.name} | measure(judge, args.answers)
            del judge
            print(json.dumps(figures, indent=2), flush=True)
    except HybridMoEError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
