"""The rules of `Keep` applied to a run's history, with its rollbacks, replaced steps and damage."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from distckpt.format.manifest import Commit
from distckpt.policy.keep import Keep, kept
from distckpt.policy.line import Line
from distckpt.run.catalog import Catalog, abandons
from distckpt.run.folder import Labels


def unwanted(catalog: Catalog, labels: Mapping[str, Labels], keep: Keep | None, line: Line) -> set[str]:
    """The run's commits that retention drops, and those whose step was saved again. Other runs' are left alone.

    A resume never falls back to an abandoned or a rival commit, so those take no slot from the line's own.
    """
    ours = [
        replace(commit, pinned=label.pinned, metrics=label.metrics) if (label := labels.get(commit.id)) else commit
        for commit in catalog.all_commits
        if commit.run == line.run
    ]
    damaged = {commit.id for commit in ours if commit.id in line.lost or not catalog.is_whole(commit)}
    rivals = {commit.id for commit in catalog.rivals()}
    on_line = [commit for commit in ours if commit.id not in rivals and not (line.head and abandons(line.head, commit))]
    return {commit.id for commit in ours} - _staying(ours, keep, damaged) - _staying(on_line, keep, damaged)


def _staying(commits: Sequence[Commit], keep: Keep | None, damaged: set[str]) -> set[str]:
    latest = {commit.step: commit.id for commit in commits}
    current = [commit for commit in commits if latest[commit.step] == commit.id]
    staying = kept(keep, current, {index for index, commit in enumerate(current) if commit.id in damaged})
    ids = {current[index].id for index in staying}
    # What a damaged commit replaced may still be needed.
    return ids | {commit.id for commit in commits if latest[commit.step] in ids and latest[commit.step] in damaged}
