"""`distckpt report`: what saves and failures have cost a run."""

import warnings
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

from distckpt.cli import display
from distckpt.cli.options import Folders, Json
from distckpt.cli.view import View
from distckpt.errors import CheckpointError
from distckpt.monitor import attempts
from distckpt.monitor.history import CRASHES, AttemptHistory
from distckpt.monitor.report import read_history, summarize
from distckpt.redaction import redact

Plot = Annotated[
    Path | None, Option("--plot", metavar="FILE", help="Also draw step against wall time, as .png, .svg or .pdf.")
]
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_SOURCES = {"mirror": " (mirror)", "snapshot": " (snapshot)", "other": " (loaded)"}
_ENDINGS = {attempts.PEER_LOST: "lost a rank", attempts.RESUMED_AGAIN: "resumed again", attempts.UNKNOWN: "?"}
_TITLE_WIDTH = 90


def report(folders: Folders, plot: Plot = None, json: Json = False) -> None:
    """Show each attempt of a run, and the time that it has lost to saves and to failures."""
    if plot and plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise BadParameter(f"--plot takes a file that ends in one of {', '.join(_PLOT_SUFFIXES)}, not {str(plot)!r}")
    view = View.of(folders)
    for problem in view.catalog.problems:
        display.complain("warning", problem)
    history = read_history(view.run, view.catalog)
    summary = summarize(history)
    if plot:
        name = display.printable(", ".join(map(redact, folders)))
        _save_plot(history, f"{_last_part(name)}\n{_headline(summary)}", plot)
    if json:
        return display.emit(summary)
    columns = [">attempt", "began", ">ran", ">ranks", "steps", "ended", ">redone", ">down"]
    display.table(columns, map(_attempt_row, summary["attempts"]))
    reasons = [f"Attempt {each['number']}: {each['reason']}" for each in summary["attempts"] if each["reason"]]
    for line in [*reasons, *([""] if reasons else []), *_totals(summary)]:
        display.say(line)
    if summary["alternatives"]:
        display.say("")
        columns = ["with (estimated)", ">that is every", ">saving", ">redone", ">would have saved"]
        display.table(columns, (_alternative_row(each, summary["snapshots"]) for each in summary["alternatives"]))
    if plot:
        display.say(f"Drew {plot}")


def _save_plot(history: AttemptHistory, title: str, file: Path) -> None:
    try:
        from distckpt.monitor.plot import draw
    except ModuleNotFoundError as error:
        raise CheckpointError(f"--plot needs {error.name}: pip install 'distckpt[plot]'") from error
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a folder's name in a script that the font lacks
        draw(history, title).savefig(file)


def _attempt_row(attempt: dict[str, Any]) -> tuple[object, ...]:
    first = "?" if attempt["from_step"] is None else attempt["from_step"]
    has_restart = attempt["down_seconds"] is not None
    redone = "?" if attempt["steps_redone"] is None else attempt["steps_redone"]
    ending = _ENDINGS.get(attempt["ending"], attempt["ending"])
    return (
        attempt["number"],
        f"{datetime.fromisoformat(attempt['began']).astimezone():%Y-%m-%d %H:%M:%S}",
        _duration(attempt["seconds"]),
        attempt["world_size"],
        f"{first}{_SOURCES.get(attempt['source'], '')} to {attempt['last_step']}",
        ending if attempt["diverged_at"] is None else f"{ending} (diverged at {attempt['diverged_at']})",
        redone if has_restart else "",
        _duration(attempt["down_seconds"]) if has_restart else "",
    )


def _alternative_row(alternative: dict[str, Any], snapshots: int | None) -> tuple[object, ...]:
    seconds = (alternative[f"{name}_seconds"] for name in ("interval", "saving", "redone", "would_have_saved"))
    without = ", no snapshots" if snapshots and alternative["kind"] == "every" else ""
    return f"{alternative['kind']}={alternative['steps']}{without}", *map(_duration, seconds)


def _headline(summary: dict[str, Any]) -> str:
    text = f"{'At' if summary['running'] else 'Reached'} step {summary['step']:,}"
    text += f" after {_duration(summary['wall_seconds'])}, with {_count(summary['restarts'], 'restart')}"
    if summary["restarts_from_snapshots"]:
        text += f" ({summary['restarts_from_snapshots']:,} from snapshots)"
    if summary["restarts"] and summary["complete"]:
        text += f" and {_count(summary['steps_redone'], 'step')} redone"
    return text


def _totals(summary: dict[str, Any]) -> list[str]:
    def lost(name: str) -> str:
        share = summary[name] / summary["wall_seconds"] if summary["wall_seconds"] > 0 else 0.0
        return f"{_duration(summary[name])} ({share:.1%})"

    lines = [f"{_headline(summary)}."]
    if summary["lost_to_saves_seconds"] is not None:
        parts = [f"{_duration(summary['stall_seconds'])} stalled in {_count(summary['saves'], 'save')}"]
        parts.append(f"{_duration(summary['wait_seconds'])} waiting for them")
        if summary["snapshots"]:
            parts.append(f"{_duration(summary['snapshot_seconds'])} in {_count(summary['snapshots'], 'snapshot')}")
        lines.append(f"Lost to saves:    {lost('lost_to_saves_seconds')}: {', '.join(parts)}")
    if summary["lost_to_failures_seconds"]:
        redone, down = _duration(summary["redone_seconds"]), _duration(summary["down_seconds"])
        lines.append(f"Lost to failures: {lost('lost_to_failures_seconds')}: {redone} of work redone, {down} down")
    elif summary["lost_to_failures_seconds"] is not None:
        lines.append("Lost to failures: nothing")
    if not summary["complete"]:
        lines.append(
            "Some attempts have left no record, and the sums leave them out. Their rows come from the checkpoints that "
            'remain: "down" is then the time from the last one until the restart, with the work that was lost.'
        )
    if any(each["ending"] in CRASHES and not each["counts_steps"] for each in summary["attempts"]):
        lines.append('Without maybe_save only the saved steps are known, so the work that was lost counts as "down".')
    return lines


def _last_part(text: str) -> str:
    return text if len(text) <= _TITLE_WIDTH else f"...{text[3 - _TITLE_WIDTH :]}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _duration(seconds: float) -> str:
    for unit, scale in (("d", 86400), ("h", 3600), ("min", 60)):
        if abs(seconds) >= 2 * scale:
            return f"{seconds / scale:.1f} {unit}"
    return f"{seconds:.1f} s" if abs(seconds) >= 1 else f"{seconds:.2f} s"
