"""The writer's lock, between real processes."""

import errno
import fcntl
import os
import signal
import socket
import subprocess
import sys
from datetime import timedelta

import pytest

from distckpt.storage import lock, open_storage
from tests.support.faults import saved, steps_in

HOLDER = """
import os, sys
from distckpt.storage import lock, open_storage
lock.HEARTBEAT_SECONDS, lock.ABANDONED_SECONDS = 0.02, float(sys.argv[3])
storage = open_storage(sys.argv[1])
print("ready", flush=True)
input()
try:
    storage.lock(sys.argv[2])
    print("locked", flush=True)
    if sys.argv[2] != "old":
        os.fork()  # as a DataLoader does
except BlockingIOError:
    print("refused", flush=True)
if sys.stdin.readline():
    try:
        storage.commit_lock()
    except BlockingIOError:
        print("taken over", flush=True)
"""


@pytest.fixture
def contend(tmp_path):
    """Have one process per nonce ask for the lock at the same moment. Returns their answers."""

    def ask(*nonces, patience=60):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, "-c", HOLDER, tmp_path]
        new = [subprocess.Popen([*command, nonce, str(patience)], **pipes) for nonce in nonces]
        ask.processes += new
        assert all(process.stdout.readline() == "ready\n" for process in new)
        for process in new:
            print(file=process.stdin, flush=True)
        return [process.stdout.readline().strip() for process in new]

    ask.processes = []
    yield ask
    for process in ask.processes:
        process.communicate()


def test_another_job_is_refused_by_name_until_every_rank_of_the_first_has_died(tmp_path, contend):
    assert contend("job") == contend("job") == ["locked"]
    for process in contend.processes:
        with pytest.raises(BlockingIOError, match=f"process {contend.processes[0].pid} on {socket.gethostname()}"):
            open_storage(tmp_path).lock("other")
        process.kill()
        process.wait()
    open_storage(tmp_path).lock("other")()


def test_of_two_jobs_that_start_together_one_gets_the_lock_on_all_ranks(tmp_path, contend):
    open_storage(tmp_path).lock("a")()  # a stale nonce must convince nobody
    assert contend(*"ababab") in (["locked", "refused"] * 3, ["refused", "locked"] * 3)


def test_the_lock_of_a_host_that_vanished_goes_to_one_job_and_its_holder_cannot_commit(tmp_path, contend):
    """A stopped process is what NFSv3 makes of a vanished host: its locks stay, and it does nothing."""
    assert contend("old") == ["locked"]
    (old,) = contend.processes
    old.send_signal(signal.SIGSTOP)
    try:
        answers = contend(*"abab", patience=1.5)
    finally:
        old.send_signal(signal.SIGCONT)
    assert answers in (["locked", "refused"] * 2, ["refused", "locked"] * 2)
    print("commit", file=old.stdin, flush=True)
    assert old.stdout.readline() == "taken over\n"


def test_a_job_waits_out_a_vanished_hosts_lock_even_if_its_timeout_is_shorter(tmp_path, contend, monkeypatch):
    monkeypatch.setattr(lock, "ABANDONED_SECONDS", 3)
    assert contend("old") == ["locked"]
    (old,) = contend.processes
    old.send_signal(signal.SIGSTOP)
    try:
        saved(tmp_path, 1, timeout=timedelta(seconds=2))
    finally:
        old.kill()
    assert steps_in(tmp_path) == [1]


def test_a_process_holds_the_lock_until_its_last_user_releases_it(tmp_path, contend, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.02)
    first, second = open_storage(tmp_path).lock("a"), open_storage(tmp_path).lock("b")
    first()
    first()
    assert contend("other") == ["refused"]
    second()
    assert contend("other") == ["locked"]


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_a_filesystem_without_locks_goes_without(tmp_path, monkeypatch, contend, number):
    def lockf(*args):
        raise OSError(number, os.strerror(number))

    assert contend("other") == ["locked"]
    monkeypatch.setattr(fcntl, "lockf", lockf)
    open_storage(tmp_path).lock("job")()
