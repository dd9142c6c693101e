"""S3 when things go wrong, and at the edges of a process's life."""

import os
import random
import subprocess
import sys
import threading
import tracemalloc

import pytest

from distckpt.storage import buckets, open_storage, remote
from tests.support.s3 import SECRET

DATA = random.Random(0).randbytes(1 << 20) * 20


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(remote, "PATIENCE_SECONDS", 0.3)
    monkeypatch.setattr(remote, "SHORT_PATIENCE_SECONDS", 0.1)


@pytest.mark.parametrize("fault", ["credentials", "bucket", "reached"])
def test_a_store_that_cannot_be_used_never_looks_empty(s3_server, s3_link, s3_url, monkeypatch, impatient, fault):
    if fault == "credentials":
        if not s3_server.real:
            pytest.skip("moto takes any credentials")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET + "-wrong")
    s3_link.down = fault == "reached"
    storage = open_storage("s3://no-such/run" if fault == "bucket" else s3_url)
    for action in [storage.list, lambda: storage.open("x"), lambda: storage.read("x", 1), lambda: storage.remove("x")]:
        with pytest.raises(OSError, match=fault) as caught:
            action()
        assert not isinstance(caught.value, FileNotFoundError)
        assert storage.url in str(caught.value)


def test_throttling_is_waited_out_without_drawing_the_users_random_numbers(s3_link, s3_url, monkeypatch):
    storage, before = open_storage(s3_url), random.getstate()
    monkeypatch.setattr(remote, "SHORT_PATIENCE_SECONDS", 0)  # a rank's first request may be a write
    s3_link.throttle = 2
    storage.write("file", [b"data"])
    s3_link.throttle += 2
    assert storage.read("file", 4) == b"data"
    assert s3_link.throttle == 0
    assert random.getstate() == before


def test_a_lasting_outage_fails_the_upload_and_the_next_one_works(s3_server, s3_link, s3_url, impatient):
    storage = open_storage(s3_url)
    s3_link.on_upload = lambda data: setattr(s3_link, "down", s3_link.uploaded > 4 << 20)
    with pytest.raises(OSError, match="cannot be reached"):
        storage.write("file", [DATA] * 100)
    assert s3_server.keys(s3_url) == []
    assert buckets._buffers(os.getpid()).qsize() == buckets.PARTS_IN_FLIGHT
    s3_link.on_upload, s3_link.down = lambda data: None, False
    storage.write("file", [DATA])
    assert s3_server.keys(s3_url) == ["file"]


def test_a_failed_upload_is_aborted(s3_server, s3_url):
    def uploads():
        listed = s3_server.client().list_multipart_uploads(Bucket="test").get("Uploads", [])
        return [upload for upload in listed if upload["Key"].startswith(s3_url.split("/")[-1])]

    def blocks():
        yield DATA[: 9 << 20]
        assert len(uploads()) == 1
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        open_storage(s3_url).write("file", blocks())
    assert uploads() == []


def test_parts_go_side_by_side_in_bounded_memory(s3_link, s3_url, monkeypatch):
    started = set()

    def hold_the_first_parts(data):
        if b"partNumber=" in data[:300]:
            started.add(threading.get_ident())
            s3_link.open.set() if len(started) >= 4 else s3_link.open.clear()

    storage = open_storage(s3_url)
    storage.list()
    s3_link.on_upload = hold_the_first_parts
    tracemalloc.start()
    try:
        storage.write("file", [DATA] * 8)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(started) >= 4
    assert peak < 8 * len(DATA) == storage.list()["file"].size


LATE_AND_FORKED = """
import gc, os, sys, threading
from distckpt.storage import open_storage
storage = open_storage(sys.argv[1])
storage.write("before", [b"1"])
if not os.fork():
    storage.write("child", [storage.read("before", 1)])
    gc.collect()
    os._exit(0)
os.wait()
storage.write("after", [b"1"])

def late():
    threading.main_thread().join()
    open_storage(sys.argv[1]).write("late", [bytes(9 << 20)])
threading.Thread(target=late).start()
"""


def test_it_works_around_a_fork_and_after_the_main_script(s3_server, s3_link, s3_url):
    endpoint = f"http://localhost:{s3_link.port}"  # a name has to be looked up, which takes a thread
    environment = {**os.environ, "AWS_ENDPOINT_URL_S3": endpoint}
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", LATE_AND_FORKED, s3_url]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert s3_server.keys(s3_url) == ["after", "before", "child", "late"]


def test_messages_leave_out_a_urls_secrets():
    assert open_storage("ftp://me:hunter2@127.0.0.1/run?token=abc").path("x") == "ftp://127.0.0.1/run/x"
