"""Attempts that end in a chosen way, at a step that their record has caught up with."""

import time

from distckpt.monitor import recorder
from distckpt.monitor.attempts import read_attempts
from distckpt.storage import open_storage
from tests.support.faults import Job

RECORDS = ".distckpt-attempts"


def attempts_in(directory):
    return read_attempts([open_storage(directory)])


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def wait_for_record(directory, step):
    wait_until(lambda: any(each.last.step == step and not each.ending for each in attempts_in(directory)[-1:]))


def train(directory, last, **options):
    """Resume, and go on to step `last` with a save at every tenth."""
    with Job(directory, every=10, **options) as job:
        advance(job, job.resume(), last)


def advance(job, first, last):
    for step in range(first + 1, last + 1):
        if pending := job.maybe_save(step):
            pending.result()


def train_and_end(rank, directory, last, how, victim=0, options=None):
    """For `try_ranks`: the victim calls `how` after step `last`, and the others try to go on."""
    recorder.LOCAL_SECONDS = recorder.REMOTE_SECONDS = 0.02
    with Job(directory, every=10, **options or {}) as job:
        advance(job, job.resume(), last)
        if rank == victim:
            wait_for_record(directory, last)
            how()
        job.maybe_save(last + 1)
        job.wait()
