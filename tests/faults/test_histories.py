"""Random histories of saves, kills, lost disks, damage, resizes and rollbacks, against a model of what must resume."""

import itertools
import random
import shutil
from contextlib import suppress
from dataclasses import dataclass, field

import pytest

from distckpt import PeerError
from tests.support.faults import Job, die, flip, intercepted, step_path
from tests.support.ranks import try_ranks

NODES, ATTEMPTS = "abcd", 12


@dataclass
class Model:
    """One fault between two starts never costs an acknowledged save. A killed save may count or not."""

    line: tuple = ((0, 0),)  # (step, mark), oldest first
    maybe: dict = field(default_factory=dict)  # mark -> its line
    flipped: set = field(default_factory=set)  # marks with damage that nobody may have read yet

    def resumed(self, mark):
        assert mark in (self.line[-1][1], *self.maybe)
        self.line = self.maybe.pop(mark, self.line)


def attempt(rank, root, nodes, back, saves, kill):
    """`saves` holds (distance from the last step, mark). The last is killed at `kill`: (rank, calls before)."""
    counter = itertools.count()

    def before(*_):
        if kill and rank == kill[0] and next(counter) >= kill[1]:
            die()

    with suppress(PeerError), Job(root / nodes[rank], keep=3, host=nodes[rank]) as job:
        marks = [job.get(), *([job.get(back)] if back else [])]
        (root / f"resumed{rank}").write_text(" ".join(map(str, marks)))
        step = job.restored.step if job.restored else 0
        for index, (distance, mark) in enumerate(saves):
            job.wait()
            with intercepted(root / nodes[rank], before if index == len(saves) - 1 else lambda *_: None):
                job.put(step := max(1, step + distance), mark)
                job.wait()


def strike(rng, root, nodes, model):
    """One fault. Returns the nodes of the next start, and whether the newest checkpoint was damaged."""
    fault, node = rng.choice(["wipe", "leave", "join", "swap", "flip", "none"]), rng.choice(nodes)
    spare = [each for each in NODES if each not in nodes]
    if fault == "wipe":
        shutil.rmtree(root / node, ignore_errors=True)
    if (fault == "leave" and len(nodes) > 2) or (fault == "swap" and spare):
        nodes = [each for each in nodes if each != node]
    if fault in ("join", "swap") and spare:
        nodes = [*nodes, rng.choice(spare)]  # empty, or with whatever it had when it left
    step, mark = rng.choice(model.line[-2:])
    files = sorted(step_path(root / node, step).glob("*")) if fault == "flip" else []
    if files := [file for file in files if file.stat().st_size]:
        flip(file := rng.choice(files), rng.randrange(file.stat().st_size))
        model.flipped |= {mark, *model.maybe}
    return rng.sample(nodes, len(nodes)), bool(files)


@pytest.mark.parametrize("seed", range(5))
def test_a_random_history_resumes_what_the_model_says(tmp_path, seed):
    rng, model, marks, nodes = random.Random(seed), Model(), itertools.count(1), list("abc")
    for number in range(ATTEMPTS):
        nodes, damaged = strike(random.Random(f"{seed}/{number}"), tmp_path, nodes, model)
        saves = [(rng.choice([0, 1, 1, 1]), next(marks)) for _ in range(rng.randrange(3) + (damaged or not number))]
        kill = (rng.randrange(len(nodes)), rng.randrange(10, 36))
        kill = kill if rng.random() < 0.5 and len(saves) > (damaged or not number) else None
        can_go_back = len(model.line) > 2 and not model.maybe and model.line[-2][1] not in model.flipped
        back = model.line[-2] if rng.random() < 0.4 and can_go_back else None
        outcomes = try_ranks(len(nodes), attempt, tmp_path, nodes, back and back[0], saves, kill)
        assert not any(outcome.error for outcome in outcomes), "\n".join(o.error or "" for o in outcomes)

        (report,) = {(tmp_path / f"resumed{rank}").read_text() for rank in range(len(nodes))}
        newest, *earlier = map(int, report.split())
        model.resumed(newest)
        assert earlier == ([back[1]] if back else [])
        line = model.line[:-1] if back else model.line
        for index, (distance, mark) in enumerate(saves):
            step = max(1, line[-1][0] + distance)
            line = (*(each for each in line if each[0] != step), (step, mark))
            if index == len(saves) - 1 and any(outcome.status for outcome in outcomes):
                model.maybe[mark] = line
            else:
                model.line, model.maybe = line, {}
