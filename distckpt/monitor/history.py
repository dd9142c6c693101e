"""A run's attempts in their order, and what lay between them. Pure functions of the record and the manifests."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

from distckpt.format.manifest import Commit
from distckpt.monitor import attempts
from distckpt.monitor.attempts import Attempt, Costs, Earlier, Point, Totals
from distckpt.monitor.liveness import is_running

CRASHES = (attempts.KILLED, attempts.ERROR, attempts.PEER_LOST)
FAILURES = (*CRASHES, attempts.PREEMPTED)
_OWN_TIERS = ("directory", "mirror", "snapshot")


@dataclass(frozen=True)
class Restart:
    """What lay between two attempts. None is for what manifests alone do not tell."""

    count: int  # more than one where attempts have left no trace, and none within one process
    steps_redone: int | None
    redone_seconds: float | None
    down_seconds: float


@dataclass(frozen=True)
class AttemptHistory:
    attempts: list[Attempt]  # oldest first, and each with an ending
    earlier: Earlier | None

    @staticmethod
    def of(recorded: Sequence[Attempt], commits: Sequence[Commit], now: float) -> "AttemptHistory":
        """Both are oldest first. The commits fill in what the record lacks."""
        summaries = [each.earlier for each in recorded if each.earlier]
        earlier = max(summaries, key=lambda summary: summary.until, default=None)
        found = [*_with_commits(recorded, commits), *_only_in_manifests(recorded, commits)]
        found = _without_bystanders(sorted(found, key=lambda attempt: attempt.began))
        found = [each for each in found if not earlier or each.began >= earlier.until]
        ours = _since_last_deletion(found)
        ended = [replace(each, ending=each.ending or attempts.KILLED) for each in ours]
        if ours and not ours[-1].ending and is_running(ours[-1], now):
            ended[-1] = replace(ours[-1], ending=attempts.RUNNING)
        ended[:-1] = [_up_to_its_successor(*pair) for pair in pairwise(ended)]
        return AttemptHistory(ended, earlier if len(ours) == len(found) else None)

    @property
    def began(self) -> float:
        return self.earlier.began if self.earlier else self.attempts[0].began

    def restarts(self) -> list[Restart]:
        """The one after each attempt but the last."""
        return [_restart(before, after) for before, after in pairwise(self.attempts)]

    def totals(self, first: int | None = None) -> Totals:
        """Of the whole run, or up to the restart that follows its `first` attempts."""
        parts = [self.earlier.totals if self.earlier else Totals(restarts=self.attempts[0].restarts)]
        parts += map(_totals_of_attempt, self.attempts[:first])
        parts += (_totals_of_restart(*pair) for pair in list(pairwise(self.attempts))[:first])
        numbers = {name: sum(vars(part)[name] for part in parts) for name in vars(Totals()) if name != "costs"}
        costs = {name: sum(vars(part.costs)[name] for part in parts) for name in vars(Costs())}
        return Totals(**numbers, costs=Costs(**costs))

    def before(self, until: float) -> Earlier | None:
        """What is to stand in for the attempts that began before this time."""
        count = sum(attempt.began < until for attempt in self.attempts)
        return Earlier(self.began, until, self.totals(count)) if count else self.earlier


def training_began(attempt: Attempt) -> float:
    """What made its first steps slower than the others, such as compiling, still belongs to the restart."""
    if len(attempt.progress) < 2 or not attempt.process:
        return attempt.start.time
    first = attempt.progress[0]
    return min(first.time, max(attempt.start.time, first.time - (first.step - attempt.start.step) * pace(attempt)))


def pace(attempt: Attempt) -> float:
    """Seconds for a step."""
    first, last = (attempt.start, *attempt.progress)[len(attempt.progress) > 1], attempt.last
    return max(0.0, last.time - first.time) / (last.step - first.step) if last.step > first.step else 0.0


def _restart(before: Attempt, after: Attempt) -> Restart:
    count = 0 if before.ending == attempts.RESUMED_AGAIN else max(1, after.restarts - before.restarts)
    # A job that hung or was dying did no work after its last step. One that stopped in good order was saving.
    stopped = before.last.time if before.ending in CRASHES else before.updated
    down = max(0.0, training_began(after) - stopped)
    if not before.process or count > 1:
        return Restart(count, None, None, down)
    steps = max(0, before.last.step - after.start.step)
    return Restart(count, steps, steps * pace(before), down)


def _totals_of_attempt(attempt: Attempt) -> Totals:
    if not attempt.process:
        return Totals()
    return Totals(
        steps=max(0, attempt.last.step - attempt.start.step),
        training_seconds=max(0.0, attempt.last.time - training_began(attempt)),
        costs=attempt.costs,
    )


def _totals_of_restart(before: Attempt, after: Attempt) -> Totals:
    restart, failed = _restart(before, after), before.ending in FAILURES
    return Totals(
        restarts=restart.count,
        crashes=int(before.ending in CRASHES),
        restarts_from_snapshots=int(restart.count > 0 and after.source == "snapshot"),
        steps_redone=restart.steps_redone or 0,
        redone_seconds=(restart.redone_seconds or 0.0) if failed else 0.0,
        down_seconds=restart.down_seconds if failed and restart.count == 1 else 0.0,
    )


def _with_commits(recorded: Sequence[Attempt], commits: Sequence[Commit]) -> list[Attempt]:
    """A killed attempt may have committed after its record was last written."""
    # Attempts share a count of restarts until one of them commits, so that is the last of them.
    makers = {(attempt.run, attempt.restarts): attempt for attempt in recorded}
    completed = {attempt.id: attempt for attempt in recorded}
    for commit in commits:
        maker = makers.get((commit.run, commit.restarts))
        if not maker or maker.ending == attempts.CLOSED or commit.created < maker.began:
            continue
        attempt, point = completed[maker.id], Point(commit.created, commit.step)
        if not attempt.saved or commit.step > attempt.saved[-1].step:
            completed[maker.id] = replace(
                attempt,
                progress=(*attempt.progress, point) if commit.step > attempt.last.step else attempt.progress,
                saved=(*attempt.saved, point),
                costs=replace(attempt.costs, saves=attempt.costs.saves + 1),
            )
    return list(completed.values())


def _up_to_its_successor(attempt: Attempt, successor: Attempt) -> Attempt:
    """A record is up to a few seconds old. The step that the next attempt resumed was certainly reached."""
    last, ahead = attempt.last, successor.start.step - attempt.last.step
    follows = successor.source in _OWN_TIERS and successor.restarts - attempt.restarts <= 1
    if ahead <= 0 or not follows or attempt.ending not in CRASHES:
        return attempt
    reached = max(last.time, min(last.time + ahead * pace(attempt), successor.began))
    return replace(attempt, progress=(*attempt.progress, Point(reached, successor.start.step)))


def _only_in_manifests(recorded: Sequence[Attempt], commits: Sequence[Commit]) -> list[Attempt]:
    """A commit has the run's restarts and its seconds of training so far, which tell when its attempt began."""
    known, by_id = {(each.run, each.restarts) for each in recorded}, {commit.id: commit for commit in commits}
    found = []
    for (run, restarts), group in groupby(commits, lambda commit: (commit.run, commit.restarts)):
        own = list(group)
        if (run, restarts) in known:
            continue
        first, parent = own[0], by_id.get(own[0].parent or "")
        points = tuple(Point(commit.created, commit.step) for commit in own)
        if restarts == 0:
            source, start = "start", Point(first.created - first.trained_seconds, 0)
        elif parent:
            newest = commits[commits.index(first) - 1]  # whose seconds the attempt took over, even after a rollback
            seconds = max(0.0, first.trained_seconds - newest.trained_seconds)
            source, start = "directory", Point(first.created - seconds, parent.step)
        else:
            source, start = attempts.UNKNOWN, points[0]  # what it resumed has been pruned
        found.append(
            Attempt(
                id=first.id,
                run=run,
                restarts=restarts,
                world_size=first.world_size,
                began=start.time,
                source=source,
                resume_seconds=0.0,
                start=start,
                progress=points,
                counts_steps=False,
                saved=points,
                costs=Costs(saves=len(own)),
                updated=points[-1].time,
                ending=attempts.UNKNOWN,
            )
        )
    return found


def _without_bystanders(found: Sequence[Attempt]) -> list[Attempt]:
    """A second job that trained for a while beside the first, and never got to save, did not restart the run."""
    ours: list[Attempt] = []
    for attempt in found:
        if not ours or attempt.costs.saves or attempt.updated >= ours[-1].last.time:
            ours.append(attempt)
    return ours


def _since_last_deletion(found: list[Attempt]) -> list[Attempt]:
    """`rm -r run/*` starts a new run, and leaves the record of the old one.

    An attempt also has another run's id if it ended before the first commit, but then it belongs to this run.
    """
    for index in reversed(range(len(found))):
        had_checkpoints = found[index].costs.saves or found[index].source in _OWN_TIERS
        if had_checkpoints and found[index].run != found[-1].run:
            return found[index + 1 :]
    return found
