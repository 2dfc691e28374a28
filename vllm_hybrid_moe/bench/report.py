"""Results as a table and as a plot."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

Row = Mapping[str, Any]


def table(rows: Sequence[Row]) -> str:
    def text(value: Any) -> str:
        if not isinstance(value, float):
            return str(value)
        return f"{value:.3g}" if value < 1000 else f"{value:.0f}"

    names = list(dict.fromkeys(name for row in rows for name in row))
    cells = [names, *([text(row.get(name, "")) for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, widths)) for line in cells)


def plot(rows: Sequence[Row], title: str, path: Path) -> None:
    """Each case is scaled to its slowest contender."""
    from matplotlib.figure import Figure

    speeds: dict[str, dict[str, float]] = defaultdict(dict)
    for row in rows:
        work = row.get("work") or f"{row['shape']}, batch of {row['tokens']}"
        speeds[work][row["contender"]] = row.get("tokens_s") or 1 / row["ms"]
    names = list(dict.fromkeys(name for case in speeds.values() for name in case))
    figure = Figure(figsize=(8, 1.5 + 0.16 * len(speeds) * len(names)), layout="constrained")
    axes, height = figure.subplots(), 0.85 / len(names)
    for place, name in enumerate(names):
        bars = {
            line + place * height: case[name] / min(case.values())
            for line, case in enumerate(speeds.values())
            if name in case
        }
        drawn = axes.barh(list(bars), list(bars.values()), height, label=name, align="edge")
        axes.bar_label(drawn, fmt="%.2f", fontsize=7, padding=2)
    axes.set_yticks([line + 0.42 for line in range(len(speeds))], list(speeds))
    axes.set(title=title, xlabel="Speed over the slowest contender's")
    axes.invert_yaxis()
    axes.legend(fontsize=8)
    figure.savefig(path, dpi=120)
