"""One contender's run: a short trial that finds its best interval, and then training under the series of kills."""

import os
import random
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from importlib.metadata import version
from itertools import groupby
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

from benchmarks.goodput import accounting
from benchmarks.goodput.job import RANKS, Step, running_job

# The launcher, the module in savers/, and the steps between saves while their cost is measured.
CONTENDERS = {
    "distckpt": ("distckpt run", "ours", 2),
    "dcp-tuned": ("torchrun", "dcp", 5),
    "torch.save": ("torchrun", "torch_save", 3),
}
LOSS_EVERY = 20


@dataclass(frozen=True)
class Setup:
    """What must be the same for all contenders of one report."""

    size: str
    kills: int
    mean_gap_seconds: float
    seed: int
    ranks: int = RANKS
    cores: int | None = os.cpu_count()
    torch: str = version("torch")

    def series(self) -> list[tuple[float, int]]:
        """For each kill, the seconds of training before it and its victim. Exponential gaps, scaled to their mean."""
        chance = random.Random(self.seed)
        gaps = [chance.expovariate(1) for _ in range(self.kills)]
        return [(gap / fmean(gaps) * self.mean_gap_seconds, chance.randrange(RANKS)) for gap in gaps]


class Trial(NamedTuple):
    step_seconds: float
    save_seconds: list[float]
    interval: int


def choose_interval(name: str, setup: Setup, home: Path | None) -> Trial:
    """Measure a step and a save in a short job with no kills, and take the interval that loses least."""
    launcher, saver, spacing = CONTENDERS[name]
    with running_job(launcher, saver, setup.size, spacing, home) as job:
        job.wait_for_step(max(20, 7 * spacing) + 1)
    step = fmean(accounting.PlainSteps(job.attempts).seconds.values())
    costs = accounting.save_costs(job.attempts)
    # A shorter interval would wait for the save before, or leave no plain step to measure useful time by.
    runs = groupby(job.attempts[0], key=lambda step: step.after_save or step.during_write)
    shortest = 1 + round(median(len(list(steps)) for disturbed, steps in runs if disturbed))
    return Trial(step, costs, max(shortest, accounting.best_interval(step, median(costs), setup.mean_gap_seconds)))


def losses_by_step(attempts: list[list[Step]]) -> dict[int, float]:
    losses: dict[int, float] = {}
    for attempt in attempts:
        for step in attempt:
            if losses.setdefault(step.number, step.loss) != step.loss:
                raise RuntimeError(f"step {step.number} had another loss when it was redone")
    return losses


def measure(name: str, setup: Setup, home: Path | None) -> Iterator[dict]:
    """After each kill, yields the contender's result so far."""
    launcher, saver, _ = CONTENDERS[name]
    trial, kills = choose_interval(name, setup, home), []
    step, save = trial.step_seconds, median(trial.save_seconds)
    say(f"{name}: a step takes {step:.3f} s and a save {save:.3f} s, so it saves every {trial.interval} steps")
    with running_job(launcher, saver, setup.size, trial.interval, home) as job:
        job.wait_for_step(accounting.WARM_UP_STEPS + 2)  # so that there is a plain step, however early the kill
        for gap, victim in setup.series():
            time.sleep(max(0, job.attempts[-1][0].time + gap - time.monotonic()))
            kills.append(job.kill(victim))
            reached = job.wait_for_start()
            say(f"{name}: kill {len(kills)}, and step {reached.number} done {reached.time - kills[-1]:.1f} s later")
            yield summarize(trial, job.attempts, kills)


def summarize(trial: Trial, attempts: list[list[Step]], kills: list[float]) -> dict:
    seconds, plain = accounting.split_wall_time(attempts, kills), accounting.PlainSteps(attempts).seconds
    costs = trial.save_seconds + accounting.save_costs(attempts)
    return {
        "trial": trial._asdict(),
        "interval": trial.interval,
        "seconds": asdict(seconds),
        "steps": attempts[-1][-1].number,
        "plain_steps": len(plain),
        "step_seconds": fmean(plain.values()),
        "save_seconds": fmean(costs),
        "save_samples": len(costs),
        "restart_seconds": seconds.restarting / len(kills),
        "load_average": round(os.getloadavg()[1], 1),
        "kills": [
            {
                "reached_step": before[-1].number,
                "resumed_step": after[0].number - 1,
                "seconds_to_next_step": round(after[0].time - moment, 3),
            }
            for moment, before, after in zip(kills, attempts, attempts[1:], strict=False)
        ],
        "losses": {str(step): loss for step, loss in losses_by_step(attempts).items() if step % LOSS_EVERY == 0},
    }


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
