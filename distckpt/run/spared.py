"""The checkpoints that stay whatever `Keep` says, since no newer one can stand in for them. Pure functions.

Each takes the commits that a resume could fall back to, oldest first, and returns some of them.
"""

from collections.abc import Sequence

from distckpt.format.manifest import Commit
from distckpt.policy.keep import Keep


def with_missing_entries(line: Sequence[Commit]) -> list[Commit]:
    """For each entry that the job's state lacks, and that no `skip` has given up, the newest that holds it."""
    holders = {entry: commit for commit in line for entry in commit.entries}
    return [commit for entry, commit in holders.items() if entry in line[-1].lacks(commit)]


def last_finite(line: Sequence[Commit]) -> list[Commit]:
    """The last before any tensor stopped being finite, and the last before the latest did.

    A mask is infinite from the start, so what counts is a rise in the number of such tensors.
    """

    def count(commit: Commit) -> int:
        return commit.nonfinite or 0

    better = [commit for commit in reversed(line) if count(commit) < count(line[-1])]
    return [better[0], min(better, key=count)] if better else []


def awaiting_scores(line: Sequence[Commit], keep: Keep | None, lag: int) -> list[Commit]:
    """Those that a `record` which comes `lag` steps late has yet to score."""
    if not (keep and keep.best and lag):
        return []
    unscored = (commit for commit in line if keep.metric not in commit.metrics)
    return [commit for commit in unscored if line[-1].step - commit.step <= with_margin(lag)]


def with_margin(lag: int) -> int:
    """Saves by the clock are not evenly spaced, and an evaluator may fall further behind."""
    return lag * 5 // 4
