"""`load(grow=True)`, against a model and an optimizer that were enlarged by hand."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.functional import pad

from distckpt import CheckpointManager, InvalidArgumentError, StateMismatchError
from tests.support.ranks import run_ranks
from tests.support.training import assert_same, contents

OPTIMIZERS = {
    "AdamW": lambda parameters: torch.optim.AdamW(parameters, amsgrad=True),
    "SGD": lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9),
    "Adafactor": torch.optim.Adafactor,
}


def build(words, optimizer=OPTIMIZERS["AdamW"], width=4, wrap=lambda model: model):
    torch.manual_seed(words)
    model = nn.Sequential(nn.Embedding(words, width), nn.Linear(width, width), nn.Linear(width, words))
    model[2].weight = model[0].weight
    model = wrap(model)
    return {"model": model, "optimizer": optimizer(model.parameters())}


def train(state, words):
    for _ in range(2):
        state["model"](torch.arange(words)).square().mean().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()


def saved_run(folder, words, *options):
    train(state := build(words, *options), words)
    with CheckpointManager(folder, state) as manager:
        manager.save(2)
    return contents(state)


def grown_by_hand(old, words, *options):
    state = build(words, *options)
    for name, tensor in state["model"].state_dict().items():
        tensor[: len(old["model"][name])] = old["model"][name]
    for index, parameter in enumerate(state["model"].parameters()):
        moments = old["optimizer"]["state"][index]
        for name, tensor in moments.items():
            if tensor.ndim and name != "col_var":
                moments[name] = pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, len(parameter) - len(tensor)))
    state["optimizer"].load_state_dict(old["optimizer"])
    return state


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_it_trains_on_as_one_that_was_grown_by_hand(tmp_path, kind):
    expected = grown_by_hand(saved_run(tmp_path / "old", 5, OPTIMIZERS[kind]), 9, OPTIMIZERS[kind])
    state = build(9, OPTIMIZERS[kind])
    with CheckpointManager(tmp_path / "new", state) as manager:
        assert manager.load(tmp_path / "old", grow=True) == 2
    for each in (state, expected):
        train(each, 9)
    assert_same(contents(state), contents(expected))


def sharded(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))


def grow_sharded(rank, folder):
    """The second rank gets some of the old rows, and then none."""
    for words in (7, 13):
        state = build(words, wrap=sharded)
        with CheckpointManager(folder / f"new{words}", state) as manager:
            manager.load(folder / "old", grow=True)
            manager.save(2)
        assert isinstance(state["optimizer"].state[state["model"][0].weight]["exp_avg"], DTensor)


def test_into_a_sharded_model(tmp_path):
    saved_run(tmp_path / "old", 5)
    run_ranks(2, grow_sharded, tmp_path)
    for words in (7, 13):
        with CheckpointManager(tmp_path / f"new{words}", state := build(words)) as manager:
            manager.resume()
        assert_same(contents(state), contents(grown_by_hand(saved_run(tmp_path / f"again{words}", 5), words)))


def test_other_changes_are_refused_before_anything_is_loaded(tmp_path):
    saved_run(tmp_path / "AdamW", 5)
    saved_run(tmp_path / "Rprop", 5, torch.optim.Rprop)
    torch.save(contents(build(5)), tmp_path / "file.pt")
    cases = [
        ("AdamW", build(4), StateMismatchError, r"model/0.weight has the shape \(4, 4\) here and \(5, 4\)"),
        ("AdamW", build(9, width=6), StateMismatchError, r"model/0.weight has the shape \(9, 6\) here and \(5, 4\)"),
        ("Rprop", build(9, torch.optim.Rprop), StateMismatchError, "no known value: 0.weight/prev, 0.weight/step_size"),
        ("file.pt", build(9), InvalidArgumentError, "takes a distckpt run"),
    ]
    for source, state, kind, reason in cases:
        before = contents(state)
        with CheckpointManager(tmp_path / "new", state) as manager, pytest.raises(kind, match=reason):
            manager.load(tmp_path / source, grow=True)
        assert_same(contents(state), before)
