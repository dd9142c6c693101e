"""Kill one rank, or all, before every write, fsync, rename and delete of a save, and of a repair."""

import itertools
import os
import shutil
import signal
from contextlib import suppress

import pytest
import torch.distributed as dist

from distckpt import PeerError
from tests.support.faults import CHANGES, Job, assert_tidy, die, intercepted, resumed, saved
from tests.support.ranks import run_ranks, try_ranks

OLD, NEW = 1, 22  # marks


def first_save(rank, root, disks):
    saved(root / disks[rank], OLD)


def crash(rank, root, disks, step, victim, everyone, point):
    """Returns the victim's calls if it never got to `point`."""
    pids = dist.distributed_c10d._get_default_store()
    pids.set(f"pid{rank}", str(os.getpid()))
    calls, counter = [], itertools.count()

    def before(call, _):
        calls.append(call)
        if rank == victim and next(counter) >= point:
            for other in set(range(len(disks))) - {rank} if everyone else ():
                os.kill(int(pids.get(f"pid{other}")), signal.SIGKILL)
            die()

    try:
        with intercepted(root, before), Job(root / disks[rank], keep=1) as job:
            job.resume()
            job.put(step, NEW).result()
            (root / "acknowledged").touch()
    except PeerError as error:
        return str(error)
    return calls


def restart(rank, cases, disks):
    marks = []
    for root in cases:
        with Job(root / disks[rank], keep=1) as job:
            marks.append(job.get())
            job.put(3)
    return marks


@pytest.mark.parametrize(
    ("disks", "step", "victim", "everyone"),
    [
        pytest.param("aa", 2, 0, False, id="shared-leader"),
        pytest.param("aa", 2, 1, False, id="shared-other", marks=pytest.mark.slow),
        pytest.param("aa", OLD, 0, True, id="shared-all-same-step", marks=pytest.mark.slow),
        pytest.param("ab", 2, 0, False, id="apart-first", marks=pytest.mark.slow),
        pytest.param("ab", OLD, 1, False, id="apart-second-same-step"),
        pytest.param("ab", 2, 1, True, id="apart-all", marks=pytest.mark.slow),
    ],
)
def test_the_next_start_resumes_the_old_step_or_the_new(tmp_path, disks, step, victim, everyone):
    run_ranks(len(disks), first_save, tmp_path / "start", disks)
    cases = []
    for point in itertools.count():
        cases.append(root := shutil.copytree(tmp_path / "start", tmp_path / str(point)))
        outcomes = try_ranks(len(disks), crash, root, disks, step, victim, everyone, point)
        assert not any(outcome.error for outcome in outcomes), outcomes
        if outcomes[victim].status == 0:
            break
        for outcome in outcomes:
            assert outcome.status == -signal.SIGKILL or f"rank {victim}" in outcome.value
    assert set(outcomes[victim].value) == set(CHANGES[:3] if (disks, victim) == ("aa", 1) else CHANGES) - (
        {"rmdir"} if step == OLD else set()
    )

    marks, *others = run_ranks(len(disks), restart, cases, disks[::-1])
    assert others == [marks]
    assert (marks[0], set(marks)) == (OLD, {OLD, NEW})
    for root, mark in zip(cases, marks, strict=True):
        assert mark == NEW or not (root / "acknowledged").exists()
        assert_tidy([root / disk for disk in sorted(set(disks))], [3])


def crash_in_repair(rank, root, point):
    counter = itertools.count()
    with suppress(PeerError), intercepted(root / "x", lambda *_: next(counter) >= point and die()):
        resumed(root / "ax"[rank])


def repair_then_lose_the_other_disk(rank, cases):
    return [(resumed(root / "ax"[rank]), resumed(root / "yx"[rank])) for root in cases]


def test_a_repair_that_is_killed_is_finished_by_the_next_start(tmp_path):
    saved(tmp_path / "start" / "a", OLD)
    cases = []
    for point in itertools.count():
        cases.append(root := shutil.copytree(tmp_path / "start", tmp_path / str(point)))
        first, second = try_ranks(2, crash_in_repair, root, point)
        assert not first.error and not second.error, (first, second)
        if second.status == 0:
            break
    assert len(cases) > 8
    assert run_ranks(2, repair_then_lose_the_other_disk, cases) == [[(OLD, OLD)] * len(cases)] * 2
