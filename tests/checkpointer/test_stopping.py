"""Signals, requests and Ctrl-C are heard when they should be, and only then."""

import gc
import json
import os
import signal
import subprocess
import sys
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from distckpt import CheckpointError, CheckpointManager, Preempted
from distckpt.cli import run as command
from distckpt.save.copies import ShardCopy
from tests.support.faults import Job, resumed, saved, steps_in
from tests.support.ranks import run_ranks


def signalled_after_fast_calls(rank, root):
    with pytest.raises(Preempted) as stop, Job(root) as job:
        for step in range(1, 1000):
            if step > 300:
                dist.barrier()  # as training's own collectives do
            if step == 310 and rank == dist.get_world_size() - 1:
                signal.raise_signal(signal.SIGTERM)
            job.maybe_save(step)
    return stop.value.step


@pytest.mark.parametrize("world", [1, 3])
def test_a_signal_is_heard_by_the_next_step_after_a_stretch_of_fast_calls(tmp_path, world):
    assert set(run_ranks(world, signalled_after_fast_calls, tmp_path)) in ({310}, {311})


def test_the_clock_is_looked_at_when_fast_calls_turn_slow(tmp_path, monkeypatch):
    with Job(tmp_path, every=timedelta(minutes=1)) as job:
        assert not any(job.maybe_save(step) for step in range(1, 300))
        monkeypatch.setattr(time, "monotonic", lambda real=time.monotonic: real() + 61)
        assert job.maybe_save(300)


def signalled_after_the_last_vote(rank, root):
    with pytest.raises(Preempted) as stop, Job(root / "late", every=1) as job:
        job.maybe_save(1)
        signal.raise_signal(signal.SIGTERM)
    assert (stop.value.reason, stop.value.code, steps_in(root / "late")) == ("SIGTERM", 143, [1])

    with pytest.raises(ZeroDivisionError), Job(root / "raising") as job:
        job.maybe_save(1)
        signal.raise_signal(signal.SIGTERM)
        raise ZeroDivisionError
    with pytest.raises(Preempted), Job(root / "next") as job:
        job.maybe_save(1)

    heard = []
    signal.signal(signal.SIGTERM, lambda *_: heard.append("own handler"))
    with Job(root / "handled") as job:
        job.maybe_save(1)
        signal.raise_signal(signal.SIGTERM)
    return heard


def test_a_signal_after_the_last_vote_still_ends_the_job_unless_the_program_handles_it(tmp_path):
    assert run_ranks(1, signalled_after_the_last_vote, tmp_path) == [["own handler"]]


def asking_first(rank, root):
    answers = []
    with pytest.raises(Preempted), Job(root, every=3) as job:
        for step in range(1, 100):
            dist.barrier()
            if step == 4 and rank:
                signal.raise_signal(signal.SIGTERM)
            answers.append(job.should_save(step))
            assert job.should_save(step) == answers[-1] == bool(job.maybe_save(step))
    return answers


def test_should_save_tells_what_maybe_save_then_does(tmp_path):
    first, second = run_ranks(2, asking_first, tmp_path)
    assert first == second and first in ([False, False, True, True], [False, False, True, False, True])
    assert steps_in(tmp_path) == [3, len(first)]


JOB = """
import sys
print("starting up", flush=True)
sys.stdin.readline()
import distckpt
with distckpt.CheckpointManager(sys.argv[1], {}) as manager:
    for step in range(manager.resume() + 1, 300):
        manager.maybe_save(step)
print("finished")
"""


@pytest.mark.slow
@pytest.mark.parametrize("when", ["before the start", "during start-up"])
def test_a_request_is_for_a_job_that_has_been_started(tmp_path, when):
    saved(tmp_path, 1)
    if when == "before the start":
        assert command(["request", "stop", str(tmp_path)]) == 0
        time.sleep(0.05)  # the kernel counts a process's start in hundredths of a second
    job = subprocess.Popen([sys.executable, "-c", JOB, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    job.stdout.readline()
    if when == "during start-up":
        assert command(["request", "stop", str(tmp_path)]) == 0
    expected = (b"finished\n", [1, 299]) if when == "before the start" else (b"", [1, 2])
    assert (job.communicate(b"\n")[0], steps_in(tmp_path)) == expected and job.returncode == 0
    assert not (tmp_path / ".distckpt-requests").exists()


def test_requests_that_no_job_served_are_listed_can_be_cancelled_and_stop_no_later_job(tmp_path, capsys):
    saved(tmp_path, 1)

    def waiting():
        capsys.readouterr()
        assert command(["list", str(tmp_path), "--json"]) == 0
        return [each["request"] for each in json.loads(capsys.readouterr().out)["requests"]]

    assert command(["request", "stop", str(tmp_path)]) == 0 and waiting() == ["stop"]
    assert command(["request", "cancel", str(tmp_path)]) == 0 and waiting() == []
    assert command(["request", "stop", str(tmp_path)]) == 0
    (tmp_path / ".distckpt-requests/stop").touch()
    with Job(tmp_path) as job:
        assert not any(job.maybe_save(step) for step in range(job.resume() + 1, 300))
    assert waiting() == []


def interrupted_in_the_copy(rank, root):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    copy = ShardCopy.run
    for presses in (1, 2):

        def interrupting(*arguments, presses=presses):
            for _ in range(presses if rank else 1):
                signal.raise_signal(signal.SIGINT)
            copy(*arguments)

        with Job(root / str(presses)) as job:
            with pytest.raises(KeyboardInterrupt), mock.patch.object(ShardCopy, "run", interrupting):
                job.put(7)
            job.put(7, 77)
        assert resumed(root / str(presses)) == 77
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_save_after_ctrl_c_in_the_copy_is_written(tmp_path):
    run_ranks(2, interrupted_in_the_copy, tmp_path)


def one_bad_option(rank, root):
    errors = []
    for options in ({"keep": 0}, {"timeout": 5}, {"deadline": 3600}, {"every": "often"}):
        with pytest.raises((TypeError, ValueError)) as caught:
            CheckpointManager(root, {}, **(options if rank else {}))
        errors.append((isinstance(caught.value, CheckpointError), next(iter(options)) in str(caught.value)))
    return set(errors)


def test_a_bad_option_on_one_rank_is_raised_on_all(tmp_path):
    assert run_ranks(2, one_bad_option, tmp_path, timeout=60) == [{(True, True)}, {(False, True)}]


class Forking:
    def state_dict(self):
        if not (child := os.fork()):
            os._exit(gc.isenabled())
        return {"collects": os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])}

    def load_state_dict(self, state):
        pass


def fork_inside_a_save(rank, root):
    with CheckpointManager(root, {"loader": Forking(), "x": torch.ones(1)}) as manager:
        manager.save(1)
        return manager.peek("loader")


def test_a_child_that_is_forked_inside_a_save_collects_garbage(tmp_path):
    assert run_ranks(1, fork_inside_a_save, tmp_path) == [{"collects": 1}]
