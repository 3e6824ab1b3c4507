"""Draws the table's ratios against their targets.

python benchmarks/plot.py [TABLE.json] [PICTURE.svg]
"""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt
from table import CASES, HERE, RESULTS, TARGETS, meets_target, rows_of

from mlx_runner.cli.bench.report import RATE, Row

MET, MISSED = "#2b7bba", "#e08a2e"


def draw(axes: plt.Axes, title: str, rows: list[tuple[str, Row]]) -> None:
    for place, (_, row) in enumerate(rows):
        axes.barh(place, row.ratio, height=0.62, color=MET if meets_target(row) else MISSED)
        axes.vlines(TARGETS[row.name], place - 0.42, place + 0.42, color="black")
        beside = max(row.ratio, TARGETS[row.name]), place
        axes.annotate(f"{row.ratio:.2f}", beside, (5, 0), textcoords="offset points", va="center")
    labels = [f"{model}: {row.name} / {row.beside}" for model, row in rows]
    axes.set_yticks(range(len(rows)), labels)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.set_title(title, loc="left", fontweight="bold")
    axes.margins(x=0.12)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=RESULTS)
    parser.add_argument("picture", nargs="?", default=HERE.parent / "docs" / "performance.svg")
    arguments = parser.parse_args()
    if not arguments.results.exists():
        parser.error(f"there is no {arguments.results}: run table.py first")

    results = json.loads(arguments.results.read_text())
    rows = [pair for name in CASES if name in results for pair in rows_of(results[name])]
    rows = [(model, row) for model, row in rows if row.name in TARGETS]
    panels = {
        "Rates: longer is better": [pair for pair in rows if pair[1].unit == RATE],
        "Costs: shorter is better": [pair for pair in rows if pair[1].unit != RATE],
    }
    panels = {title: panel for title, panel in panels.items() if panel}

    # Text stays text, and the same figures give the same file.
    plt.rcParams |= {"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "mlx-runner"}
    figure, grid = plt.subplots(
        len(panels),
        figsize=(9, 1.2 + 0.24 * len(rows)),
        height_ratios=list(map(len, panels.values())),
        layout="constrained",
        squeeze=False,
    )
    for (axes,), (title, panel) in zip(grid, panels.items(), strict=True):
        draw(axes, title, panel)
    figure.supxlabel("Ratio of medians. A black mark is the target; orange misses it.", fontsize=9)
    figure.savefig(arguments.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
