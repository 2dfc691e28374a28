"""hybrid-moe bench: single layers, or whole models through `vllm serve`, beside the peers."""

import argparse
import json
from functools import partial
from typing import Any

from tqdm import tqdm

from vllm_hybrid_moe.bench.ggml import Ggml
from vllm_hybrid_moe.bench.ktransformers import KtKernel
from vllm_hybrid_moe.bench.layers import LayerBench
from vllm_hybrid_moe.bench.peer import Peer, chatter_to_stderr
from vllm_hybrid_moe.bench.report import plot, table
from vllm_hybrid_moe.bench.servers import vllm_command
from vllm_hybrid_moe.bench.serving import Loop, llama_bench, llama_command, serving_rows
from vllm_hybrid_moe.bench.synthetic import MODELS
from vllm_hybrid_moe.cli.options import count
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.machine import cpu_name, usable_cores
from vllm_hybrid_moe.native.library import instruction_set
from vllm_hybrid_moe.paths import expanded

_REPACKING = {"both": (True, False), "on": (True,), "off": (False,)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help="serve these; with none, time single layers")
    add(
        "--llama-cpp",
        type=expanded,
        action="append",
        default=[],
        metavar="BUILD",
        help="the build folder of a native llama.cpp or ik_llama.cpp; may be repeated",
    )
    add("--kt-kernel", type=expanded, metavar="FOLDER", help="where it is installed; layers only")
    add("--gguf", type=expanded, help="the peers' copy of the model")
    add("--shapes", nargs="+", choices=MODELS, default=list(MODELS)[:3], help="of the layers")
    add("--tokens", nargs="+", type=count, default=[1, 8, 512], help="in a layer's batch")
    add("--repack", choices=_REPACKING, default="both", help="the peers' interleaved weights")
    add("--threads", type=count, default=usable_cores())
    add("--turns", type=count, default=5, help="figures are medians of this many")
    add("--plot", type=expanded, metavar="PNG")
    add("--retune", action="store_true", help="search this GPU's launch settings, and keep them")


def _layer_rows(args: argparse.Namespace, builds: list[Ggml]) -> list[dict[str, Any]]:
    peers: list[Peer] = [*builds, *([KtKernel(args.kt_kernel)] if args.kt_kernel else [])]
    bench = LayerBench(args.threads, args.turns, peers, _REPACKING[args.repack])
    return [row for shape in tqdm(args.shapes, "Shapes") for row in bench.rows(shape, args.tokens)]


def _model_rows(args: argparse.Namespace, peers: list[Ggml]) -> list[dict[str, Any]]:
    if args.kt_kernel:
        raise HybridMoEError(
            "KTransformers serves only with a GPU. Leave out MODEL or --kt-kernel."
        )
    if peers and not (args.gguf and args.gguf.is_file()):
        raise HybridMoEError("To serve a model with --llama-cpp, name its GGUF file with --gguf.")
    servers: dict[str, list[str]] = {}
    loops: dict[str, Loop] = {}
    for peer in peers:
        programs = {path.name: path for path in peer.build.rglob("llama-*") if path.is_file()}
        if server := programs.get("llama-server"):
            servers[peer.name] = llama_command(server, args.gguf, args.threads)
        if loop := programs.get("llama-bench"):
            loops[f"{peer.name} llama-bench"] = partial(llama_bench, loop, args.gguf, args.threads)
        if not (server or loop):
            raise HybridMoEError(f"Build llama-server or llama-bench under {peer.build} too.")
    own = {model: vllm_command(expanded(model), threads=args.threads) for model in args.models}
    return serving_rows(servers | own, loops, [*servers, *loops], args.turns)


def run(args: argparse.Namespace) -> None:
    if args.retune:
        from vllm_hybrid_moe.triton_kernels.tuning import retune

        print(f"Launch settings saved in {retune().path}")
        return
    if args.plot and not args.plot.parent.is_dir():
        raise HybridMoEError(f"There is no folder {args.plot.parent} for the plot. Make it first.")
    peers = [Ggml(build) for build in args.llama_cpp]
    with chatter_to_stderr():
        rows = (_model_rows if args.models else _layer_rows)(args, peers)
    machine = {"cpu": cpu_name(), "instruction_set": instruction_set(), "threads": args.threads}
    title = "{cpu}, {instruction_set}, {threads} threads".format(**machine)
    print(
        json.dumps({**machine, "rows": rows}, indent=1) if args.json else f"{title}\n{table(rows)}"
    )
    if args.plot:
        plot(rows, title, args.plot)
