"""A pack may be published, so it names its source with no path. The cache keeps the path."""

import logging
import os
from pathlib import Path

from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.pack.container import Origin
from vllm_hybrid_moe.pack.reader import Pack
from vllm_hybrid_moe.paths import cache_folder, expanded

logger = logging.getLogger(__name__)


def origin_of(source: Checkpoint, recipe: object) -> Origin:
    if (path := expanded(source.name)).exists():
        # A bare name could be a stranger's model on the hub.
        name = f"./{path.absolute().name}"
    else:
        name = "@".join(filter(None, (source.name, source.revision)))
    return Origin(name, source.identity, str(recipe))


def _note(pack: Pack) -> Path:
    return cache_folder() / "sources" / pack.fingerprint


def remember_source(pack: Pack, source: Checkpoint) -> None:
    if not (path := expanded(source.name)).exists():
        return
    try:
        _note(pack).parent.mkdir(parents=True, exist_ok=True)
        _note(pack).write_bytes(os.fsencode(path.absolute()))
    except OSError as error:
        logger.warning("`eval` and `tune` will need --reference %s (%s).", path, error)


def source_of(pack: Pack, given: str | None) -> tuple[str, str | None]:
    """A name, and a revision on the hub. `given` is the user's, in the same form as a pack's."""
    name = given or pack.origin.source
    if not given and name.startswith("./") and _note(pack).exists():
        name = os.fsdecode(_note(pack).read_bytes())
    if expanded(name).exists():
        return name, None
    if name.startswith((".", "/", "~")):
        raise HybridMoEError(f"{name} is not on this machine.")
    name, _, revision = name.partition("@")
    return name, revision or None
