"""What a running job tells: events, log lines and stats."""

import dataclasses
import json
import logging
import os
import re
import signal
import threading
import time

import pytest

from distckpt import CheckpointError, PeerError, Preempted
from distckpt.monitor import events as events_module
from tests.support.faults import Job, die, flip, intercepted, refuse, saved, shards_of, step_path, steps_in
from tests.support.ranks import run_ranks, try_ranks


def story(events):
    return [(event.kind, event.step) for event in events]


def test_events_come_in_order_on_a_thread_of_their_own(tmp_path):
    events, threads, began = [], set(), time.time()

    def on_event(event):
        events.append(event)
        threads.add(threading.current_thread().name)

    with Job(tmp_path, keep=1, on_event=on_event) as job:
        job.resume()
        job.put(1, blocking=True)
        job.put(1, blocking=True)  # what it replaces is not pruned
        info = job.put(2).result()
    with Job(tmp_path, on_event=on_event) as job:
        job.resume()
    assert story(events) == [("started", 0), ("saved", 1), ("saved", 1), ("saved", 2), ("pruned", 1), ("resumed", 2)]
    assert threads == {"distckpt-events"}
    times = [began, *(event.time for event in events), time.time()]
    assert times == sorted(times)
    last_save, resume = events[3].details, events[5].details
    assert (last_save["path"], last_save["nbytes"]) == (info.path, info.nbytes)
    assert last_save["stall_seconds"] > 0 and last_save["durable_seconds"] > 0
    assert (resume["source"], resume["tier"], resume["restarts"]) == (info.path, "directory", 1)
    json.dumps([dataclasses.asdict(event) for event in events])
    with pytest.raises(dataclasses.FrozenInstanceError):
        events[0].step = 1


def test_damage_and_its_repair_are_told(tmp_path):
    run, mirror, events = tmp_path / "run", tmp_path / "mirror", []
    with Job(run, mirror=mirror, on_event=events.append) as job:
        for step in (1, 2, 3):
            job.put(step)
            job.wait()
        assert job.stats()["mirrored_step"] == 3
    assert story(events) == [(kind, step) for step in (1, 2, 3) for kind in ("saved", "mirrored")]

    for folder in (run, mirror):
        flip(step_path(folder, 3) / "manifest.json", 200)
    flip(shards_of(run, 2)[0])
    events.clear()
    with Job(run, mirror=mirror, on_event=events.append) as job:
        assert job.get() == 2
    assert story(events) == [("fell_back", 2), ("resumed", 2), ("repaired", 2)]
    assert "step-00000003" in events[0].details["reasons"][0]

    events.clear()
    with Job(tmp_path / "new node", mirror=mirror, on_event=events.append) as job:
        job.resume(1)
        job.load(run, step=1)
    assert [event.details["tier"] for event in events] == ["mirror", "other"]


def test_a_failed_save_is_told(tmp_path):
    events = []
    with Job(tmp_path, on_event=events.append) as job:
        with intercepted(tmp_path, refuse()), pytest.raises(CheckpointError):
            job.put(1, blocking=True)
        assert job.stats()["failed_saves"] == 1 and "durable_step" not in job.stats()
    assert story(events) == [("save_failed", 1)]
    assert "No space" in events[0].details["reason"]


def _stop_and_lose_a_peer(rank, folder):
    events = []
    with pytest.raises(Preempted), Job(folder, on_event=events.append) as job:
        job.maybe_save(1)
        if rank == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        job.maybe_save(2)
    with pytest.raises(PeerError), Job(folder, on_event=events.append) as job:
        job.resume()
        if rank == 1:
            job.wait()
            die()
        job.wait()
        job.put(3)
    return events


def test_a_stop_and_a_lost_peer_are_told(tmp_path):
    events = try_ranks(2, _stop_and_lose_a_peer, tmp_path)[0].value
    assert story(events) == [("saved", 2), ("preempted", 2), ("resumed", 2), ("peer_lost", 2)]
    assert events[1].details == {"reason": "SIGTERM"}
    assert "rank 1" in events[3].details["reason"]


@pytest.mark.parametrize("error", [RuntimeError, SystemExit])
def test_a_callback_that_raises_is_reported_once_and_still_called(tmp_path, caplog, error):
    steps = []

    def on_event(event):
        steps.append(event.step)
        raise error("the tracker is down")

    with Job(tmp_path, on_event=on_event) as job:
        for step in (1, 2, 3):
            job.put(step)
    assert steps == steps_in(tmp_path) == [1, 2, 3]
    assert caplog.text.count("on_event raised") == 1 and "the tracker is down" in caplog.text


def test_a_callback_that_hangs_holds_up_nothing(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(events_module, "DRAIN_SECONDS", 0.1)
    release, done = threading.Event(), threading.Semaphore(0)
    with Job(tmp_path, on_event=lambda _: release.wait() and done.release()) as job:
        for step in (1, 2):
            job.put(step, blocking=True)
            assert job.stats()["durable_step"] == step
    assert steps_in(tmp_path) == [1, 2] and "on_event is still busy" in caplog.text
    release.set()
    assert done.acquire(timeout=10) and done.acquire(timeout=10)


def test_on_event_must_be_a_function(tmp_path):
    with pytest.raises(TypeError, match="on_event must be a function"):
        Job(tmp_path, on_event=[])


def test_stats_are_absent_until_known(tmp_path):
    with Job(tmp_path) as job:
        assert job.stats() == {}
        job.resume()
        assert job.stats() == {"restarts": 0}
        pending = job.put(7)
        info, stats = pending.result(), job.stats()
    assert (stats["durable_step"], stats["nbytes"], stats["saves"]) == (7, info.nbytes, 1)
    assert (stats["stall_seconds"], stats["durable_seconds"]) == (
        pending.stats.stall_seconds,
        pending.stats.total_seconds,
    )
    assert {type(value) for value in job.stats().values()} == {float}
    with Job(tmp_path) as job:
        job.resume()
        stats = job.stats()
    assert stats.pop("resume_seconds") > 0 and stats == {"restarts": 1, "resumed_step": 7, "durable_step": 7}


def _lines(rank, folder):
    """What each way to set up logging leaves on stderr, for a start, a save and a resume."""
    logger, printed = logging.getLogger("distckpt"), {}
    set_ups = {
        "none": lambda: None,
        "silenced": lambda: logger.setLevel(logging.WARNING),
        "warnings": lambda: (logger.setLevel(logging.NOTSET), logging.basicConfig()),
        "info": lambda: logging.basicConfig(level=logging.INFO, format="mine: %(message)s", force=True),
    }
    for name, set_up in set_ups.items():
        with open(folder / f"{name}-{rank}", "w") as file:
            os.dup2(file.fileno(), 2)
        set_up()
        saved(folder / name, 5)
        saved(folder / name)
        printed[name] = [line for line in (folder / f"{name}-{rank}").read_text().splitlines() if "talks" not in line]
    return printed


def test_rank_0_prints_unless_the_program_has_set_up_logging(tmp_path):
    first, second = run_ranks(2, _lines, tmp_path)
    assert not any(second.values()) and not first["silenced"] and not first["warnings"]
    for name, prefix in (("none", "distckpt"), ("info", "mine")):
        expected = [
            rf"Starting from step 0 in {tmp_path / name} \([\d.]+ s\)",
            r"Saved step 5: [\d.]+ kB, stall [\d.]+ s, durable after [\d.]+ s",
            rf"Resumed step 5 from {step_path(tmp_path / name, 5)} in [\d.]+ s",
        ]
        for line, pattern in zip(first[name], expected, strict=True):
            assert re.fullmatch(f"{prefix}: {pattern}", line)
