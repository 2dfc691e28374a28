"""Sizes and times as people read them."""

GIB = 2**30


def shown(size: float) -> str:
    return (
        f"{size / 1e9:.{1 if size >= 1e10 else 2}f} GB" if size >= 1e8 else f"{size / 1e6:.1f} MB"
    )


def as_sold(memory: float) -> str:
    """Makers of cards and of RAM count in powers of two."""
    return f"{memory / GIB:.3g} GiB" if memory < 999 * GIB else f"{memory / GIB:,.0f} GiB"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def dotted(capability: tuple[int, int]) -> str:
    return "{}.{}".format(*capability)
