"""When snapshots are taken, what memory they take, and when they are not sealed."""

import json
import os
import resource
import threading
from unittest import mock

import psutil
import pytest
import torch

from distckpt import CheckpointError, CheckpointManager, list_checkpoints, open_checkpoint
from distckpt.policy.schedule import PRIOR_SECONDS_BETWEEN_FAILURES
from distckpt.run.lineage import Lineage
from distckpt.save import memory, shards
from distckpt.snapshots.schedule import Pace, SnapshotSchedule
from tests.comm.test_torch_groups import ErrorType, reporting_group
from tests.snapshots.jobs import SNAPSHOTS, Loop, Stepper, Training, crashed, die_together, slot_bytes
from tests.support.cuda import run_on_cuda, try_on_cuda
from tests.support.faults import assert_tidy, die, intercepted, resumed, warnings_logged
from tests.support.overlap import slow_background_copy
from tests.support.ranks import run_ranks

SIZE = 1 << 20  # elements of four bytes


@pytest.mark.parametrize("value", [0, -1, 1.5, True, "always"])
def test_a_bad_interval_is_refused(tmp_path, value):
    with pytest.raises((TypeError, ValueError), match="snapshot_every"):
        CheckpointManager(tmp_path, {}, snapshot_every=value)


def test_an_interval_in_steps_that_saves_count_towards(tmp_path):
    taken = []
    with Stepper(tmp_path, snapshot_every=3, every=7) as job:
        for step in range(1, 11):
            job.advance(step)
            job.wait()
            taken.append(job.stats().get("snapshot_step"))
        assert job.stats()["snapshots"] == 3
    assert taken == [None, None, 3, 3, 3, 6, 7, 7, 9, 9]


def test_auto_settles_on_the_interval_that_loses_least():
    plan, restarts, cost = SnapshotSchedule("auto"), 3, 0.04
    gaps = []
    for step in range(1, 400):
        if plan.count_call(step):
            gaps.append(step - plan.step)
            plan.adapt([Pace(0.5, cost / 2, 0), Pace(0.4, cost, 0)], Lineage("run", restarts=restarts))
            plan.restart(step)
    best = min(range(1, 200), key=lambda n: cost / (n / 2) + n / 4 * (restarts + 1) / PRIOR_SECONDS_BETWEEN_FAILURES)
    assert gaps[:4] == [1, 2, 4, 8]
    assert gaps[-1] == best


def with_auto(rank, directory):
    with Stepper(directory, snapshot_every="auto") as job:
        job.advance(*range(1, 40))
        return job.stats()["snapshots"], job.stats()["snapshot_step"]


def test_the_ranks_agree_on_auto(tmp_path):
    first, second = run_ranks(2, with_auto, tmp_path)
    assert first == second
    assert 2 <= first[0] < 10


def slots_while_saving(rank, directory, available):
    """The bytes of each slot, and the last snapshot, after three more steps with the save held up."""
    release = threading.Event()
    with intercepted(directory, lambda *_: release.wait(), ["replace"]), Stepper(directory, size=SIZE) as job:
        job.advance(1)
        before = slot_bytes(os.getpid())
        with mock.patch.object(memory, "available_memory", lambda: available[rank]):
            job.put(2)
            job.advance(3, 4, 5)
        during = slot_bytes(os.getpid()), job.stats()["snapshot_step"]
        release.set()
        job.wait()
        job.advance(6)
        assert job.stats()["snapshot_step"] == 6
    return before, *during


def test_two_slots_and_a_third_while_a_save_holds_one(tmp_path):
    for before, during, step in run_ranks(2, slots_while_saving, tmp_path, [1 << 40] * 2):
        assert (len(before), len(during), step) == (2, 3, 5)
        assert max(during) < 4 * SIZE / 2 + (100 << 10)
    assert resumed(tmp_path, 2, size=SIZE) == 2


def test_without_memory_for_a_third_they_wait_for_the_save(tmp_path):
    results = run_ranks(2, slots_while_saving, tmp_path, [1 << 40, 4 * SIZE])
    assert [(len(during), step) for _, during, step in results] == [(3, 3), (2, 3)]
    assert resumed(tmp_path, 2, size=SIZE) == 2


def short_of_memory(rank, directory, cause):
    if rank == 1 and cause == "cgroup":
        memory.available_memory = lambda: 7 * SIZE  # the slots need 8, and a save 4
    with warnings_logged() as warnings, Stepper(directory, size=SIZE, every=3) as job:
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        if rank == 1 and cause == "kernel":
            resource.setrlimit(resource.RLIMIT_FSIZE, (SIZE, limits[1]))
        job.advance(1)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        job.advance(2, 3, 4)
        assert not (directory / SNAPSHOTS).exists()
        return warnings, slot_bytes(os.getpid())


@pytest.mark.parametrize("cause", ["cgroup", "kernel"])
def test_too_little_memory_is_one_warning_and_checkpoints_go_on(tmp_path, cause):
    ([warning], slots), second = run_ranks(2, short_of_memory, tmp_path, cause)
    assert "No snapshots are taken" in warning
    assert (slots, second) == ([], ([], []))
    assert resumed(tmp_path, size=SIZE) == 4
    assert_tidy([tmp_path], [3, 4])


def restart_with(rank, directory, launcher, available):
    memory.available_memory = lambda: available
    job = Stepper(directory, launcher, size=SIZE)
    job.advance(job.get() + 1)
    die_together()


def resume(rank, directory, launcher, options=None):
    return Stepper(directory, launcher, **options or {}).get()


def test_the_slots_that_have_survived_count_and_are_used_again(tmp_path, launcher):
    crashed(2, restart_with, tmp_path, launcher.pid, 1 << 40)
    crashed(2, restart_with, tmp_path, launcher.pid, 1000)
    assert len(slot_bytes(launcher.keeper().pid)) == 4
    crashed(1, restart_with, tmp_path, launcher.pid, 1 << 40)
    assert run_ranks(3, resume, tmp_path, launcher.pid, {"size": SIZE}) == [3] * 3


def error_during_a_seal(rank, directory, launcher):
    _, backend = reporting_group()
    job, unite = Stepper(directory, launcher), shards.unite_trees
    job.advance(1)

    def fail_now(*arguments):
        backend.error = "TIMEOUT" if rank == 1 else "SUCCESS"
        return unite(*arguments)

    with mock.patch.object(shards, "unite_trees", fail_now):
        job.advance(2)
    with pytest.raises(CheckpointError, match="reported an error"):
        job.advance(3)
    die_together()


@pytest.mark.skipif(ErrorType is None, reason="this torch's back ends report no errors")
def test_nothing_is_sealed_after_a_back_end_has_reported_an_error(tmp_path, launcher):
    crashed(2, error_during_a_seal, tmp_path, launcher.pid)
    assert run_ranks(2, resume, tmp_path, launcher.pid) == [1, 1]


def change_behind_the_copy(rank, directory):
    training, changed = Training(Loop("plain")), threading.Event()
    with (
        warnings_logged() as warnings,
        slow_background_copy(changed.wait),
        CheckpointManager(directory, training.state, snapshot_every=1, overlap=True) as manager,
    ):
        training.step(1)
        manager.maybe_save(1)
        with torch.no_grad():
            next(training.model.parameters()).add_(1)
        changed.set()
        training.step(2)
        manager.maybe_save(2)
    return warnings


def test_a_broken_promise_of_overlap_is_logged(tmp_path):
    ([warning],) = run_ranks(1, change_behind_the_copy, tmp_path)
    assert "changed outside optimizer.step()" in warning


def train_on_cuda(rank, directory, crash_at):
    torch.manual_seed(0)
    model = torch.nn.Linear(300, 300).cuda()
    state = {"model": model, "optimizer": (optimizer := torch.optim.AdamW(model.parameters()))}
    with CheckpointManager(directory, state, snapshot_every=1, overlap=True) as manager:
        first = manager.resume()
        for step in range(first + 1, 6):
            model(torch.randn(2, 300, device="cuda")).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == crash_at:
                die()
            manager.maybe_save(step)
    return first, model.weight.tolist()


@pytest.mark.slow
def test_the_cuda_path(tmp_path):
    ((_, expected),) = run_on_cuda(1, train_on_cuda, tmp_path / "undisturbed", None)
    try_on_cuda(1, train_on_cuda, tmp_path / "run", 4)
    assert run_on_cuda(1, train_on_cuda, tmp_path / "run", None) == [(3, expected)]


def outgrow_the_slots(rank, directory, available):
    """The state doubles while the save of step 2 has yet to write a byte. Returns the last snapshot's step."""
    release = threading.Event()
    with intercepted(directory, lambda *_: release.wait(), ["pwrite"]), Stepper(directory, size=SIZE, keep=1) as job:
        release.set()
        job.put(1, blocking=True)
        release.clear()
        job.put(2)
        job.state["thawed"] = torch.ones(SIZE)
        with mock.patch.object(memory, "available_memory", lambda: available):
            job.advance(3, 4)
            release.set()
            job.wait()
            open_checkpoint(directory, 2).verify()
            job.advance(5)
        return job.stats()["snapshot_step"]


@pytest.mark.parametrize(("available", "last"), [(SIZE, 2), (1 << 40, 5)])
def test_a_state_that_outgrows_its_slots_leaves_the_save_in_flight_whole(tmp_path, available, last):
    assert run_ranks(2, outgrow_the_slots, tmp_path, available) == [last, last]


def grow_under_ulimit(rank, directory):
    with warnings_logged() as warnings, Stepper(directory, size=16 * SIZE) as job:
        job.advance(1, 2)
        job.state["thawed"] = torch.ones(32 * SIZE)
        limits = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 32 * SIZE, limits[1]))
        job.maybe_save(3)
        resource.setrlimit(resource.RLIMIT_AS, limits)
        return warnings, slot_bytes(os.getpid())


def test_too_little_address_space_turns_snapshots_off(tmp_path):
    (([warning], slots),) = run_ranks(1, grow_under_ulimit, tmp_path)
    assert "No snapshots are taken" in warning
    assert sum(slots) == 0


@pytest.mark.parametrize(("steps", "warned"), [([10, 20], 1), ([1, 2, 3], 0)])
def test_a_loop_that_only_saves_is_told_that_it_takes_none_between(tmp_path, steps, warned):
    with warnings_logged() as warnings, Stepper(tmp_path) as job:
        for step in steps:
            job.put(step)
    assert ["maybe_save" in each for each in warnings] == [True] * warned


def record_at_every_step(rank, directory, launcher):
    job = Stepper(directory, launcher)
    job.put(1, blocking=True)
    job.record(1, {"score": 1.0})
    for step in range(2, 50):
        job.record(step, {"loss": step})
        job.advance(step)
    assert job._checkpointer.metrics.messages() == []  # none travels twice
    die_together()


def test_a_snapshot_carries_only_the_records_that_a_checkpoint_can_take(tmp_path, launcher):
    crashed(2, record_at_every_step, tmp_path, launcher.pid)
    launcher.end()
    (note,) = (tmp_path / SNAPSHOTS).glob("*/snapshot.json")
    assert dict(json.loads(note.read_text())["recorded"]) == {1: {"score": 1.0}, 49: {"loss": 49.0}}
    with Stepper(tmp_path) as job:
        job.put(job.get())
    assert [info.metrics for info in list_checkpoints(tmp_path)] == [{"score": 1.0}, {"loss": 49.0}]
