"""Azure and GCS, through adlfs and gcsfs, against their emulators."""

import base64
import json
import os
import random
import re
import signal
import subprocess
import sys
from contextlib import nullcontext

import pytest

from distckpt import CheckpointError, CheckpointManager, list_checkpoints, open_checkpoint
from distckpt.storage import buckets, open_storage
from tests.storage.jobs import MEGABYTE, RECORDS, Job, be_impatient

pytestmark = pytest.mark.slow


@pytest.fixture(params=["azure", "gcs"])
def store(request):
    return request.getfixturevalue(f"{request.param}_url"), request.getfixturevalue(f"{request.param}_link")


TRAINING = """
import sys, threading
from distckpt import CheckpointManager
from tests.storage.jobs import RECORDS, Job

def train():
    threading.main_thread().join()  # The store's library is first imported after the main script has ended.
    job = Job(megabytes=20)
    with CheckpointManager(sys.argv[1], job.state, keep=1) as manager:
        for step in (1, 2, 3):
            manager.save(job.advance(step))
threading.Thread(target=train).start()
"""


def test_a_job_that_is_killed_in_mid_upload_resumes(store, pytestconfig):
    url, link = store
    requests = []
    process = subprocess.Popen([sys.executable, "-c", TRAINING, url], cwd=pytestconfig.rootpath)

    def watch(data):
        requests.extend(re.findall(rb"(?s)^[A-Z]+ /.*?\r\n\r\n", data))
        if link.uploaded > 50 * MEGABYTE:
            process.kill()
            raise ConnectionResetError

    link.on_upload = watch
    assert process.wait() == -signal.SIGKILL
    link.on_upload = lambda data: None
    renaming = rb"(?<!first)\.[0-9a-f]+\.tmp|copy-source|rewriteTo"  # the mark of a first save is not renamed
    assert len(requests) > 10 and not any(re.search(renaming, each) for each in requests)
    assert not any(name.endswith("manifest.json") for name in open_storage(url).list("step-00000003"))

    job = Job(megabytes=20)
    with CheckpointManager(url, job.state, keep=1) as manager:
        assert manager.resume() == 2 and job.is_at(2)
        manager.save(job.advance(3))
    assert [info.step for info in list_checkpoints(url)] == [3]
    assert set(open_storage(url).list()) == {"step-00000003", RECORDS}
    open_checkpoint(url).verify()


def test_throttling_is_waited_out_without_drawing_a_random_number(store):
    url, link = store
    storage, data, before = open_storage(url), os.urandom(17 * MEGABYTE), random.getstate()

    def blocks():
        yield data[: 9 * MEGABYTE]
        link.throttle = 2
        yield data[9 * MEGABYTE :]

    storage.write("file", blocks())
    link.throttle += 2
    assert storage.read("file", len(data)) == data
    assert link.throttle == 0 and random.getstate() == before


def test_a_store_that_cannot_be_used_never_looks_empty(store, monkeypatch):
    url, link = store
    be_impatient(monkeypatch.setattr)
    absent = open_storage(url.replace("://test/", "://no-such/"))
    for call in (absent.list, lambda: absent.read("file", 1), lambda: absent.write("file", [b"1"])):
        with pytest.raises(OSError, match=r"(bucket|container) does not exist") as caught:
            call()
        assert not isinstance(caught.value, FileNotFoundError)
    link.down = True
    with pytest.raises(CheckpointError, match="cannot be reached"):
        CheckpointManager(url, Job().state)
    with pytest.raises(OSError, match="cannot be reached"):
        open_storage(url).write("file", [bytes(20 * MEGABYTE)])
    assert buckets._buffers(os.getpid()).qsize() == buckets.PARTS_IN_FLIGHT


@pytest.mark.parametrize(("message", "is_retried"), [("Invalid Credentials", True), ("Anonymous caller", False)])
def test_a_google_token_that_expired_on_its_way_is_tried_again(gcs_url, monkeypatch, message, is_retried):
    from gcsfs import core, retry

    storage, answers = open_storage(gcs_url), [json.dumps({"error": {"code": 401, "message": message}})]
    storage.write("file", [b"1"])

    def validate(status, content, *arguments):
        retry.validate_response(*((401, answers.pop()) if answers else (status, content)), *arguments)

    monkeypatch.setattr(core, "validate_response", validate)
    with nullcontext() if is_retried else pytest.raises(PermissionError, match="Google credentials"):
        assert list(storage.list()) == ["file"]
    assert not answers


def test_a_wrong_azure_key_is_named(azure_server, azure_url, monkeypatch):
    for name, value in azure_server.environment(key=base64.b64encode(b"wrong").decode()).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(PermissionError, match="Azure credentials"):
        open_storage(azure_url).list()


@pytest.mark.parametrize(("url", "package", "extra"), [("az://a/b", "adlfs", "azure"), ("gs://a/b", "gcsfs", "gcs")])
def test_a_missing_package_names_its_extra(url, package, extra):
    code = f"import sys; sys.modules[{package!r}] = None; from distckpt.storage import open_storage as o; o({url!r})"
    assert f"distckpt[{extra}]" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
