"""Draw a run's steps against wall time. Only this module needs matplotlib."""

from collections.abc import Sequence
from datetime import datetime
from itertools import pairwise
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from distckpt.monitor import attempts
from distckpt.monitor.attempts import Attempt, Point
from distckpt.monitor.history import CRASHES, AttemptHistory, training_began

# Colours that stay apart for colour-blind eyes. Each mark has a shape of its own as well.
_BLUE, _GREEN, _RED, _ORANGE, _PURPLE, _GREY = "#0072b2", "#009e73", "#d55e00", "#e69f00", "#cc79a7", "#999999"
_MANY_MARKS = 60


def draw(history: AttemptHistory, title: str) -> Figure:
    """`title` is shown as it is, never as mathematics."""
    figure = Figure(figsize=(10, 5.5), dpi=130, layout="constrained")
    chart = _Chart(figure.add_subplot(), history.attempts)
    runs = history.attempts
    for attempt in runs:
        began = Point(training_began(attempt), attempt.start.step)
        style = {"linewidth": 1.6} if attempt.process else {"linewidth": 1.2, "linestyle": "--"}
        label = "training" if attempt.process else "between the checkpoints that remain"
        chart.line([began, *attempt.progress], label, color=_BLUE, **style)
    for before, after in pairwise(runs):
        resumed = Point(training_began(after), after.start.step)
        chart.line([before.last, resumed], None, color=_GREY, linewidth=0.8, linestyle=":")
        label, alpha = ("down", 0.2) if before.process else ("down, or redone later", 0.08)
        chart.band(before.last.time, resumed.time, label, alpha)
    chart.marks([point for each in runs for point in each.saved], "checkpoint", marker="o", color=_GREEN, size=4.5)
    from_snapshots = [Point(training_began(each), each.start.step) for each in runs if each.source == "snapshot"]
    chart.marks(from_snapshots, "resumed from a snapshot", marker="D", color=_PURPLE, size=5)
    for endings, label, marker, color in (
        (CRASHES, "crash", "X", _RED),
        ((attempts.PREEMPTED,), "preempted", "v", _ORANGE),
        ((attempts.RUNNING,), "running", ">", _BLUE),
    ):
        chart.marks([each.last for each in runs if each.ending in endings], label, marker=marker, color=color, size=9)
    chart.finish(title)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return figure


class _Chart:
    """Axes whose time counts from the first attempt, in a unit that suits. Each label goes into the legend once."""

    def __init__(self, axes: Axes, runs: Sequence[Attempt]) -> None:
        self._axes = axes
        self._origin = runs[0].began
        span = max(attempt.last.time for attempt in runs) - self._origin
        units = (("days", 86400), ("hours", 3600), ("minutes", 60))
        self._unit, self._scale = next((unit for unit in units if span >= 3 * unit[1]), ("seconds", 1))
        self._labels: set[str] = set()

    def line(self, points: Sequence[Point], label: str | None, **style: Any) -> None:
        times, steps = [self._x(point.time) for point in points], [point.step for point in points]
        self._axes.plot(times, steps, label=self._once(label), **style)

    def marks(self, points: Sequence[Point], label: str, *, marker: str, color: str, size: float) -> None:
        if points:
            size = size if len(points) < _MANY_MARKS else 0.6 * size
            self.line(points, label, linestyle="none", marker=marker, color=color, markersize=size, markeredgewidth=0)

    def band(self, start: float, end: float, label: str, alpha: float) -> None:
        if end > start:
            self._axes.axvspan(self._x(start), self._x(end), color=_GREY, alpha=alpha, lw=0, label=self._once(label))

    def finish(self, title: str) -> None:
        axes, since = self._axes, datetime.fromtimestamp(self._origin).astimezone()
        axes.set_title(title, parse_math=False, usetex=False, loc="left", fontsize=11)
        axes.set_xlabel(f"wall time, in {self._unit} since {since:%Y-%m-%d %H:%M:%S %Z}")
        axes.set_ylabel("step")
        axes.set_xlim(left=0)
        axes.yaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.25)

    def _x(self, time: float) -> float:
        return (time - self._origin) / self._scale

    def _once(self, label: str | None) -> str | None:
        if label is None or label in self._labels:
            return None
        self._labels.add(label)
        return label
