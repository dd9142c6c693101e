"""Metrics, from whichever rank has them, whether they come with a save or later."""

import logging
from collections.abc import Collection
from dataclasses import dataclass

from distckpt.comm import Gathered
from distckpt.comm.ranks import has, lowest
from distckpt.run.labels import Metrics, MetricsByStep, merged
from distckpt.run.scores import refuse_misspelt


@dataclass(frozen=True)
class _RecordedMetrics:
    index: int  # among the sender's
    step: int
    metrics: Metrics


def _recorded_in(gathered: Gathered) -> MetricsByStep:
    """From a gather that had the `messages` of each rank's inbox."""
    found = sorted(gathered.with_ranks(_RecordedMetrics), key=lambda item: (-lowest(item[1]), item[0].index))
    return merged(*({each.step: each.metrics} for each, _ in found))


class MetricsInbox:
    """What `record` was given on this rank, until a gather shares it. Among ranks the lowest wins.

    Any thread may call `add`. The other methods belong to the caller's thread.
    """

    def __init__(self, rank: int, ranking_metric: str | None) -> None:
        self._recorded: list[tuple[int, Metrics]] = []
        self._shared: dict[int, Metrics] = {}  # which every rank has, so that none travels twice
        self._inherited: MetricsByStep = {}
        self._rank = rank
        self.ranking_metric = ranking_metric
        self._has_seen_it = False
        self._other_names: set[object] = set()  # that are known not to match it
        self._may_warn = rank == 0

    def add(self, step: int, metrics: Metrics) -> None:
        self.check_names(metrics)
        self._recorded.append((step, metrics))

    def messages(self) -> list[object]:
        return [_RecordedMetrics(index, step, metrics) for index, (step, metrics) in enumerate(self._recorded)]

    def inherit(self, recorded: MetricsByStep) -> None:
        """From a snapshot that was resumed. They count once this job trains: one that only reads must not write."""
        self._inherited = recorded

    def training_has_begun(self) -> None:
        if self._inherited:
            self._shared, self._inherited = merged(self._inherited, self._shared), {}

    def share(self, gathered: Gathered) -> MetricsByStep:
        """All that the ranks have recorded since the last `take`, after a gather that had their `messages`."""
        del self._recorded[: sum(has(ranks, self._rank) for _, ranks in gathered.with_ranks(_RecordedMetrics))]
        for step, metrics in _recorded_in(gathered).items():
            self.check(step, metrics)
            self._shared[step] = self._shared.get(step, {}) | metrics
        return self._shared

    def take(self, gathered: Gathered) -> MetricsByStep:
        """Like `share`, for whoever is to write them."""
        shared, self._shared = self.share(gathered), {}
        return shared

    def take_own(self) -> MetricsByStep:
        """What this rank has recorded, for when the others cannot be asked."""
        recorded, self._recorded = self._recorded, []
        shared, self._shared = self._shared if self._rank == 0 else {}, {}
        return merged(shared, *({step: metrics} for step, metrics in recorded))

    def check_names(self, names: Collection[object]) -> None:
        """Refuse a misspelt ranking metric, under which no checkpoint would be kept as the best."""
        wanted = self.ranking_metric
        self._has_seen_it |= wanted in names
        if not wanted or self._has_seen_it:
            return
        refuse_misspelt([name for name in names if name not in self._other_names], wanted)
        self._other_names = set(names)

    def check(self, step: int, metrics: Metrics) -> None:
        """Warn, once, of metrics that lack the one by which checkpoints are ranked."""
        if self._may_warn and self.ranking_metric and metrics and self.ranking_metric not in metrics:
            logging.getLogger("distckpt").warning(
                "The metrics of step %d are %s, without %r, so it cannot be the best",
                step,
                list(metrics),
                self.ranking_metric,
            )
            self._may_warn = False
