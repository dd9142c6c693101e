"""The JSON file of a benchmark that records its results as it goes."""

import json
from pathlib import Path


def write_report(path: Path, report: dict) -> None:
    """Replace the file in one step, so that a run that is cut off leaves the last whole report."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps(report, indent=1) + "\n")
    partial.replace(path)
