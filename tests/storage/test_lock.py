"""The writer's lock, between real processes."""

import errno
import fcntl
import os
import socket
import subprocess
import sys

import pytest

from distckpt.storage import open_storage

HOLDER = """
import os, sys
from distckpt.storage import open_storage
storage = open_storage(sys.argv[1])
print("ready", flush=True)
input()
try:
    storage.lock(sys.argv[2])
    print("locked", flush=True)
    os.fork()  # as a DataLoader does
except BlockingIOError:
    print("refused", flush=True)
sys.stdin.read()
"""


@pytest.fixture
def contend(tmp_path):
    """Have one process per nonce ask for the lock at the same moment. Returns their answers."""

    def ask(*nonces):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        new = [subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path, nonce], **pipes) for nonce in nonces]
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


def test_a_process_holds_the_lock_until_its_last_user_releases_it(tmp_path, contend):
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
