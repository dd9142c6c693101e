"""maybe_save keeps the schedule, and stops every rank at one step."""

import logging
import os
import signal
import time
from contextlib import nullcontext
from datetime import datetime, timedelta

import pytest
import torch

from distckpt import CheckpointError, CheckpointManager, Preempted, list_checkpoints
from distckpt.checkpointer import ending
from distckpt.run import requests
from distckpt.storage import open_storage
from tests.support.ranks import run_ranks


def steps_in(folder):
    return [info.step for info in list_checkpoints(folder)]


def test_an_interval_in_steps(tmp_path):
    with CheckpointManager(tmp_path, {"x": torch.ones(1)}, every=3) as manager:
        saved = [step for step in range(1, 11) if manager.maybe_save(step, metrics={"loss": torch.tensor(step)})]
    assert (saved, steps_in(tmp_path)) == ([3, 6, 9], [3, 6, 9, 10])
    assert list_checkpoints(tmp_path)[-2].metrics == {"loss": 9.0}


def save_by_a_clock_that_differs(rank, folder):
    real = time.monotonic
    time.monotonic = lambda: real() * (1 + rank)
    saved, step = [], 0
    with CheckpointManager(folder, {"x": torch.ones(1)}, every=timedelta(seconds=0.1)) as manager:
        while len(saved) < 3:
            time.sleep(0.005 * (1 + rank))
            if manager.maybe_save(step := step + 1):
                saved.append(step)
    return saved


def test_ranks_decide_alike_though_their_clocks_differ(tmp_path):
    first, second = run_ranks(2, save_by_a_clock_that_differs, tmp_path)
    assert first == second
    assert len(steps_in(tmp_path)) == 3


def run_until_stopped(rank, folder, cause):
    calls = []
    previous = signal.signal(signal.SIGUSR1, own := lambda *_: calls.append("own handler"))
    state = {"progress": {"step": 0}}
    with pytest.raises(Preempted) as stop, CheckpointManager(folder, state, every="auto") as manager:
        for step in range(manager.resume() + 1, 100_000):
            state["progress"]["step"] = step
            if step == 5 and rank == 1:
                requests.post(open_storage(folder), cause) if cause == "stop" else os.kill(os.getpid(), cause)
            manager.maybe_save(step)
    assert signal.signal(signal.SIGUSR1, previous) is own
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert steps_in(folder) == [step]
    return step, stop.value.reason, stop.value.code, calls


def stop_in_every_way(rank, folder):
    return [run_until_stopped(rank, folder / str(cause), cause) for cause in (signal.SIGTERM, signal.SIGUSR1, "stop")]


def test_one_rank_being_told_stops_all_at_one_durable_step(tmp_path):
    results = run_ranks(3, stop_in_every_way, tmp_path)
    for outcomes in results:
        assert [outcome[:3] for outcome in outcomes] == [outcome[:3] for outcome in results[0]]
        assert [outcome[1:3] for outcome in outcomes] == [("SIGTERM", 143), ("SIGUSR1", 143), ("request", 0)]
    assert [outcomes[1][3] for outcomes in results] == [[], ["own handler"], []]
    assert requests.pending(open_storage(tmp_path / "stop")) == []


def test_a_request_to_save_is_served_once(tmp_path):
    with CheckpointManager(tmp_path, {"x": torch.ones(1)}) as manager:
        requests.post(open_storage(tmp_path), "save")
        saved = [step for step in range(1, 500) if manager.maybe_save(step)]
    assert (saved, steps_in(tmp_path)) == ([1], [1, 499])


def test_a_request_file_made_by_hand_is_served_each_time(tmp_path):
    saved = []
    with CheckpointManager(tmp_path, {"x": torch.ones(1)}) as manager:
        for step in range(1, 601):
            if step in (1, 301):
                open_storage(tmp_path).write(".distckpt-requests/save", [])
            saved += [step] * bool(manager.maybe_save(step))
    assert [step > 300 for step in saved] == [False, True]


def stop_with_a_broken_mirror(rank, folder, cause, ending_by):
    manager = CheckpointManager(folder / "run", {"x": torch.ones(1)}, mirror=folder / "file/mirror")
    if rank == 0 and cause == "request":
        requests.post(open_storage(folder / "run"), "stop")
    with pytest.raises(Preempted) as stop, manager if ending_by == "with" else nullcontext():
        for step in range(1, 100_000):
            manager.maybe_save(step)
            if cause == "SIGTERM" and step == 1:
                signal.raise_signal(signal.SIGTERM)
    if ending_by == "close":
        with pytest.raises(CheckpointError, match="mirror"):
            manager.wait()
        manager.close()
    elif ending_by == "exit":
        assert ending.shutdown(manager._checkpointer, retry_mirror=True) is None
    assert (stop.value.reason, steps_in(folder / "run")) == (cause, [step])


def stop_with_a_broken_mirror_in_every_way(rank, folder):
    errors = []
    logging.getLogger("distckpt").addFilter(lambda r: r.levelno == logging.ERROR and errors.append(r.getMessage()))
    for cause, ending_by in [("SIGTERM", "with"), ("request", "with"), ("SIGTERM", "close"), ("SIGTERM", "exit")]:
        (here := folder / f"{cause}-{ending_by}").mkdir(exist_ok=True)
        (here / "file").touch()
        stop_with_a_broken_mirror(rank, here, cause, ending_by)
    return errors


def test_a_mirror_that_is_down_is_logged_and_does_not_change_how_a_stopped_job_ends(tmp_path):
    errors, others = run_ranks(2, stop_with_a_broken_mirror_in_every_way, tmp_path)
    assert len(errors) == 4 and all("file/mirror is behind" in error for error in errors) and not others


@pytest.mark.parametrize("source", ["timedelta", "datetime", "slurm"])
def test_a_near_deadline_saves_and_stops(tmp_path, monkeypatch, source):
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + (5 if source == "slurm" else 10**6)))
    deadline = {"timedelta": timedelta(seconds=5), "datetime": datetime.now() + timedelta(seconds=5)}.get(source)
    with pytest.raises(Preempted) as stop, CheckpointManager(tmp_path, {}, deadline=deadline) as manager:
        manager.maybe_save(1)
    assert (stop.value.reason, steps_in(tmp_path)) == ("deadline", [1])


def test_handlers_wait_for_maybe_save_and_leave_ctrl_c_alone(tmp_path):
    before = signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)
    with CheckpointManager(tmp_path, {}) as manager:
        manager.save(1)
        assert signal.getsignal(signal.SIGTERM) == before[0]
        manager.maybe_save(2)
        assert signal.getsignal(signal.SIGTERM) != before[0]
        assert signal.getsignal(signal.SIGINT) == before[1]


def fail_a_save(rank, folder):
    with CheckpointManager(folder, {"x": torch.ones(1)}) as manager:
        manager.save(0, blocking=True)
        write = os.pwrite
        os.pwrite = write if rank else None
        manager.save(1)
        with pytest.raises(CheckpointError, match="save of step 1 failed"):
            for step in range(2, 10**7):
                manager.maybe_save(step)
        os.pwrite = write
        manager.save(step)
    return step


def test_a_failed_save_is_raised_by_the_same_call_on_every_rank(tmp_path):
    first, second = run_ranks(2, fail_a_save, tmp_path)
    assert [0, first] == [0, second] == steps_in(tmp_path)
