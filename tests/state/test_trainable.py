"""Trainable saves little, and never so little that a resume would be wrong."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import distckpt
from distckpt import CheckpointManager, Trainable
from distckpt.state.capture import capture
from tests.state.common import read, resume, save, whole
from tests.support.ranks import run_ranks
from tests.support.training import assert_same, tiny_model


def partly_frozen(seed=0):
    model = tiny_model(seed)
    model[0].requires_grad_(False)
    return model


def step(model, **options):
    model(torch.randn(4, 4)).square().sum().backward()
    torch.optim.Adam(model.parameters(), **options).step()
    model.zero_grad()


def test_only_what_trains_and_the_buffers_are_saved(tmp_path, path_taken):
    step(model := partly_frozen())
    save(tmp_path, {"model": Trainable(model)})
    assert list(read(tmp_path, "model")) == [name for name in model.state_dict() if not name.startswith("0.")]
    for wrap in (Trainable, lambda module: module):
        resume(tmp_path, {"model": wrap(again := partly_frozen())})
        assert_same(again.state_dict(), model.state_dict())


def test_the_wrong_base_is_an_error_that_can_be_put_right(tmp_path):
    step(model := partly_frozen())
    save(tmp_path, {"model": Trainable(model)})
    other = partly_frozen()
    other[0].weight.data[5, 2] += 1e-6
    with CheckpointManager(tmp_path, {"model": Trainable(other)}) as manager:
        with pytest.raises(distckpt.StateMismatchError, match=r"model/0\.weight was frozen.*same base model"):
            manager.resume()
        assert_same(other[3].state_dict(), partly_frozen()[3].state_dict())
        other[0].load_state_dict(model[0].state_dict())
        manager.save(manager.resume() + 1)
    assert "0.weight" not in read(tmp_path, "model")


@pytest.mark.parametrize("recast", [lambda data: data.bfloat16(), lambda data: data.view(2, -1)])
def test_a_frozen_parameter_may_change_its_form_and_keep_its_bytes(tmp_path, recast):
    model = nn.Linear(4, 4).half()
    model.bias.requires_grad_(False).data.zero_()
    with CheckpointManager(tmp_path, {"model": Trainable(model)}) as manager:
        manager.save(1)
        model.bias.data = recast(model.bias.data)
        manager.save(2)
    again = nn.Linear(4, 4).half()
    again.bias.requires_grad_(False).data = model.bias.data.clone()
    resume(tmp_path, {"model": Trainable(again)})
    assert_same(again.state_dict(), model.state_dict())


def freeze_the_head(model):
    step(model)
    model[3].requires_grad_(False)


def thaw_for_a_while(model):
    step(model.requires_grad_(True), fused=True)
    model.requires_grad_(False)


CHANGES = {
    "frozen after training": freeze_the_head,
    "trained between two saves": thaw_for_a_while,
    "thawed": lambda model: step(model.requires_grad_(True)),
    "averaged through data": lambda model: model[0].weight.data.mul_(0.999),
    "replaced": lambda model: setattr(model[0], "weight", nn.Parameter(torch.ones(8, 4), False)),
    "loaded after resume": lambda model: model.load_state_dict(tiny_model(7).state_dict()),
}


@pytest.mark.parametrize("saves_first", [False, True])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_parameter_that_has_changed_is_saved_for_good(tmp_path, change, saves_first):
    with CheckpointManager(tmp_path, {"model": Trainable(model := partly_frozen())}) as manager:
        manager.resume()
        if saves_first:
            manager.save(1)
        change(model)
        manager.save(2)
    for _ in range(2):
        with CheckpointManager(
            tmp_path, {"model": Trainable(again := partly_frozen().requires_grad_(False))}
        ) as manager:
            manager.save(manager.resume() + 1)
        assert_same(again.state_dict(), model.state_dict())


def with_large_embedding():
    """So large that a sample of its values misses a row."""
    return nn.Sequential(nn.Embedding.from_pretrained(torch.zeros(5000, 16)), nn.Linear(16, 2))


REPLACEMENTS = {
    "storage": lambda layer, values: setattr(layer.weight, "data", values),
    "parameter": lambda layer, values: setattr(layer, "weight", nn.Parameter(values, False)),
}


@pytest.mark.parametrize("replace", REPLACEMENTS.values(), ids=REPLACEMENTS)
def test_a_frozen_parameter_that_is_replaced_is_saved_if_one_row_differs(tmp_path, replace):
    with CheckpointManager(tmp_path, {"model": Trainable(model := with_large_embedding())}) as manager:
        manager.resume()
        replace(model[0], model[0].weight.clone())
        manager.save(1, blocking=True)
        assert "0.weight" not in manager.peek("model")
        replace(model[0], model[0].weight.index_fill(0, torch.tensor(7), 1).clone())
        manager.save(2)
    resume(tmp_path, {"model": Trainable(again := with_large_embedding())})
    assert_same(again.state_dict(), model.state_dict())


def test_one_row_that_is_written_through_data_is_saved(tmp_path, path_taken):
    def make():
        torch.manual_seed(0)
        return with_large_embedding().append(nn.Linear(500, 500).requires_grad_(False))

    with CheckpointManager(tmp_path, state := {"model": Trainable(model := make())}) as manager:
        manager.resume()
        model[0].weight.data[7] = 1
        quick = capture(state, 1, quick=True)  # as for a snapshot
        assert "model/0.weight" in [leaf.name for leaf in quick.leaves]
        model[2].weight.data[7, 7] = 1
        manager.save(1)
    resume(tmp_path, {"model": Trainable(again := make())})
    assert_same(again.state_dict(), model.state_dict())
    assert "2.bias" not in read(tmp_path, "model")


def written_on_one_rank(rank, folder):
    for name, wrap in (("sharded", fully_shard), ("replicated", DistributedDataParallel)):
        with CheckpointManager(folder / name, {"model": Trainable(model := wrap(with_large_embedding()))}) as manager:
            manager.resume()
            table = next(model.parameters()).data
            (table.to_local() if name == "sharded" else table)[7] = rank
            manager.save(1)
        resume(folder / name, {"model": Trainable(again := wrap(with_large_embedding()))})
        assert_same(whole(again.state_dict()), whole(model.state_dict()))


def test_a_row_that_only_one_rank_has_written_is_saved_by_all(tmp_path):
    run_ranks(2, written_on_one_rank, tmp_path)


def test_a_fork_keeps_what_it_loaded_into_frozen_parameters(tmp_path):
    step(parent := tiny_model())
    save(tmp_path / "parent", {"model": parent})
    for _ in range(2):
        with CheckpointManager(tmp_path / "fork", {"model": Trainable(model := partly_frozen())}) as manager:
            if not manager.resume():
                manager.save(manager.load(tmp_path / "parent"))
        assert_same(model.state_dict(), parent.state_dict())


def sharded_runs(rank, folder):
    def make(wrap):
        model = partly_frozen()
        model[0].bias = nn.Parameter(torch.ones(1), False)  # leaves a shard empty
        model[1], model[2] = nn.Identity(), nn.Identity()
        return wrap(model)

    with CheckpointManager(folder, {"model": Trainable(model := make(fully_shard))}) as manager:
        manager.resume()
        for number in (1, 2):
            step(model)
            manager.save(number, blocking=True)
        assert list(manager.peek("model")) == ["3.weight", "3.bias"]
        resume(folder, {"model": Trainable(again := make(DistributedDataParallel))})
        assert_same(whole(again.module.state_dict()), whole(model.state_dict()))
        with torch.no_grad():
            model[0].bias += 1
        manager.save(3)
    resume(folder, {"model": Trainable(again := make(fully_shard))})
    assert_same(whole(again.state_dict()), whole(model.state_dict()))


def test_fingerprints_do_not_depend_on_the_sharding(tmp_path):
    run_ranks(3, sharded_runs, tmp_path)
