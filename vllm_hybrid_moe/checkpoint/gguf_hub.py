"""Judging a GGUF model before it is fetched."""

from pathlib import Path
from tempfile import TemporaryDirectory

from vllm_hybrid_moe.checkpoint.fetching import FetchedCheckpoint, is_on_this_machine
from vllm_hybrid_moe.checkpoint.reader import Checkpoint


def headers_of(model: str, config: str | None) -> Checkpoint:
    """Fetches no weight, so none may be read."""
    if is_on_this_machine(model):
        return Checkpoint(model, config=config)
    with TemporaryDirectory() as scratch:
        return FetchedCheckpoint(model, Path(scratch), config)
