"""Print a benchmark's JSON as Markdown tables: python -m benchmarks.report build/benchmark.json"""

import argparse
import json
from pathlib import Path
from statistics import median

from benchmarks.cases import CASES

# In the order of the columns.
TIMES = {
    "lost": "training time lost",
    "step": "step",
    "stall": "stall",
    "first_stall": "first stall",
    "durable": "until durable",
    "cpu": "CPU time",
    "download": "download",
    "resume": "resume",
    "broadcast": "resume by broadcast",
    "reshard": "resume on half the ranks",
    "call": "mean call",
}
SIZES = {
    "written": "written",
    "save_memory": "memory, saving",
    "resume_memory": "memory, resuming",
    "broadcast_memory": "memory, by broadcast",
    "reshard_memory": "memory, on half the ranks",
    "save_device_memory": "device memory, saving",
    "resume_device_memory": "device memory, resuming",
    "broadcast_device_memory": "device memory, by broadcast",
    "reshard_device_memory": "device memory, on half the ranks",
}
LABELS = TIMES | SIZES


def amount(figure: str, *values: float) -> str:
    """One value or a range, in the unit that suits the largest."""
    largest = max(map(abs, values))
    scale, unit = (1e-6, "MB") if figure in SIZES else (1, "s") if largest >= 1 else (1e3, "ms")
    digits = 0 if largest * scale >= 100 else 1 if largest * scale >= 10 else 2
    return " to ".join(f"{value * scale:,.{digits}f}" for value in values) + f" {unit}"


def _cell(figure: str, samples: list[float] | None, spread: bool) -> str:
    if not samples:
        return ""
    middle = amount(figure, median(samples))
    return f"{middle} ({amount(figure, min(samples), max(samples))})" if spread and len(samples) > 1 else middle


def _table(rows: list[list[str]]) -> str:
    """Markdown, padded so that it also reads well in a terminal."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def case_tables(name: str, results: dict[str, dict], spread: bool = False) -> str:
    parts = [f"### {CASES[name].title} (`{name}`)"]
    for group in (TIMES, SIZES):
        if columns := [figure for figure in group if any(figure in figures for figures in results.values())]:
            rows = [
                [contender, *(_cell(figure, figures.get(figure), spread or figure == "lost") for figure in columns)]
                for contender, figures in results.items()
            ]
            parts.append(_table([["", *map(group.get, columns)], *rows]))
    return "\n\n".join(parts)


def target_table(verdicts: list[dict]) -> str:
    rows = [
        [
            verdict["case"],
            verdict["contender"],
            LABELS[verdict["figure"]],
            amount(verdict["figure"], verdict["value"]),
            verdict["against"],
            amount(verdict["figure"], verdict["reference"]),
            "" if verdict["ratio"] is None else f"{verdict['ratio']:.3g}",
            f"{verdict['limit']:.3g}",
            "met" if verdict["met"] else "**missed**",
        ]
        for verdict in verdicts
    ]
    header = ["case", "contender", "figure", "measured", "against", "reference", "ratio", "at most", ""]
    return f"### Targets: {sum(verdict['met'] for verdict in verdicts)} of {len(rows)} met\n\n{_table([header, *rows])}"


def setting(report: dict) -> str:
    text = "{ranks} ranks on {device}, {cores} cores and {memory_gb} GB a node, torch {torch}"
    return text.format(**report["machine"]) + (", tiny states" if report["tiny"] else "")


def markdown(report: dict, spread: bool = False) -> str:
    intro = f"{setting(report)}. Figures are medians; a range in brackets runs from the least to the greatest sample."
    tables = [case_tables(name, results, spread) for name, results in report["results"].items()]
    return "\n\n".join([intro, *tables, target_table(report["targets"])])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("--spread", action="store_true", help="give the range of every figure")
    options = parser.parse_args()
    print(markdown(json.loads(options.json.read_text()), options.spread))
