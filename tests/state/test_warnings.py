"""What a resume cannot make exact is told once, with its name and the remedy. What is exact passes in silence."""

import pytest
import torch
from torch import nn

import distckpt
from distckpt import CheckpointManager
from tests.state.common import Wrapper, resume, save
from tests.support.training import tiny_model


def run(folder, state, step=lambda: None):
    with CheckpointManager(folder, state) as manager:
        done = manager.resume()
        step()
        manager.save(done + 1)


def only_warning(caplog):
    (message,) = caplog.messages
    caplog.clear()
    return message


def test_an_entry_that_saves_nothing(tmp_path, caplog):
    class Meter(nn.Module):
        total = 0

    harmless = {"loss": nn.CrossEntropyLoss(), "scaler": torch.amp.GradScaler("cpu", enabled=False), "notes": {}}
    run(tmp_path, state := {"meters": {"mean": Meter()}, "object": Wrapper(nn.ReLU())} | harmless)
    assert only_warning(caplog).startswith("meters/mean saves nothing")
    resume(tmp_path, state | {"meters": None})
    assert only_warning(caplog).startswith("object saved nothing")


def test_a_group_that_was_added_in_mid_run_is_to_be_added_first(tmp_path):
    def make(thawed):
        optimizer = torch.optim.Adam((model := tiny_model())[3].parameters())
        if thawed:
            optimizer.add_param_group({"params": model[0].parameters()})
        return {"model": model, "optimizer": optimizer}

    save(tmp_path, make(thawed=True))
    with pytest.raises(distckpt.StateMismatchError, match=r"(?s)optimizer/0\.weight.*add_param_group") as error:
        resume(tmp_path, make(thawed=False))
    assert "skip" not in str(error.value)
    assert resume(tmp_path, make(thawed=True)) == 1


class Assigning(Wrapper):
    def load_state_dict(self, state):
        self.model.load_state_dict(state, assign=True)


def test_a_wrapped_model_from_the_meta_device(tmp_path):
    def tied(device):
        model = nn.Sequential(nn.Linear(2, 2, device=device), nn.Linear(2, 2, device=device))
        model[1].weight = model[0].weight
        return model

    save(tmp_path, {"model": Wrapper(source := tied("cpu"))})
    torch.save({"model": source.state_dict()}, tmp_path / "old.pt")
    for load in CheckpointManager.resume, lambda manager: manager.load(tmp_path / "old.pt"):
        with (
            CheckpointManager(tmp_path, {"model": Wrapper(tied("meta"))}) as manager,
            pytest.raises(distckpt.StateMismatchError, match="on the meta device"),
            pytest.warns(match="meta"),
        ):
            load(manager)
        with CheckpointManager(tmp_path, {"model": Assigning(model := tied("meta"))}) as manager:
            load(manager)
        assert torch.equal(model[1].weight, source[0].weight)


def test_a_tensor_of_a_wrapped_model_that_a_torch_save_file_lacks(tmp_path, caplog):
    torch.save({"model": {"weight": torch.ones(1, 1)}}, tmp_path / "old.pt")
    with CheckpointManager(tmp_path, {"model": Wrapper(nn.Linear(1, 1))}) as manager:
        manager.load(tmp_path / "old.pt")
    assert "lacks model/bias" in only_warning(caplog)


def test_a_module_in_a_tuple_is_to_be_moved_and_not_registered(tmp_path):
    with pytest.raises(distckpt.CheckpointError, match=r"networks/pair/0 .* not inside a tuple"):
        resume(tmp_path, {"networks": {"pair": (nn.Linear(1, 1), nn.Linear(1, 1))}})
