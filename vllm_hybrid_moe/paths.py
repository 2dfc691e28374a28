"""Paths as users write them."""

import os
from pathlib import Path

# In a folder that `prepare` or `tune` is writing.
LOCK_FILE = ".lock"


def expanded(path: str | Path) -> Path:
    """A shell leaves the ~ of --text=~/file alone, and Path's own method raises for ~stranger."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def cache_folder() -> Path:
    """platformdirs would pass over an XDG_CACHE_HOME that is relative or starts with ~."""
    if folder := os.environ.get("HYBRID_MOE_CACHE"):
        return expanded(folder)
    return expanded(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "hybrid-moe"
