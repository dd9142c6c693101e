"""Print a benchmark's JSON as the tables of docs/performance.md: python -m benchmarks.report build/benchmark.json"""

import argparse
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import median

from benchmarks.cases import CASES
from benchmarks.targets import judge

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
NAMES = {
    "distckpt": "distckpt",
    "distckpt-overlap": "distckpt, `overlap=True`",
    "floor": "The floor",
    "torch.save": "`torch.save`",
    "dcp-default": "DCP, default",
    "dcp-tuned": "DCP, tuned",
    "dcp-process": "DCP, process mode",
    "dcp-overlap": "DCP, async staging",
    "torchsnapshot": "torchsnapshot",
    "torch_checkpointing": "`torch_checkpointing`",
    "distckpt-copies": "distckpt, `copies=2`",
    "floor-copies": "The floor with two copies",
    "plain-transfer": "A plain parallel transfer",
}
MAIN_COLUMNS = ("stall", "first_stall", "durable", "cpu", "resume", "save_memory", "resume_memory")
SHORT_COLUMNS = ("stall", "durable", "resume")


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
    header, *body = ("| " + " | ".join(row) + " |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body])


def _heading(figure: str) -> str:
    return LABELS[figure][0].upper() + LABELS[figure][1:]


def _rows(results: dict[str, dict], columns: Sequence[str], spread: bool = False) -> list[list[str]]:
    return [
        [name, *(_cell(figure, results[contender].get(figure), spread) for figure in columns)]
        for contender, name in NAMES.items()
        if any(figure in results.get(contender, {}) for figure in columns)
    ]


def _figure_table(results: dict[str, dict], wanted: Iterable[str], spread: bool = False) -> str:
    columns = [figure for figure in wanted if any(figure in figures for figures in results.values())]
    return _table([["", *map(_heading, columns)], *_rows(results, columns, spread)]) if columns else ""


def case_tables(name: str, results: dict[str, dict]) -> str:
    """Every figure of a case, with its range."""
    tables = (_figure_table(results, group, spread=True) for group in (TIMES, SIZES))
    return "\n\n".join([f"### {CASES[name].title} (`{name}`)", *filter(None, tables)])


def page_tables(results: dict[str, dict]) -> Iterator[str]:
    """The first two cases in full, the others in one table, and then the figures that have no column in these."""
    shown = {"gpt2": MAIN_COLUMNS, "training": ("lost", "step")}
    for name, columns in shown.items():
        if name in results:
            yield f"### {CASES[name].title}\n\n{_figure_table(results[name], columns, spread=name == 'training')}"
    rows = [
        ["" if number else CASES[name].title, *row]
        for name in results
        if name not in shown
        for number, row in enumerate(_rows(results[name], SHORT_COLUMNS))
    ]
    if rows:
        yield f"### Other states\n\n{_table([['State', '', *map(_heading, SHORT_COLUMNS)], *rows])}"
    rows = [
        [CASES[name].title, NAMES[contender], _heading(figure), _cell(figure, figures[figure], False)]
        for name in results
        for contender, figures in results[name].items()
        for figure in ("broadcast", "reshard", "download", "call")
        if figure in figures
    ]
    if rows:
        yield f"### Other figures\n\n{_table([['State', '', 'Figure', 'Median'], *rows])}"


def verdict_table(title: str, verdicts: list[dict]) -> str:
    rows = [
        [
            CASES[verdict["case"]].title,
            NAMES[verdict["contender"]],
            _heading(verdict["figure"]),
            amount(verdict["figure"], verdict["value"]),
            NAMES.get(verdict["against"], verdict["against"]),
            amount(verdict["figure"], verdict["reference"]),
            str(verdict["samples"]),
            "" if verdict["ratio"] is None else f"{verdict['ratio']:.3g}",
            f"{verdict['limit']:.3g}",
            "met" if verdict["met"] else "**missed**",
        ]
        for verdict in verdicts
    ]
    header = ["State", "", "Figure", "Median", "Against", "Its median", "Samples", "Ratio", "At most", ""]
    return f"### {title}: {sum(verdict['met'] for verdict in verdicts)} of {len(rows)} met\n\n{_table([header, *rows])}"


def setting(report: dict) -> str:
    text = "{ranks} ranks on {device}, {cores} cores and {memory_gb} GB a node, torch {torch}"
    return text.format(**report["machine"]) + (", tiny states" if report["tiny"] else "")


def markdown(report: dict, spread: bool = False) -> str:
    intro = f"{setting(report)}. Figures are medians; a range in brackets runs from the least to the greatest sample."
    results = report["results"]
    tables = [case_tables(name, results[name]) for name in results] if spread else list(page_tables(results))
    verdicts = judge(report)
    for title, guard in (("Targets", False), ("Guards", True)):
        if chosen := [verdict for verdict in verdicts if verdict["guard"] == guard]:
            tables.append(verdict_table(title, chosen))
    return "\n\n".join([intro, *tables])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("--spread", action="store_true", help="give every figure of every case, with its range")
    options = parser.parse_args()
    print(markdown(json.loads(options.json.read_text()), options.spread))
