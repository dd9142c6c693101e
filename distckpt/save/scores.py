"""Metrics, from whichever rank has them, whether they come with a save or later."""

import logging
import numbers
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from distckpt.comm.ranks import Ranks, has, lowest
from distckpt.errors import InvalidArgumentError

Metrics = dict[str, float]
Scores = dict[int, Metrics]  # by step


def plain_metrics(metrics: object) -> Metrics:
    if not isinstance(metrics, Mapping):
        raise InvalidArgumentError(f"metrics must map names to numbers, not be a {type(metrics).__name__}")
    plain = {}
    for name, value in metrics.items():
        with suppress(AttributeError, RuntimeError, ValueError):
            value = value.item()
        if not isinstance(name, str) or not isinstance(value, numbers.Real):
            raise InvalidArgumentError(
                f"the metric {name!r} must be a number or a one-element tensor, not {value!r:.80}"
            )
        plain[name] = float(value)
    return plain


def merged(*scores: Scores) -> Scores:
    """Where they differ, the last counts."""
    result: Scores = {}
    for each in scores:
        for step, metrics in each.items():
            result[step] = result.get(step, {}) | metrics
    return result


class Scoreboard:
    """What `record` was given on this rank, until a gather shares it. Among ranks the lowest wins."""

    def __init__(self, rank: int, wanted: str | None) -> None:
        self.recorded: list[Scores] = []  # any thread may append
        self._rank = rank
        self._wanted = wanted if rank == 0 else None  # None once its absence has been warned of

    def parts(self) -> list[Any]:
        return [["score", index, list(scores.items())] for index, scores in enumerate(self.recorded)]

    def take(self, parts: list[tuple[Any, Ranks]]) -> Scores:
        """The scores among the gathered parts."""
        found = [(part, ranks) for part, ranks in parts if part[0] == "score"]
        del self.recorded[: sum(has(ranks, self._rank) for _, ranks in found)]
        found.sort(key=lambda item: (-lowest(item[1]), item[0][1]))
        scores = merged(*(dict(part[2]) for part, _ in found))
        for step, metrics in scores.items():
            self._check(step, metrics)
        return scores

    def of_save(self, step: int, parts: list[tuple[Any, Ranks]]) -> Metrics:
        """The metrics that the ranks gave to `save`."""
        metrics: Metrics = {}
        for part, _ in reversed(parts):
            metrics |= part[1] if part[0] == "metrics" else {}
        self._check(step, metrics)
        return metrics

    def _check(self, step: int, metrics: Metrics) -> None:
        if self._wanted and metrics and self._wanted not in metrics:
            logging.getLogger("distckpt").warning(
                "The metrics of step %d are %s, without %r, so it cannot be the best", step, list(metrics), self._wanted
            )
            self._wanted = None
