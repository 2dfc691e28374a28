"""Paths as users write them."""

import os
from pathlib import Path


def expanded(path: str | Path) -> Path:
    """A shell leaves the ~ of --text=~/file alone, and Path's own method raises for ~stranger."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
