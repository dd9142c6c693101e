"""`save_checkpoint` and `load_checkpoint`."""

import os
import shutil
import signal
import threading
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import distckpt
from distckpt import list_checkpoints, load_checkpoint, open_checkpoint, save_checkpoint
from distckpt.extend import SaveQueue
from distckpt.storage.local import LocalStorage
from tests.support.ranks import run_ranks, try_ranks
from tests.support.training import assert_same


def job(seed, shard=False):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 6), nn.Dropout(0.5), nn.Linear(6, 2))
    if shard:
        fully_shard(model)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


def train(state, steps):
    for _ in range(steps):
        state["model"](torch.randn(3, 4)).square().mean().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
    return state["model"].state_dict()


def before_manifests(monkeypatch, action):
    write = LocalStorage.write

    def wrapped(storage, name, blocks, **options):
        if name.endswith("manifest.json"):
            action()
        write(storage, name, blocks, **options)

    monkeypatch.setattr(LocalStorage, "write", wrapped)


@pytest.mark.parametrize("blocking", [True, False])
def test_a_job_continues_as_if_it_had_never_saved(tmp_path, blocking):
    undisturbed = train(job(0), 5)
    train(first := job(0), 2)
    pending = save_checkpoint(tmp_path / "latest", first, step=2, blocking=blocking)
    assert pending.done() or not blocking
    train(first, 1)
    second = job(1)
    assert load_checkpoint(tmp_path / "latest", second) == 2
    assert_same(train(second, 3), undisturbed)


def test_each_save_replaces_the_last_whatever_its_step_and_entries(tmp_path):
    save_checkpoint(tmp_path, {"a": {"value": 1}, "b": {"value": 1}}, step=9)
    for value, step in enumerate([3, 3, 0, 12], 2):
        save_checkpoint(tmp_path, {"a": {"value": value}}, step=step)
        assert [info.step for info in list_checkpoints(tmp_path)] == [step]
        assert open_checkpoint(tmp_path).read("a") == {"value": value}


def killed_before_the_commit(rank, path):
    before_manifests(pytest.MonkeyPatch(), lambda: os.kill(os.getpid(), signal.SIGKILL))
    save_checkpoint(path, {"progress": {"value": "new"}})


@pytest.mark.parametrize("save_old", [save_checkpoint, lambda path, state: torch.save(state, path)])
def test_a_save_that_is_killed_leaves_the_old_one(tmp_path, save_old):
    save_old(path := tmp_path / "latest.pt", state := {"progress": {"value": "old"}})
    (outcome,) = try_ranks(1, killed_before_the_commit, path)
    assert outcome.status == -signal.SIGKILL
    load_checkpoint(path, loaded := {"progress": {"value": None}})
    assert loaded == state

    info = save_checkpoint(path, {"progress": {"value": "next"}}).result()
    assert open_checkpoint(info.path).read("progress") == {"value": "next"}
    assert [each.name for each in tmp_path.iterdir()] == ["latest.pt"]


def test_a_link_is_replaced_and_what_it_led_to_stays(tmp_path):
    save_checkpoint(tmp_path / "best", {"progress": {}}, step=1)
    (tmp_path / "last").symlink_to("best")
    save_checkpoint(tmp_path / "last", {"progress": {}}, step=2)
    assert [open_checkpoint(tmp_path / name).info.step for name in ("best", "last")] == [1, 2]


def test_a_managers_run_is_not_replaced_even_if_it_began_as_one_checkpoint(tmp_path):
    save_checkpoint(tmp_path, state := {"progress": {}}, step=1)
    with distckpt.CheckpointManager(tmp_path, state) as manager:
        info = manager.save(manager.resume() + 1).result()
    for path in (tmp_path, info.path):
        with pytest.raises(distckpt.InvalidArgumentError, match="CheckpointManager"):
            save_checkpoint(path, state, step=3)
    assert [info.step for info in list_checkpoints(tmp_path)] == [1, 2]


def failing_in_the_background(rank, path):
    def fill_disk():
        raise OSError(28, "No space left on device")

    save_checkpoint(path, state := {"progress": {}}, step=1)
    with pytest.MonkeyPatch.context() as patch:
        before_manifests(patch, fill_disk)
        save_checkpoint(path, state, step=2, blocking=False)
        with pytest.raises(distckpt.CheckpointError, match=r"step 2 failed.*No space"):
            load_checkpoint(path, state)
    return load_checkpoint(path, state)


def test_the_next_call_raises_the_failure_of_a_background_save_on_every_rank(tmp_path):
    assert run_ranks(2, failing_in_the_background, tmp_path) == [1, 1]


def test_a_state_that_is_no_mapping_is_refused(tmp_path):
    for call in (save_checkpoint, load_checkpoint):
        with pytest.raises(distckpt.InvalidArgumentError, match="must map names"):
            call(tmp_path, nn.Linear(1, 1))


def saving_shards(rank, path):
    state = job(0, shard=True)
    for step in (1, 2, 3):
        weights = train(state, 1)
        save_checkpoint(path, state, step=step, blocking=False)
    assert load_checkpoint(path, job(1, shard=True)) == 3
    return {name: tensor.full_tensor() for name, tensor in weights.items()}


def test_the_shards_of_two_ranks_replace_a_file_and_load_in_one_process(tmp_path):
    Path(path := tmp_path / "latest.pt").write_bytes(b"an old file")
    weights, _ = run_ranks(2, saving_shards, path)
    state = job(1)
    assert load_checkpoint(path, state) == 3
    assert_same(dict(state["model"].state_dict()), weights)
    assert len(list_checkpoints(path)) == 1


def scheduled_job(seed, shard=False):
    state = job(seed, shard)
    return state | {"scheduler": torch.optim.lr_scheduler.StepLR(state["optimizer"], 1, 0.5)}


def loading_state_dicts(rank, path, shard):
    state, loaded = scheduled_job(0, shard), scheduled_job(1, shard)
    train(state, 2)
    state["scheduler"].step()
    save_checkpoint(path, {name: obj.state_dict() for name, obj in state.items()})
    expected = train(state, 2)
    load_checkpoint(path, loaded)
    assert loaded["scheduler"].state_dict() == state["scheduler"].state_dict()
    for name, tensor in train(loaded, 2).items():
        assert torch.equal(*(each.to_local() if shard else each for each in (tensor, expected[name])))


def test_state_dicts_load_into_their_objects_as_from_a_torch_file(tmp_path):
    loading_state_dicts(0, tmp_path, shard=False)
    with pytest.raises(distckpt.StateMismatchError, match="names or shapes of model differ"):
        load_checkpoint(tmp_path, {"model": nn.Linear(3, 3)})
    with pytest.raises(distckpt.StateMismatchError, match="StepLR here"):
        load_checkpoint(tmp_path, scheduled_job(1), rename={"scheduler": "model"})


def test_the_state_dicts_of_shards_load_into_their_objects(tmp_path):
    run_ranks(2, loading_state_dicts, tmp_path, True)


@pytest.mark.parametrize("spelling", ["~/latest.pt", "file://{}/latest.pt"])
def test_a_file_is_replaced_however_its_path_is_spelled(tmp_path, monkeypatch, spelling):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "latest.pt").write_bytes(b"an old file")
    save_checkpoint(spelling.format(tmp_path), job(0), step=3)
    assert load_checkpoint(tmp_path / "latest.pt", job(1)) == 3


def test_a_link_is_followed_if_a_slash_ends_the_path(tmp_path):
    (tmp_path / "scratch").mkdir()
    (tmp_path / "link").symlink_to("scratch")
    save_checkpoint(f"{tmp_path}/link/", job(0), step=3)
    assert (tmp_path / "link").is_symlink()
    assert load_checkpoint(tmp_path / "scratch", job(1)) == 3


def test_the_order_of_torch_save_is_refused_with_the_right_one(tmp_path):
    with pytest.raises(distckpt.InvalidArgumentError, match="path comes first"):
        save_checkpoint(job(0), tmp_path)


def test_a_queue_removes_the_path_that_was_meant_when_it_was_asked(tmp_path, monkeypatch):
    for folder in ("here", "there"):
        save_checkpoint(tmp_path / folder / "old", {"x": {}})
    queue, moved = SaveQueue(), threading.Event()
    monkeypatch.chdir(tmp_path / "here")
    before_manifests(monkeypatch, lambda: moved.wait(60))
    queue.save("new", {"x": {}})
    queue.remove("old")
    monkeypatch.chdir(tmp_path / "there")
    moved.set()
    queue.close()
    assert [path.parent.name for path in tmp_path.glob("*/old")] == ["there"]


def test_a_queue_saves_after_the_removal_of_the_same_path_in_another_spelling(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_checkpoint("last", {"x": {}}, step=1)
    queue = SaveQueue()
    queue.save("best", {"x": {"large": torch.ones(1 << 22)}})
    queue.remove("last")
    queue.save("./last/", {"x": {}}, step=2)
    queue.close()
    assert load_checkpoint("last", {"x": {}}) == 2


def test_a_later_checkpoint_that_is_copied_over_another_replaces_it(tmp_path):
    later, loaded = job(1), job(2)
    save_checkpoint(tmp_path / "target", job(0), step=7)
    save_checkpoint(tmp_path / "source", later, step=3)
    shutil.copytree(tmp_path / "source", tmp_path / "target", dirs_exist_ok=True)
    assert load_checkpoint(tmp_path / "target", loaded) == open_checkpoint(tmp_path / "target").info.step == 3
    assert_same(loaded["model"].state_dict(), later["model"].state_dict())
