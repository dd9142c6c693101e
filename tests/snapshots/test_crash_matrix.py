"""Kill a rank before every operation of a snapshot and of its seal, and the keeper before every one of its write."""

import itertools
import os
import shutil
import signal
import socket
from contextlib import ExitStack, suppress
from unittest import mock

import pytest

from distckpt import PeerError
from distckpt.comm.channel import Channel
from distckpt.format.slot import read_contents
from distckpt.save.copies import ShardCopy
from distckpt.snapshots.keeper import client
from distckpt.snapshots.keeper.write import write_slots
from distckpt.storage import open_storage
from tests.snapshots.jobs import Stepper, crashed, die_together
from tests.support.faults import CHANGES, assert_tidy, die, hang, intercepted, saved, steps_in
from tests.support.ranks import run_ranks, try_ranks

OPERATIONS = [
    *((os, name) for name in (*CHANGES, "memfd_create", "posix_fallocate")),
    (socket, "send_fds"),
    (ShardCopy, "run"),
    (Channel, "send"),
]


def dying_at(point):
    """From here on, this process dies before the operation of that number."""
    stack, counter = ExitStack(), itertools.count()

    def wrap(real):
        def call(*arguments, **options):
            if next(counter) == point:
                die()
            return real(*arguments, **options)

        return call

    for owner, name in OPERATIONS:
        stack.enter_context(mock.patch.object(owner, name, wrap(getattr(owner, name))))
    return stack


def crash(rank, root, launchers, victim, warm, point):
    """After `warm` snapshots, the victim dies in the next. Each rank notes the steps that it has taken."""
    with suppress(PeerError):
        job = Stepper(root / "run", launchers[rank])
        first = job.get()
        if rank == 0:
            (root / "resumed").write_text(str(first))
        job.advance(*range(first + 1, first + warm + 1))
        with dying_at(point if rank == victim else None):
            job.advance(first + warm + 1)
        (root / f"returned-{rank}").write_text(str(first + warm + 1))


@pytest.mark.parametrize(
    ("victim", "warm", "nodes"),
    [
        pytest.param(1, 2, 1, id="a used slot"),
        pytest.param(0, 0, 1, id="the first after a restart", marks=pytest.mark.slow),
        pytest.param(0, 2, 2, id="with a copy on another node", marks=pytest.mark.slow),
    ],
)
def test_a_rank_that_dies_in_a_snapshot_loses_only_that_one(tmp_path, new_launcher, victim, warm, nodes):
    launchers = [new_launcher().pid for _ in range(nodes)] * (2 // nodes)
    allowed, outcomes = {0}, set()
    for point in itertools.count():
        ranks = try_ranks(2, crash, tmp_path, launchers, victim, warm, point)
        assert [each.error for each in ranks] == [None, None]  # `get` has checked every byte
        first = int((tmp_path / "resumed").read_text())
        assert first in allowed, point
        outcomes.add(max(allowed) - first)
        returned = {int(path.read_text()) for path in tmp_path.glob("returned-*")}
        allowed = {first + warm + 1} if first + warm + 1 in returned else {first + warm, first + warm + 1}
        if ranks[victim].status != -signal.SIGKILL:
            break
    assert point > 10
    assert outcomes == {0, 1}


def crash_in_a_save(rank, directory, launcher):
    with intercepted(directory, hang, ["replace"]):
        job = Stepper(directory, launcher)
        job.put(job.get() + 1, pin=True)
        job.advance(7, 8)
        die_together()


def write_as_the_keeper(_, keeper, source, cases):
    """Each write is in a process of its own, from the slots that the real keeper holds."""
    slots, _ = client.request(keeper, 60, "fetch", folder=open_storage(source).identity(), reader=[1, 0])
    contents = [read_contents(descriptor) for _, descriptor in slots]
    for point in itertools.count():
        folder = shutil.copytree(source, cases / str(point))
        if (child := os.fork()) == 0:
            try:
                with dying_at(point):
                    write_slots(str(folder), keeper, contents)
                os._exit(0)
            finally:
                os._exit(1)
        if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
            assert status == 0
            return point


def resume_and_save(directory):
    with Stepper(directory) as job:
        mark = job.get()
    steps = steps_in(directory)
    saved(directory, 9)
    return mark, steps


@pytest.mark.slow
def test_a_keeper_that_dies_in_its_write_leaves_an_older_step_or_the_new(left_behind, launcher, tmp_path):
    crashed(2, crash_in_a_save, left_behind, launcher.pid)
    (points,) = run_ranks(1, write_as_the_keeper, launcher.name, left_behind, tmp_path / "cases")
    results = []
    for folder in (tmp_path / "cases" / str(point) for point in range(points + 1)):
        results.append(resume_and_save(folder))
        assert_tidy([folder], [*results[-1][1], 9])
    assert points > 30
    # The snapshot that was there, then the save that is owed, then the newest snapshot with that save.
    assert [key for key, _ in itertools.groupby(results)] == [(5, [2]), (6, [2, 6]), (8, [2, 6])]


def resume_dying(rank, directory, point):
    with suppress(PeerError):
        job = Stepper(directory)
        with dying_at(point if rank == 0 else None):
            job.get()


@pytest.mark.slow
def test_a_rank_that_dies_while_it_finishes_a_save_leaves_it_owed(left_behind, launcher, tmp_path):
    crashed(2, crash_in_a_save, left_behind, launcher.pid)
    launcher.end()
    for point in itertools.count():
        folder = shutil.copytree(left_behind, tmp_path / str(point))
        (outcome,) = try_ranks(1, resume_dying, folder, point)
        assert resume_and_save(folder) == (8, [2, 6])
        assert_tidy([folder], [2, 6, 9])
        if outcome.status != -signal.SIGKILL:
            break
    assert point > 10
