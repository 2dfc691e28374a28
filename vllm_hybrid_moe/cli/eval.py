"""hybrid-moe eval: how far the split experts are from the unquantised ones."""

import argparse

from vllm_hybrid_moe.calibrate.evaluation import Judge
from vllm_hybrid_moe.calibrate.gsm8k import evaluate_problems, read_problems
from vllm_hybrid_moe.calibrate.model import load_tokenizer
from vllm_hybrid_moe.calibrate.text import read_windows
from vllm_hybrid_moe.calibrate.tool_calls import evaluate_calls, tool_prompts_of
from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.cli.options import (
    add_revision,
    add_settings,
    count,
    parse_settings,
    print_figures,
    revision_of,
)
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.paths import expanded


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub name, a GGUF file, or a stock or prepared folder")
    parser.add_argument(
        "--text", type=expanded, help="plain text or JSON Lines, for KL and perplexity"
    )
    parser.add_argument("--gsm8k", type=expanded, help="JSON Lines of questions and answers")
    parser.add_argument(
        "--tool-calls", action="store_true", help="count well-formed calls on built-in prompts"
    )
    parser.add_argument("--windows", type=count, default=4, help="how many to take (default: 4)")
    parser.add_argument("--window", type=count, default=512, help="tokens in each (default: 512)")
    parser.add_argument(
        "--phase",
        choices=("decode", "prefill"),
        help="whose precision the text gets (default: decode, but prefill for tiles with a stated "
        "`critical` or a prepared profile, unless `quality` is fast)",
    )
    parser.add_argument("--reference", help="the unquantised model, if it has moved")
    add_revision(parser)
    add_settings(parser)


def run(args: argparse.Namespace) -> None:
    if not (args.text or args.gsm8k or args.tool_calls):
        raise HybridMoEError(
            "There is nothing to measure. Give --text FILE, --gsm8k FILE or --tool-calls."
        )
    if args.phase and not args.text:
        raise HybridMoEError("--phase is for --text. Answers get both phases, as in serving.")
    if args.window < 2:
        raise HybridMoEError("A window of one token predicts nothing. Raise --window.")
    settings, checkpoint = parse_settings(args.set), Checkpoint(args.model, revision_of(args))
    tokenizer = load_tokenizer(checkpoint)
    windows = args.text and read_windows(args.text, tokenizer, args.window, args.windows)
    problems = args.gsm8k and read_problems(args.gsm8k)
    prompts = args.tool_calls and tool_prompts_of(tokenizer)

    judge = Judge(checkpoint, settings, args.reference)
    figures = judge.evaluate(windows, args.phase) if args.text else {}
    if problems:
        figures |= evaluate_problems(judge, problems)
    if prompts:
        figures |= evaluate_calls(judge, prompts)
    print_figures(figures, args.json)
