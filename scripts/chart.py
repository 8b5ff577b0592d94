"""Draws docs/speed.svg from the first tables of docs/performance.md.

It needs matplotlib, and takes no arguments.
"""

from __future__ import annotations

import itertools
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parent.parent / "docs"
TITLE = "Tokens per second on an NVIDIA H200, in bf16 unless a type is named"
SECTIONS = ("GGUF files\n", "bf16\n")
OURS, OTHERS = "#c2410c", "#94a3b8"


Table = list[list[str]]


def tables(section: str) -> list[Table]:
    """The cells of each Markdown table, without the rule under its header."""
    runs = itertools.groupby(section.splitlines(), lambda line: line[:1] == "|")
    return [
        [
            [cell.strip() for cell in line.strip("|").split("|")]
            for number, line in enumerate(lines)
            if number != 1
        ]
        for is_table, lines in runs
        if is_table
    ]


def draw(cases: list[Table]) -> Figure:
    """A row of panels for each table, a panel for each column, a bar for each engine."""
    heights = [len(table) for table in cases]
    figure = Figure(figsize=(9, 0.27 * sum(heights) + 0.6), layout="constrained")
    figure.suptitle(TITLE)
    grid = figure.subplots(
        len(cases),
        len(cases[0][0]) - 1,
        sharey="row",
        squeeze=False,
        height_ratios=heights,
    )
    for (header, *rows), panels in zip(cases, grid, strict=True):
        engines = [row[0] for row in rows]
        colours = [OURS if name.startswith("hipgraph") else OTHERS for name in engines]
        for column, panel in enumerate(panels, start=1):
            labels = [row[column] for row in rows]
            rates = [float(label.replace(",", "") or 0) for label in labels]
            panel.bar_label(
                panel.barh(engines, rates, color=colours), labels, padding=3
            )
            panel.set_title(f"{header[column]} · {header[0]}", loc="left", fontsize=10)
            panel.set(xlim=(0, max(rates) * 1.35), xticks=[])
            panel.tick_params(left=False)
            panel.spines[["top", "right", "bottom"]].set_visible(False)
        panels[0].invert_yaxis()
    return figure


def main() -> None:
    # Text stays text, and the same tables give the same file.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "hipgraph"})
    page = (DOCS / "performance.md").read_text(encoding="utf-8")
    sections = [it for it in page.split("\n### ") if it.startswith(SECTIONS)]
    figure = draw(tables("\n".join(sections)))
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
