"""A folder of finished steps, so that a killed run goes on where it stopped."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.paths import LOCK_FILE

JOB_FILE = "job.json"


@contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise HybridMoEError(
            f"Cannot write in {folder}: {error.strerror}. Make room, or choose another folder."
        ) from None


@contextmanager
def alone_in(folder: Path) -> Iterator[None]:
    with writing_in(folder):
        try:
            held = FileLock(folder / LOCK_FILE).acquire(blocking=False)
        except Timeout:
            raise HybridMoEError(f"Another hybrid-moe is writing {folder}. Wait for it.") from None
    with held:
        yield


class WorkFolder:
    """Each step is one file of tensors, which appears whole or not at all."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def start(self, job: dict[str, Any]) -> None:
        """Keep the steps of an earlier run only if it had the same job."""
        note, text = self.path / JOB_FILE, json.dumps(job, sort_keys=True)
        if note.exists() and note.read_text() == text:
            return
        shutil.rmtree(self.path, ignore_errors=True)
        with writing_in(self.path):
            note.write_text(text)

    def job(self) -> dict[str, Any]:
        """Of the last run, if any."""
        with suppress(OSError, ValueError):
            return json.loads((self.path / JOB_FILE).read_text())
        return {}

    def has(self, step: str) -> bool:
        return (self.path / step).exists()

    def save(self, step: str, **tensors: Tensor) -> None:
        data = save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})
        unfinished = self.path / f"{step}.{os.getpid()}.part"
        with writing_in(self.path):
            unfinished.write_bytes(data)
            unfinished.replace(self.path / step)

    def load(self, step: str) -> dict[str, Tensor]:
        with safe_open(self.path / step, "pt") as file:
            return {name: file.get_tensor(name) for name in file.offset_keys()}

    def drop(self, step: str) -> None:
        (self.path / step).unlink(missing_ok=True)
