"""What saving at another interval, or snapshots, would have lost on the failures that a run has had."""

import math
from dataclasses import dataclass

from distckpt.monitor.attempts import Totals
from distckpt.policy.schedule import BACKGROUND_COST


@dataclass(frozen=True)
class Alternative:
    """An estimate. A crash is taken to fall anywhere in an interval, and a restart to take as long as it did."""

    kind: str  # "every", with no snapshots, or "snapshot_every", with the saves as they were
    steps: int
    interval_seconds: float
    saving_seconds: float
    redone_seconds: float
    would_have_saved_seconds: float  # negative if the run did better


def seconds_lost_to_saves(totals: Totals) -> float:
    return totals.costs.stall_seconds + totals.costs.wait_seconds + totals.costs.snapshot_seconds


def alternatives(totals: Totals) -> list[Alternative]:
    """Saving half and twice as often, and after crashes at the best interval, and with snapshots at theirs."""
    costs, trained = totals.costs, totals.training_seconds
    if not (totals.steps and trained):
        return []
    found = []
    if costs.saves and costs.stall_seconds:
        cost, durable = (costs.stall_seconds + costs.wait_seconds) / costs.saves, costs.durable_seconds / costs.saves
        intervals = [trained / costs.saves / 2, trained / costs.saves * 2]
        if totals.crashes:
            intervals.append(_best_interval(totals, cost + BACKGROUND_COST * durable))
        found += [_estimate(totals, "every", seconds, cost, durable) for seconds in sorted(intervals)]
    if totals.crashes and (costs.snapshots or costs.saves):
        # Where none was measured: a snapshot is the copy that a save stalls for.
        cost = costs.snapshot_seconds / costs.snapshots if costs.snapshots else costs.stall_seconds / costs.saves
        found.append(_estimate(totals, "snapshot_every", _best_interval(totals, cost), cost, 0.0))
    return list(dict.fromkeys(found))


def _best_interval(totals: Totals, cost: float) -> float:
    """Young's rule, in seconds, for a copy that costs `cost` seconds."""
    return math.sqrt(2 * cost * totals.training_seconds / totals.crashes)


def _estimate(totals: Totals, kind: str, seconds: float, cost: float, delay: float) -> Alternative:
    """For a copy about every `seconds`, which takes `cost` from the training and can be resumed `delay` later."""
    trained = totals.training_seconds
    step_seconds = trained / totals.steps
    steps = max(1, round(seconds / step_seconds), math.ceil(delay / step_seconds))
    interval = steps * step_seconds
    saving = cost * trained / interval
    if kind == "snapshot_every":
        saving += totals.costs.stall_seconds + totals.costs.wait_seconds
    redone = min(trained, totals.crashes * ((interval - step_seconds) / 2 + delay))
    lost = seconds_lost_to_saves(totals) + totals.redone_seconds
    return Alternative(kind, steps, interval, saving, redone, lost - saving - redone)
