"""Draws the README's plot from the first table of docs/benchmarks.md."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"


def read_table() -> dict[str, list[tuple[str, float, float]]]:
    """Each pack's settings, with their bits read and their KL on llama.cpp's windows."""
    table = (DOCS / "benchmarks.md").read_text(encoding="utf-8").split("--- |\n")[1]
    packs, current = {}, ""
    for line in table.split("\n\n")[0].splitlines():
        pack, setting, _, bits, _, kl = (cell.strip(" `") for cell in line.split("|")[1:-1])
        current = pack or current
        packs.setdefault(current, []).append((setting, float(bits), float(kl)))
    return packs


def main() -> None:
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "quality"})
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    for pack, points in read_table().items():
        _, bits, kls = zip(*points, strict=True)
        axes.plot(bits, kls, "o-", label=pack)
        for setting, *place in points if pack != "Calibrated" else ():
            axes.annotate(setting, place, xytext=(4, 5), textcoords="offset points")
    axes.set(xlabel="Bits read for each weight (fewer is faster)", xlim=(1.5, 6.5))
    axes.set(ylabel="KL (lower is better)", yscale="log", ylim=(0.01, 3))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.legend()
    figure.savefig(DOCS / "quality.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
