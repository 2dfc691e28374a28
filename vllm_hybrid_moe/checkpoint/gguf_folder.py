"""A GGUF file's configuration and tokenizer, as the small files that vLLM and Transformers read."""

import hashlib
import json
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from vllm_hybrid_moe import __version__
from vllm_hybrid_moe.checkpoint.config import CONFIG_FILE
from vllm_hybrid_moe.checkpoint.gguf_file import GgufFile
from vllm_hybrid_moe.checkpoint.gguf_tokenizer import generation_config, save_tokenizer
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.paths import cache_folder

GENERATION_FILE = "generation_config.json"


def small_files_of(file: GgufFile, config: Mapping[str, object], tokenizer: bool = True) -> Path:
    """A folder in the cache, which appears whole or not at all."""
    inputs = __version__, version("transformers"), config, tokenizer, file.header.fields
    digest = hashlib.sha256(repr(inputs).encode() + b"".join(file.header.arrays.values()))
    folder = cache_folder().absolute() / "described" / digest.hexdigest()[:16]
    if folder.is_dir():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder.parent) as scratch:
            (new := Path(scratch, "new")).mkdir()
            (new / CONFIG_FILE).write_text(json.dumps(config, indent=2))
            (new / GENERATION_FILE).write_text(json.dumps(generation_config(file), indent=2))
            if tokenizer:
                save_tokenizer(file, new)
            new.rename(folder)
    except OSError as error:
        # Unless another process was quicker.
        if not folder.is_dir():
            raise HybridMoEError(
                f"Cannot write in {folder.parent} ({error.strerror}). Set HYBRID_MOE_CACHE to a "
                "folder with room."
            ) from None
    return folder
