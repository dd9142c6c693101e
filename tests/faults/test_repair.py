"""Whatever is found damaged is repaired from any tier, and no save waits for that."""

import json
import shutil
import threading

import pytest
import torch.distributed as dist

from distckpt import list_checkpoints, open_checkpoint
from distckpt.cli import run as command
from tests.support.faults import Job, flip, intercepted, resumed, saved, shards_of, step_path, steps_in, warnings_logged
from tests.support.ranks import run_ranks

HARMS = {"flip": flip, "cut": lambda path: path.write_bytes(path.read_bytes()[:-1]), "remove": lambda p: p.unlink()}


@pytest.mark.parametrize(
    ("home", "harm"), [("run", "flip"), ("run", "cut"), ("run", "remove"), ("mirror", "cut"), ("mirror", "remove")]
)
def test_the_disks_and_the_mirror_repair_each_other(tmp_path, home, harm):
    saved(tmp_path / "run", 1, mirror=tmp_path / "mirror")
    HARMS[harm](shards_of(tmp_path / home, 1)[0])
    assert resumed(tmp_path / "run", mirror=tmp_path / "mirror") == 1
    open_checkpoint(tmp_path / home).verify()


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("home", ["run", "mirror"])
def test_a_damaged_manifest_is_repaired_from_the_other_home(tmp_path, home, step):
    for each in 1, 2:
        saved(tmp_path / "run", each, mirror=tmp_path / "mirror")
    flip(step_path(tmp_path / home, step) / "manifest.json")
    assert resumed(tmp_path / "run", mirror=tmp_path / "mirror") == 2
    open_checkpoint(tmp_path / home, step).verify()


def test_a_local_copy_that_an_upload_finds_damaged_is_repaired(tmp_path):
    run_ranks(2, save_on_nodes, tmp_path, 1)
    flip(shards_of(tmp_path / "0", 1)[0])
    flip(shards_of(tmp_path / "1", 1)[1])
    run_ranks(2, save_on_nodes, tmp_path, 2, tmp_path / "mirror")
    for home in ("0", "1", "mirror"):
        open_checkpoint(tmp_path / home, 1).verify()


def save_on_nodes(rank, root, step, mirror=None):
    with Job(root / str(rank), mirror=mirror) as job:
        job.resume(0)
        job.put(step, pin=True)


def test_a_rotten_old_checkpoint_is_a_warning_in_every_later_job(tmp_path):
    with Job(tmp_path / "run") as job:
        job.put(1, pin=True)
        job.put(2)
    flip(shards_of(tmp_path / "run", 1)[0])
    for step in (3, 5):
        with warnings_logged() as warnings:
            saved(tmp_path / "run", step, step + 1, mirror=tmp_path / "mirror")
        assert sum("Step 1 is damaged" in warning for warning in warnings) == 1
        assert steps_in(tmp_path / "mirror")[-1] == step + 1


def test_verify_repairs_on_request_what_another_folder_has_whole(tmp_path, capsys):
    with Job(tmp_path / "run", mirror=tmp_path / "mirror") as job:
        for step in range(1, 6):
            job.put(step)
            job.record(step, {"loss": step})
            job.wait()
    flip(shards_of(tmp_path / "run", 1)[0])
    flip(shards_of(tmp_path / "mirror", 2)[0])
    shards_of(tmp_path / "run", 3)[0].unlink()
    flip(step_path(tmp_path / "mirror", 3) / "manifest.json")
    flip(step_path(tmp_path / "run", 4) / "labels.json")
    for home in ("run", "mirror"):
        flip(shards_of(tmp_path / home, 5)[0])
    folders = [str(tmp_path / "run"), str(tmp_path / "mirror")]
    assert command(["verify", "--repair", "--json", *folders]) == 1
    report = json.loads(capsys.readouterr().out)
    assert [each["status"] for each in report["checkpoints"]] == ["repaired"] * 4 + ["damaged"]
    for home in ("run", "mirror"):
        for step in range(1, 5):
            open_checkpoint(tmp_path / home, step).verify()
        assert [(info.pinned, info.metrics) for info in list_checkpoints(tmp_path / home)][3] == (False, {"loss": 4})


def four_saves(rank, root):
    saved(root / str(rank), 1, 2, 3, 4)


def save_during_repairs(rank, root):
    repairing, saving, written = threading.Event(), threading.Event(), []

    def before(_, path):
        if path.endswith(".tmp") and "manifest" in path:
            written.append(int(path.split("step-")[1][:8]))
            repairing.set()
            saving.wait(60)

    with intercepted(root / "1", before, ["replace"]), Job(root / str(rank)) as job:
        job.resume()
        if rank == 1:
            repairing.wait(60)
        dist.barrier()
        job.put(5)
        saving.set()
    return written


def test_a_save_goes_before_the_repairs_that_have_not_begun(tmp_path):
    run_ranks(2, four_saves, tmp_path)
    shutil.rmtree(tmp_path / "1")
    assert run_ranks(2, save_during_repairs, tmp_path)[1] == [4, 5, 3, 2, 1]
    for step in range(1, 6):
        open_checkpoint(tmp_path / "1", step).verify()


def test_verify_names_a_copy_that_it_has_put_back(tmp_path, capsys):
    run, mirror = tmp_path / "run", tmp_path / "mirror"
    saved(run, 1, mirror=mirror)
    (lost,) = shards_of(mirror, 1)
    contents = lost.read_bytes()
    lost.unlink()
    assert command(["verify", str(mirror)]) == 1
    capsys.readouterr()
    assert command(["verify", "--repair", "--json", str(run), str(mirror)]) == 0
    assert json.loads(capsys.readouterr().out)["repaired"] == [str(lost)]
    assert lost.read_bytes() == contents
