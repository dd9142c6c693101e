"""The record of a run's attempts: who writes it, how large it gets, and that nothing depends on it."""

import os
import shutil
import threading
from contextlib import suppress
from datetime import timedelta
from itertools import pairwise
from unittest import mock

import pytest

from distckpt import CheckpointError, list_checkpoints
from distckpt.monitor import attempts, monitor, recorder
from distckpt.monitor.attempts import Point
from distckpt.monitor.history import AttemptHistory
from distckpt.storage.local import LocalStorage
from tests.monitor.jobs import RECORDS, advance, attempts_in, train, wait_for_record
from tests.support.faults import Job, flip, resumed, saved, step_path, steps_in


def on_record_writes(action):
    write = LocalStorage.write

    def wrapped(storage, name, *args, **options):
        if name.startswith(RECORDS):
            action()
        write(storage, name, *args, **options)

    return mock.patch.object(LocalStorage, "write", wrapped)


def everything_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_it_follows_the_steps_from_another_thread(tmp_path):
    threads = set()
    with on_record_writes(lambda: threads.add(threading.current_thread())), Job(tmp_path, every=1000) as job:
        advance(job, job.resume(), 6)
        assert not job.should_save(7)
        wait_for_record(tmp_path, 7)
        job.maybe_save(7)
    assert threads and threading.current_thread() not in threads
    assert [(each.last.step, each.ending) for each in attempts_in(tmp_path)] == [(7, "closed")]


def test_a_program_that_only_reads_leaves_no_trace(tmp_path):
    run, mirror = tmp_path / "run", tmp_path / "mirror"
    saved(run, 1, mirror=mirror)
    before = everything_in(tmp_path)
    for directory, options in ((run, {"mirror": mirror}), (tmp_path / "new", {}), (step_path(run, 1), {})):
        with Job(directory, **options) as job:
            job.resume()
            job.peek("progress")
            job.load(run)
            job.wait()
    with Job(step_path(run, 1), every=1000) as job, pytest.raises(CheckpointError, match="is a step folder"):
        advance(job, job.resume(), 3)
    assert everything_in(tmp_path) == before


def test_a_job_that_is_refused_leaves_no_trace(tmp_path):
    saved(tmp_path / "theirs", 1)
    before = everything_in(tmp_path / "theirs")
    for directory, mirror in ((tmp_path / "theirs", None), (tmp_path / "mine", tmp_path / "theirs")):
        with pytest.raises(CheckpointError, match="already has"), Job(directory, every=10, mirror=mirror) as job:
            advance(job, 0, 10)
    assert everything_in(tmp_path / "theirs") == before


def test_a_deleted_run_folder_stays_deleted_until_a_save(tmp_path):
    run = tmp_path / "run"
    with Job(run, every=timedelta.max) as job:
        advance(job, job.resume(), 1)
        wait_for_record(run, 1)
        shutil.rmtree(run)
        advance(job, 1, 3)
    assert not run.exists()


def test_a_mirror_has_it_too(tmp_path):
    train(tmp_path / "old node", 12, mirror=tmp_path / "mirror")
    train(tmp_path / "new node", 15, mirror=tmp_path / "mirror")
    found = [(each.source, each.start.step, each.last.step) for each in attempts_in(tmp_path / "mirror")]
    assert found == [("start", 0, 12), ("mirror", 12, 15)]


@pytest.mark.parametrize("harm", ["deleted", "damaged", "a file", "a link"])
def test_no_harm_to_it_affects_a_resume_or_a_save(tmp_path, harm):
    run, elsewhere = tmp_path / "run", tmp_path / "elsewhere"
    saved(run, 1)
    elsewhere.mkdir()
    if harm == "damaged":
        flip(next((run / RECORDS).iterdir()), 100)
    else:
        shutil.rmtree(run / RECORDS)
    if harm == "a file":
        (run / RECORDS).touch()
    if harm == "a link":
        (run / RECORDS).symlink_to(elsewhere)
    assert resumed(run) == 1
    saved(run, 2)
    assert resumed(run) == 2 and not os.listdir(elsewhere)


def test_a_write_that_hangs_holds_up_no_save(tmp_path, monkeypatch):
    monkeypatch.setattr(monitor, "CLOSE_SECONDS", 0.1)
    release = threading.Event()
    with on_record_writes(release.wait):
        train(tmp_path, 20)
    assert steps_in(tmp_path) == [10, 20] and not attempts_in(tmp_path)
    release.set()


def test_a_long_attempt_keeps_an_even_sample():
    sample = recorder.Sample()
    for step in range(20_001):
        sample.add(Point(float(step), step))
    steps = [point.step for point in sample.points]
    assert (steps[0], steps[-1]) == (0, 20_000) and 50 <= len(steps) <= 100
    assert len({after - before for before, after in pairwise(steps[:-1])}) == 1


def test_old_attempts_give_way_to_their_sums(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_FILES", 4)
    monkeypatch.setattr(recorder, "FILES_AFTER_FOLDING", 2)
    for number in range(1, 12):
        with suppress(KeyError), Job(tmp_path, every=10) as job:
            advance(job, job.resume(), 10 * number + 3)
            raise KeyError
        assert len(os.listdir(tmp_path / RECORDS)) <= 4
        totals = AttemptHistory.of(attempts_in(tmp_path), [], 0).totals()
        assert (totals.restarts, totals.steps_redone, totals.costs.saves) == (number - 1, 3 * (number - 1), number)
    assert len(list_checkpoints(tmp_path)) == 11


def test_the_largest_record_is_small(tmp_path):
    with pytest.raises(ValueError), Job(tmp_path, every=1000) as job:
        advance(job, job.resume(), 1)
        raise ValueError("s3://key:secret@bucket/run " + "\U0001f4a5\udcff" * 100_000)
    (attempt,) = attempts_in(tmp_path)
    assert attempt.reason.startswith("ValueError: s3://") and "secret" not in attempt.reason
    points = (Point(2e9 + 0.123, 10**12),) * recorder.MAX_POINTS
    largest = attempts.Attempt(**{**vars(attempt), "progress": points, "saved": points})
    attempts.write_attempt(storage := LocalStorage(tmp_path), largest)
    assert storage.list(RECORDS).popitem()[1].size < 12_000 and attempts_in(tmp_path)[0].saved == points


def test_loading_other_weights_is_no_restart(tmp_path):
    saved(tmp_path / "base", 5000)
    for last in (12, 25):
        with Job(tmp_path / "run", every=10) as job:
            first = job.resume()
            job.load(tmp_path / "base")
            advance(job, first, last - 1)
            job.load(tmp_path / "base")
            advance(job, last - 1, last)
    found = [(each.source, each.start.step, each.last.step) for each in attempts_in(tmp_path / "run")]
    assert found == [("other", 0, 12), ("directory", 12, 25)]
