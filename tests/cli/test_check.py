"""`distckpt check` in one process. Each verdict is compared with what a job then does, where a job can tell."""

import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from distckpt import CheckpointError
from distckpt.check import disks, hosts, speed
from distckpt.storage.direct import DiskFile
from distckpt.storage.local import LocalStorage
from distckpt.storage.s3 import S3Storage
from tests.support.faults import Job, assert_tidy, saved, shards_of

SMALL = "--size", "1MB"
JOB = """
import select, sys
from tests.support.faults import Job
with Job(sys.argv[1], keep=2) as job:
    job.put(step := 1).result()
    print(flush=True)
    while not select.select([sys.stdin], [], [], 0.05)[0]:
        job.put(step := step + 1).result()
print(step)
"""


@pytest.fixture(autouse=True)
def _little_memory_to_copy(monkeypatch):
    monkeypatch.setattr(hosts, "_COPY_BYTES", 1 << 20)


def problems(report):
    found = [each for each in report["findings"] if each["status"] != "ok"]
    assert all(each["remedy"] for each in found)
    assert report["ok"] == all(each["status"] != "failed" for each in found)
    found = [each for each in found if each["name"] not in ("filesystem", "preemption")]  # these depend on the machine
    return {(each["subject"], each["name"]): each["status"] for each in found}


def values(report, subject):
    return {k: v for each in report["findings"] if each["subject"] == subject for k, v in each["values"].items()}


def tree(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def refusing(number):
    def refuse(*_, **__):
        raise OSError(number, os.strerror(number))

    return refuse


def test_a_new_folder_is_measured_and_nothing_is_left(cli, tmp_path):
    report = cli.json("check", tmp_path / "a/b/run", "--mirror", tmp_path / "a/mirror", "--size", "2MiB")
    assert not list(tmp_path.iterdir())
    assert report["size"] == 2 << 20
    assert [key for key in problems(report) if key[1] != "direct I/O"] == [("mirror", "placement")]
    tried = {each["name"] for each in report["findings"] if each["subject"] == "directory"}
    assert tried >= {"write", "fsync", "rename", "lock", "direct I/O", "read", "delete", "space"}
    disk, cost = values(report, "directory"), values(report, "cost")
    assert disk["free_bytes"] == pytest.approx(shutil.disk_usage(tmp_path).free, abs=10e9)
    assert cost["save_seconds"] > (2 << 20) / disk["write_bytes_per_second"]
    assert cost["upload_seconds"] == (2 << 20) / values(report, "mirror")["write_bytes_per_second"]


def test_a_run_is_left_as_it_was_and_gives_the_size(cli, run):
    before = tree(run)
    out = cli("check", run).out
    assert tree(run) == before
    assert "5, of which a job would resume step 50" in out and "Checkpointing will work" in out
    assert f"until {sum(path.stat().st_size for path in shards_of(run, 50)) / 1e3:.1f} kB are durable" in out


def test_it_does_not_disturb_a_running_job(cli, tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", JOB, tmp_path], **pipes) as job:
        job.stdout.readline()
        report = cli.json("check", tmp_path)
        with pytest.raises(CheckpointError, match="another job"):
            saved(tmp_path, 1_000_000)
        last = int(job.communicate("\n")[0])
    (finding,) = (each for each in report["findings"] if each["name"] == "running job")
    assert f"process {job.pid} " in finding["text"] and job.returncode == 0
    assert_tidy([tmp_path], [last - 1, last])


@pytest.mark.parametrize(
    ("directory", "mirror", "failed", "text"),
    [
        ("file/run", None, ("directory", "list"), "A file is in the way"),
        ("link/run", None, ("directory", "list"), "Mount the volume"),
        ("run/step-00000010", None, ("directory", "checkpoints"), "step folder"),
        ("new", "new/.", ("mirror", "list"), "the directory itself"),
        ("run", "other", ("mirror", "checkpoints"), "different runs"),
    ],
)
def test_what_it_refuses_a_job_cannot_use(cli, run, tmp_path, directory, mirror, failed, text):
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to(tmp_path / "unmounted")
    saved(tmp_path / "other", 1)
    directory, mirror = tmp_path / directory, mirror and f"{tmp_path}/{mirror}"
    arguments, before = ["check", directory, *SMALL, *(["--mirror", mirror] if mirror else [])], tree(tmp_path)
    assert problems(cli.json(*arguments, status=1))[failed] == "failed"
    out = cli(*arguments, status=1).out
    assert text in out and out.endswith("A job would fail.\n") and tree(tmp_path) == before
    with pytest.raises(CheckpointError), Job(directory, mirror=mirror) as job:
        job.resume()
        job.put(60)


@pytest.mark.parametrize(
    ("module", "function", "number", "name", "status"),
    [
        (os, "replace", errno.ENOSYS, "rename", "failed"),
        (os, "mkdir", errno.EROFS, "write", "failed"),
        (os, "pwrite", errno.EDQUOT, "write", "failed"),
        (os, "fsync", errno.EIO, "fsync", "failed"),
        (os, "fsync", errno.EINVAL, "fsync", "warning"),
        (fcntl, "lockf", errno.ENOLCK, "lock", "warning"),
    ],
)
def test_a_filesystem_that_lacks_something(cli, tmp_path, monkeypatch, module, function, number, name, status):
    monkeypatch.setattr(module, function, refusing(number))
    report = cli.json("check", tmp_path / "run", *SMALL, status=int(status == "failed"))
    assert problems(report)["directory", name] == status and not list(tmp_path.iterdir())
    if status == "failed":
        with pytest.raises(CheckpointError):
            saved(tmp_path / "run", 1)
    else:
        saved(tmp_path / "run", 1)


def test_direct_io_that_is_refused_only_at_the_write(cli, tmp_path, monkeypatch):
    def pwrite(descriptor, *arguments):
        is_direct = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT
        return (refusing(errno.EINVAL) if is_direct else real)(descriptor, *arguments)

    real = os.pwrite
    monkeypatch.setattr(os, "pwrite", pwrite)
    assert problems(cli.json("check", tmp_path, *SMALL)) == {("directory", "direct I/O"): "warning"}


def test_storage_that_changes_large_files(cli, tmp_path, monkeypatch):
    def read_into(self, offset, buffer):
        real(self, offset, buffer)
        buffer[-1] ^= len(buffer) > 4096

    real = DiskFile.read_into
    monkeypatch.setattr(DiskFile, "read_into", read_into)
    assert problems(cli.json("check", tmp_path, *SMALL, status=1))["directory", "read"] == "failed"


def test_room_for_one_checkpoint_is_enough_only_beside_another(cli, run, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(10**9, 0, 15 * 10**6))
    monkeypatch.setattr(hosts, "available_memory", lambda: 12 * 10**6)
    report = cli.json("check", run, "--size", "10MB")
    assert problems(report)["memory", "staging"] == "warning"
    assert values(report, "cost")["stall_seconds"] == values(report, "cost")["save_seconds"]
    out = cli("check", tmp_path / "new", "--size", "10MB", status=1).out
    assert "Free 5.0 MB" in out and "measured on 749.6 kB" in out  # a twentieth of what is free


def test_a_mirror_on_the_directorys_filesystem_needs_room_there_too(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(10**9, 0, 35 * 10**6))
    arguments = "check", tmp_path / "run", "--size", "10MB"
    assert "room for 3 checkpoint(s) of 10.0 MB, so set `keep` to 2 or less" in cli(*arguments).out
    assert "Free 5.0 MB" in cli(*arguments, "--mirror", tmp_path / "mirror", status=1).out


def test_a_tmpfs_holds_no_more_than_the_memory_that_the_job_may_use(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(LocalStorage, "filesystem", "tmpfs")
    monkeypatch.setattr(disks, "available_memory", lambda: 15 * 10**6)
    assert problems(cli.json("check", tmp_path, "--size", "10MB", status=1))["directory", "space"] == "failed"


@pytest.mark.parametrize(("latency", "rate"), [(0.001, 2e9), (0.001, 5e6), (0.15, 500e6), (0.4, 500e6)])
def test_a_far_buckets_latency_does_not_pass_for_its_speed(latency, rate):
    nbytes, before = 3 << 20, latency
    while not speed.shows_bandwidth(seconds := latency + nbytes / rate, before):
        nbytes, before = 4 * nbytes, seconds
    assert nbytes / seconds > 0.7 * rate and seconds < 3


def test_storage_that_hangs_ends_the_check(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "listdir", lambda path: time.sleep(5))
    report = cli.json("check", tmp_path, "--timeout", 1, status=1)
    assert problems(report) == {("directory", "response"): "failed"}


def test_ctrl_c_in_mid_write_leaves_nothing(cli, tmp_path, monkeypatch):
    def pwrite(descriptor, view, offset):
        if len(view) > 4096 and not sent:
            sent.append(signal.raise_signal(signal.SIGINT))
            time.sleep(0.5)
        return real(descriptor, view, offset)

    real, sent = os.pwrite, []
    monkeypatch.setattr(os, "pwrite", pwrite)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    try:
        cli("check", tmp_path / "run", status=130)
    finally:
        signal.signal(signal.SIGINT, before)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("size", ["large", "0.5"])
def test_a_bad_size_is_a_wrong_command_line(cli, tmp_path, size):
    assert "500MB" in cli.error("check", tmp_path, "--size", size, status=2)


def test_a_shell_in_a_jobs_pod_checks_alone(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    monkeypatch.setenv("RANK", "3")
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    assert cli.json("check", tmp_path, *SMALL)["world_size"] == 1


def test_a_bucket(cli, s3_server, s3_url, monkeypatch):
    report = cli.json("check", s3_url, *SMALL)
    assert not problems(report) and not s3_server.keys(s3_url)
    assert {"list", "write", "read", "delete", "write in parts", "conditional write"} <= {
        each["name"] for each in report["findings"]
    }
    assert "Create the bucket" in cli("check", "s3://absent/run", status=1).out

    monkeypatch.setattr(S3Storage, "remove", refusing(errno.EACCES))
    result = cli("check", s3_url, *SMALL, status=1)
    (left,) = s3_server.keys(s3_url)
    assert "FAILED   delete" in result.out and f"{s3_url}/{left.partition('/')[0]}, so remove it" in result.err

    if s3_server.real:
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
        assert "Access was refused" in cli("check", s3_url, status=1).out
