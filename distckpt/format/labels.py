"""`labels.json`: what was said of a checkpoint after its commit, and how copies on several disks combine."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from distckpt.format.manifest import Commit
from distckpt.format.schema import parse, plain_float
from distckpt.format.seal import seal, unseal

KIND = "distckpt-labels"
MAX_LABELS_BYTES = 1 << 24
_UNWRITTEN, _DAMAGED = -1, 0  # revisions that no file has


@dataclass(frozen=True)
class Rollback:
    """What `distckpt rollback` has decided. It holds until a job commits again."""

    number: int  # nanoseconds since 1970, and later than each commit and rollback that it saw
    abandoned: tuple[tuple[int, int], ...]  # inclusive ranges of sequences. The last has no end.


@dataclass(frozen=True)
class Labels:
    """A checkpoint's pin, its metrics, and whether a rollback passed over it."""

    id: str
    revision: int
    pinned: bool
    metrics: dict[str, float]
    abandoned: bool  # consulted only if the manifest that says so is unreadable
    pin_revision: int | None = None  # of the last pin or unpin: 0 if there was none. None stands for `revision`.
    lag: int = 0  # the most steps by which a score of this run has come late
    rollback: Rollback | None = None  # the latest that went back to this checkpoint, or over it

    @staticmethod
    def of(commit: Commit) -> "Labels":
        """What holds until a file says otherwise."""
        return Labels(commit.id, _UNWRITTEN, commit.pinned, commit.metrics, False, 0)

    @staticmethod
    def for_damaged_file(commit: Commit) -> "Labels":
        """The file may have held a pin, so the checkpoint counts as pinned until a readable copy says otherwise."""
        return Labels(commit.id, _DAMAGED, True, commit.metrics, False, 0)

    @property
    def is_damaged(self) -> bool:
        return self.revision == _DAMAGED

    @property
    def needs_file(self) -> bool:
        return self.revision > _DAMAGED

    def with_pin(self, pinned: bool) -> "Labels":
        revision = self._next_revision()
        return replace(self, revision=revision, pinned=pinned, pin_revision=revision)

    def with_metrics(self, metrics: Mapping[str, float], *, abandoned: bool) -> "Labels":
        return replace(
            self,
            revision=self._next_revision(),
            metrics={**self.metrics, **metrics},
            abandoned=abandoned,
            pin_revision=_pin_revision(self),
        )

    def with_lag(self, lag: int) -> "Labels":
        return replace(self.with_metrics({}, abandoned=self.abandoned), lag=lag)

    def with_rollback(self, rollback: Rollback, *, abandoned: bool) -> "Labels":
        return replace(self.with_metrics({}, abandoned=abandoned), rollback=rollback)

    def _next_revision(self) -> int:
        return max(self.revision + 1, time.time_ns())


def merge_labels(copies: Iterable[Labels]) -> Labels:
    """The latest word on the pin and on each metric, so that a change made on one disk undoes none made on another."""
    ordered = sorted(copies, key=lambda labels: labels.revision)
    last_pin = max(ordered, key=lambda labels: (_pin_revision(labels), labels.revision))
    metrics = {name: value for labels in ordered for name, value in labels.metrics.items()}
    return replace(
        ordered[-1],
        metrics=metrics,
        pinned=last_pin.pinned,
        pin_revision=_pin_revision(last_pin),
        lag=max(labels.lag for labels in ordered),
        rollback=last_rollback(ordered),
    )


def last_rollback(labels: Iterable[Labels]) -> Rollback | None:
    return max((each.rollback for each in labels if each.rollback), key=lambda rollback: rollback.number, default=None)


def dump_labels(labels: Labels) -> bytes:
    metrics = {name: plain_float(value) for name, value in labels.metrics.items()}
    return seal(KIND, {**vars(labels), "metrics": metrics})


def parse_labels(raw: bytes) -> Labels:
    """Raises ValueError if the file is damaged."""
    return parse(Labels, unseal(KIND, raw))


def _pin_revision(labels: Labels) -> int:
    return labels.revision if labels.pin_revision is None else labels.pin_revision
