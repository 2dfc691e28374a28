"""A builder's process."""

import gc
import pickle
import sys
from contextlib import suppress
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from pkgutil import resolve_name

import torch

from vllm_hybrid_moe.plugin import register
from vllm_hybrid_moe.plugin.description import pretence
from vllm_hybrid_moe.plugin.description.requests import NO_GPU, PRETENDED_GPU, THIS_GPU, in_a_fork

# Then it gives its memory back, since `prepare` goes on for hours.
IDLE_SECONDS = 120


def _answer(message: bytes) -> object:
    from vllm_hybrid_moe.plugin.description.building import answer

    if (request := pickle.loads(message)).capability:
        pretence.card.major, pretence.card.minor = request.capability
    return answer(request)


def main(platform: str, connection: Connection) -> None:
    torch.set_num_threads(1)
    # Collecting garbage takes a fifth of the imports' time.
    gc.disable()
    if platform == PRETENDED_GPU:
        pretence.pretend_gpu()
    elif platform == NO_GPU:
        pretence.use_platform(resolve_name(resolve_name("vllm_hybrid_moe.cpu_engine:PLATFORM")))

    from vllm.plugins import load_general_plugins

    import vllm_hybrid_moe.plugin.description.building  # noqa: F401

    load_general_plugins()
    # VLLM_PLUGINS may leave ours out.
    register()
    if platform == PRETENDED_GPU:
        # Or each fork would, which is most of its time.
        with suppress(ImportError):
            import_module("flashinfer")
    with suppress(EOFError):
        while connection.poll(IDLE_SECONDS):
            work = partial(_answer, connection.recv_bytes())
            # CUDA does not survive a fork.
            connection.send(work() if platform == THIS_GPU else in_a_fork(work))


main(sys.argv[1], Connection(int(sys.argv[2])))
