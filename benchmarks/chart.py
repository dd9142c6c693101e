"""Draw the README's chart from a benchmark's JSON: python -m benchmarks.chart build/benchmark.json"""

import argparse
import json
from pathlib import Path
from statistics import median

import matplotlib
from matplotlib.figure import Figure

from benchmarks.report import amount, setting

PANELS = [
    ("training", "lost", "Training time lost per checkpoint"),
    ("gpt2", "durable", "Time until durable"),
    ("gpt2", "resume", "Resume from a cold cache"),
]
NAMES = {
    "distckpt": "distckpt",
    "distckpt-overlap": "distckpt, overlap=True",
    "torch.save": "torch.save",
    "dcp-default": "DCP async_save",
    "dcp-tuned": "DCP, tuned",
    "dcp-overlap": "DCP, tuned, async staging",
    "dcp-process": "DCP, tuned, process mode",
    "torchsnapshot": "torchsnapshot",
}


def draw(report: dict, path: Path) -> None:
    results = report["results"]
    names = {key: label for key, label in NAMES.items() if any(key in results.get(case, {}) for case, _, _ in PANELS)}
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    for axes, (case, name, title) in zip(figure.subplots(1, len(PANELS), sharey=True), PANELS, strict=True):
        for row, contender in enumerate(names):
            if samples := results.get(case, {}).get(contender, {}).get(name):
                axes.barh(
                    row, median(samples), 0.65, color="#0b6bcb" if contender.startswith("distckpt") else "#b4bcc6"
                )
                axes.plot([min(samples), max(samples)], [row, row], color="#333333", linewidth=1)
                label = amount(name, median(samples))
                axes.annotate(label, (max(0, *samples), row), (4, 0), textcoords="offset points", va="center")
        axes.set_title(title, loc="left", fontweight="bold", fontsize=11)
        axes.set_yticks(range(len(names)), names.values())
        axes.set(ylim=(len(names) - 0.5, -0.5), xticks=[], xmargin=0.2)
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    note = f"GPT-2 124M with AdamW; {setting(report)}. Median and range; shorter is better."
    figure.supxlabel(note, fontsize=9, color="#555555")
    with matplotlib.rc_context({"svg.hashsalt": "distckpt"}):  # the same JSON gives the same file
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("image", type=Path, nargs="?", default=Path("docs/benchmark.svg"))
    options = parser.parse_args()
    draw(json.loads(options.json.read_text()), options.image)
