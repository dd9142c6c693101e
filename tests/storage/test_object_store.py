"""A manager whose directory is in S3."""

import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from distckpt import CheckpointError, CheckpointManager, list_checkpoints, open_checkpoint
from distckpt.run.requests import post
from distckpt.storage import open_storage
from tests.storage.jobs import MEGABYTE, RECORDS, Job, be_impatient, check_objects, committed, folders_of, values
from tests.support.ranks import run_ranks
from tests.support.s3 import Gateway, Link


def train(rank, url, steps, megabytes=1, keep=None):
    job = Job(rank, megabytes)
    with CheckpointManager(url, job.state, keep=keep) as manager:
        resumed = manager.resume()
        assert resumed == 0 or job.is_at(resumed)
        for step in steps:
            manager.save(job.advance(step))
    return resumed


def test_ranks_save_prune_and_resume_moving_each_byte_once(s3_server, s3_link, s3_url):
    assert run_ranks(3, train, s3_url, [1, 2], 30, 1) == [0] * 3
    assert 60 < s3_link.uploaded / MEGABYTE < 62
    names = s3_server.keys(s3_url)
    assert committed(names) == [2] and folders_of(names) == {"step-00000002", RECORDS}
    check_objects(s3_server, s3_url)
    s3_link.downloaded = 0
    assert run_ranks(3, train, s3_url, [], 30) == [2] * 3
    assert 30 < s3_link.downloaded / MEGABYTE < 32
    assert [info.path for info in list_checkpoints(s3_url)] == [f"{s3_url}/step-00000002"]
    assert open_checkpoint(s3_url).read("weights").equal(values(2, 30))


def test_the_manifest_goes_last(s3_link, s3_url):
    requests = []
    s3_link.on_upload = lambda data: requests.extend(re.findall(rb"^(?:PUT|POST) \S*/step-\d+/([^/ ?]+)[ ?]", data))
    train(0, s3_url, [1], megabytes=9)
    assert len(requests) > 3 and requests.index(b"manifest.json") == len(requests) - 1


def test_a_save_outlives_its_server(tmp_path, s3_server, s3_url, monkeypatch):
    if not s3_server.real:
        pytest.skip("moto forgets its data")
    with Gateway(s3_server, tmp_path) as server:
        link, killed, job = Link(server), threading.Event(), Job(megabytes=30)
        for name, value in link.environment.items():
            monkeypatch.setenv(name, value)

        def kill_in_mid_upload(data):
            if link.uploaded > 12 * MEGABYTE and not killed.is_set():
                server.kill()
                killed.set()

        link.on_upload = kill_in_mid_upload
        with CheckpointManager(s3_url, job.state) as manager:
            pending = manager.save(job.advance(1))
            assert killed.wait(60) and not pending.done()
            server.start()
        assert train(0, s3_url, [], 30) == 1
        link.close()


def test_a_lasting_outage_fails_that_save_alone(s3_server, s3_link, s3_url, monkeypatch):
    be_impatient(monkeypatch.setattr)
    job = Job(megabytes=10)
    with CheckpointManager(s3_url, job.state) as manager:
        manager.save(job.advance(1), blocking=True)
        s3_link.on_upload = lambda data: setattr(s3_link, "down", s3_link.uploaded > 15 * MEGABYTE)
        with pytest.raises(CheckpointError, match="cannot be reached"):
            manager.save(job.advance(2), blocking=True)
        assert committed(s3_server.keys(s3_url)) == [1]
        s3_link.on_upload, s3_link.down = lambda data: None, False
        manager.save(job.advance(3))
    assert folders_of(s3_server.keys(s3_url)) == {"step-00000001", "step-00000003", RECORDS}
    assert train(0, s3_url, [], 10) == 3


def test_an_outage_during_a_resume_is_no_reason_to_take_an_older_step(s3_link, s3_url, monkeypatch):
    train(0, s3_url, [1, 2])
    be_impatient(monkeypatch.setattr)

    def drop_the_newest_shards(data):
        if re.match(rb"GET \S*/step-00000002/\S*safetensors", data):
            raise ConnectionResetError

    s3_link.on_upload = drop_the_newest_shards
    with pytest.raises(CheckpointError, match="cannot be reached"):
        train(0, s3_url, [])


def test_a_run_is_found_behind_a_thousand_other_keys(s3_server, s3_url):
    client, prefix = s3_server.client(), s3_url.removeprefix("s3://test/")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: client.put_object(Bucket="test", Key=f"{prefix}/log-{n}", Body=b""), range(1005)))
    assert train(0, s3_url, [1, 2], keep=1) == 0
    assert train(0, s3_url, []) == 2
    assert set(open_storage(s3_url).list()) == {*(f"log-{n}" for n in range(1005)), "step-00000002", RECORDS}


ENDS_AT_ONCE = """
import sys, distckpt
from tests.storage.jobs import RECORDS, folders_of, Job
job = Job(megabytes=20)
first = distckpt.CheckpointManager(sys.argv[1], job.state)
second = distckpt.CheckpointManager(sys.argv[2], job.state, mirror=sys.argv[3])
first.save(job.advance(7))
second.save(7)
"""


def test_a_script_may_end_right_after_save(tmp_path, s3_server, s3_link, s3_url, monkeypatch, pytestconfig):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://localhost:{s3_link.port}")  # looking a name up takes a thread
    mirror = s3_server.new_url()
    command = [sys.executable, "-c", ENDS_AT_ONCE, s3_url, tmp_path, mirror]
    done = subprocess.run(command, capture_output=True, text=True, cwd=pytestconfig.rootpath)
    assert done.returncode == 0 and re.fullmatch(r"(distckpt: Saved step 7: [^\n]*\n){2}", done.stderr), done.stderr
    assert train(0, s3_url, [], 20) == train(0, mirror, [], 20) == 7


def start(rank, url, without_extra):
    be_impatient()
    if without_extra:
        sys.modules["s3fs"] = None
    with pytest.raises(CheckpointError) as caught:
        CheckpointManager(url, Job(rank).state)
    return str(caught.value)


@pytest.mark.parametrize("fault", ["credentials", "bucket does not exist", "cannot be reached", "distckpt[s3]"])
def test_a_store_that_cannot_be_used_is_an_error_on_every_rank_at_the_start(
    s3_server, s3_link, s3_url, monkeypatch, fault
):
    if fault == "credentials":
        if not s3_server.real:
            pytest.skip("moto takes any credentials")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    s3_link.down = fault == "cannot be reached"
    url = "s3://no-such/run" if "bucket" in fault else s3_url
    for message in run_ranks(2, start, url, fault == "distckpt[s3]"):
        assert fault in message and url in message


def test_a_request_reaches_a_job_through_the_store(s3_server, s3_url):
    job, tick = Job(), threading.Event()
    with pytest.raises(SystemExit) as stopped, CheckpointManager(s3_url, job.state) as manager:
        post(open_storage(s3_url), "stop")
        for step in range(1, 600):
            manager.maybe_save(job.advance(step))
            tick.wait(0.05)
    assert stopped.value.code == 0
    names = s3_server.keys(s3_url)
    assert committed(names) == [step] and folders_of(names) == {f"step-{step:08d}", RECORDS}
