"""What saving at another interval, or snapshots, would have lost on the failures that a run has had."""

import math
from dataclasses import dataclass

from distckpt.monitor.attempts import Totals
from distckpt.policy.schedule import BACKGROUND_COST


@dataclass(frozen=True)
class Alternative:
    """An estimate. A crash is taken to fall anywhere in an interval, and a restart to take as long as it did."""

    kind: str  # "every" or "snapshot_every", as the manager's arguments
    steps: int
    interval_seconds: float
    saving_seconds: float
    redone_seconds: float
    would_have_saved_seconds: float  # negative if the run did better


def seconds_lost_to_saves(totals: Totals) -> float:
    return totals.costs.stall_seconds + totals.costs.wait_seconds + totals.costs.snapshot_seconds


def alternatives(totals: Totals) -> list[Alternative]:
    """Saving half and twice as often, and after crashes the best interval and snapshots. Nothing before a save."""
    costs, trained, crashes = totals.costs, totals.training_seconds, totals.crashes
    if not (costs.saves and costs.stall_seconds and totals.steps and trained):
        return []
    step_seconds = trained / totals.steps
    stall, durable = costs.stall_seconds / costs.saves, costs.durable_seconds / costs.saves
    cost = stall + costs.wait_seconds / costs.saves
    lost = seconds_lost_to_saves(totals) + totals.redone_seconds

    def estimate(kind: str, seconds: float, each: float, delay: float, others: float) -> Alternative:
        """One copy costs `each`, and is of use `delay` later. `others` is the time lost to saves besides."""
        steps = max(1, round(seconds / step_seconds), math.ceil(delay / step_seconds))
        interval = steps * step_seconds
        saving = others + each * trained / interval
        redone = min(trained, crashes * ((interval - step_seconds) / 2 + delay))
        return Alternative(kind, steps, interval, saving, redone, lost - saving - redone)

    def best_interval(each: float) -> float:
        return math.sqrt(2 * each * trained / crashes)

    intervals = [trained / costs.saves / 2, trained / costs.saves * 2]
    if crashes:
        intervals.append(best_interval(cost + BACKGROUND_COST * durable))
    by_steps = {each.steps: each for each in (estimate("every", seconds, cost, durable, 0.0) for seconds in intervals)}
    found = [by_steps[steps] for steps in sorted(by_steps)]
    if crashes and not costs.snapshots:  # a snapshot is the copy that a save stalls for
        found.append(estimate("snapshot_every", best_interval(stall), stall, 0.0, cost * costs.saves))
    return found
