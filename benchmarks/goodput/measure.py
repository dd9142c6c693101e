"""The run: a short trial finds each contender's best interval, and then they take turns, with a job for each kill."""

import os
import random
import sys
import time
from collections.abc import Iterator, Sequence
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


class Turn(NamedTuple):
    """Ranks that have resumed, trained and been killed, and the first step of the next ones."""

    attempts: list[list[Step]]
    killed_at: float


def measure(names: Sequence[str], setup: Setup, home: Path | None) -> Iterator[tuple[str, dict]]:
    """After each turn, yields that contender's result so far. Turns spread the machine's moods over all of them."""
    trials, turns = {}, {name: [] for name in names}
    for name in names:
        trials[name] = trial = choose_interval(name, setup, home)
        step, save = trial.step_seconds, median(trial.save_seconds)
        say(f"{name}: a step takes {step:.3f} s and a save {save:.3f} s, so it saves every {trial.interval} steps")
    for number, (gap, victim) in enumerate(setup.series()):
        first = number % len(names)
        for name in (*names[first:], *names[:first]):
            launcher, saver, _ = CONTENDERS[name]
            with running_job(launcher, saver, setup.size, trials[name].interval, home) as job:
                # A first kill does not count, since a job starts its keeper or fills its caches only once.
                job.wait_for_step(trials[name].interval + 3)
                job.kill(victim)
                began = job.wait_for_start()
                job.wait_for_step(began.number + accounting.WARM_UP_STEPS + 1)  # a plain step, however early the kill
                time.sleep(max(0, began.time + gap - time.monotonic()))
                killed_at = job.kill(victim)
                reached = job.wait_for_start()
            say(f"{name}: kill {number + 1}, and step {reached.number} done {reached.time - killed_at:.1f} s later")
            turns[name].append(Turn(job.attempts[1:], killed_at))
            yield name, summarize(trials[name], turns[name])


def summarize(trial: Trial, turns: list[Turn]) -> dict:
    parts = [asdict(accounting.split_wall_time(turn.attempts, [turn.killed_at])) for turn in turns]
    seconds = {name: sum(part[name] for part in parts) for name in parts[0]}
    plain = [each for turn in turns for each in accounting.PlainSteps(turn.attempts).seconds.values()]
    costs = trial.save_seconds + [cost for turn in turns for cost in accounting.save_costs(turn.attempts)]
    losses = losses_by_step([attempt for turn in turns for attempt in turn.attempts])
    return {
        "trial": trial._asdict(),
        "interval": trial.interval,
        "seconds": seconds,
        "steps": sum(turn.attempts[-1][-1].number - turn.attempts[0][0].number for turn in turns),
        "plain_steps": len(plain),
        "step_seconds": fmean(plain),
        "save_seconds": fmean(costs),
        "save_samples": len(costs),
        "restart_seconds": seconds["restarting"] / len(turns),
        "load_average": round(os.getloadavg()[1], 1),
        "kills": [
            {
                "reached_step": before[-1].number,
                "resumed_step": after[0].number - 1,
                "seconds_to_next_step": round(after[0].time - killed_at, 3),
            }
            for (before, after), killed_at in turns
        ],
        "losses": {str(step): loss for step, loss in losses.items() if step % LOSS_EVERY == 0},
    }


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
