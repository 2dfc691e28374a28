"""A GGUF file's configuration and tokenizer, as the small files that vLLM and Transformers read."""

import atexit
import hashlib
import json
import shutil
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from vllm_hybrid_moe import __version__
from vllm_hybrid_moe.checkpoint.config import CONFIG_FILE
from vllm_hybrid_moe.checkpoint.gguf_file import GgufFile
from vllm_hybrid_moe.checkpoint.gguf_tokenizer import generation_config, save_tokenizer
from vllm_hybrid_moe.paths import cache_folder

GENERATION_FILE = "generation_config.json"


def small_files_of(file: GgufFile, config: Mapping[str, object], tokenizer: bool = True) -> Path:
    """A folder that appears whole or not at all."""
    inputs = __version__, version("transformers"), config, tokenizer, file.header.fields
    digest = hashlib.sha256(repr(inputs).encode() + b"".join(file.header.arrays.values()))
    folder = cache_folder().absolute() / "described" / digest.hexdigest()[:16]
    with suppress(OSError):
        return _written(folder, file, config, tokenizer)
    # Another process was quicker, or else the cache is read-only, which it may be.
    return _written(
        folder if folder.is_dir() else _scratch() / folder.name, file, config, tokenizer
    )


@cache
def _scratch() -> Path:
    atexit.register(shutil.rmtree, folder := mkdtemp(prefix="hybrid-moe-"), ignore_errors=True)
    return Path(folder)


def _written(folder: Path, file: GgufFile, config: Mapping[str, object], tokenizer: bool) -> Path:
    if folder.is_dir():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder.parent) as scratch:
        (new := Path(scratch, "new")).mkdir()
        (new / CONFIG_FILE).write_text(json.dumps(config, indent=2))
        (new / GENERATION_FILE).write_text(json.dumps(generation_config(file), indent=2))
        if tokenizer:
            save_tokenizer(file, new)
        return new.rename(folder)
