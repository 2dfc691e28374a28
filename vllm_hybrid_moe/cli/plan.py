"""hybrid-moe plan: will a model fit, where will it sit, and how fast will it be."""

import argparse
import json
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from vllm_hybrid_moe.calibrate.text import read_lines
from vllm_hybrid_moe.capacity.advice import advise
from vllm_hybrid_moe.capacity.forecast import Forecast
from vllm_hybrid_moe.capacity.hardware import Split
from vllm_hybrid_moe.capacity.model import Model
from vllm_hybrid_moe.capacity.probing import free_disk
from vllm_hybrid_moe.capacity.report import as_text, figures_of
from vllm_hybrid_moe.capacity.trace import Trace
from vllm_hybrid_moe.checkpoint.config import CONFIG_FILE, read_config
from vllm_hybrid_moe.checkpoint.gguf_hub import headers_of
from vllm_hybrid_moe.checkpoint.gguf_paths import is_gguf, on_hub
from vllm_hybrid_moe.checkpoint.hub_requests import uses_modelscope
from vllm_hybrid_moe.checkpoint.reader import PACK_FILE, Checkpoint
from vllm_hybrid_moe.cli import hardware
from vllm_hybrid_moe.cli.options import (
    add_revision,
    add_settings,
    count,
    parse_settings,
    positive,
    revision_of,
)
from vllm_hybrid_moe.config import SECTION, Settings
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.moe.rules import choose_rules, fixed_rule, with_averaging
from vllm_hybrid_moe.pack.store import open_pack
from vllm_hybrid_moe.paths import cache_folder, expanded
from vllm_hybrid_moe.routing.usage import DECODING_BITS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a hub name, a folder, a config.json or a GGUF file; no weights are fetched")
    add("--config", metavar="MODEL", help="for a GGUF file, as for `prepare`")
    add_revision(parser)
    add("--max-model-len", type=count, metavar="N", help="by default as the server would choose")
    add("--split", choices=("tensor", "pipeline"), help="over several GPUs; tensor if it can be")
    add_settings(parser)
    add(
        "--routing", type=expanded, metavar="FILE", help="replay this, and not routing drawn evenly"
    )
    add("--record", type=expanded, metavar="TEXT", help="run the model on this, into --routing")
    add(
        "--read-bits", type=positive, metavar="X", help=f"as for `tune`; by default {DECODING_BITS}"
    )
    hardware.add_arguments(parser)


def _model_name(text: str) -> str:
    if is_gguf(text):
        return text
    if (path := expanded(text)).is_file() and path.name != CONFIG_FILE:
        raise HybridMoEError(f"{path} is no model. Give a hub name, a folder or a {CONFIG_FILE}.")
    return str(path.parent) if path.is_file() else str(path) if path.is_dir() else text


def _forecast(name: str, args: argparse.Namespace, settings: Settings) -> Forecast:
    revision = revision_of(args)
    if is_gguf(name):
        if uses_modelscope() and on_hub(name):
            raise HybridMoEError(
                "ModelScope gives a GGUF file only whole. Plan its original, or fetch the file."
            )
        model = Model.from_gguf(headers_of(name, revision, args.config))
    elif args.config:
        raise HybridMoEError(f"--config goes with a GGUF file, and {name} is none.")
    else:
        model = Model.from_config(name, read_config(name, revision))
    pack = open_pack(Checkpoint(name), settings) if Path(name, PACK_FILE).exists() else None
    machine = hardware.hardware_of(args, settings)
    gpus, heads = max(machine.gpus.number, 1), model.attention.heads
    forecast = Forecast(model, machine, settings, Split(tensor=gpus), args.max_model_len, pack)
    if heads % gpus and args.split == "tensor":
        raise HybridMoEError(f"{gpus} GPUs cannot share {heads} heads. Use --split pipeline.")
    is_cramped = forecast.gpu and forecast.gpu.spare < 0
    if args.split == "pipeline" or heads % gpus or (is_cramped and not args.split):
        forecast = replace(forecast, split=Split(pipeline=gpus))
    forecast.check()
    return forecast


def _trace(name: str, args: argparse.Namespace, forecast: Forecast) -> Trace:
    family = forecast.model.family
    if args.record:
        text = "\n".join(line for _, line in read_lines(args.record))
        if args.routing and args.routing.exists():
            raise HybridMoEError(f"{args.routing} exists. Leave --record out, or name a new file.")
        checkpoint = Checkpoint(name, args.revision, config=args.config)
        trace = Trace.record(checkpoint, Settings(recipe=forecast.settings.recipe), text)
        if args.routing:
            trace.save(args.routing)
        return trace
    return Trace.load(args.routing, family) if args.routing else Trace.drawn(family)


def _command(name: str, forecast: Forecast, args: argparse.Namespace) -> str:
    words = ["vllm", "serve", name, "--moe-backend", "hybrid"]
    for flag, given in (("--revision", args.revision), ("--hf-config-path", args.config)):
        words += [flag, given] if given else []
    # With no GPU the KV cache takes only what it uses.
    is_limited = forecast.gpu or forecast.wanted_context
    if is_limited and forecast.context < forecast.model.attention.longest_context:
        words += ["--max-model-len", str(forecast.context)]
    for kind, size in forecast.split._asdict().items():
        words += [f"--{kind}-parallel-size", str(size)] * (size > 1)
    if args.set:
        values: dict[str, Any] = dict(pair.split("=", 1) for pair in args.set)
        values |= {key: int(value) for key, value in values.items() if value.isdecimal()}
        words += ["--additional-config", json.dumps({SECTION: values})]
    return shlex.join(words)


def run(args: argparse.Namespace) -> None:
    settings, name = parse_settings(args.set), _model_name(args.model)
    forecast = _forecast(name, args, settings)
    family, is_recorded = forecast.model.family, bool(args.record or args.routing)
    rule = fixed_rule(family.top_k, settings, forecast.shapes[0])
    rules, critical = [rule] * len(family.layers), f"{rule.count} of {family.top_k} critical"
    if forecast.pack:
        chosen = choose_rules(Checkpoint(name), forecast.pack, settings)
        # A profile's thresholds mean nothing to gates that were drawn.
        if is_recorded and (profiled := [chosen[index] for index in family.layers]) != rules:
            rules, critical = profiled, "the folder's profile"
    else:
        with_averaging({0: rule}, family.top_k, settings)  # refuses what the server would
    if args.read_bits and not rule.price:
        raise HybridMoEError(
            f"--read-bits needs rows to choose, and here {critical}. Leave it out."
        )
    read_bits = args.read_bits or DECODING_BITS
    if rule.price:
        critical = f"rows chosen at an assumed {read_bits:g} bits"
    simulator = forecast.simulator(_trace(name, args, forecast), rules, read_bits)
    is_here = not (forecast.pack or args.ram or args.gpu_memory)
    figures = figures_of(forecast, simulator) | {
        "routing": f"{'recorded' if is_recorded else 'even'} routing, {critical}",
        "advice": list(advise(forecast, free_disk(cache_folder()) if is_here else None)),
        "command": _command(name, forecast, args),
    }
    print(json.dumps(figures, indent=2) if args.json else as_text(figures, forecast))
