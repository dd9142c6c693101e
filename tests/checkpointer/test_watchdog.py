"""`step_timeout`, `paused()`, and SIGTERM after a peer is lost, on real ranks."""

import ctypes
import os
import re
import signal
import sys
import time
from contextlib import suppress
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import distckpt
from distckpt.checkpointer import hangs
from distckpt.checkpointer.hangs import Heartbeat, LastHeard
from distckpt.storage.local import LocalStorage
from tests.support.cuda import try_on_cuda
from tests.support.ranks import run_ranks, try_ranks

LIMIT = 1.0
LONGER = 1.6 * LIMIT


def start(rank, folder, step_timeout=timedelta(seconds=LIMIT), **state):
    """A manager whose clock runs, with this rank's stderr in a file."""
    sys.stderr = (folder / f"stderr-{rank}").open("w")
    state = {"model": torch.nn.Linear(2, 2), **state}
    manager = distckpt.CheckpointManager(folder / "run", state, every=1000, step_timeout=step_timeout)
    manager.maybe_save(1)
    dist.barrier()
    return manager


def stderr(folder, rank):
    return (folder / f"stderr-{rank}").read_text()


def saved_steps(folder):
    return [checkpoint.step for checkpoint in distckpt.list_checkpoints(folder / "run")]


def stuck_in_a_collective(peer):
    dist.recv(torch.zeros(1), peer)


def before_writing(name_part, action):
    write = LocalStorage.write

    def wrapped(self, name, *arguments, **keywords):
        if name_part in name:
            action()
        return write(self, name, *arguments, **keywords)

    LocalStorage.write = wrapped


def freeze(rank, folder, victim, others_save):
    manager = start(rank, folder)
    if rank == victim:
        time.sleep(0.2)  # for the last heartbeat to say that it trains
        os.kill(os.getpid(), signal.SIGSTOP)
    if others_save:
        manager.save(2)
    stuck_in_a_collective(victim)


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "others_save"), [(0, False), (2, True)])
def test_a_frozen_rank_is_named_and_the_others_show_where_they_were(tmp_path, victim, others_save):
    outcomes = try_ranks(3, freeze, tmp_path, victim, others_save, abandon=[victim])
    for rank in {0, 1, 2} - {victim}:
        assert f"rank {victim} did not answer" in stderr(tmp_path, rank)
        assert ("manager.save(2)" if others_save else "in stuck_in_a_collective") in stderr(tmp_path, rank)
        assert (outcomes[rank].status, outcomes[rank].error) == (1, None)


def hang_with_a_slow_save(rank, folder):
    manager = start(rank, folder)
    before_writing(".safetensors", lambda: time.sleep(LONGER))
    manager.save(2)
    if rank == dist.get_world_size() - 1:
        time.sleep(600)
    dist.barrier()


@pytest.mark.slow
@pytest.mark.parametrize("world", [1, 2])
def test_a_rank_that_hangs_is_named_once_the_save_in_flight_has_committed(tmp_path, world):
    assert [outcome.status for outcome in try_ranks(world, hang_with_a_slow_save, tmp_path)] == [1] * world
    assert all(f"rank {world - 1} did not reach maybe_save for 1 s" in stderr(tmp_path, rank) for rank in range(world))
    assert "time.sleep(600)" in stderr(tmp_path, world - 1)
    assert saved_steps(tmp_path) == [2]


def take_steps(rank, folder, seconds):
    """The last rank takes that long for each step."""
    sys.stderr = (folder / f"stderr-{rank}").open("w")
    limits = {"step_timeout": timedelta(seconds=LIMIT), "timeout": timedelta(seconds=2 * LIMIT)}
    with distckpt.CheckpointManager(folder / "run", {"model": torch.nn.Linear(2, 2)}, **limits) as manager:
        for step, length in enumerate(seconds, manager.resume() + 1):
            time.sleep(length * (rank == dist.get_world_size() - 1))
            dist.barrier()
            manager.maybe_save(step)


@pytest.mark.slow
def test_the_first_step_is_limited_only_after_a_hang_and_gets_twice_as_long_each_time(tmp_path):
    def attempt(*seconds):
        statuses = [outcome.status for outcome in try_ranks(2, take_steps, tmp_path, seconds)]
        return statuses, re.findall(r"did not reach maybe_save for (\d+) s", stderr(tmp_path, 0))

    assert attempt(0, 600) == ([1, 1], ["1"])
    assert attempt(600) == ([1, 1], ["2"])
    assert attempt(2.6, 0.3) == ([0, 0], [])  # a long compilation
    assert not list(tmp_path.glob("run/*/hung-*"))


def launch_a_kernel_that_hangs(rank, folder, overlap, limit):
    sys.stderr = (folder / f"stderr-{rank}").open("w")
    model = torch.nn.Linear(2, 2, device="cuda")
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    manager = distckpt.CheckpointManager(
        folder / "run", state, every=1, overlap=overlap, **{limit: timedelta(seconds=2)}
    )
    manager.maybe_save(1)
    manager.wait()
    torch.cuda._sleep(10**12)
    manager.maybe_save(2)
    state["optimizer"].step()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world", "overlap", "limit", "reason"),
    [
        (1, False, "step_timeout", "step_timeout has run out"),
        (1, True, "step_timeout", "step_timeout has run out"),
        (2, False, "timeout", "kernels that training has launched have not ended for 2 s"),
    ],
)
def test_a_kernel_that_hangs_is_noticed_although_the_cpu_has_reached_the_save(tmp_path, world, overlap, limit, reason):
    outcomes = try_on_cuda(world, launch_a_kernel_that_hangs, tmp_path, overlap, limit)
    assert [outcome.status for outcome in outcomes] == [1] * world
    assert all(reason in stderr(tmp_path, rank) for rank in range(world))
    assert saved_steps(tmp_path) == [1]


def die_during_the_commit(rank, folder):
    manager = start(rank, folder, timedelta(hours=1))
    pids = [None, None]
    dist.all_gather_object(pids, os.getpid())

    def kill_the_peer():
        os.kill(pids[1], signal.SIGKILL)
        time.sleep(0.5)

    before_writing("manifest", kill_the_peer)
    manager.save(2)
    time.sleep(600)


def test_a_death_ends_the_others_at_once_but_for_a_manifest_that_is_being_written(tmp_path):
    assert [outcome.status for outcome in try_ranks(2, die_during_the_commit, tmp_path)] == [1, -signal.SIGKILL]
    assert "rank 1 died" in stderr(tmp_path, 0)
    assert saved_steps(tmp_path) == [2]


class SlowToSave:
    seconds = 0

    def state_dict(self):
        time.sleep(self.seconds)
        return {}

    def load_state_dict(self, state):
        pass


def be_slow(rank, folder):
    slow = SlowToSave()
    with start(rank, folder, slow=slow) as manager:
        for evaluator in (0, 1):  # both within one step
            if rank == evaluator:
                with manager.paused():
                    ctypes.PyDLL(None).usleep(int(LONGER * 1e6))  # holds the GIL
            dist.barrier()
        manager.maybe_save(2)
        slow.seconds = LONGER if rank == 1 else 0
        manager.save(3)
        dist.barrier()
        manager.maybe_save(4)
    with distckpt.CheckpointManager(folder / "run", {}, step_timeout=timedelta(seconds=LIMIT)):
        time.sleep(LONGER)  # after one manager's close, and before another's first maybe_save
    return stderr(folder, rank)


@pytest.mark.slow
def test_time_in_paused_or_in_the_manager_on_any_rank_does_not_count(tmp_path):
    first, *others = run_ranks(3, be_slow, tmp_path)
    assert [line.split(":")[1] for line in first.splitlines()] == [" Saved step 3", " Saved step 4"]
    assert others == ["", ""]


def terminate_survivors(rank, folder):
    manager = start(rank, folder, None)
    pids = [None] * 4
    dist.all_gather_object(pids, os.getpid())
    if rank == 3:
        time.sleep(0.2)
        for pid in pids[:3]:
            os.kill(pid, signal.SIGTERM)
        time.sleep(1.5)
        (folder / "before-the-death").write_text("".join(stderr(folder, rank) for rank in range(3)))
        os.kill(os.getpid(), signal.SIGKILL)
    if rank == 2:
        try:
            stuck_in_a_collective(3)
        except RuntimeError:
            time.sleep(2)  # a last save of the script's own
            return "left alone"
    with suppress(RuntimeError):  # if the other has ended first
        stuck_in_a_collective(1 - rank)
    time.sleep(600)
    manager.close()


@pytest.mark.slow
def test_sigterm_ends_a_stuck_rank_only_once_a_peer_is_dead(tmp_path):
    outcomes = try_ranks(4, terminate_survivors, tmp_path)
    assert [outcome.status for outcome in outcomes] == [143, 143, 0, -signal.SIGKILL]
    assert (tmp_path / "before-the-death").read_text() == ""
    assert all("SIGTERM, and no save is possible: rank 3 died" in stderr(tmp_path, rank) for rank in (0, 1))
    assert outcomes[2].value == "left alone"


def wakeup_descriptors(rank, folder):
    def current():
        descriptor = signal.set_wakeup_fd(-1)
        signal.set_wakeup_fd(descriptor)
        return descriptor

    with start(rank, folder, None):
        assert current() != -1
        if (child := os.fork()) == 0:
            os._exit(current() != -1)
        assert os.waitpid(child, 0)[1] == 0
    assert current() == -1
    _, own = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(own)
    (second := folder / "second").mkdir(exist_ok=True)
    with start(rank, second, None):
        assert current() == own
    assert current() == own

    for bad, kind in ((60, TypeError), (timedelta(0), ValueError), (timedelta(minutes=1 + rank), ValueError)):
        with pytest.raises(kind, match="step_timeout"):
            start(rank, folder, bad)


def test_the_wakeup_descriptor_is_left_as_it_was_and_bad_timeouts_are_refused(tmp_path):
    run_ranks(2, wakeup_descriptors, tmp_path)


@pytest.mark.parametrize(
    ("ranks", "reason"),
    [
        ([(hangs.WAITING, 9), (hangs.SCRIPT, 9)], "rank 1 did not reach maybe_save for 5 s, and kept rank 0 waiting"),
        ([(hangs.COMMUNICATING, 9)] * 2, "ranks 0, 1 did not reach maybe_save for 5 s"),
        ([(hangs.SCRIPT, 9), (hangs.CLOSED, 0)], "rank 0 did not reach maybe_save for 5 s"),
        ([(hangs.SCRIPT, 9), (hangs.WAITING, 4)], None),
        ([(hangs.WAITING, 9)] * 2, None),
    ],
)
def test_who_is_at_fault_for_a_stall(ranks, reason):
    hang = hangs.find_stall({rank: Heartbeat(*fields) for rank, fields in enumerate(ranks)}, 5)
    assert (hang and hang.reason) == reason


def test_a_rank_that_is_paused_or_has_closed_may_be_silent():
    activities = [hangs.PAUSED, hangs.CLOSED, hangs.WORKING, hangs.SCRIPT]
    peers = {rank: LastHeard(Heartbeat(activity, 0), 9) for rank, activity in enumerate(activities)}
    assert hangs.find_frozen(peers, 5).frozen == [2, 3]
    assert hangs.find_frozen(peers, 10) is None
