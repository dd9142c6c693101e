"""Random histories of a run, against a model of what must resume and what must be kept.

A history is a series of attempts by real ranks, each on a disk of its own. They save, save a step again, pin and roll
back. They are killed, and they run out of memory, of file descriptors and of space. Between attempts, nodes leave, join
and lose their disks, bits flip, the mirror is damaged, and a user moves a step folder away and links it back.

The long form takes turns with `training_histories`: python -m tests.faults.histories FAULTS [FIRST SEED]
"""

import errno
import itertools
import logging
import os
import random
import shutil
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import torch

from distckpt import CheckpointError, CorruptCheckpointError, PeerError, list_checkpoints, open_checkpoint
from tests.faults.training_histories import run_training_history
from tests.support.faults import Job, die, files_in, flip, intercepted, step_path, weights_of
from tests.support.ranks import try_ranks

NODES, SIZE = "abcd", 4096


@dataclass(frozen=True)
class Save:
    distance: int  # from the step before: 0 saves it again
    mark: int
    pin: bool


@dataclass(frozen=True)
class Fault:
    kind: str
    rank: int
    calls_before: int


@dataclass(frozen=True)
class Attempt:
    root: Path
    nodes: list
    mirror: Path | None
    back_to: int | None
    saves: list
    linked: frozenset  # steps that cannot be saved
    in_resumes: list  # a Fault for each resume that is tried before the one that counts
    in_last_save: Fault | None


def next_step(step, distance, linked):
    return next(each for each in itertools.count(max(1, step + distance)) if each not in linked)


# The ranks


@contextmanager
def striking(fault, rank, attempt, number=0):
    """Let `fault` strike this rank inside the block, if it gets as far. A file says that it has."""
    if not fault or fault.rank != rank:
        yield
        return
    calls, allocate, struck = itertools.count(), torch.empty, attempt.root / f"struck-{fault.kind}.{number}"

    def strike(*_):
        if next(calls) < fault.calls_before:
            return
        struck.touch()
        if fault.kind == "kill":
            die()
        if fault.kind == "no memory":
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
        code = errno.EMFILE if fault.kind == "no descriptors" else errno.ENOSPC
        raise OSError(code, os.strerror(code))

    def allocate_or_fail(*args, **options):
        strike()
        return allocate(*args, **options)

    disk = attempt.root / attempt.nodes[rank]
    patch = {
        "kill": intercepted(disk, strike),
        "full disk": intercepted(disk, strike, ["pwrite", "fsync", "replace"]),
        "no descriptors": intercepted(disk, strike, ["open"]),
        "no memory": mock.patch.object(torch, "empty", allocate_or_fail),
    }[fault.kind]
    with patch:
        yield


def resume(job, *step):
    """The moments are absent, as in a new optimizer, so that the resume must find memory for them."""
    job.state["progress"].pop("moments", None)
    mark = job.get(*step)
    assert not mark or torch.equal(job.state["progress"]["moments"], weights_of(mark, 16))
    return mark


def run_rank(rank, attempt):
    """Returns whether all went through. The marks that were resumed go into a file, since the rank may be killed."""
    logging.disable()
    node = attempt.nodes[rank]
    try:
        with Job(attempt.root / node, size=SIZE, keep=3, host=node, mirror=attempt.mirror) as job:
            for number, fault in enumerate(attempt.in_resumes):
                try:
                    with striking(fault, rank, attempt, number):
                        resume(job)
                except CheckpointError as error:
                    assert "allocate memory" in str(error) or "open files" in str(error)
                    assert "step=0" not in str(error)
            marks = [resume(job)]
            if attempt.back_to:
                marks.append(resume(job, attempt.back_to))
            (attempt.root / f"resumed{rank}").write_text(" ".join(map(str, marks)))
            step = job.restored.step if job.restored else 0
            for save in attempt.saves:
                job.wait()
                step = next_step(step, save.distance, attempt.linked)
                job.state["progress"]["moments"] = weights_of(save.mark, 16)
                with striking(attempt.in_last_save if save is attempt.saves[-1] else None, rank, attempt):
                    job.put(step, save.mark, pin=save.pin)
                    job.wait()
    except CheckpointError as error:
        if (attempt.root / "struck-kill.0").exists() and isinstance(error, PeerError):
            return False
        if (attempt.root / "struck-full disk.0").exists() and "No space left" in str(error):
            return False
        raise
    return True


# The model


@dataclass(frozen=True)
class Saved:
    step: int
    mark: int
    pinned: bool = False


@dataclass
class History:
    """One fault on the disks between two attempts never costs an acknowledged save. A failed save may count or not."""

    root: Path
    rng: random.Random
    mirror: Path | None
    nodes: list = field(default_factory=lambda: list("abc"))
    line: tuple = (Saved(0, 0),)  # oldest first
    maybe: dict = field(default_factory=dict)  # the mark of a save that failed -> its line
    weakened: set = field(default_factory=set)  # marks that a further fault may cost, since nothing has repaired them
    pins: dict = field(default_factory=dict)  # mark -> step, of the pinned checkpoints that must be somewhere
    links: dict = field(default_factory=dict)  # a folder outside the run -> its files
    linked: frozenset = frozenset()
    marks: itertools.count = field(default_factory=lambda: itertools.count(1))
    counts: Counter = field(default_factory=Counter)

    def attempt(self):
        must_save = self.disturb() or len(self.line) == 1
        rng, ranks = self.rng, len(self.nodes)
        saves = [
            Save(rng.choice([0, 1, 1, 1]), next(self.marks), rng.random() < 0.2)
            for _ in range(rng.randrange(3) + must_save)
        ]
        kinds = rng.choices([("no memory", 1), ("no descriptors", 4)], k=rng.randrange(9))
        in_resumes = [Fault(kind, rng.randrange(ranks), rng.randrange(calls)) for kind, calls in kinds]
        in_last_save = None
        if len(saves) > must_save and rng.random() < 0.7:
            kind, calls = rng.choice([("kill", 30), ("kill", 30), ("full disk", 14)])
            in_last_save = Fault(kind, rng.randrange(ranks), rng.randrange(calls))
        can_go_back = len(self.line) > 2 and not self.maybe and self.line[-2].mark not in self.weakened
        back = self.line[-2] if can_go_back and rng.random() < 0.4 else None

        attempt = Attempt(
            self.root, self.nodes, self.mirror, back and back.step, saves, self.linked, in_resumes, in_last_save
        )
        outcomes = try_ranks(ranks, run_rank, attempt)
        assert not any(outcome.error for outcome in outcomes), "\n".join(each.error or "" for each in outcomes)
        for file in self.root.glob("struck-*"):
            self.counts[file.stem.removeprefix("struck-")] += 1
            file.unlink()
        self.check_resume(back)
        self.add_saves(saves, back, acknowledged=all(outcome.value for outcome in outcomes))
        self.check_pins()
        assert all(files_in(folder) == files for folder, files in self.links.items())

    def check_resume(self, back):
        reports = [self.root / f"resumed{rank}" for rank in range(len(self.nodes))]
        (report,) = {file.read_text() for file in reports}
        for file in reports:
            file.unlink()
        newest, *earlier = map(int, report.split())
        assert newest in (self.line[-1].mark, *self.maybe)
        assert earlier == ([back.mark] if back else [])
        self.line = self.maybe.pop(newest, self.line)

    def add_saves(self, saves, back, acknowledged):
        line = self.line[:-1] if back else self.line
        for save in saves:
            head = line[-1]
            step = next_step(head.step, save.distance, self.linked)
            saved = Saved(step, save.mark, save.pin or (step == head.step and head.pinned))
            line = (*(each for each in line if each.step != step), saved)
            if step == head.step:
                self.pins.pop(head.mark, None)
            if save is saves[-1] and not acknowledged:
                self.maybe[save.mark] = line
                continue
            self.line, self.maybe = line, {}
            if saved.pinned:
                self.pins[saved.mark] = step

    def check_pins(self):
        """One that has been set aside is found there, and is from then on the user's to look after."""
        homes = [self.root / node for node in self.nodes] + ([self.mirror] if self.mirror else [])
        for mark, step in list(self.pins.items()):
            if mark in self.weakened:
                del self.pins[mark]
                continue
            aside = {folder.name for home in homes for folder in home.glob("pinned-*")}
            if any(holds_pin_aside([home / name for home in homes], step, mark) for name in aside):
                self.counts["checked: pins set aside"] += 1
                del self.pins[mark]
                continue
            assert holds_pin(homes, step, mark), f"the pinned mark {mark} of step {step} is gone"
            self.counts["checked: pins"] += 1

    def disturb(self):
        """What happens between two attempts. Returns whether the newest checkpoint may need repair."""
        rng = self.rng
        faults = [self.wipe, self.leave, self.join, self.swap, self.flip, self.link]
        faults += [self.wipe_all, self.wipe_mirror, self.flip_in_mirror] if self.mirror else []
        fault = rng.choice(faults)
        happened = fault(rng.choice(self.nodes))
        self.counts[fault.__name__.replace("_", " ")] += happened
        self.nodes = rng.sample(self.nodes, len(self.nodes))
        return happened and fault in (self.flip, self.wipe_all, self.flip_in_mirror)

    def wipe(self, node):
        existed = (self.root / node).exists()
        shutil.rmtree(self.root / node, ignore_errors=True)
        return existed

    def leave(self, node):
        if len(self.nodes) == 2:
            return False
        self.nodes = [each for each in self.nodes if each != node]
        return True

    def join(self, _):
        """The node is empty, or has whatever it had when it left."""
        spare = [each for each in NODES if each not in self.nodes]
        self.nodes = self.nodes + self.rng.sample(spare, min(1, len(spare)))
        return bool(spare)

    def swap(self, node):
        return self.join(node) and self.leave(node)

    def flip(self, node):
        return self.flip_in(self.root / node)

    def flip_in_mirror(self, _):
        return self.flip_in(self.mirror)

    def flip_in(self, home):
        saved = self.rng.choice(self.line[-2:])
        folder = step_path(home, saved.step)
        files = [file for file in sorted(folder.glob("*")) if file.stat().st_size]
        if not files or folder.is_symlink():
            return False
        flip(file := self.rng.choice(files), self.rng.randrange(file.stat().st_size))
        self.weakened |= {saved.mark, *self.maybe}
        return True

    def wipe_all(self, _):
        """The mirror has the newest checkpoint and the pinned ones. From now on, only it does."""
        if self.line[-1].mark in self.weakened or self.maybe:
            return False
        self.weakened |= {each.mark for each in self.line if not each.pinned}
        self.counts["checked: resumes from the mirror"] += 1
        return any([self.wipe(node) for node in NODES])  # noqa: C419 (every node)

    def wipe_mirror(self, _):
        existed = self.mirror.exists()
        shutil.rmtree(self.mirror, ignore_errors=True)
        if self.counts["wipe all"]:
            self.weakened |= {*self.pins, *(each.mark for each in self.line)}
        return existed

    def link(self, node):
        """No repair goes through the link, so that checkpoint is not counted on any more."""
        if len(self.line) < 3 or self.maybe:
            return False
        saved = self.line[-2]
        folder, archive = step_path(self.root / node, saved.step), self.root / f"moved-{len(self.links)}"
        if folder.is_symlink() or not folder.exists():
            return False
        archive.mkdir()
        folder.symlink_to(folder.rename(archive / folder.name))
        self.links[archive] = files_in(archive)
        self.linked |= {saved.step}
        self.weakened.add(saved.mark)
        return True


def holds_pin(folders, step, mark):
    folders = [folder for folder in folders if folder.exists()]
    if not any(info.step == step and info.pinned for info in list_checkpoints(folders)):
        return False
    checkpoint = open_checkpoint(folders, step)
    if checkpoint.read("progress")["mark"] != mark:
        return False
    assert torch.equal(checkpoint.read("weights"), weights_of(mark, SIZE))
    return True


def holds_pin_aside(folders, step, mark):
    """A node that was away sets aside its part of an older pin of the step. A part holds no mark."""
    try:
        return holds_pin(folders, step, mark)
    except CorruptCheckpointError:
        return False


def run_history(root, seed, attempts):
    """Returns how often each fault struck, and each check was made."""
    history = History(root, random.Random(seed), root / "mirror" if seed % 2 else None)
    for _ in range(attempts):
        history.attempt()
    return +history.counts


def main(wanted, first_seed=100):
    logging.disable()
    counts, failed, faults = Counter(), [], 0
    for seed in itertools.count(first_seed):
        try:
            with tempfile.TemporaryDirectory() as folder:
                run = run_history if seed % 4 < 2 else run_training_history
                counts += run(Path(folder), seed, attempts=25)
        except Exception:
            failed.append(seed)
            print(f"seed {seed} failed:\n{traceback.format_exc()}", flush=True)
        faults = sum(count for name, count in counts.items() if not name.startswith("checked"))
        print(f"seed {seed}: {faults} faults so far", flush=True)
        if faults >= wanted:
            print(f"{seed - first_seed + 1} histories: {dict(sorted(counts.items()))}; failed seeds: {failed}")
            return bool(failed)


if __name__ == "__main__":
    from tests.faults.histories import main as imported  # the ranks must be able to import what they are given

    sys.exit(imported(*map(int, sys.argv[1:])))
