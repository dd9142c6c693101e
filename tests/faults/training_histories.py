"""Random histories of a training loop with `maybe_save`, against a model of where it must resume and what must stay.

Nothing is wrong with the disks here: see `histories` for that. Attempts end cleanly, raise, die or turn NaN. Their
state grows and loses an entry, their scores come late, and each has options of its own. Between them the launcher ends,
the user empties the folder or loses the manifests, and a new job rolls back.
"""

import json
import logging
import math
import random
import shutil
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import distckpt
from distckpt import CheckpointManager, CorruptCheckpointError, Keep, PeerError, StateMismatchError
from tests.snapshots.jobs import Launcher, join_launcher
from tests.support.faults import die, files_in, weights_of
from tests.support.ranks import try_ranks

SIZE = 256
MARKS_PER_ATTEMPT = 1000  # a mark is an attempt's number times this, plus a step
SCORED_EVERY, SCORE_LAG = 2, 4  # in steps, so a score comes two saves late
ENDINGS = [
    "clean end",
    "clean end",
    "swapped weights",
    "exception",
    "kill in a step",
    "kill after a step",
    "NaN",
    "NaN",
]


@dataclass(frozen=True)
class Stretch:
    """What one attempt is to do. Its steps are counted from the one that it resumes."""

    root: Path
    number: int
    launcher: int
    world: int
    last: int
    every: int
    snapshot_every: int | None
    overlap: bool
    is_scored: bool
    ema: str  # "held", "dropped", or "given up" by `skip`
    back_to: int | None
    saves_at_once: bool
    length: int  # until its ending
    grows_at: int | None
    ending: str
    victim: int

    def mark(self, step):
        return self.number * MARKS_PER_ATTEMPT + step


class PlannedError(Exception):
    pass


def score_of(step):
    return random.Random(step).random()


# The ranks


class Trainee:
    """A state whose every value tells its mark."""

    def __init__(self, has_ema):
        self.model = torch.nn.ParameterDict({"weights": torch.zeros(SIZE)})
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.progress = {"mark": 0}
        self.state = {"model": self.model, "optimizer": self.optimizer, "progress": self.progress}
        if has_ema:
            self.state["ema"] = torch.zeros(SIZE)

    def step(self, mark, grows):
        self.optimizer.step()
        self.model["weights"].data.copy_(weights_of(mark, SIZE))
        size = len(self.progress.get("thawed", ())) or SIZE
        self.progress.update(mark=mark, thawed=weights_of(mark, min(size * 16, 1 << 18) if grows else size))
        if "ema" in self.state:
            self.state["ema"].copy_(weights_of(-mark, SIZE))

    def resume(self, manager, step, skip):
        try:
            first = manager.resume(step, skip=skip)
        except StateMismatchError as error:  # the entry is back, and the checkpoint was saved without it
            assert "ema" in str(error)
            first = manager.resume(step, skip=(skip := ["ema"]))
        mark = self.progress["mark"]
        check_contents(mark, self.model["weights"], self.progress, None if skip or not mark else self.state.get("ema"))
        assert first == mark % MARKS_PER_ATTEMPT
        return first


def check_contents(mark, weights, progress, ema):
    assert torch.equal(weights, weights_of(mark, SIZE))
    assert not mark or torch.equal(progress["thawed"], weights_of(mark, len(progress["thawed"])))
    assert ema is None or torch.equal(ema, weights_of(-mark, SIZE))


def run_rank(rank, stretch):
    """Returns the name of the exception that it was to end with. What it resumed goes into a file."""
    logging.disable()
    join_launcher(stretch.launcher)
    trainee = Trainee(stretch.ema == "held")
    best = {"best": 1, "metric": "loss", "mode": "min"} if stretch.is_scored else {}
    options = {"every": stretch.every, "snapshot_every": stretch.snapshot_every, "overlap": stretch.overlap}
    try:
        with CheckpointManager(stretch.root / "run", trainee.state, keep=Keep(stretch.last, **best), **options) as job:
            first = trainee.resume(job, stretch.back_to, ["ema"] if stretch.ema == "given up" else [])
            (stretch.root / f"resumed{rank}").write_text(json.dumps(trainee.progress["mark"]))
            train(rank, stretch, trainee, job, first)
    except (PlannedError, distckpt.DivergedError, PeerError) as error:
        return type(error).__name__
    return None


def train(rank, stretch, trainee, job, first):
    end, is_victim = first + stretch.length, rank == stretch.victim
    for step in range(first + 1, end + 1 + (6 if stretch.ending == "NaN" else 0)):
        trainee.step(stretch.mark(step), grows=step - first == stretch.grows_at)
        if stretch.ending == "NaN" and step >= end and is_victim:
            trainee.model["weights"].data[step % SIZE] = math.nan
        dist.barrier()  # as the gradients' all-reduce would
        if step == end and stretch.ending == "exception":
            raise PlannedError
        if step == end and stretch.ending == "kill in a step" and is_victim:
            die()
        if stretch.saves_at_once and step == first + 1:
            job.save(step, blocking=True)
        job.maybe_save(step)
        if stretch.is_scored and step > SCORE_LAG and step % SCORED_EVERY == 0 and rank == 0:
            job.record(step - SCORE_LAG, {"loss": score_of(step - SCORE_LAG)})
    if stretch.ending == "swapped weights":
        if stretch.overlap:  # which promises that only a step changes them while they are being copied
            job.wait()
        trainee.model["weights"].data.fill_(-1)
    if stretch.ending.startswith("kill"):
        if is_victim:
            die()
        raise PeerError("as the next all-reduce would")


# The model


@dataclass
class TrainingHistory:
    root: Path
    rng: random.Random
    is_scored: bool
    launcher: Launcher = field(default_factory=Launcher)
    number: int = 0
    resumable: set = field(default_factory=lambda: {0})  # the marks of which the next resume must give one
    recent: list = field(default_factory=list)  # the marks that `last` has kept in every attempt so far
    with_ema: int | None = None  # the newest checkpoint's that has this entry, unless that was given up
    lag_seen_at: float = math.inf  # the step of the first save that knew how late scores come
    best_score: float = math.inf  # of those that cannot have been lost
    back_to: int | None = None  # the step that this launcher's command line asks for
    was_clean: bool = False
    listed: dict = field(default_factory=dict)  # mark -> (its info, whether it has the average), unless diverged
    counts: Counter = field(default_factory=Counter)
    before: Stretch | None = None

    @property
    def run(self):
        return self.root / "run"

    def attempt(self):
        rolls_back = self.disturb()
        stretch = self.draw(rolls_back)
        outcomes = try_ranks(stretch.world, run_rank, stretch)
        assert not any(each.error for each in outcomes), f"{stretch}\n" + "\n".join(o.error or "" for o in outcomes)
        self.count(stretch)
        reports = [self.root / f"resumed{rank}" for rank in range(stretch.world)]
        (mark,) = {json.loads(file.read_text()) for file in reports}
        for file in reports:
            file.unlink()
        assert mark in self.resumable, f"{stretch} resumed {mark}, not one of {self.resumable}, after {self.before}"
        raised = {"NaN": "DivergedError", "exception": "PlannedError"}.get(stretch.ending)
        assert stretch.ending.startswith("kill") or {each.value for each in outcomes} == {raised}, (stretch, outcomes)

        first = mark % MARKS_PER_ATTEMPT
        certain, possible = saves_of(stretch, first)
        self.resumable = resumable_after(stretch, mark, certain, possible)
        self.check_folder(stretch, certain)
        self.check_scores(stretch, first, certain)
        self.was_clean, self.before = stretch.ending == "clean end", stretch

    def draw(self, rolls_back):
        rng, world, length = self.rng, self.rng.choice([1, 1, 2, 3]), self.rng.randrange(2, 13)
        self.number += 1
        return Stretch(
            root=self.root,
            number=self.number,
            launcher=self.launcher.pid,
            world=world,
            last=rng.choice([1, 2, 4]),
            every=SCORED_EVERY if self.is_scored else rng.choice([1, 3, 5, 1000]),
            snapshot_every=rng.choice([None, 1, 1, 2]),
            overlap=rng.random() < 0.3,
            is_scored=self.is_scored,
            ema=rng.choice(["held", "held", "held", "dropped", "dropped", "given up"]),
            back_to=self.back_to,
            saves_at_once=rolls_back,  # A rollback that has left no trace is rightly made again.
            length=length,
            grows_at=rng.randrange(1, length) if rng.random() < 0.3 else None,
            ending=rng.choice(ENDINGS),
            victim=rng.randrange(world),
        )

    def count(self, stretch):
        def options(each):
            return each.world, each.last, each.every, each.snapshot_every, each.overlap

        self.counts[stretch.ending] += 1
        self.counts["growing state"] += stretch.grows_at is not None
        if self.before:
            self.counts["dropped entry"] += self.before.ema == "held" and stretch.ema != "held"
            self.counts["other options"] += options(self.before) != options(stretch)

    def check_folder(self, stretch, certain):
        infos = distckpt.list_checkpoints(self.run) if self.run.exists() else []
        earlier, self.listed = self.listed, {}
        for info in (each for each in infos if not each.diverged):
            checkpoint = distckpt.open_checkpoint(self.run, info.step)
            progress = checkpoint.read("progress")
            ema = checkpoint.read("ema") if "ema" in checkpoint.entries else None
            check_contents(progress["mark"], checkpoint.read("model")["weights"], progress, ema)
            assert progress["mark"] % MARKS_PER_ATTEMPT == info.step
            self.listed[progress["mark"]] = info, ema is not None

        # A save that a kill had cut short may have been finished by this attempt.
        new = sorted({*map(stretch.mark, certain), *(self.listed.keys() - earlier.keys())})
        self.recent = [*self.recent, *new][-stretch.last :]
        if stretch.ema == "given up":
            self.with_ema = None
        held = [mark for mark in new if mark in self.listed and self.listed[mark][1]]
        own = list(map(stretch.mark, certain)) if stretch.ema == "held" else []
        if stretch.ema != "given up" and (held or own):
            self.with_ema = max(held + own)
        missing = {*self.recent, *filter(None, [self.with_ema])} - self.listed.keys()
        assert not missing, f"{missing} must have stayed, after {stretch} and {self.before}: {sorted(self.listed)}"
        self.counts["checked: kept checkpoints"] += len(self.recent) + bool(self.with_ema)

    def check_scores(self, stretch, first, certain):
        """A score counts once a later save is durable. Checkpoints from before the first late one are not owed."""
        for step in range(first + 1, max(certain, default=0)) if self.is_scored else ():
            if step > SCORE_LAG and step % SCORED_EVERY == 0:
                self.counts["late score"] += 1
                if step - SCORE_LAG >= self.lag_seen_at:
                    self.best_score = min(self.best_score, score_of(step - SCORE_LAG))
                self.lag_seen_at = min(self.lag_seen_at, step + SCORED_EVERY)
        scores = [info.metrics.get("loss", math.inf) for info, _ in self.listed.values()]
        assert min(scores, default=math.inf) <= self.best_score, f"the best is gone, after {stretch} and {self.before}"

    def disturb(self):
        """What happens between two attempts. Returns whether the next one is the first of a job that rolls back."""
        event = self.rng.choice(
            [None] * 6 + [self.new_job, self.new_job, self.empty, self.lose_manifests, self.go_back]
        )
        happened = bool(self.before and event and event())
        self.counts[event.__name__.replace("_", " ") if event else ""] += happened
        return happened and event == self.go_back

    def new_job(self):
        """The keeper writes its snapshots into the folder."""
        self.launcher.end()
        self.launcher, self.back_to = Launcher(), None
        return True

    def empty(self):
        """As `rm -rf run/*` does, under the same launcher or not."""
        if self.back_to is not None or self.rng.random() < 0.5:
            self.new_job()
        for path in self.run.glob("[!.]*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        self.start_from(0)
        self.listed, self.lag_seen_at = {}, math.inf
        return True

    def lose_manifests(self):
        """The job must stop and touch nothing. Then the user brings them back."""
        if not self.was_clean:
            return False
        manifests = {path: path.read_bytes() for path in self.run.glob("step-*/manifest.json")}
        for path in manifests:
            path.unlink()
        shards = files_in(self.run)
        with pytest.raises(CorruptCheckpointError), CheckpointManager(self.run, Trainee(False).state) as job:
            job.resume()
        assert files_in(self.run) == shards
        for path, contents in manifests.items():
            path.write_bytes(contents)
        return True

    def go_back(self):
        """Every restart of this job asks for the same step."""
        mark = self.rng.choice([0, *self.recent])
        self.new_job()
        self.back_to = mark % MARKS_PER_ATTEMPT
        self.start_from(mark)
        self.lag_seen_at = math.inf
        return True

    def start_from(self, mark):
        self.resumable, self.recent, self.with_ema, self.best_score = {mark}, [], None, math.inf


def saves_of(stretch, first):
    """The steps that are certain to have been committed when the attempt has ended, and those that may have been."""
    end = first + stretch.length
    reached = end - (stretch.ending in ("exception", "kill in a step", "NaN"))
    due = [step for step in range(first + 1, reached + 1) if step % stretch.every == 0]
    at_once = [first + 1] if stretch.saves_at_once else []
    if stretch.ending == "clean end":
        return sorted({*at_once, *due, end}), []
    if stretch.ending == "swapped weights":  # the last step is saved only if a snapshot has it
        return sorted({*at_once, *due, *([end] if stretch.snapshot_every == 1 else [])}), [end] * bool(
            stretch.snapshot_every
        )
    if stretch.ending.startswith("kill"):  # a save waits for the one before it
        return sorted({*at_once, *due[:-1]}), due[-1:]
    return sorted({*at_once, *due}), []


def resumable_after(stretch, resumed, certain, possible):
    first = resumed % MARKS_PER_ATTEMPT
    end = first + stretch.length
    oldest, steps = max(certain, default=first), {*certain, *possible}
    if stretch.snapshot_every and stretch.ending not in ("clean end", "swapped weights"):
        oldest = max(oldest, end - stretch.snapshot_every)
        steps.update(range(first + 1, end + (stretch.ending == "kill after a step")))
    elif stretch.snapshot_every:
        steps.add(end - 1)
    return {stretch.mark(step) for step in steps if step >= oldest and step > first} | (
        {resumed} if oldest == first else set()
    )


def run_training_history(root, seed, attempts):
    """Returns how often each event happened, and each check was made."""
    history = TrainingHistory(root, random.Random(seed), is_scored=seed % 3 == 0)
    try:
        for _ in range(attempts):
            history.attempt()
    finally:
        history.launcher.end()
    return +history.counts
