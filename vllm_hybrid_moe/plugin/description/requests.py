"""What is asked of a process that builds a model, and how it is asked."""

import atexit
import os
import re
import subprocess
import sys
import textwrap
import traceback
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from multiprocessing.connection import Connection, Pipe
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import cloudpickle

from vllm_hybrid_moe.capacity.model import Model
from vllm_hybrid_moe.capacity.sizes import dotted
from vllm_hybrid_moe.errors import HybridMoEError

# The platforms of a builder.
PRETENDED_GPU, NO_GPU, THIS_GPU = "pretended", "none", "real"
_CAUSE_LETTERS = 400
# pydantic's wrapping, the attention selector's whole input, and later paragraphs.
_NOISE = re.compile(r"^.*Value error, |(\[type=| with AttentionSelectorConfig|\n\n).*", re.S)


class Request(NamedTuple):
    name: str
    # A VllmConfig, or the arguments that make one.
    engine: Any
    capability: tuple[int, int] | None = None


class NotOnThisGpuError(HybridMoEError):
    """Another generation of GPU may do, or a real one."""


class BuilderError(HybridMoEError):
    """The process failed, which says nothing of the model."""


def cannot_build(request: Request, error: Exception) -> str:
    where = f" for a GPU of capability {dotted(request.capability)}" if request.capability else ""
    cause = textwrap.shorten(_NOISE.sub("", str(error)), _CAUSE_LETTERS, placeholder=" ...")
    return (
        f"vLLM {version('vllm')} cannot build {request.name}{where} ({type(error).__name__}: "
        f"{cause.rstrip('.')}). Use a checkpoint, a vLLM and a GPU that go together. Without "
        "--moe-backend hybrid, `vllm serve --load-format dummy` gives the whole error."
    )


def in_a_fork(work: Callable[[], object]) -> object:
    """None if the process is killed, or the traceback if `work` raises."""
    ours, theirs = Pipe(duplex=False)
    if not (child := os.fork()):
        try:
            theirs.send(work())
        except Exception:
            theirs.send(traceback.format_exc())
        finally:
            os._exit(0)
    theirs.close()
    try:
        return ours.recv()
    except EOFError:
        return None
    finally:
        os.waitpid(child, 0)


def unwrap(request: Request, reply: object, log: str = "") -> Model:
    if isinstance(reply, Model):
        return reply
    if isinstance(reply, HybridMoEError):
        raise reply
    cure = f"Check that 2 GB of RAM are free, and that `vllm serve --help` runs.\n{log}"
    raise BuilderError(
        f"The process that looks at {request.name} with vLLM has failed. {reply or cure}"
    )


class Builder:
    """A process that imports vLLM once, which takes most of the time, and forks for each model."""

    def __init__(self, platform: str) -> None:
        self._platform, self._is_new = platform, True
        self._start()
        atexit.register(self.close)

    def _start(self) -> None:
        self._connection: Connection
        self._connection, theirs = Pipe()
        self._log = TemporaryFile()  # noqa: SIM115
        hidden = {} if self._platform == THIS_GPU else {"CUDA_VISIBLE_DEVICES": ""}
        path = {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-Pm", __package__, self._platform, str(theirs.fileno())],
                env=os.environ | hidden | path,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
            )

    def _reply_to(self, request: Request) -> object:
        try:
            self._connection.send_bytes(cloudpickle.dumps(request))
            return self._connection.recv()
        except (EOFError, ConnectionError):
            self._process.wait()
            return None

    def ask(self, request: Request) -> Model:
        reply = self._reply_to(request)
        if reply is None and not self._is_new:  # It ends when it has been idle.
            self.close()
            self._start()
            reply = self._reply_to(request)
        self._is_new = False
        self._log.seek(0)
        return unwrap(request, reply, self._log.read().decode(errors="replace")[-2000:])

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


kept_builder = cache(Builder)
