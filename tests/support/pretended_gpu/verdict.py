"""What `vllm serve` makes of a config.json before any download, and what stock vLLM builds."""

# ruff: noqa: I001 (engine must pretend first)
import json
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import MagicMock

from support.pretended_gpu import engine

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.workspace import init_workspace_manager

from support.pretended_gpu.card import Card
from vllm_hybrid_moe.plugin import defaults, description, preflight
from vllm_hybrid_moe.plugin.description import building, pretence


class DownloadError(Exception):
    pass


def dense_parameter_bytes(config):
    """Of vLLM's own model, whose experts are left with no weights."""
    method = MagicMock(maybe_roundup_sizes=lambda hidden, neurons, *_: (hidden, neurons))
    RoutedExperts._get_quant_method = lambda *_: method
    building._as_one_worker(config)
    building._do_without_the_tokenizer(config)
    with TemporaryDirectory() as folder, set_current_vllm_config(config):
        init_distributed_environment(1, 0, f"file://{folder}/group", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
        init_workspace_manager(torch.device("meta"))
        dtype = config.model_config.dtype
        with set_default_torch_dtype(dtype), torch.device("meta"), building.OnMeta():
            return sum(values.nbytes for values in initialize_model(config).parameters())


def start(report, model, gpu_memory, gpu_capability, ram, words):
    Card(gpu_memory, in_use=0).install()
    pretence.card.major, pretence.card.minor = map(int, gpu_capability.split("."))
    description._ask_once = lambda _, request: description.in_this_process(request)
    registry._run_in_subprocess = lambda function: function()
    # The folder lacks the code that --trust-remote-code would run.
    building._stand_in_for_own_code(json.loads(Path(model, "config.json").read_text()))
    preflight.total_memory = defaults.total_memory = lambda: ram * 2**30
    preflight.checkpoint_for = fetch = MagicMock(side_effect=DownloadError)
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    words = ["--model", model, "--skip-tokenizer-init", *words]
    args = EngineArgs.from_cli_args(parser.parse_args(words))
    with suppress(DownloadError):
        args.create_engine_config(UsageContext.OPENAI_API_SERVER)
    config = fetch.call_args.args[0]
    report["context"] = config.model_config.max_model_len
    report["tables_on_disk"] = bool(config.engram_config and config.engram_config.disk_offload)
    stock = EngineArgs(model, skip_tokenizer_init=True).create_engine_config()
    report["parameters"] = dense_parameter_bytes(stock)


engine.main(json.loads(sys.argv[1]), Path(sys.argv[2]), start)
