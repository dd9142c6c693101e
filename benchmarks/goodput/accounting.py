"""Where a job's wall time went, from the times at which its steps ended. Pure functions.

A *plain* step has no save just before it or beside it, and is not one of the first after a start. It is the measure of
useful time. Any other step is worth the mean of the plain steps nearest to it in the same job, so a machine whose speed
drifts, within a job or from one job to the next, does not show up as a loss or a gain.
"""

import math
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

from benchmarks.goodput.job import Step

WARM_UP_STEPS = 2  # the first allocates, and the second has DDP regroup its gradients
NEIGHBOURS = 4

Attempt = Sequence[Step]


@dataclass(frozen=True)
class WallTime:
    """Seconds. The parts add up to the time from the end of the job's first step to the end of its last."""

    useful: float  # steps that were not lost, at the speed of plain steps
    saving: float  # stalls, and the slowing of the steps that run beside a save
    redoing: float  # steps that a kill undid, the unfinished one included
    restarting: float  # from a kill until steps run at full speed again


class PlainSteps:
    """What a step takes when nothing disturbs it, at each moment of a job."""

    def __init__(self, attempts: Sequence[Attempt]) -> None:
        self.seconds = {
            step: step.time - before.time
            for attempt in attempts
            for before, step in pairwise(attempt[WARM_UP_STEPS - 1 :])
            if not (step.after_save or step.during_write)
        }
        if not self.seconds:
            raise ValueError("every step ran beside a save, so there is no measure of useful time")
        self._in_order = list(self.seconds)

    def worth(self, step: Step) -> float:
        if step in self.seconds:
            return self.seconds[step]
        place = bisect(self._in_order, step.time, key=lambda plain: plain.time)
        around = self._in_order[max(0, place - NEIGHBOURS) : place + NEIGHBOURS]
        nearest = sorted(around, key=lambda plain: abs(plain.time - step.time))[:NEIGHBOURS]
        return fmean(self.seconds[plain] for plain in nearest)


def split_wall_time(attempts: Sequence[Attempt], kills: Sequence[float]) -> WallTime:
    """`kills` are the moments at which all attempts but the last were killed."""
    if len(attempts) != len(kills) + 1:
        raise ValueError(f"{len(kills)} kills led to {len(attempts) - 1} restarts")
    plain = PlainSteps(attempts)
    useful = saving = redoing = restarting = 0.0
    clock = attempts[0][0].time
    for index, attempt in enumerate(attempts):
        first_redone = min((later[0].number for later in attempts[index + 1 :]), default=math.inf)
        for position, step in enumerate(attempt):
            if index == position == 0:
                continue
            worth = plain.worth(step)
            excess, clock = step.time - clock - worth, step.time
            if step.number < first_redone:
                useful += worth
            else:
                redoing += worth
            if position < WARM_UP_STEPS:
                restarting += excess
            else:
                saving += excess
        if index < len(kills) and kills[index] > clock:
            redoing, clock = redoing + kills[index] - clock, kills[index]
    return WallTime(useful, saving, redoing, restarting)


def save_costs(attempts: Sequence[Attempt]) -> list[float]:
    """The training time that each save took. An attempt's first two, which allocate memory, are left out."""
    plain, costs = PlainSteps(attempts), []
    for attempt in attempts:
        saves = [position for position, step in enumerate(attempt) if step.after_save]
        for start, end in pairwise(saves[2:]):
            costs.append(attempt[end - 1].time - attempt[start - 1].time - sum(map(plain.worth, attempt[start:end])))
    return costs


def expected_loss(
    interval_seconds: float, save_seconds: float, failure_seconds: float, restart_seconds: float
) -> float:
    """Seconds lost for each second of training, to first order, with a failure every `failure_seconds`."""
    return save_seconds / interval_seconds + (interval_seconds / 2 + restart_seconds) / failure_seconds


def best_interval(step_seconds: float, save_seconds: float, failure_seconds: float) -> int:
    """The number of steps between saves for which `expected_loss` is least: Young's rule, in whole steps."""
    below = max(1, math.floor(math.sqrt(2 * max(save_seconds, 0) * failure_seconds) / step_seconds))
    return min(
        below, below + 1, key=lambda steps: expected_loss(steps * step_seconds, save_seconds, failure_seconds, 0)
    )
