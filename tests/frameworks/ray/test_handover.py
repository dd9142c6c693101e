"""Ray's folders, made from real runs. No cluster is started."""

import os
import shutil
from types import SimpleNamespace

import torch
from pyarrow.fs import LocalFileSystem

import distckpt
from distckpt.integrations.ray.handover import Handover
from distckpt.integrations.ray.options import RunSetup


def save_run(run, scores):
    with distckpt.CheckpointManager(run, {"values": torch.arange(5)}) as manager:
        for step, score in scores.items():
            manager.save(step, metrics={"score": score})


def handover_for(folder, directory, reported=()):
    keep = distckpt.Keep(best=1, metric="score", mode="max")
    setup = RunSetup(str(directory), {"keep": keep}, str(folder / "distckpt"), prunes_rays_list=False)
    return Handover(setup, SimpleNamespace(storage_filesystem=LocalFileSystem(), experiment_fs_path=folder), reported)


def reports(handover):
    handover.wait()
    return list(iter(handover.take, None))


def test_the_best_checkpoint_comes_before_a_newer_one_that_a_lagging_mirror_took_first(tmp_path):
    save_run(tmp_path / "disk", {1: 9, 2: 1, 3: 2})
    handover, found = handover_for(tmp_path, tmp_path / "disk"), []
    for name in ("step-00000003", "step-00000001"):
        shutil.copytree(tmp_path / "disk" / name, tmp_path / "distckpt" / name)
        handover.catch_up()
        found.append([metrics["step"] for _, metrics in reports(handover)])
    assert found == [[], [1, 3]]


def test_an_upload_that_ends_during_the_look_at_the_mirror_does_not_jump_the_queue(tmp_path, monkeypatch):
    save_run(tmp_path / "disk", {1: 1, 2: 9, 3: 2})
    list_checkpoints = distckpt.list_checkpoints

    def upload(step):
        name = f"step-{step:08d}"
        shutil.copytree(tmp_path / "disk" / name, tmp_path / "distckpt" / name, dirs_exist_ok=True)

    def list_and_upload(location):
        found = list_checkpoints(location)
        upload(3)
        return found

    upload(1)
    monkeypatch.setattr(distckpt, "list_checkpoints", list_and_upload)
    handover = handover_for(tmp_path, tmp_path / "disk")
    handover.catch_up()
    assert [metrics["step"] for _, metrics in reports(handover)] == [1]


def test_without_hard_links_it_copies_and_a_later_attempt_makes_only_what_follows_rays_last(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError("no hard links here")

    save_run(tmp_path / "distckpt", {1: 1, 2: 1, 3: 1})
    monkeypatch.setattr(os, "link", refuse)
    first = handover_for(tmp_path, tmp_path / "distckpt")
    first.catch_up()
    _, (second, _), third = reports(first)
    os.remove(f"{third[0]}/manifest.json")

    later = handover_for(tmp_path, tmp_path / "distckpt", reported=[second])
    later.catch_up()
    assert reports(later) == [third]
    assert distckpt.open_checkpoint(third[0]).read("values").tolist() == [0, 1, 2, 3, 4]


def test_a_folder_that_cannot_be_made_is_a_failure_and_no_report(tmp_path):
    save_run(tmp_path / "distckpt", {1: 1})
    handover = handover_for(tmp_path, tmp_path / "distckpt")
    handover.catch_up()
    ((path, _),) = reports(handover)
    shutil.rmtree(path)
    open(path, "x").close()

    handover = handover_for(tmp_path, tmp_path / "distckpt")
    handover.catch_up()
    (failure,) = reports(handover)
    assert failure.startswith("cannot hand the checkpoints") and path in failure
