"""A fall-back gives exactly what the older step would have given, had the damaged one never been tried."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import distckpt
from distckpt import CheckpointManager, Trainable
from distckpt.restore import fill
from distckpt.storage.direct import DiskFile
from tests.state.common import Wrapper, resume, whole
from tests.support.cuda import memory_limit, run_on_cuda
from tests.support.faults import flip, shards_of
from tests.support.ranks import run_ranks
from tests.support.training import assert_same

SIZE = 1 << 18  # elements, so that each tensor spans several blocks


def layer(value):
    result = nn.Linear(SIZE // 4, 4, bias=False)
    result.weight.data.fill_(value)
    return result


def make(value, grown):
    """What is `grown` joins the run between its two checkpoints."""
    network = nn.Sequential(layer(0).requires_grad_(False), layer(value))
    wrapped = nn.ModuleDict({"old": layer(value)})
    progress = {"old": torch.full((SIZE,), value)}
    state = {"adapter": Trainable(network), "wrapped": Wrapper(wrapped), "progress": progress}
    if grown:
        grow(state, value)
    return state


def grow(state, value):
    state["wrapped"].model["new"] = layer(value)
    state["progress"] |= {"tensor": torch.full((SIZE,), value), "array": np.full(SIZE, value), "module": layer(value)}


def values(state):
    progress = {key: item.weight if key == "module" else item for key, item in state["progress"].items()}
    return whole([state["adapter"].module.state_dict(), state["wrapped"].state_dict(), progress])


def save_two_steps(folder):
    with CheckpointManager(folder, state := make(1.0, grown=False)) as manager:
        manager.save(manager.resume() + 1)
        grow(state, 2.0)
        state["adapter"].module[0].requires_grad_(True).weight.data.fill_(2.0)
        manager.save(2)
    return values(state)


def fall_back(rank, folder, reread_bytes):
    fill.REREAD_BYTES = reread_bytes
    newest = save_two_steps(folder)
    resume(folder, state := make(3.0, grown=True))
    assert_same(values(state), newest)
    resume(folder, state := make(3.0, grown=True), step=1)
    expected = values(state)
    file = shards_of(folder, 2)[0]
    for offset in (-1, file.stat().st_size // 2):
        if rank == 0:
            flip(file, offset)
        state = make(3.0, grown=True)
        assert resume(folder, state) == 1
        assert_same(values(state), expected)
        if rank == 0:
            flip(file, offset)


@pytest.mark.parametrize(("world", "reread_bytes"), [(1, fill.REREAD_BYTES), (2, 0)])
def test_what_only_the_damaged_step_had_keeps_its_values(tmp_path, world, reread_bytes):
    run_ranks(world, fall_back, tmp_path, reread_bytes)


def test_a_base_that_had_thawed_stays_whole_in_a_plain_module_too(tmp_path):
    save_two_steps(tmp_path)
    flip(shards_of(tmp_path, 2)[0])
    network = make(3.0, grown=False)["adapter"].module
    assert resume(tmp_path, {"adapter": network}) == 1
    assert [each.weight.unique().tolist() for each in network] == [[0], [1]]


def test_a_large_state_that_older_steps_have_too_is_read_once(tmp_path, monkeypatch):
    monkeypatch.setattr(fill, "REREAD_BYTES", 0)
    with CheckpointManager(tmp_path, state := make(1.0, grown=True)) as manager:
        manager.save(1)
        size = manager.save(2).result().nbytes
    counts, read_into = [], DiskFile.read_into
    monkeypatch.setattr(
        DiskFile, "read_into", lambda file, at, into: counts.append(len(into)) or read_into(file, at, into)
    )
    resume(tmp_path, again := make(2.0, grown=True))
    assert_same(values(again), values(state))
    assert size <= sum(counts) < 1.1 * size


def falling_back_in_little_memory(rank, folder):
    def start():
        model = layer(1.0).cuda()
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    with CheckpointManager(folder, state := start()) as manager:
        for step in (1, 2, 3):
            state["model"].weight.grad = torch.ones_like(state["model"].weight)
            state["optimizer"].step()
            manager.save(step)
    for step in (2, 3):
        flip(shards_of(folder, step)[0])
    state = start()
    with memory_limit(3 * state["model"].weight.nbytes):  # the moments take two
        assert resume(folder, state) == 1


def test_the_memory_of_a_failed_attempt_is_free_for_the_next(tmp_path):
    run_on_cuda(1, falling_back_in_little_memory, tmp_path)


def test_a_blend_that_could_not_be_foreseen_is_an_error(tmp_path, monkeypatch):
    """The oldest step and the one before the newest both have the tensor, but the one that is left does not."""
    monkeypatch.setattr(fill, "REREAD_BYTES", 0)
    full = {"a": torch.ones(SIZE), "b": torch.ones(SIZE)}
    with CheckpointManager(tmp_path, state := {}) as manager:
        for step, progress in enumerate([full, {"a": full["a"]}, full, full], 1):
            state["progress"] = progress
            manager.save(step)
    for step in (3, 4):
        flip(shards_of(tmp_path, step)[0])
    with pytest.raises(distckpt.StateMismatchError, match=r"progress/b is not in this checkpoint.*resume\(step=2\)"):
        resume(tmp_path, {"progress": copy.deepcopy(full)})
