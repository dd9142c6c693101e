"""In a bucket, one job at a time commits, and a dead job's lock gives way."""

import itertools
import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from distckpt import CheckpointError, CheckpointManager, list_checkpoints, open_checkpoint
from distckpt.storage import commit_lock, open_storage
from tests.storage.jobs import Job
from tests.support.ranks import try_ranks

STORES = ["s3", *(pytest.param(name, marks=pytest.mark.slow) for name in ("azure", "gcs"))]


@pytest.fixture(params=STORES)
def url(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.mark.parametrize("abandoned", [False, True])
def test_no_update_under_the_lock_is_lost(url, monkeypatch, abandoned):
    monkeypatch.setattr(commit_lock, "_POLL_SECONDS", 0.01)
    storage = open_storage(url)
    storage.write("count", [b"0"])
    if abandoned:  # by an earlier save of this process, which could not release it
        storage.write(commit_lock.NAME, [commit_lock._new_token()])

    def add_one(_):
        with storage.commit_lock():
            storage.write("count", [b"%d" % (int(storage.read("count", 9)) + 1)])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_one, range(8)))
    assert storage.read("count", 9) == b"8"
    assert list(storage.list()) == ["count"]


@pytest.mark.slow
@pytest.mark.parametrize("store", ["s3", "azure", "gcs"])
@pytest.mark.parametrize("steps", [(1, 1), (1, 2)])
def test_of_two_jobs_that_start_together_one_commits(request, store, steps):
    url, link = request.getfixturevalue(f"{store}_url"), request.getfixturevalue(f"{store}_link")
    resumed, at_manifest = threading.Barrier(2), threading.Barrier(2)

    def hold_the_manifest_for_the_other_job(data):
        if re.match(rb"(PUT|POST) \S*manifest\.json", data):
            with suppress(threading.BrokenBarrierError):
                at_manifest.wait(1)

    def train(step):
        job = Job()
        try:
            with CheckpointManager(url, job.state) as manager:
                manager.resume()
                resumed.wait(60)
                manager.save(job.advance(step), blocking=True)
        except CheckpointError as error:
            assert "another job" in str(error)
            return None
        return step

    link.on_upload = hold_the_manifest_for_the_other_job
    with ThreadPoolExecutor(2) as pool:
        (winner,) = filter(None, pool.map(train, steps))
    assert [info.step for info in list_checkpoints(url)] == [winner]
    open_checkpoint(url).verify()


def test_a_file_that_is_replaced_just_before_its_removal_stays(url, monkeypatch):
    storage, other = open_storage(url), open_storage(url)
    storage.write("file", [b"old"])
    stale = storage.list()
    other.write("file", [b"new"])
    monkeypatch.setattr(storage, "list", lambda folder: stale)
    storage.remove_if_unchanged("file", stale["file"].stamp)
    assert other.read("file", 3) == b"new"
    other.remove_if_unchanged("file", other.list()["file"].stamp)
    assert other.list() == {}


def test_the_lock_of_another_host_is_waited_for_and_then_taken(s3_url, monkeypatch):
    storage, waits = open_storage(s3_url), itertools.count(1)
    storage.write(commit_lock.NAME, [b"token elsewhere 1"])

    def progress():
        if next(waits) == 2:
            monkeypatch.setattr(commit_lock, "ABANDONED_SECONDS", 0)

    with storage.commit_lock(progress):
        assert next(waits) == 3
    assert storage.list() == {}


def die_holding(rank, url):
    with open_storage(url).commit_lock():
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
def test_a_restart_on_the_same_host_does_not_wait(s3_url):
    for _ in range(2):  # The second dies as the first one's successor.
        assert try_ranks(1, die_holding, s3_url)[0].status == -signal.SIGKILL
    storage = open_storage(s3_url)
    assert len(storage.list()) == 2
    with storage.commit_lock(lambda: pytest.fail("it waited")):
        pass
    assert storage.list() == {}
