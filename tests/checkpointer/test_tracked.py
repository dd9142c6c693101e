"""What will stop the first save is reported at the first optimizer step, and an idle manager does nothing."""

import errno
import os
import threading

import pytest
import torch

from distckpt import CheckpointError, CheckpointManager
from tests.support.faults import intercepted, refuse, saved, warnings_logged
from tests.support.training import tiny_state, train_step


class Projector:
    pass


class Projecting(torch.optim.SGD):
    """As GaLore, it has an object in its state from the first step on."""

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["projector"] = Projector()


def test_optimizer_state_that_cannot_be_saved_is_reported_once_at_the_first_step(tmp_path):
    model = torch.nn.Linear(2, 2)
    optimizer, other = Projecting(model.parameters()), Projecting(model.parameters())
    with warnings_logged() as logged, CheckpointManager(tmp_path, {"model": model, "optimizer": optimizer}) as manager:
        manager.resume()
        other.step()
        assert not logged
        optimizer.step()
        optimizer.step()
        (message,) = logged
        assert "first save will fail" in message and "register_type(Projector)" in message
        with pytest.raises(CheckpointError, match="Projector"):
            manager.save(1)


class Container:
    """Holds optimizers, as torchtitan's container does. With `saves=False` it only drives them, as a scheduler does."""

    def __init__(self, optimizers, saves):
        self.optimizers, self.saves = optimizers, saves

    def state_dict(self):
        return {"all": [each.state_dict() for each in self.optimizers] if self.saves else []}

    def load_state_dict(self, state):
        raise AssertionError("there is no checkpoint")


@pytest.mark.parametrize("saves", [True, False])
def test_an_optimizer_inside_another_object_is_reported_if_that_saves_it(tmp_path, saves):
    model = torch.nn.Linear(2, 2)
    container = Container([Projecting([model.weight]), Projecting([model.bias])], saves)
    with warnings_logged() as logged, CheckpointManager(tmp_path, {"model": model, "inside": container}) as manager:
        manager.resume()
        for optimizer in container.optimizers:
            optimizer.step()
    assert ["first save will fail: inside/all/0/state" in each for each in logged] == [True] * saves


@pytest.mark.parametrize(("call", "code"), [("open", errno.EROFS), ("replace", errno.ENOSYS)])
def test_a_folder_that_cannot_be_written_is_reported_to_a_program_that_trains(tmp_path, monkeypatch, call, code):
    real = getattr(os, call)
    monkeypatch.setattr(
        os, call, lambda path, *args: refuse(code)(call, "") if ".tmp" in str(path) else real(path, *args)
    )
    for trains in (False, True):
        state = tiny_state()
        with warnings_logged() as logged, CheckpointManager(tmp_path, state) as manager:
            manager.resume()
            if trains:
                train_step(state)
        assert [os.strerror(code) in each and "first save will fail" in each for each in logged] == [True] * trains
    assert not list(tmp_path.iterdir())


def test_an_idle_manager_leaves_the_state_and_the_folder_alone(tmp_path):
    looks, touched = [], []

    class Watched(dict):
        def items(self):
            looks.append(threading.current_thread())
            return super().items()

    saved(tmp_path, 1)
    with CheckpointManager(tmp_path, {"progress": Watched(mark=0)}) as manager:
        manager.resume()
        manager.wait()
        assert looks
        looks.clear()
        with intercepted(tmp_path, lambda *call: touched.append(call), ["open", "scandir", "listdir"]):
            threading.Event().wait(0.5)
    assert not looks and not touched
