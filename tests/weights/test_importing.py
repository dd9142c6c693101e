"""`manager.load` from checkpoints that distckpt did not write. The oracle is the run that was never interrupted."""

import argparse
import copy
import random

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer

import distckpt
from distckpt import CheckpointError, StateMismatchError
from tests.support.ranks import run_ranks
from tests.weights.models import assert_same, net, sharded, take_over, train

pytestmark = pytest.mark.filterwarnings("ignore")


def run(seed, wrap=lambda model: model, make=torch.optim.AdamW):
    model = wrap(net(seed))
    optimizer = make(model.parameters(), lr=0.1 * (seed + 1))
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4 + seed])
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def dicts(state):
    return {name: part.state_dict() for name, part in state.items()}


def tutorial(state, path):
    torch.save({"epoch": 3, **{f"{name}_state_dict": value for name, value in dicts(state).items()}}, path)


def torchvision_references(state, path):
    model, optimizer, scheduler = dicts(state).values()
    model = {f"module.{name}": value for name, value in model.items()}
    others = {"step": torch.tensor(3), "epoch": 0, "args": argparse.Namespace()}
    torch.save({"net": model, "optim": optimizer, "lr_scheduler": scheduler, **others}, path)


def old_torch(state, path):
    values = copy.deepcopy(dicts(state))
    for each in values["optimizer"]["state"].values():
        each["step"] = int(each["step"])
    del values["optimizer"]["param_groups"][0]["foreach"]
    torch.save({**values, "iteration": 3}, path, _use_new_zipfile_serialization=False)


def dcp_by_position(state, path):
    dcp.save({**dicts(state), "step": 3}, checkpoint_id=path)


def dcp_by_name(state, path):
    model, optimizer = get_state_dict(state["model"], state["optimizer"])
    app = {"model": model, "optim": optimizer, "scheduler": state["scheduler"].state_dict(), "global_step": 3}
    dcp.save({"app": app}, checkpoint_id=path)


@pytest.mark.parametrize("write", [tutorial, torchvision_references, old_torch, dcp_by_position, dcp_by_name])
def test_the_run_continues_bit_for_bit(tmp_path, write):
    old, new = run(0), run(1)
    train(old, range(3))
    write(old, tmp_path / "old")
    assert take_over(new, tmp_path / "old") == 3
    assert train(new, range(3, 7)) == train(old, range(3, 7))
    assert_same(new["model"], old["model"])
    assert new["scheduler"].state_dict() == old["scheduler"].state_dict()


def test_state_by_name_survives_another_order_of_parameters(tmp_path):
    old, new = {"model": net(0)}, {"model": net(1)}
    old["optimizer"] = torch.optim.Adam(old["model"].named_parameters())
    new["optimizer"] = torch.optim.Adam(reversed(list(new["model"].parameters())))
    train(old, range(3))
    torch.save(dicts(old), tmp_path / "old")
    assert take_over(new, tmp_path / "old") == 0
    assert train(new, range(3, 6)) == train(old, range(3, 6))


def across_ranks(rank, path, write, before, after):
    old = run(0, *before)
    train(old, range(3))
    if write is dcp_by_name or rank == 1:
        write(old, path)
    torch.distributed.barrier()
    new = run(1, *after)
    assert take_over(new, path if write is dcp_by_name or rank == 1 else path.with_name("absent")) == 3
    assert train(new, range(3, 7)) == train(old, range(3, 7))


def zero(parameters, lr):
    return ZeroRedundancyOptimizer(parameters, torch.optim.AdamW, lr=lr)


DDP = nn.parallel.DistributedDataParallel


@pytest.mark.parametrize(
    ("write", "before", "after"),
    [(tutorial, [DDP], [sharded]), (tutorial, [DDP], [DDP, zero]), (dcp_by_name, [sharded], [sharded])],
)
def test_ddp_zero_and_fsdp2_continue_bit_for_bit(tmp_path, write, before, after):
    run_ranks(2, across_ranks, tmp_path / "old", write, before, after)


def test_all_mismatches_come_at_once_and_change_nothing(tmp_path):
    old = run(0, make=torch.optim.SGD)
    train(old, range(1))
    torch.save({**dicts(old), "head": nn.Linear(2, 2).state_dict(), "scaler": {"name": "on"}}, tmp_path / "old")
    new = run(1) | {"ema": net(1), "head": nn.Linear(2, 3), "scaler": torch.amp.GradScaler("cpu")}
    with pytest.raises(StateMismatchError, match=r"skip=\['ema', 'head', 'optimizer', 'scaler'\]") as caught:
        take_over(new, tmp_path / "old")
    assert "AdamW here and a SGD" in str(caught.value) and "(2, 2) in the file" in str(caught.value)
    assert_same(new["model"], net(1))
    take_over(new, tmp_path / "old", skip=["ema", "head", "optimizer", "scaler"])
    assert_same(new["model"], old["model"])
    assert_same(new["ema"], net(1))


def test_a_match_by_position_that_cannot_be_right_is_refused(tmp_path):
    old, model = run(0), net(1)
    train(old, range(1))
    tutorial(old, tmp_path / "old")
    for parameters, text in (
        (reversed(list(model.parameters())), r"head.bias has the shape .*3.* here and \(5, 4\)"),
        (model.head.parameters(), "groups"),
    ):
        with pytest.raises(StateMismatchError, match=text):
            take_over({"model": model, "optimizer": torch.optim.AdamW(parameters)}, tmp_path / "old")


def test_plain_entries_and_generators(tmp_path):
    def draw(generator):
        return torch.rand(1), np.random.rand(), random.random(), torch.rand(1, generator=generator)

    generator = torch.Generator().manual_seed(5)
    rng = {"cpu": torch.get_rng_state(), "numpy": np.random.get_state(), "python": random.getstate()}
    values = {"best": 0.5, "ids": ["a"], "parts": [net(1).state_dict()], "scale": torch.ones(2), "counts": np.ones(2)}
    values |= {"log": {"losses": [1.0], "old": torch.ones(1)}, "noise": generator.get_state(), "rng_state": rng}
    values |= {"gain": np.float32(2), "optimizer": torch.optim.SGD([torch.ones(1)]).state_dict()}
    torch.manual_seed(1)
    rng["cpu"] = torch.get_rng_state()
    torch.save(values, tmp_path / "old")
    expected = draw(generator)
    state = {"progress": {"best": None}, "ids": [], "parts": [net(0)], "scale": torch.zeros(2), "counts": np.zeros(2)}
    state |= {"gain": torch.zeros(()), "log": {"losses": [], "new": 1}, "noise": torch.Generator(), "off": None}
    state["optimizer"] = torch.optim.SGD([torch.ones(1)])  # without which the random state would stay
    take_over(state, tmp_path / "old")
    assert draw(state["noise"]) == expected
    assert (state["progress"], state["ids"]) == ({"best": 0.5}, ["a"])
    assert state["log"] == {"losses": [1.0], "new": 1, "old": torch.ones(1)}
    assert state["scale"].tolist() == state["counts"].tolist() == [1, 1] and state["gain"] == 2
    assert_same(state["parts"][0], net(1))


def test_an_object_that_was_passed_over_never_reaches_the_state(tmp_path):
    torch.save({"model": net(1).state_dict(), "config": {"args": argparse.FileType()}}, tmp_path / "old")
    state = {"model": net(0), "config": {}}
    with pytest.raises(CheckpointError, match=r"config.args.*argparse\.FileType"):
        take_over(state, tmp_path / "old")
    assert_same(state["model"], net(0))


def test_a_bare_state_dict_fills_a_trainable_model(tmp_path):
    model = net(0)
    model.backbone.requires_grad_(False)
    state = {name: value for name, value in net(1).state_dict().items() if "fc" not in name}
    torch.save(state, tmp_path / "old")
    assert take_over({"student": distckpt.Trainable(model)}, tmp_path / "old") == 0
    assert_same(model, net(0).state_dict() | state)


def test_an_object_that_was_passed_over_is_refused_as_a_key_too(tmp_path):
    torch.save({"counts": {argparse.FileType(): 1}}, tmp_path / "old")
    with pytest.raises(CheckpointError, match="does not rebuild"):
        take_over({"counts": {}}, tmp_path / "old")


@pytest.mark.parametrize("counter", ["optimizer", "scheduler"])
@pytest.mark.parametrize("iteration", [2, 3])
def test_a_step_that_was_counted_from_zero_gets_a_warning(tmp_path, caplog, counter, iteration):
    old = run(0)
    train(old, range(3))
    torch.save({counter: old[counter].state_dict(), "iteration": iteration}, tmp_path / "old")
    assert take_over({counter: run(1)[counter]}, tmp_path / "old") == iteration
    assert ("add 1" in caplog.text) == (iteration == 2)


def test_optimizer_state_that_no_group_names_is_not_dropped_in_silence(tmp_path):
    old = run(0)
    train(old, range(1))
    values = old["optimizer"].state_dict()
    values["state"] = {f"p{key}": state for key, state in values["state"].items()}
    torch.save({"optimizer": values}, tmp_path / "old")
    with pytest.raises(StateMismatchError, match="p0, which is in none"):
        take_over({"optimizer": run(1)["optimizer"]}, tmp_path / "old")


def as_a_stage(rank, path):
    stage = net(1)[rank : rank + 1]
    take_over({"model": stage}, path)
    assert_same(stage, net(0)[rank : rank + 1])
    with pytest.raises(StateMismatchError, match=r"model/head\.bias is in the checkpoint, but not here"):
        take_over({"model": net(1)[:1]}, path)


def test_pipeline_stages_share_out_a_whole_model_and_leave_nothing_over(tmp_path):
    torch.save(net(0).state_dict(), tmp_path / "old")
    run_ranks(2, as_a_stage, tmp_path / "old")
