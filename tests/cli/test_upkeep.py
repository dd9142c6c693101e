import os
import shutil
import subprocess
import sys
from datetime import timedelta

import pytest
import torch

import distckpt
from distckpt.run import garbage
from tests.cli.conftest import flip, model_at, shard_of, steps_in
from tests.publish.test_export import assert_same, contents


def resumed(folder):
    with distckpt.CheckpointManager(folder, {"model": (model := model_at(0))}) as manager:
        step = manager.resume()
    assert_same(model.state_dict(), model_at(step).state_dict())
    return step


@pytest.mark.parametrize(
    ("rules", "kept"),
    [
        ("--last 2", [40, 50]),
        ("--every 20", [20, 40, 50]),
        ("--best 1", [20, 50]),
        ("--best 2 --metric acc --mode max", [20, 30, 50]),
    ],
)
def test_prune_keeps_what_the_rules_keep(cli, run, rules, kept):
    before = contents(run)
    assert cli.json("prune", run, *rules.split(), "--dry-run")["kept"] == kept
    assert contents(run) == before
    cli("prune", run, *rules.split())
    assert sorted(int(path.name[5:]) for path in run.glob("step-*")) == steps_in(run) == kept
    cli("verify", run)


def test_prune_leaves_a_save_in_flight_and_other_peoples_files(cli, run):
    (run / "step-00000060").mkdir()
    names = ["step-00000060/0123abcd-00000.safetensors", "step-00000060/manifest.json.0123abcd.tmp"]
    names += ["step-00000010/0123abcd-00000.safetensors", "step-00000020/notes.txt", "step-notes.txt"]
    for name in names:
        (run / name).write_text("not pruned")
    cli("prune", run, "--last", 1)
    assert steps_in(run) == [50]
    assert all((run / name).read_text() == "not pruned" for name in names)


def test_an_incomplete_checkpoint_does_not_displace_a_whole_one(cli, run):
    shard_of(run, 50).unlink()
    cli("prune", run, "--last", 1)
    assert resumed(run) == 40


def test_prune_across_nodes(cli, nodes):
    cli("prune", nodes[0], "--last", 1)
    assert steps_in(nodes[0]) == [10, 20]
    cli("prune", *nodes, "--last", 1)
    assert [[path.name for path in node.glob("step-*")] for node in nodes] == [["step-00000020"]] * 2


def test_abandoned_checkpoints_do_not_displace_the_line_that_goes_on(cli, run):
    with distckpt.CheckpointManager(run, {"model": model_at(0)}) as manager:
        manager.resume(20)
        manager.save(25)
    assert cli.json("prune", run, "--last", 2)["kept"] == [20, 50, 25]


def test_prune_spares_a_step_that_was_saved_anew_since_it_looked(cli, run, monkeypatch):
    def save_first(*arguments):
        monkeypatch.undo()
        with distckpt.CheckpointManager(run, {"model": model_at(10)}) as manager:
            manager.resume(0)
            manager.save(10)
        return garbage.expired(*arguments)

    monkeypatch.setattr(garbage, "expired", save_first)
    cli("prune", run, "--last", 1)
    assert steps_in(run) == [50, 10] and resumed(run) == 10


def test_prune_leaves_a_copy_under_another_name_whole(cli, run):
    before = contents(shutil.copytree(run / "step-00000010", run / "step-90000010"))
    for removed in ([10, 20, 30, 40], []):  # beside its original, and then alone
        assert cli.json("prune", run, "--last", 1)["removed"] == removed
        assert contents(run / "step-90000010") == before


def test_prune_removes_no_shard_of_a_manifest_that_it_could_not_read_again(cli, run, monkeypatch):
    def damage_first(*arguments):
        monkeypatch.undo()
        flip(run / "step-00000010/manifest.json")
        return garbage.expired(*arguments)

    shard = shard_of(run, 10)
    monkeypatch.setattr(garbage, "expired", damage_first)
    assert "step-00000010/manifest.json cannot be read" in cli.error("prune", run, "--last", 1)
    assert shard.exists()


def test_prune_refuses_two_runs_in_one_folder(cli, run, nodes):
    shutil.rmtree(run / "step-00000010")
    shutil.copytree(nodes[0] / "step-00000010", run / "step-00000010")
    assert "2 different runs" in cli.error("prune", run, "--last", 1)
    assert "2 different runs" in cli("list", run).err


def test_a_pin_holds_against_prune_and_against_the_running_job(cli, run):
    with distckpt.CheckpointManager(run, {"model": model_at(0)}, keep=1) as manager:
        manager.resume(skip=["optimizer", "progress"])
        cli("pin", run, "--step", 10, "--dry-run")
        cli("pin", run, "--step", "best")
        cli("pin", run / "step-00000030")
        cli("prune", run, "--last", 1)
        manager.save(60)
    assert steps_in(run) == [20, 30, 60]
    assert distckpt.list_checkpoints(run)[0].metrics["loss"] == 0.2
    cli("unpin", run, "--step", 20)
    assert cli.json("prune", run, "--last", 1)["removed"] == [20]


def test_a_pin_survives_the_job_removing_its_temporary_file(cli, run, monkeypatch):
    def tidy_first(temporary, final):
        monkeypatch.undo()
        os.unlink(temporary)
        os.replace(temporary, final)

    monkeypatch.setattr(os, "replace", tidy_first)
    cli("pin", run)
    assert distckpt.list_checkpoints(run)[-1].pinned


def test_copy_makes_one_whole_run_out_of_several_nodes(cli, nodes, tmp_path):
    whole = tmp_path / "whole"
    assert "all its nodes" in cli.error("copy", nodes[0], whole)
    cli("pin", *nodes, "--step", 10)
    cli("copy", *nodes, whole / "step-00000010", "--step", 10)
    assert resumed(whole) == 10
    cli("copy", *nodes, whole)
    assert resumed(whole) == 20
    assert [info.pinned for info in distckpt.list_checkpoints(whole)] == [True, False]


def test_copy_takes_a_damaged_shard_from_another_folder_or_leaves_nothing(cli, run, tmp_path):
    spare = shutil.copytree(run, tmp_path / "spare")
    flip(shard_of(run, 50))
    assert shard_of(run, 50).name in cli.error("copy", run, tmp_path / "out")
    assert not list((tmp_path / "out").glob("step-*"))
    assert "another copy" in cli("copy", run, spare, tmp_path / "out").err
    assert resumed(tmp_path / "out") == 50
    cli("copy", spare, run)
    cli("verify", run)


def test_copy_refuses_to_disturb_another_run_or_a_running_job(cli, run, nodes, tmp_path):
    before = contents(run)
    assert "another run" in cli.error("copy", *nodes, run)
    assert contents(run) == before
    cli("copy", run, other := tmp_path / "other", "--step", 40)
    with distckpt.CheckpointManager(other, {"model": model_at(0)}) as manager:
        manager.resume()
        manager.save(50, blocking=True)
        command = [sys.executable, "-m", "distckpt", "copy", run, other, "--step", "10"]
        assert "a job is writing" in subprocess.run(command, capture_output=True, text=True).stderr
    assert "different checkpoint" in cli.error("copy", run, other, "--step", 50)
    assert steps_in(other) == [40, 50]


def test_a_run_goes_to_object_storage_and_back(cli, run, s3_url, tmp_path):
    for step in (10, 20, 30):
        cli("copy", run, s3_url, "--step", step)
    cli("pin", s3_url, "--step", 10)
    assert cli.json("prune", s3_url, "--last", 1)["removed"] == [20]
    cli("verify", s3_url, "--finite")
    cli("copy", s3_url, tmp_path / "back")
    assert resumed(tmp_path / "back") == 30
    cli("export", s3_url, tmp_path / "out.pth", "--step", "best")
    assert_same(torch.load(tmp_path / "out.pth"), model_at(30).state_dict())
    assert cli.json("gather", s3_url, tmp_path / "zoo", "--metric", "loss")["models"][0]["step"] == 30


@pytest.mark.timeout(60)
def test_a_running_job_serves_requests(cli, run):
    with distckpt.CheckpointManager(run, {"model": model_at(0)}, every=timedelta(days=1)) as manager:
        step = manager.resume()
        cli("request", "save", run)
        while manager.maybe_save(step := step + 1) is None:
            pass
        saved = step
        cli("request", "stop", run / "step-00000010")
        with pytest.raises(distckpt.Preempted) as stopped:
            while True:
                manager.maybe_save(step := step + 1)
    assert (stopped.value.code, steps_in(run)[-2:]) == (0, [saved, step])
