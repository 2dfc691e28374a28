"""Imports vLLM once, for a pretended GPU whose tensors lie in RAM, and forks for each request."""

# ruff: noqa: E402
import gc
import os
import sys
from importlib import import_module
from multiprocessing.connection import Connection
from pkgutil import resolve_name

os.environ["TORCHDYNAMO_DISABLE"] = "1"
gc.disable()

from support.pretended_gpu.platform import pretend

pretend()

from vllm.plugins import load_general_plugins

from vllm_hybrid_moe.plugin.description.requests import in_a_fork

SLOW_IMPORTS = (
    "vllm_hybrid_moe.plugin.description.building",
    "vllm_hybrid_moe.plugin.metrics",
    "vllm.model_executor.models.qwen3_5",
    "vllm.v1.attention.backends.flashinfer",
    "transformers.modeling_utils",
)


if __name__ == "__main__":
    load_general_plugins()
    for name in SLOW_IMPORTS:
        import_module(name)
    # vLLM collects garbage at each load.
    gc.freeze()
    connection = Connection(int(sys.argv[1]))
    while request := connection.recv():
        report = in_a_fork(lambda: resolve_name(request[0])(**request[1]))
        connection.send(report if type(report) is dict else {"error": report or "It was killed."})
