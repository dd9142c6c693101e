"""Metrics, from whichever rank has them, whether they come with a save or later."""

import logging
import numbers
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from distckpt.comm import Gathered
from distckpt.comm.ranks import has, lowest
from distckpt.errors import InvalidArgumentError
from distckpt.run.labels import Metrics, MetricsByStep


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


def merged(*sources: MetricsByStep) -> dict[int, Metrics]:
    """Where they differ, the last counts."""
    result: dict[int, Metrics] = {}
    for source in sources:
        for step, metrics in source.items():
            result[step] = result.get(step, {}) | metrics
    return result


@dataclass(frozen=True)
class _Recorded:
    index: int  # among the sender's
    step: int
    metrics: Metrics


def recorded_in(gathered: Gathered) -> MetricsByStep:
    """From a gather that had the `messages` of each rank's inbox."""
    found = sorted(gathered.with_ranks(_Recorded), key=lambda item: (-lowest(item[1]), item[0].index))
    return merged(*({each.step: each.metrics} for each, _ in found))


class MetricsInbox:
    """What `record` was given on this rank, until a gather shares it. Among ranks the lowest wins.

    Any thread may call `add`. The other methods belong to the caller's thread.
    """

    def __init__(self, rank: int, ranking_metric: str | None) -> None:
        self._recorded: list[tuple[int, Metrics]] = []
        self._rank = rank
        self._expected = ranking_metric if rank == 0 else None  # None once its absence has been warned of

    def add(self, step: int, metrics: Metrics) -> None:
        self._recorded.append((step, metrics))

    def messages(self) -> list[object]:
        return [_Recorded(index, step, metrics) for index, (step, metrics) in enumerate(self._recorded)]

    def take(self, gathered: Gathered) -> MetricsByStep:
        """What all ranks have recorded, from a gather that had their `messages`."""
        del self._recorded[: sum(has(ranks, self._rank) for _, ranks in gathered.with_ranks(_Recorded))]
        by_step = recorded_in(gathered)
        for step, metrics in by_step.items():
            self.check(step, metrics)
        return by_step

    def take_own(self) -> MetricsByStep:
        """What this rank has recorded, for when the others cannot be asked."""
        recorded, self._recorded = self._recorded, []
        return merged(*({step: metrics} for step, metrics in recorded))

    def check(self, step: int, metrics: Metrics) -> None:
        """Warn, once, of metrics that lack the one by which checkpoints are ranked."""
        if self._expected and metrics and self._expected not in metrics:
            logging.getLogger("distckpt").warning(
                "The metrics of step %d are %s, without %r, so it cannot be the best",
                step,
                list(metrics),
                self._expected,
            )
            self._expected = None
