"""Judging a GGUF model before it is fetched."""

from pathlib import Path
from tempfile import TemporaryDirectory

from vllm_hybrid_moe.checkpoint.fetching import FetchedCheckpoint, is_read_whole
from vllm_hybrid_moe.checkpoint.gguf_folder import small_files_of
from vllm_hybrid_moe.checkpoint.gguf_model import GgufModel
from vllm_hybrid_moe.checkpoint.reader import Checkpoint


def headers_of(
    model: str, revision: str | None, config: str | None, download_dir: str | None = None
) -> Checkpoint:
    """No weight may be read: from Hugging Face into its usual cache, none is fetched."""
    if download_dir or is_read_whole(model, revision):
        return Checkpoint(model, revision, download_dir, config)
    with TemporaryDirectory() as scratch:
        return FetchedCheckpoint(model, revision, Path(scratch), config)


def folder_for_vllm(file: Checkpoint, needs_tokenizer: bool) -> Path:
    assert isinstance(file.source, GgufModel)
    # The original's config.json will not do as it is: it may name a quantisation, or code.
    config = {key: value for key, value in file.config.items() if key != "auto_map"}
    return small_files_of(file.source.file, config, needs_tokenizer)
