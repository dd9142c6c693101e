"""`load_weights` from distckpt's own checkpoints."""

import logging
import shutil

import numpy as np
import pytest
import torch
from torch import nn

import distckpt
from distckpt import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    Keep,
    StateMismatchError,
    Trainable,
    load_weights,
)
from distckpt.comm.channel import Channel
from distckpt.storage.local import LocalStorage
from tests.support.ranks import run_ranks
from tests.weights.models import assert_same, net, sharded
from tests.weights.test_ranks import own_disk


def save_steps(folder, steps, **options):
    """Each step holds `net(step)`."""
    model = net()
    with distckpt.CheckpointManager(folder, {"model": model}, **options) as manager:
        manager.resume()
        for step in steps:
            model.load_state_dict(net(step).state_dict())
            manager.save(step, metrics={"loss": abs(step - 2)})


def shards_of(folder, step):
    return sorted(folder.glob(f"step-*{step}/*.safetensors"))


def flip_data(shard):
    """Every block of it."""
    data = bytearray(shard.read_bytes())
    for at in range(8 + int.from_bytes(data[:8], "little"), len(data), 1 << 16):
        data[at] ^= 1
    shard.write_bytes(data)


def test_a_step_is_chosen_by_number_or_as_the_best(tmp_path):
    save_steps(tmp_path, [1, 2, 3], keep=Keep(last=3, best=1, metric="loss", mode="min"))
    for step, seed in (None, 3), (1, 1), ("best", 2):
        load_weights(model := net(), tmp_path, step=step)
        assert_same(model, net(seed))
    with pytest.raises(CheckpointNotFoundError, match="no checkpoint of step 7"):
        load_weights(model, tmp_path, step=7)
    torch.save(model.state_dict(), tmp_path / "a.pth")
    with pytest.raises(CheckpointError, match="`step` chooses"):
        load_weights(model, tmp_path / "a.pth", step=1)


def with_lost_bytes(rank, folder):
    save_steps(folder, [1, 2, 3])
    if rank == 0:
        shards_of(folder, 3)[-1].unlink()
        flip_data(shards_of(folder, 2)[0])
    torch.distributed.barrier()
    load_weights(model := net(), folder)
    assert_same(model, net(1))
    with pytest.raises(CorruptCheckpointError, match="no disk has"):
        load_weights(model, folder, step=3)


@pytest.mark.parametrize("world", [1, 2])
def test_missing_and_damaged_shards_lead_to_an_older_step_on_any_number_of_ranks(tmp_path, world):
    run_ranks(world, with_lost_bytes, tmp_path)


def test_a_step_that_is_pruned_while_it_is_read_is_not_called_corrupt(tmp_path, monkeypatch, caplog):
    save_steps(tmp_path / "run", [1], keep=1)
    shutil.copytree(tmp_path / "run", tmp_path / "later")
    save_steps(tmp_path / "later", [2], keep=1)
    really_open = LocalStorage.open

    def open_after_the_job_has_moved_on(self, name, **options):
        if name.endswith(".safetensors") and (tmp_path / "later").exists():
            shutil.rmtree(tmp_path / "run")
            (tmp_path / "later").rename(tmp_path / "run")
        return really_open(self, name, **options)

    monkeypatch.setattr(LocalStorage, "open", open_after_the_job_has_moved_on)
    with caplog.at_level(logging.WARNING):
        load_weights(model := net(), tmp_path / "run")
    assert_same(model, net(2))
    assert not caplog.records


def wide(seed):
    torch.manual_seed(seed)
    model = nn.Sequential()
    model.backbone = nn.Linear(1000, 1000)  # 4 MB
    return model


def only_on_rank_0(rank, root):
    disk, alone = own_disk(rank, root), torch.distributed.new_group([0])
    source = wide(7)
    if rank == 0:
        optimizer = torch.optim.Adam(source.parameters())
        source(torch.ones(1000)).sum().backward()
        optimizer.param_groups[0]["lr"] = 0
        optimizer.step()
        state = {"model": source, "ema": wide(8), "optimizer": optimizer, "progress": {"losses": np.ones(3)}}
        with distckpt.CheckpointManager("run", state, process_group=alone) as manager:
            manager.save(1)

    received, receive = [], Channel.receive

    def counting(self, peer, buffer):
        received.append(len(buffer))
        receive(self, peer, buffer)

    Channel.receive = counting
    report = load_weights(model := sharded(wide(rank)), disk / "run")
    nbytes = sum(received)
    assert_same(model, source)
    assert not list(disk.glob("tmp/*"))
    assert report.extras["progress"]["losses"].tolist() == [1, 1, 1]
    if rank == 0:
        assert_same(report.extras["ema"], wide(8))
    else:
        with pytest.raises(CheckpointNotFoundError):
            report.extras["ema"]

    # What the model's own tensors cannot take in travels too.
    load_weights(model, disk / "run", entry="ema", transform=lambda state: {n: 2 * v for n, v in state.items()})
    assert_same(model, {name: 2 * value for name, value in wide(8).state_dict().items()})
    return nbytes


def test_a_rank_without_the_files_receives_only_its_part_of_the_weights(tmp_path):
    assert 2e6 < run_ranks(2, only_on_rank_0, tmp_path)[1] < 3.2e6  # of 16 MB


def tuned(base_seed, head_seed):
    model = net(base_seed)
    model.backbone.requires_grad_(False)
    model.head.load_state_dict(net(head_seed).head.state_dict())
    return model


def from_a_trainable(rank, folder):
    with distckpt.CheckpointManager(folder, {"model": Trainable(tuned(1, 2))}) as manager:
        manager.save(1)
    for model in tuned(1, 3), sharded(tuned(1, 3)):
        assert load_weights(model, folder).is_complete
        assert_same(model, tuned(1, 2))
    load_weights(Trainable(model := tuned(1, 3)), folder)
    assert_same(model, tuned(1, 2))
    assert load_weights(net(1).backbone, folder, prefix="backbone").is_complete

    with pytest.raises(StateMismatchError, match=r"(?s)backbone\.fc.*same base model"):
        load_weights(model := tuned(5, 3), folder)
    assert_same(model, tuned(5, 3))
    assert load_weights(model, folder, strict=False).missing == ["backbone.fc.weight", "backbone.fc.bias"]
    assert_same(model.head, net(2).head)


def test_a_trainable_checkpoint_is_complete_on_the_base_that_it_was_trained_on(tmp_path):
    run_ranks(2, from_a_trainable, tmp_path)


def test_a_list_of_pipeline_chunks_is_one_model(tmp_path):
    source = tuned(1, 2)
    chunks = [Trainable(nn.ModuleDict({name: child})) for name, child in source.named_children()]
    with distckpt.CheckpointManager(tmp_path, {"stages": chunks}) as manager:
        manager.save(1)
    for entry in None, "stages":
        load_weights(model := tuned(1, 3), tmp_path, entry=entry)
        assert_same(model, source)


def from_different_runs(rank, root):
    groups = [torch.distributed.new_group([number]) for number in range(2)]
    save_steps(root / str(rank), [rank + 1], process_group=groups[rank])
    with pytest.raises(CheckpointError, match="collective=False"):
        load_weights(net(), root / str(rank))
    with pytest.raises(CheckpointError, match="same step"):
        load_weights(net(), root / "0", step=rank)
    load_weights(model := net(), root / str(rank), collective=False)
    assert_same(model, net(rank + 1))


def test_ranks_that_name_different_runs_or_steps_are_told(tmp_path):
    run_ranks(2, from_different_runs, tmp_path)
