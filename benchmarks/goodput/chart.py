"""Draw the README's chart from the JSON: python -m benchmarks.goodput.chart build/goodput.json"""

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.goodput.report import LABELS, OURS, finished, lost, useful_share

PARTS = {
    "useful": ("Useful training", "#0b6bcb"),
    "saving": ("Saving", "#f2c14e"),
    "redoing": ("Redoing lost steps", "#ee8434"),
    "restarting": ("Restarting", "#b3322e"),
}
BAR_HEIGHT = 0.62


def draw_measured(axes: Axes, results: list[dict]) -> None:
    for row, result in enumerate(results):
        wall, left = sum(result["seconds"].values()), 0.0
        for part, (label, color) in PARTS.items():
            share = result["seconds"][part] / wall
            axes.barh(row, share, BAR_HEIGHT, left, color=color, label=None if row else label)
            left += share
        axes.text(0.015, row, f"{useful_share(result):.0%} useful", color="white", fontweight="bold", va="center")
        axes.text(1.015, row, f"{lost(result):.0f} s lost", va="center")
    axes.set_xlim(0, 1.16)


def draw_computed(axes: Axes, shares: dict[str, float]) -> None:
    for row, (name, share) in enumerate(shares.items()):
        minutes = share * 24 * 60
        color = "#0b6bcb" if name == OURS else "#8a94a0"
        axes.barh(row, minutes, BAR_HEIGHT, facecolor="white", edgecolor=color, hatch="////")
        axes.annotate(f"{minutes:.1f} min lost a day", (minutes, row), (5, 0), textcoords="offset points", va="center")
    axes.set_xlim(0, max(shares.values()) * 24 * 60 * 1.75)


def draw(report: dict, path: Path) -> None:
    setup, names = report["setup"], [name for name in LABELS if name in finished(report)]
    if not names:
        raise SystemExit("No contender has finished, so there is nothing to draw.")
    figure = Figure(figsize=(11, 2.7), layout="constrained")
    measured, computed = figure.subplots(1, 2, sharey=True, width_ratios=[2, 1])
    draw_measured(measured, [report["results"][name] for name in names])
    draw_computed(computed, {name: report["computed"][name]["lost_share"] for name in names})
    titles = (
        f"Measured: wall time under {setup['kills']} kills, a mean of {setup['mean_gap_seconds']:.0f} s apart",
        "Computed: one failure in 3 hours",
    )
    for axes, title in zip((measured, computed), titles, strict=True):
        axes.set_title(title, loc="left", fontweight="bold", fontsize=11)
        axes.set_yticks(range(len(names)), [LABELS[name] for name in names])
        axes.set(ylim=(len(names) - 0.5, -0.5), xticks=[])
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    measured.legend(loc="upper left", bbox_to_anchor=(0, 0), ncols=len(PARTS), frameon=False, fontsize=9, borderpad=0)
    model = "A GPT of 11M parameters" if setup["size"] == "medium" else f"A {setup['size']} GPT"
    note = f"{model} under DDP; {setup['ranks']} ranks on {setup['cores']} CPU cores. Each saves at its best interval."
    figure.supxlabel(note, fontsize=9, color="#555555")
    with matplotlib.rc_context({"svg.hashsalt": "distckpt"}):  # the same JSON gives the same file
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("image", type=Path, nargs="?", default=Path("docs/goodput.svg"))
    options = parser.parse_args()
    draw(json.loads(options.json.read_text()), options.image)
