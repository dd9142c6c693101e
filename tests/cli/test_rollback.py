"""`distckpt rollback`, and what `list` and `show` say of a fork."""

import shutil
import subprocess
import sys
import time

import pytest
import torch

from distckpt import CheckpointError, CheckpointManager, DivergedError, list_checkpoints, open_checkpoint
from tests.cli.conftest import flip, model_at, steps_in
from tests.support.faults import Job, resumed, saved
from tests.support.ranks import run_ranks


def rolled_back(*folders):
    return [info.step for info in list_checkpoints(folders) if info.rolled_back]


def resume_model(rank, folders):
    model = model_at(0)
    with CheckpointManager(folders[rank], {"model": model}) as manager:
        step = manager.resume()
    assert torch.equal(model[1].bias, model_at(step)[1].bias)
    return step


def test_every_reader_takes_the_step_until_a_job_has_gone_on(cli, tmp_path):
    saved(tmp_path, 1, 2, 3, 4)
    assert cli.json("rollback", tmp_path, "--step", 2, "--dry-run")["rolled_back"] == [3, 4]
    assert resumed(tmp_path) == 4
    assert "resume step 2, and pass over steps 3, 4" in cli("rollback", tmp_path, "--step", 2).out
    assert (resumed(tmp_path), resumed(tmp_path), open_checkpoint(tmp_path).info.step) == (2, 2, 2)
    assert (steps_in(tmp_path), rolled_back(tmp_path)) == ([1, 2, 3, 4], [3, 4])
    listed = [(each["status"], each["resume"]) for each in cli.json("list", tmp_path)["checkpoints"]]
    assert listed == [("complete", False), ("complete", True), ("rolled back", False), ("rolled back", False)]

    saved(tmp_path, 3)
    assert (resumed(tmp_path), rolled_back(tmp_path)) == (3, [4])
    saved(tmp_path, 5)
    assert (resumed(tmp_path), rolled_back(tmp_path)) == (5, [4])


def test_it_can_be_taken_back_also_after_the_run_has_gone_on(cli, tmp_path):
    saved(tmp_path, 10, 20, 30)
    for step, passed_over in [(10, [20, 30]), (30, []), (20, [30]), (10, [20, 30])]:
        cli("rollback", tmp_path, "--step", step)
        assert (resumed(tmp_path), rolled_back(tmp_path)) == (step, passed_over)
    saved(tmp_path, 11, 12)
    cli("rollback", tmp_path, "--step", 30)
    assert (resumed(tmp_path), rolled_back(tmp_path)) == (30, [11, 12])
    saved(tmp_path, 31)
    assert (resumed(tmp_path), rolled_back(tmp_path)) == (31, [11, 12])


def test_best_gather_and_prune_keep_to_the_line(cli, run, tmp_path):
    cli("rollback", run, "--step", "best")
    assert resume_model(0, [run]) == 20
    cli("rollback", run, "--step", 10)
    assert open_checkpoint(run, "best").info.step == 10
    assert "step 10" in cli("gather", run, tmp_path / "zoo", "--metric", "loss").out
    cli("rollback", run, "--step", 30)
    cli("prune", run, "--last", 2)
    assert (steps_in(run), resume_model(0, [run])) == ([20, 30, 40, 50], 30)


@pytest.mark.parametrize("file", ["manifest.json", "labels.json", "*.safetensors"])
def test_damage_to_the_step_does_not_bring_the_later_ones_back(cli, tmp_path, file):
    saved(tmp_path, 1, 2, 3)
    cli("rollback", tmp_path, "--step", 2)
    flip(max((tmp_path / "step-00000002").glob(file), key=lambda path: path.stat().st_size), -20)
    assert resumed(tmp_path) == (2 if file == "labels.json" else 1)


def test_a_checkpoint_that_was_passed_over_still_opens_by_itself(cli, run, tmp_path):
    cli("rollback", run, "--step", 10)
    cli("copy", run, tmp_path / "kept", "--step", 50)
    assert open_checkpoint(run / "step-00000050").info.step == resume_model(0, [tmp_path / "kept"]) == 50
    assert open_checkpoint(run, 50).info.rolled_back


def test_one_nodes_folder_is_enough(cli, nodes):
    assert "lacks files here" in cli("rollback", nodes[1], "--step", 10).err
    assert run_ranks(2, resume_model, nodes) == [10, 10]
    assert not cli("rollback", *nodes, "--step", 20).err
    assert open_checkpoint(nodes).info.step == 20


def test_a_job_that_could_not_see_it_does_not_lose_its_work(cli, tmp_path):
    here, away = tmp_path / "here", tmp_path / "away"
    saved(here, 1, 2)
    cli("rollback", shutil.copytree(here, away), "--step", 1)
    saved(here, 3)
    assert (open_checkpoint([here, away]).info.step, rolled_back(here, away)) == (3, [])


def test_the_clocks_need_not_agree(cli, tmp_path, monkeypatch):
    saved(tmp_path, 1, 2)
    for step, skew in [(1, -3600), (2, 3600)]:
        with monkeypatch.context() as patch:
            patch.setattr(time, "time_ns", lambda skew=skew: int((time.time() + skew) * 1e9))
            cli("rollback", tmp_path, "--step", step)
        assert resumed(tmp_path) == step
    saved(tmp_path, 3)
    assert resumed(tmp_path) == 3


def test_the_mirror_is_heeded_and_learns_of_it(cli, tmp_path):
    run, mirror = tmp_path / "run", tmp_path / "mirror"
    with Job(run, mirror=mirror) as job:
        for step in (1, 2, 3):
            job.put(step)
            job.wait()
    shutil.rmtree(run / "step-00000003")  # so only the mirror has it
    cli("rollback", run, "--step", 1)
    with pytest.raises(ZeroDivisionError), Job(run, mirror=mirror) as job:
        assert job.get() == 1
        raise ZeroDivisionError
    shutil.rmtree(run)
    with Job(run, mirror=mirror) as job:
        assert job.get() == 1
        job.put(2)
    assert (resumed(mirror), rolled_back(mirror)) == (2, [3])


def test_it_refuses_while_a_job_is_saving(tmp_path):
    with Job(tmp_path) as job:
        job.put(1)
        job.put(2)
        job.wait()
        command = [sys.executable, "-m", "distckpt", "rollback", tmp_path, "--step", "1"]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 1 and "a job is saving" in result.stderr
    assert resumed(tmp_path) == 2


def test_a_job_that_had_resumed_before_it_does_not_save_over_it(cli, tmp_path):
    saved(tmp_path, 1, 2)
    with Job(tmp_path) as job:
        assert job.get() == 2
        cli("rollback", tmp_path, "--step", 1)
        with pytest.raises(CheckpointError, match="was rolled back after this job began"):
            job.put(3)
        assert job.get() == 1
        job.put(4)
    assert (resumed(tmp_path), rolled_back(tmp_path)) == (4, [2])


def test_in_a_bucket(cli, s3_url):
    with Job(s3_url) as job:
        job.put(1)
        job.put(2)
        job.wait()
        while "running" not in cli("report", s3_url).out:
            time.sleep(0.1)
        assert "a job is saving" in cli.error("rollback", s3_url, "--step", 1)
    cli("rollback", s3_url, "--step", 1)
    assert (resumed(s3_url), rolled_back(s3_url)) == (1, [2])


def test_what_cannot_be_resumed_is_refused(cli, tmp_path):
    model = model_at(0)
    with pytest.raises(DivergedError), CheckpointManager(tmp_path, {"model": model}) as manager:
        manager.save(1, blocking=True)
        model[1].bias.data.fill_(torch.nan)
        manager.save(2)
    assert "has diverged" in cli.error("rollback", tmp_path, "--step", 2)
    assert "no checkpoint of step 3" in cli.error("rollback", tmp_path, "--step", 3)
    assert "name the run folder" in cli.error("rollback", tmp_path / "step-00000001", "--step", 1)
    assert "--step" in cli.error("rollback", tmp_path, status=2)
    assert not list(tmp_path.glob("*/labels.json"))


def test_a_fork_names_its_origin_for_good(cli, run, tmp_path):
    fork = tmp_path / "fork"
    for step in (21, 22):
        with CheckpointManager(fork, {"model": model_at(0)}, keep=1) as manager:
            if not manager.resume():
                manager.load(run, step=20)
            manager.save(step)
    (info,) = list_checkpoints(fork)
    assert (info.step, info.origin.location, info.origin.step) == (22, str(run), 20)
    for command in ("list", "show"):
        assert f"forked from step 20 of {run}\n" in cli(command, fork).out
        assert "forked" not in cli(command, run).out
    assert cli.json("show", fork)["origin"]["run"] == open_checkpoint(run).manifest.commit.run

    with CheckpointManager(fork, {"model": model_at(0)}) as manager:
        manager.resume(step=0)
        manager.save(1)
        manager.load(fork, step=22)
        manager.save(2)
    assert open_checkpoint(fork).info.origin is None


def test_an_origin_holds_no_credential(tmp_path):
    parent = f"memory://reader:hunter2secret@store/{tmp_path.name}"
    saved(parent, 1)
    with Job(tmp_path) as job:
        job.put(job.load(parent) + 1)
    assert open_checkpoint(tmp_path).info.origin.location.endswith(tmp_path.name)
    assert not any(b"hunter2" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
