"""Asking Hugging Face, or ModelScope in its place, for a model."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from urllib.parse import quote

from vllm_hybrid_moe.errors import HybridMoEError

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 60
_TOO_MANY_REQUESTS = 429
_IGNORED = ["consolidated*", "*/*"]
# Without one of these, a model would load and answer otherwise.
_VITAL_JSON = (
    *("config.json", "*_config.json", "*.index.json", "profile.json", "chat_template.json"),
    *("tokenizer.json", "vocab.json", "special_tokens_map.json", "added_tokens.json"),
)


def uses_modelscope() -> bool:
    """As vLLM reads it."""
    return os.environ.get("VLLM_USE_MODELSCOPE", "").strip().lower() in ("1", "true")


@contextmanager
def asking_the_hub(model: str, also: type[Exception] = OSError) -> Iterator[None]:
    from huggingface_hub.errors import EntryNotFoundError
    from huggingface_hub.utils import httpx

    try:
        yield
    except (OSError, ValueError, EntryNotFoundError, httpx.HTTPError, also) as error:
        raise HybridMoEError(
            f"{model!r} is not a folder, and could not be fetched from the hub: {error}"
        ) from None


def _cuts() -> tuple[type[Exception], ...]:
    """What a connection raises if it breaks after it was made."""
    from huggingface_hub.utils import httpx

    return httpx.RemoteProtocolError, httpx.ReadError


def repository_info(repository: str, revision: str | None) -> dict[str, Any]:
    """As `model_info`, which gives up at the first error. With no network, this does so too."""
    from huggingface_hub import constants
    from huggingface_hub.utils import (
        build_hf_headers,
        hf_raise_for_status,
        http_backoff,
        validate_repo_id,
    )

    validate_repo_id(repository)
    revision = quote(revision or constants.DEFAULT_REVISION, safe="")
    response = http_backoff(
        "GET",
        f"{constants.ENDPOINT}/api/models/{repository}/revision/{revision}?blobs=true",
        headers=build_hf_headers(),
        timeout=TIMEOUT_SECONDS,
        retry_on_exceptions=_cuts(),
    )
    hf_raise_for_status(response)
    return response.json()


def snapshot(model: str, patterns: Sequence[str], revision: str | None, cache: str | None) -> str:
    """The folder in the hub's cache, with the files that match `patterns` in it."""
    ignored = None if any("/" in pattern for pattern in patterns) else _IGNORED
    options = {"revision": revision, "cache_dir": cache, "ignore_patterns": ignored}
    return (_from_modelscope if uses_modelscope() else _from_hugging_face)(
        model, list(patterns), options
    )


def _from_hugging_face(model: str, patterns: list[str], options: dict[str, Any]) -> str:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import IncompleteSnapshotError, LocalEntryNotFoundError

    download = partial(snapshot_download, model, **options)
    with asking_the_hub(model):
        try:
            return download(allow_patterns=patterns)
        except LocalEntryNotFoundError as error:
            response = getattr(error.__cause__, "response", None)
            is_busy = response is not None and response.status_code >= _TOO_MANY_REQUESTS
            if is_busy or isinstance(error.__cause__, _cuts()):
                repository_info(model, options["revision"])  # waits for the hub
                return download(allow_patterns=patterns)
            if not isinstance(error, IncompleteSnapshotError):
                raise
            vital = [pattern for pattern in patterns if pattern not in ("*.json", "*.py")]
            vital += _VITAL_JSON if "*.json" in patterns else ()
            folder = download(allow_patterns=vital, local_files_only=True)
            logger.warning("Going on without some small files. %s", error)
            return folder


def _from_modelscope(model: str, patterns: list[str], options: dict[str, Any]) -> str:
    from huggingface_hub.constants import HF_HUB_OFFLINE

    try:
        from modelscope.hub.snapshot_download import snapshot_download
    except ImportError:
        raise HybridMoEError(
            f"VLLM_USE_MODELSCOPE is set, so {model} needs `pip install modelscope`."
        ) from None
    # Its errors have no common base from one release to the next.
    with asking_the_hub(model, Exception):
        return snapshot_download(
            model, allow_patterns=patterns, local_files_only=HF_HUB_OFFLINE, **options
        )
