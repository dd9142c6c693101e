"""Listing a run folder, and removing from it."""

import pytest

from distckpt.format.labels import Labels
from distckpt.run.folder import RunFolder
from distckpt.run.garbage import delete_checkpoint
from distckpt.run.run import Run
from distckpt.storage import open_storage
from tests.format.records import commit, write_step


@pytest.fixture
def folder(tmp_path):
    return RunFolder(open_storage(tmp_path))


def files(root):
    return sorted(str(path.relative_to(root)) for path in root.rglob("*"))


def test_a_listing_tells_commits_leftovers_and_damage_apart(tmp_path, folder):
    (write_step(tmp_path, commit(1)) / "00000001-00001.safetensors").write_bytes(b"short")
    (write_step(tmp_path, commit(2)) / "manifest.json").rename(tmp_path / "step-00000020/manifest.json.0123abcd.tmp")
    (write_step(tmp_path, commit(3)) / "manifest.json").write_bytes(b"")
    (write_step(tmp_path, commit(4)) / "manifest.json").write_bytes(b'{"format":"distckpt","version":4}')
    write_step(tmp_path, commit(5)).rename(tmp_path / "step-00000050.old")
    short, unfinished, damaged, newer = folder.scan().values()
    assert (short.commit, short.wrong_size) == (commit(1), (1,))
    assert (unfinished.commit, unfinished.problem, unfinished.shards) == (None, None, {"00000002": (0, 1)})
    assert unfinished.temporary == ("manifest.json.0123abcd.tmp",)
    assert "is empty" in damaged.problem and not damaged.fatal
    assert "version 4" in newer.problem and newer.fatal


def test_a_step_folder_is_known_under_any_name(tmp_path):
    moved = write_step(tmp_path, commit(1)).rename(tmp_path / "best")
    assert RunFolder(open_storage(moved)).scan()[""].commit == commit(1)


def test_a_replaced_manifest_is_read_again(tmp_path, folder):
    for made in (commit(1), commit(2, step=10)):
        write_step(tmp_path, made)
        assert folder.scan()["step-00000010"].commit == made


def test_damaged_labels_count_as_a_pin(tmp_path, folder):
    step, labels = write_step(tmp_path, commit(1)), Labels("00000001", 5, False, {"loss": float("inf")}, False)
    folder.update_labels(step.name, labels)
    assert folder.scan()[step.name].labels == labels
    (step / "labels.json").write_bytes(b"{}")
    assert folder.scan()[step.name].labels.pinned


def test_removal_takes_only_the_unwanted_checkpoints_own_files(tmp_path, folder):
    steps = [write_step(tmp_path, commit(sequence)) for sequence in (1, 2, 3, 4)]
    folder.update_labels(steps[0].name, Labels("00000001", 1, False, {}, False))
    (steps[1] / "model.safetensors").write_text("the user's")
    (steps[2] / "manifest.json").write_text("damaged")
    spared = [name for name in files(tmp_path) if name.startswith((steps[2].name, steps[3].name))]
    run = Run.open(tmp_path)
    catalog = run.survey()
    assert [delete_checkpoint(run, catalog, each) for each in catalog.commits[:-1]] == [[], []]
    assert files(tmp_path) == ["step-00000020", "step-00000020/model.safetensors", *spared]
