"""Draws docs/speed.svg from the first table of docs/performance.md.

It needs matplotlib, and takes no arguments.
"""

from __future__ import annotations

import itertools
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parent.parent / "docs"
TITLE = "Tokens per second on an NVIDIA H200 (batch 1, bf16)"
OURS, OTHERS = "#c2410c", "#94a3b8"


def first_table(page: str) -> list[list[str]]:
    """The cells of the first Markdown table, without the rule under its header."""
    lines = itertools.dropwhile(lambda line: line[:1] != "|", page.splitlines())
    table = itertools.takewhile(lambda line: line[:1] == "|", lines)
    header, _rule, *rows = (
        [cell.strip() for cell in line.strip("|").split("|")] for line in table
    )
    return [header, *rows]


def draw(header: list[str], rows: list[list[str]]) -> Figure:
    """One panel for each model, and one bar for each engine."""
    engines = [row[0] for row in rows]
    colours = [OURS if name.startswith("hipgraph") else OTHERS for name in engines]
    figure = Figure(figsize=(9, 2.5), layout="constrained")
    figure.suptitle(TITLE)
    panels = figure.subplots(1, len(header) - 1, sharey=True, squeeze=False)[0]
    for column, panel in enumerate(panels, start=1):
        labels = [row[column] for row in rows]
        rates = [float(label.replace(",", "")) for label in labels]
        panel.bar_label(panel.barh(engines, rates, color=colours), labels, padding=3)
        panel.set_title(header[column], loc="left", fontsize=10)
        panel.set(xlim=(0, max(rates) * 1.25), xticks=[])
        panel.tick_params(left=False)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    return figure


def main() -> None:
    # Text stays text, and the same table gives the same file.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "hipgraph"})
    header, *rows = first_table((DOCS / "performance.md").read_text(encoding="utf-8"))
    draw(header, rows).savefig(DOCS / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
