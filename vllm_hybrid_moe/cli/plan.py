"""hybrid-moe plan: will a model fit, where will it sit, and how fast will it be."""

import argparse
import json
import shlex
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from vllm_hybrid_moe.calibrate.text_file import TextFile
from vllm_hybrid_moe.capacity.advice import advise
from vllm_hybrid_moe.capacity.forecast import Forecast
from vllm_hybrid_moe.capacity.hardware import CAPABILITIES, Hardware, Split
from vllm_hybrid_moe.capacity.model import Model
from vllm_hybrid_moe.capacity.ram import tables_crowd_experts
from vllm_hybrid_moe.capacity.report import as_text, figures_of
from vllm_hybrid_moe.capacity.routes import Route
from vllm_hybrid_moe.capacity.sizes import dotted
from vllm_hybrid_moe.capacity.trace import Trace
from vllm_hybrid_moe.checkpoint.config import CONFIG_FILE
from vllm_hybrid_moe.checkpoint.fetching import has_weights
from vllm_hybrid_moe.checkpoint.gguf_paths import is_gguf, on_hub
from vllm_hybrid_moe.checkpoint.hub_requests import uses_modelscope
from vllm_hybrid_moe.checkpoint.reader import PACK_FILE, Checkpoint
from vllm_hybrid_moe.cli import hardware
from vllm_hybrid_moe.cli.options import (
    add_revision,
    add_settings,
    config_of,
    count,
    parse_settings,
    positive,
    revision_of,
)
from vllm_hybrid_moe.config import SECTION, Settings
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.moe.rules import choose_rules, fixed_rule, with_averaging
from vllm_hybrid_moe.pack.store import open_pack
from vllm_hybrid_moe.paths import expanded
from vllm_hybrid_moe.plugin.description import describe
from vllm_hybrid_moe.plugin.description.requests import NotOnThisGpuError
from vllm_hybrid_moe.plugin.patching import refuse_quantisation
from vllm_hybrid_moe.routing.usage import DECODING_BITS, FAST_BITS

# Far more than the tokens that are recorded.
RECORDED_BYTES = 2**18
# Those that change what a model takes or whether it is built, and how each is read.
VLLM_FLAGS: dict[str, dict[str, Any]] = {
    "kv_cache_dtype": {"metavar": "TYPE"},
    "quantization": {"metavar": "METHOD"},
    "language_model_only": {"action": "store_true"},
    "engram_config": {"type": json.loads, "metavar": "JSON"},
    "hf_overrides": {"type": json.loads, "metavar": "JSON"},
}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _vllm_flags(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in VLLM_FLAGS if getattr(args, name)}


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
    group = parser.add_argument_group("vLLM's own flags, which also go into the command")
    for name, options in VLLM_FLAGS.items():
        group.add_argument(_flag(name), **options)
    hardware.add_arguments(parser)


def _model_name(text: str) -> str:
    if is_gguf(text):
        return text
    if (path := expanded(text)).is_file() and path.name != CONFIG_FILE:
        raise HybridMoEError(f"{path} is no model. Give a hub name, a folder or a {CONFIG_FILE}.")
    return str(path.parent) if path.is_file() else str(path) if path.is_dir() else text


def _model(name: str, args: argparse.Namespace, machine: Hardware) -> Model:
    if is_gguf(name) and uses_modelscope() and on_hub(name):
        raise HybridMoEError(
            "ModelScope gives a GGUF file only whole. Plan its original, or fetch the file."
        )
    flags, own = _vllm_flags(args), machine.gpus.capability
    refuse_quantisation(flags.get("quantization"))
    on = partial(describe, name, flags=flags, revision=revision_of(args), config=config_of(args))
    if not (machine.gpus.number and own):
        return on(CAPABILITIES if machine.gpus.number else ())
    try:
        return on([own])
    except NotOnThisGpuError as error:
        with suppress(HybridMoEError):
            if other := on([n for n in CAPABILITIES if n != own]).capability:
                error.args = (f"{error} It builds for a GPU of capability {dotted(other)}.",)
        raise


def _checkpoint(model: Model, args: argparse.Namespace) -> Checkpoint:
    checkpoint = Checkpoint(model.family.name, args.revision, config=args.config)
    checkpoint.family = model.family
    return checkpoint


def _forecast(name: str, args: argparse.Namespace, settings: Settings) -> Forecast:
    machine = hardware.hardware_of(args, settings)
    model = _model(name, args, machine).servable()
    pack = open_pack(_checkpoint(model, args), settings) if Path(name, PACK_FILE).exists() else None
    gpus, heads = max(machine.gpus.number, 1), model.attention.heads
    if not (args.engram_config or settings.remote_units) and tables_crowd_experts(
        model, gpus, machine.ram
    ):
        model = model.with_tables_on_disk()
    forecast = Forecast(
        *(model, machine, settings, Split(tensor=gpus), args.max_model_len, pack),
        may_round_dense=not args.quantization,
    )
    if heads % gpus and args.split == "tensor":
        raise HybridMoEError(f"{gpus} GPUs cannot share {heads} heads. Use --split pipeline.")
    is_cramped = forecast.gpu and forecast.gpu.spare < 0 and model.can_pipeline
    if args.split == "pipeline" or heads % gpus or (is_cramped and not args.split):
        if gpus > 1 and not model.can_pipeline:
            raise HybridMoEError(
                f"vLLM has no pipeline for {name}. Use --split tensor, with a number of GPUs that "
                f"divides its {heads} heads."
            )
        forecast = replace(forecast, split=Split(pipeline=gpus))
    forecast.check()
    return forecast


def _trace(args: argparse.Namespace, forecast: Forecast) -> Trace:
    model = forecast.model
    if args.record:
        text = "\n".join(line for _, line in TextFile(args.record, RECORDED_BYTES).lines)
        if args.routing and args.routing.exists():
            raise HybridMoEError(f"{args.routing} exists. Leave --record out, or name a new file.")
        checkpoint = _checkpoint(model, args)
        trace = Trace.record(checkpoint, Settings(recipe=forecast.settings.recipe), text)
        if args.routing:
            trace.save(args.routing)
        return trace
    return Trace.load(args.routing, model) if args.routing else Trace.drawn(model)


def _source(name: str, args: argparse.Namespace, config_flag: str) -> list[str]:
    given = {"--revision": args.revision, config_flag: args.config}
    return [name, *(word for pair in given.items() if pair[1] for word in pair)]


def _commands(forecast: Forecast, args: argparse.Namespace, by_shard: bool) -> dict[str, Any]:
    name, preparing = forecast.model.family.name, None
    model, *rest = _source(name, args, "--hf-config-path")
    if by_shard:
        model, rest = f"./{Path(name).name.removesuffix('.gguf')}-hybrid", []
        words = ["hybrid-moe", "prepare", *_source(name, args, "--config"), "--no-calibration"]
        preparing = shlex.join([*words, "--recipe", forecast.recipe, "-o", model])
    words = ["vllm", "serve", model, "--moe-backend", "hybrid", *rest]
    words += ["--trust-remote-code"] * forecast.model.needs_own_code
    for flag, value in _vllm_flags(args).items():
        words += [_flag(flag)]
        words += [] if value is True else [value if isinstance(value, str) else json.dumps(value)]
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
    return {"prepare_command": preparing, "command": shlex.join(words)}


def run(args: argparse.Namespace) -> None:
    settings, name = parse_settings(args.set), _model_name(args.model)
    forecast = _forecast(name, args, settings)
    family, is_recorded = forecast.model.family, bool(args.record or args.routing)
    layers, rule = forecast.model.layers, fixed_rule(family.top_k, settings, forecast.shapes[0])
    rules, critical = [rule] * len(layers), f"{rule.count} of {family.top_k} critical"
    if forecast.pack:
        chosen = choose_rules(_checkpoint(forecast.model, args), forecast.pack, settings)
        # A profile's thresholds mean nothing to gates that were drawn.
        if is_recorded and (profiled := [chosen[index] for index in layers]) != rules:
            rules, critical = profiled, "the folder's profile"
    else:
        with_averaging({0: rule}, family.top_k, settings)  # refuses what the server would
    if args.read_bits and not rule.price:
        raise HybridMoEError(
            f"--read-bits needs rows to choose, and here {critical}. Leave it out."
        )
    read_bits = args.read_bits or (FAST_BITS if settings.quality == "fast" else DECODING_BITS)
    if settings.quality == "best":
        critical = "every plane"
    elif rule.price:
        critical = f"rows chosen at an assumed {read_bits:g} bits"
    simulator = forecast.simulator(_trace(args, forecast), rules, read_bits)
    route = None if forecast.pack else Route(forecast, has_weights(name, args.revision))
    figures = figures_of(forecast, simulator, route) | {
        "routing": f"{'recorded' if is_recorded else 'even'} routing, {critical}",
        "advice": list(advise(forecast, route)),
        **_commands(forecast, args, bool(route and route.is_by_shard)),
    }
    print(json.dumps(figures, indent=2) if args.json else as_text(figures, forecast))
