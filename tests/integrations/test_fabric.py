"""What Fabric has set up goes into a state as it is."""

import importlib
import os

import pytest
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import distckpt
from distckpt.state.wrappers import unwrap
from tests.support.ranks import run_ranks
from tests.support.training import assert_same, contents, seed_everything, tiny_state, train_step

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def set_up(fabric, seed):
    state = tiny_state(seed)
    state["model"], state["optimizer"] = fabric.setup(state["model"], state["optimizer"])
    return state


def train(run, state, steps):
    with distckpt.CheckpointManager(run, state) as manager:
        for step in range(manager.resume() + 1, steps + 1):
            train_step(state)
            manager.maybe_save(step)
    return contents(state)


def undisturbed(state, steps):
    for _ in range(steps):
        train_step(state)
    return contents(state)


@pytest.mark.parametrize("package", ["lightning.fabric", "lightning_fabric"])
def test_a_run_moves_between_fabric_and_a_plain_loop(tmp_path, package):
    fabric = importlib.import_module(package).Fabric(accelerator="cpu")
    seed_everything(0)
    expected = undisturbed(tiny_state(), 6)
    seed_everything(0)
    train(tmp_path, set_up(fabric, 0), 2)
    train(tmp_path, tiny_state(1), 4)
    assert_same(train(tmp_path, set_up(fabric, 2), 6), expected)


def test_an_optimizer_that_was_saved_with_the_wrappers_name_still_loads(tmp_path):
    state = tiny_state()
    train_step(state)
    wrapper = nn.ModuleDict({"_forward_module": state["model"]})
    distckpt.save_checkpoint(tmp_path, {"wrapper": wrapper, "optimizer": state["optimizer"]})
    distckpt.load_checkpoint(tmp_path, new := tiny_state(1), skip=["model", "scheduler", "progress"])
    assert_same(new["optimizer"].state_dict(), state["optimizer"].state_dict())


def under_ddp(rank, run):
    from lightning.fabric import Fabric

    from tests.integrations.lightning_jobs import Launched

    os.environ.update(LOCAL_RANK=str(rank))
    fabric = Fabric(accelerator="cpu", strategy="ddp", devices=2, plugins=[Launched()])
    fabric.launch()

    def started(seed):
        state = set_up(fabric, seed)
        seed_everything(seed + rank)
        return state

    expected = undisturbed(started(0), 6)
    train(run, state := started(0), 2)
    assert isinstance(unwrap(state["model"], modules=False), DistributedDataParallel)
    plain = tiny_state(1, DistributedDataParallel)
    train(run, plain, 4)
    assert_same(train(run, started(2), 6), expected)


@pytest.mark.slow
def test_it_does_so_under_ddp_too(tmp_path):
    run_ranks(2, under_ddp, tmp_path)
    assert "0.weight" in distckpt.open_checkpoint(tmp_path).read("optimizer")["state"]
