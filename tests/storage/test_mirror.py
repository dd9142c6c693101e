"""A manager that commits on local disks and uploads to S3 behind them."""

import re
import shutil
import threading
import time

import pytest

from distckpt import CheckpointError, CheckpointManager, Keep, list_checkpoints
from tests.storage.jobs import MEGABYTE, RECORDS, Job, be_impatient, check_objects, committed, folders_of, local_steps
from tests.support.ranks import run_ranks


def train(rank, folder, mirror, steps, megabytes=1, **options):
    """Each rank has a disk of its own."""
    job = Job(rank, megabytes)
    with CheckpointManager(folder / str(rank), job.state, mirror=mirror, **options) as manager:
        resumed = manager.resume()
        assert resumed == 0 or job.is_at(resumed)
        for step in steps:
            manager.save(job.advance(step))
            manager.wait()
    return resumed


def hold_at_first_shard(link):
    """Stall the link once an upload is under way. Returns the event that says so."""
    reached = threading.Event()

    def watch(data):
        if not reached.is_set() and re.match(rb"(PUT|POST) \S*safetensors", data):
            link.open.clear()
            reached.set()

    link.on_upload = watch
    return reached


def damage(folder, step):
    shard = max(folder.glob(f"step-{step:08}/*.safetensors"), key=lambda path: path.stat().st_size)
    data = bytearray(shard.read_bytes())
    data[-1] ^= 1
    shard.write_bytes(data)


def lose(folder, step):
    next(folder.glob(f"step-{step:08}/*.safetensors")).unlink()


def test_each_file_goes_up_once_and_comes_down_only_if_no_disk_has_it(tmp_path, s3_server, s3_link, s3_url):
    run_ranks(2, train, tmp_path / "old", s3_url, [1, 2], 10)
    assert 20 < s3_link.uploaded / MEGABYTE < 21
    local = {str(path.relative_to(tmp_path / "old/0")) for path in tmp_path.glob("old/0/step-*/*")}
    (record,) = tmp_path.glob(f"old/0/{RECORDS}/*")
    assert set(s3_server.keys(s3_url)) == {*local, f"{RECORDS}/{record.name}"} and committed(local) == [1, 2]
    check_objects(s3_server, s3_url)

    s3_link.uploaded = s3_link.downloaded = 0
    assert run_ranks(2, train, tmp_path / "old", s3_url, [], 10) == [2, 2]
    assert s3_link.uploaded + s3_link.downloaded < MEGABYTE

    assert run_ranks(2, train, tmp_path / "new", s3_url, [3], 10) == [2, 2]
    assert 10 < s3_link.downloaded / MEGABYTE < 11
    assert [info.step for info in list_checkpoints(s3_url)] == [1, 2, 3]


def train_single_copy(rank, *args):
    return train(rank, *args, copies=1)


def test_a_lost_nodes_files_come_from_the_mirror_and_the_rest_from_the_disks(tmp_path, s3_link, s3_url):
    run_ranks(2, train_single_copy, tmp_path, s3_url, [1], 10)
    shutil.rmtree(tmp_path / "1")
    s3_link.downloaded = 0
    assert run_ranks(2, train_single_copy, tmp_path, s3_url, [], 10) == [1, 1]
    assert 4 < s3_link.downloaded / MEGABYTE < 6.5


def test_a_damaged_local_file_is_taken_from_the_mirror(tmp_path, s3_url):
    train(0, tmp_path, s3_url, [1, 2])
    damage(tmp_path / "0", 2)
    assert train(0, tmp_path, s3_url, []) == 2


def test_a_slow_mirror_blocks_no_save_and_skips_all_but_the_newest_and_the_protected(
    tmp_path, s3_server, s3_link, s3_url
):
    job, reached = Job(), hold_at_first_shard(s3_link)
    keep = Keep(last=100, every=5, best=1, metric="loss", mode="min")
    with CheckpointManager(tmp_path, job.state, keep=keep, mirror=s3_url) as manager:
        for step in range(1, 10):
            manager.save(job.advance(step), metrics={"loss": abs(step - 7)}, pin=step == 3, blocking=True)
            assert reached.wait(60)
        assert local_steps(tmp_path) == list(range(1, 10))
        meanwhile = s3_server.keys(s3_url)
        s3_link.open.set()
    assert [key.split(".")[0] for key in meanwhile] == ["step-00000001/first"]  # the mark of a first upload
    assert committed(s3_server.keys(s3_url)) == [1, 3, 5, 7, 9]
    assert [info.step for info in list_checkpoints(s3_url) if info.pinned] == [3]


def test_retention_spares_files_during_their_upload_and_then_prunes_both_homes(tmp_path, s3_server, s3_link, s3_url):
    job, reached = Job(megabytes=9), hold_at_first_shard(s3_link)
    with CheckpointManager(tmp_path, job.state, keep=1, mirror=s3_url) as manager:
        manager.save(job.advance(1), blocking=True)
        uploading = list(tmp_path.glob("step-00000001/*.safetensors"))
        assert reached.wait(60)
        for step in (2, 3, 4):
            manager.save(job.advance(step), blocking=True)
        assert uploading and all(path.exists() for path in uploading)
        s3_link.open.set()
    assert folders_of(s3_server.keys(s3_url)) == {"step-00000004", RECORDS}
    assert [path.name for path in tmp_path.glob("step-*")] == ["step-00000004"]
    assert train(0, tmp_path / "new", s3_url, [], 9) == 4


def test_a_score_that_comes_later_protects_a_step_in_the_mirror(tmp_path, s3_server, s3_url):
    job, keep = Job(), Keep(last=1, best=1, metric="accuracy", mode="max")
    with CheckpointManager(tmp_path / "old", job.state, keep=keep, mirror=s3_url) as manager:
        for step, accuracy in enumerate([0.5, 0.9, 0.6, 0.7], 1):
            manager.save(job.advance(step))
            manager.record(step, {"accuracy": accuracy})
            manager.wait()
    assert committed(s3_server.keys(s3_url)) == [2, 4]
    with CheckpointManager(tmp_path / "new", job.state, keep=keep, mirror=s3_url) as manager:
        assert manager.resume("best") == 2 and job.is_at(2)


def test_a_mirror_that_is_down_is_warned_about_and_caught_up(tmp_path, s3_server, s3_link, s3_url, monkeypatch, caplog):
    be_impatient(monkeypatch.setattr)
    job = Job()
    with CheckpointManager(tmp_path, job.state, mirror=s3_url) as manager:
        manager.resume()
        s3_link.down = True
        manager.save(job.advance(1), pin=True, blocking=True)
        deadline = time.monotonic() + 60
        while s3_url not in caplog.text and time.monotonic() < deadline:
            time.sleep(0.05)
        assert s3_url in caplog.text
        manager.save(job.advance(2), blocking=True)
        with pytest.raises(CheckpointError, match="mirror"):
            manager.wait()
        manager.save(job.advance(3), blocking=True)
        s3_link.down = False
    assert committed(s3_server.keys(s3_url)) == [1, 3]


def close_with_mirror_down(rank, folder, url):
    be_impatient()
    job = Job(rank)
    manager = CheckpointManager(folder / str(rank), job.state, mirror=url)
    assert manager.resume() == 1 and job.is_at(1)
    manager.save(job.advance(2))
    with pytest.raises(CheckpointError, match="mirror"):
        manager.close()


def test_a_job_runs_without_its_mirror_but_close_raises_and_the_next_job_catches_up(
    tmp_path, s3_server, s3_link, s3_url
):
    run_ranks(2, train, tmp_path, s3_url, [1])
    s3_link.down = True
    run_ranks(2, close_with_mirror_down, tmp_path, s3_url)
    s3_link.down = False
    assert run_ranks(2, train, tmp_path, s3_url, []) == [2, 2]
    assert committed(s3_server.keys(s3_url)) == [1, 2]


@pytest.mark.parametrize("local", ["empty", "damaged"])
def test_resume_raises_if_the_mirror_is_down_and_nothing_local_is_whole(tmp_path, s3_link, s3_url, monkeypatch, local):
    train(0, tmp_path, s3_url, [1])
    shutil.rmtree(tmp_path / "0") if local == "empty" else damage(tmp_path / "0", 1)
    be_impatient(monkeypatch.setattr)
    s3_link.down = True
    with pytest.raises(CheckpointError, match=s3_url):
        train(0, tmp_path, s3_url, [])


def test_a_job_that_resumed_behind_a_failing_mirror_never_buries_its_newer_work(tmp_path, s3_link, s3_url, monkeypatch):
    train(0, tmp_path, s3_url, [1, 2])
    shutil.rmtree(tmp_path / "0/step-00000002")
    be_impatient(monkeypatch.setattr)

    def drop_shards(data):
        if re.match(rb"GET \S*safetensors", data):
            raise ConnectionResetError

    s3_link.on_upload = drop_shards
    job = Job()
    manager = CheckpointManager(tmp_path / "0", job.state, keep=1, mirror=s3_url)
    assert manager.resume() == 1 and job.is_at(1)
    s3_link.on_upload = lambda data: None
    manager.save(job.advance(3))
    with pytest.raises(CheckpointError, match="restart the job"):
        manager.close()
    assert train(0, tmp_path / "new", s3_url, []) == 2


def test_an_evaluator_leaves_a_live_jobs_mirror_alone(tmp_path):
    mirror, job = tmp_path / "mirror", Job()
    with CheckpointManager(tmp_path / "run", job.state, mirror=mirror) as trainer:
        for step in (1, 2):
            trainer.save(job.advance(step))
            trainer.wait()
        (mirror / "step-00000009").mkdir()
        (uploading := mirror / "step-00000009/0123abcd-00000.safetensors").write_bytes(b"its manifest is to come")
        with CheckpointManager(tmp_path / "run", Job().state, keep=1, mirror=mirror) as evaluator:
            assert evaluator.resume() == 2
            evaluator.wait()
            assert uploading.exists() and local_steps(mirror) == [1, 2]
            trainer.save(job.advance(3))
            trainer.wait()


def lose_the_manifest(folder, step):
    (folder / f"step-{step:08}/manifest.json").unlink()


@pytest.mark.parametrize("harm", [damage, lose, lose_the_manifest])
def test_a_harmed_checkpoint_is_reported_and_never_uploaded(tmp_path, s3_server, s3_link, s3_url, harm):
    job = Job()
    with CheckpointManager(tmp_path, job.state, mirror=s3_url) as manager:
        s3_link.open.clear()
        manager.save(job.advance(1), blocking=True)
        harm(tmp_path, 1)
        s3_link.open.set()
        with pytest.raises(CheckpointError, match="mirror"):
            manager.wait()
        assert committed(s3_server.keys(s3_url)) == []
        manager.save(job.advance(2))
    assert folders_of(s3_server.keys(s3_url)) == {"step-00000002", RECORDS}


def test_another_runs_mirror_is_left_alone(tmp_path, s3_server, s3_url):
    train(0, tmp_path / "first", s3_url, [1], keep=1)
    before, job = s3_server.keys(s3_url), Job()
    with pytest.raises(CheckpointError), CheckpointManager(tmp_path / "second", job.state, keep=1, mirror=s3_url) as m:
        m.save(job.advance(1))
    assert s3_server.keys(s3_url) == before
