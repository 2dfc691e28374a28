"""Judging a GGUF model before it is fetched."""

from pathlib import Path
from tempfile import TemporaryDirectory

from vllm_hybrid_moe.checkpoint.fetching import FetchedCheckpoint, is_read_whole
from vllm_hybrid_moe.checkpoint.reader import Checkpoint


def headers_of(model: str, revision: str | None, config: str | None) -> Checkpoint:
    """No weight may be read: from Hugging Face, none is fetched."""
    if is_read_whole(model, revision):
        return Checkpoint(model, revision, config=config)
    with TemporaryDirectory() as scratch:
        return FetchedCheckpoint(model, revision, Path(scratch), config)
