"""The rules of `Keep` applied to a run's history, with its rollbacks, replaced steps and damage. Pure functions."""

from bisect import insort
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from distckpt.format.manifest import Commit
from distckpt.policy.keep import Keep, best, kept
from distckpt.run.catalog import Catalog, abandons
from distckpt.run.lineage import Lineage
from distckpt.run.spared import awaiting_scores, last_finite, with_missing_entries

LOOKED_AT_IN_TURN = 8  # old step folders, at each save


class Record(NamedTuple):
    """What retention needs to know of a checkpoint."""

    commit: Commit  # with its latest labels
    folder: str
    damaged: bool
    on_line: bool  # a resume could fall back to it
    lag: int = 0  # from its labels


@dataclass(frozen=True)
class History:
    """What a job remembers of its run from one save to the next, so that a save need not look at all of it.

    A save looks into the step folders that are new or `unsettled`, and into a few others in turn. Nothing is deleted
    on the strength of memory alone: a checkpoint is looked at again first. The empty History looks at everything.
    """

    folders: tuple[str, ...] = ()  # all step folders, the one looked at longest ago first
    unsettled: frozenset[str] = (
        frozenset()
    )  # the best checkpoints and the newest, and folders that had something to be removed
    ranked: tuple[Record, ...] = ()  # the checkpoints that hold a place among the last or the best
    rivals: frozenset[str] = frozenset()  # only a long stretch of the line shows these, so they are remembered
    _all: frozenset[str] = field(default=frozenset(), repr=False)  # `folders`, for quick look-ups

    def unchanged(self, but: Collection[str] = ()) -> frozenset[str]:
        """The folders that the next look passes over."""
        return self._all.difference(self.folders[:LOOKED_AT_IN_TURN], self.unsettled, but)

    def records(self, catalog: Catalog, lineage: Lineage) -> list[Record]:
        """The run's commits in `catalog`, and the ranked ones in the folders that it leaves out, oldest first."""
        rivals = self.rivals.union(commit.id for commit in catalog.rivals())
        fresh = [
            Record(
                commit,
                catalog.folders[commit.id],
                damaged=commit.id in lineage.lost or not catalog.is_whole(commit),
                on_line=commit.id not in rivals and not (lineage.head and abandons(lineage.head, commit)),
                lag=catalog.labels[commit.id].lag,
            )
            for commit in catalog.all_commits
            if commit.run == lineage.run
        ]
        unchanged = self.unchanged(but=catalog.names)
        records = [record for record in self.ranked if record.folder in unchanged]
        for record in fresh:  # they are few, and the others may be thousands
            insort(records, record, key=lambda each: each.commit.order)
        return records

    def after(
        self, catalog: Catalog, survivors: Sequence[Record], keep: Keep | None, unsettled: Collection[str]
    ) -> "History":
        """The history once the folders in `catalog` have been looked at."""
        unchanged = self.unchanged(but=catalog.names)
        folders = (*filter(unchanged.__contains__, self.folders), *sorted(catalog.names))
        return History(
            folders=folders,
            unsettled=frozenset([*unsettled, *_best_folders(survivors, keep)]),
            ranked=_ranked(survivors, keep),
            rivals=self.rivals.union(commit.id for commit in catalog.rivals()),
            _all=frozenset(folders),
        )


def expired(records: Sequence[Record], keep: Keep | None) -> list[Record]:
    """The commits that retention drops, and those whose step was saved again.

    A resume never falls back to an abandoned, a rival or a diverged commit, so those take no place from the line's own.
    Leaving a commit out of `records` can only make others stay.
    """
    sound = [record for record in records if not record.commit.diverged]
    line = [record for record in sound if record.on_line]
    staying = _staying(sound, keep) | _spared(line, keep, lag=max((record.lag for record in records), default=0))
    if len(line) < len(sound):
        staying |= _staying(line, keep)
    if diverged := [record.commit for record in _current(records) if record.commit.diverged]:
        keeps_all = keep is None or keep.keeps_all
        staying.update(commit.id for commit in diverged if keeps_all or commit.pinned or commit is diverged[-1])
    return [record for record in records if record.commit.id not in staying]


def _current(records: Sequence[Record]) -> Sequence[Record]:
    """Without those whose step was saved again."""
    latest: Mapping[int, Record] = {record.commit.step: record for record in records}
    return records if len(latest) == len(records) else [each for each in records if latest[each.commit.step] is each]


def _spared(line: Sequence[Record], keep: Keep | None, lag: int) -> set[str]:
    """A damaged checkpoint is spared too, but stands in for no other."""
    current = _current(line)
    spared: list[Commit] = []
    for commits in ([each.commit for each in current], [each.commit for each in current if not each.damaged]):
        spared += [*with_missing_entries(commits), *last_finite(commits), *awaiting_scores(commits, keep, lag)]
    return {commit.id for commit in spared}


def _staying(records: Sequence[Record], keep: Keep | None) -> set[str]:
    current = _current(records)
    damaged = {index for index, record in enumerate(current) if record.damaged}
    ids = {current[index].commit.id for index in kept(keep, [record.commit for record in current], damaged)}
    if not damaged:
        return ids
    # What a damaged commit replaced may still be needed.
    damaged_steps = {current[index].commit.step for index in damaged if current[index].commit.id in ids}
    return ids.union(record.commit.id for record in records if record.commit.step in damaged_steps)


def _ranked(survivors: Sequence[Record], keep: Keep | None) -> tuple[Record, ...]:
    """Those that would stay without a pin or `every`. The others stay whatever comes, and push nothing out."""
    if keep is None or keep.keeps_all:
        return ()
    if not keep.every and not any(record.commit.pinned for record in survivors):
        return tuple(survivors)
    unpinned = [
        record._replace(commit=replace(record.commit, pinned=False)) if record.commit.pinned else record
        for record in survivors
    ]
    unranked = {record.commit.id for record in expired(unpinned, replace(keep, last=keep.last or 1, every=None))}
    return tuple(record for record in survivors if record.commit.id not in unranked)


def _best_folders(survivors: Sequence[Record], keep: Keep | None) -> list[str]:
    if not (keep and keep.best and keep.metric and keep.mode):
        return []
    line = [record for record in survivors if record.on_line and not (record.damaged or record.commit.diverged)]
    ranking = best([record.commit for record in line], keep.metric, keep.mode)
    # An evaluator tells the newest how late its scores come.
    return [record.folder for record in (*(line[index] for index in ranking[: keep.best]), *survivors[-1:])]
