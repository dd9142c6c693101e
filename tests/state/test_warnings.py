"""What a resume cannot make exact is told once, with its name and the remedy. What is exact passes in silence."""

import argparse

import pytest
import torch
from torch import nn

import distckpt
from distckpt import CheckpointManager
from tests.state.common import Wrapper, resume, save
from tests.support.training import tiny_model, tiny_state
from tests.test_setups import descend


def run(folder, state, step=lambda: None):
    with CheckpointManager(folder, state) as manager:
        done = manager.resume()
        step()
        manager.save(done + 1)


def only_warning(caplog):
    (message,) = caplog.messages
    caplog.clear()
    return message


class Copying(Wrapper):
    def state_dict(self):
        return {name: tensor.clone() for name, tensor in super().state_dict().items()}


def test_a_parameter_that_no_entry_holds(tmp_path, caplog):
    model, scale = tiny_model(), nn.Parameter(torch.ones(5))
    optimizer = torch.optim.SGD([*model.parameters(), scale])
    with CheckpointManager(tmp_path, {"model": model, "optimizer": optimizer}) as manager:
        manager.save(manager.resume() + 1)
        manager.resume()
    assert "no entry holds, so a resume starts them afresh: #6 of shape (5,). Add" in only_warning(caplog)
    for index, holder in enumerate([model, Wrapper(model), Copying(model), [model]]):
        run(tmp_path / str(index), {"model": holder, "optimizer": optimizer, "more": {"scale": scale}})
    assert not caplog.messages


class SharpnessAware(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"rho": 0.05})
        self.base = torch.optim.Adam(self.param_groups)

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.base.param_groups = self.param_groups


def test_an_inner_optimizer_that_no_entry_holds(tmp_path, caplog):
    optimizer = SharpnessAware((model := tiny_model()).parameters())
    run(tmp_path / "outer", state := {"model": model, "optimizer": optimizer})
    assert only_warning(caplog).startswith("optimizer.base is an optimizer that no entry holds")
    for _ in range(2):
        run(tmp_path / "both", state | {"base": optimizer.base})
    assert not caplog.messages


def test_an_entry_that_saves_nothing(tmp_path, caplog):
    class Meter(nn.Module):
        total = 0

    harmless = {"loss": nn.CrossEntropyLoss(), "scaler": torch.amp.GradScaler("cpu", enabled=False), "notes": {}}
    run(tmp_path, state := {"meters": {"mean": Meter()}, "object": Wrapper(nn.ReLU())} | harmless)
    assert only_warning(caplog).startswith("meters/mean saves nothing")
    resume(tmp_path, state | {"meters": None})
    assert only_warning(caplog).startswith("object saved nothing")


def test_a_layer_that_was_thawed_or_frozen_in_mid_run(tmp_path, caplog):
    def make():
        state = tiny_state()
        state["model"][0].requires_grad_(False)
        return state

    save(tmp_path / "thawed", tiny_state())
    resume(tmp_path / "thawed", make())
    assert "0.bias, 0.weight trained when saved, but requires_grad is False here" in only_warning(caplog)
    save(tmp_path / "frozen", make())
    resume(tmp_path / "frozen", make())
    resume(tmp_path / "frozen", tiny_state())
    assert "0.bias, 0.weight will train, but was frozen when saved" in only_warning(caplog)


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


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(4, 4), nn.Linear(4, 4, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("frequencies", 1 / torch.arange(1, 9), persistent=False)
        self.register_buffer("cache", torch.zeros(3), persistent=False)


def test_what_to_empty_leaves_undone(tmp_path, caplog):
    model = Rotary()
    run(tmp_path, {"model": model}, lambda: model.cache.add_(1))
    resume(tmp_path, {"model": Rotary()})
    assert not caplog.messages
    with torch.device("meta"):
        model = Rotary()
    with pytest.raises(distckpt.StateMismatchError, match=r"to_empty.*frequencies.*head\.weight to embed\.weight"):
        resume(tmp_path, {"model": model})
    model.to_empty(device="cpu").frequencies.zero_()  # as fresh memory often is
    resume(tmp_path, {"model": model})
    buffers, ties = caplog.messages
    assert "non-persistent buffers frequencies had other values" in buffers
    assert "embed.weight and head.weight were tied" in ties


class Assigning(Wrapper):
    def load_state_dict(self, state):
        self.model.load_state_dict(state, assign=True)


def test_a_wrapped_model_from_the_meta_device(tmp_path, caplog):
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
    resume(tmp_path, {"model": Wrapper(tied("cpu"))})
    resume(tmp_path, {"model": Wrapper(tied("meta").to_empty(device="cpu"))})
    assert "0.weight and 1.weight were tied" in only_warning(caplog)


class Cosine:
    """No `LRScheduler`: as in timm, its state is its attributes."""

    def __init__(self, optimizer, epochs):
        self.optimizer, self.t_initial, self.updates, self.lr = optimizer, epochs, 0, 0.1

    def state_dict(self):
        return {key: value for key, value in vars(self).items() if key != "optimizer"}

    def load_state_dict(self, state):
        vars(self).update(state)


def test_the_settings_of_any_scheduler_or_config(tmp_path, caplog):
    def make(epochs):
        state = tiny_state()
        config = {"config": {"data": {"epochs": epochs}}, "run": {"cli": argparse.Namespace(epochs=epochs)}}
        return state | {"scheduler": Cosine(state["optimizer"], epochs), "progress": {"best": 1e9, "epoch": 1}} | config

    state = make(10)
    state["scheduler"].updates, state["scheduler"].lr, state["progress"] = 5, 0.05, {"best": 0.5, "epoch": 6}
    save(tmp_path, state)
    resume(tmp_path, make(10))
    assert not caplog.messages
    resume(tmp_path, make(20))
    assert sorted(message.partition(". To change")[0] for message in caplog.messages) == [
        "config: the checkpoint overrides data.epochs=20 with 10",
        "run/cli: the checkpoint overrides epochs=20 with 10",
        "scheduler: the checkpoint overrides t_initial=20 with 10",
    ]


def test_a_setting_that_the_loop_moves_is_told_only_if_its_start_changes(tmp_path, caplog):
    def start(head_rate):
        model = tiny_model()
        optimizer = torch.optim.SGD([{"params": model[:3].parameters()}, {"params": model[3].parameters()}], lr=0.1)
        optimizer.param_groups[1]["lr"] = head_rate

        def step():
            descend(optimizer, model(torch.randn(3, 4)).sum())
            for group in optimizer.param_groups:
                group["lr"] /= 2

        run(tmp_path, {"model": model, "optimizer": optimizer}, step)

    for _ in range(3):
        start(1.0)
    assert not caplog.messages
    for saved in (0.125, 0.0625):
        start(2.0)
        assert only_warning(caplog).startswith(f"optimizer (group 1): the checkpoint overrides lr=2.0 with {saved}.")


def test_an_evaluator_is_told_that_it_gets_the_trainers_random_state(tmp_path, caplog):
    save(tmp_path, tiny_state())
    resume(tmp_path, {"model": tiny_model()})
    assert "skip=['rng']" in only_warning(caplog)
    resume(tmp_path, {"model": tiny_model()}, skip=["rng"])
    resume(tmp_path, tiny_state(), skip=["optimizer"])
    assert not caplog.messages


def test_a_tensor_of_a_wrapped_model_that_a_torch_save_file_lacks(tmp_path, caplog):
    torch.save({"model": {"weight": torch.ones(1, 1)}}, tmp_path / "old.pt")
    with CheckpointManager(tmp_path, {"model": Wrapper(nn.Linear(1, 1))}) as manager:
        manager.load(tmp_path / "old.pt")
    assert "lacks model/bias" in only_warning(caplog)


def test_a_module_in_a_tuple_is_to_be_moved_and_not_registered(tmp_path):
    with pytest.raises(distckpt.CheckpointError, match=r"networks/pair/0 .* not inside a tuple"):
        resume(tmp_path, {"networks": {"pair": (nn.Linear(1, 1), nn.Linear(1, 1))}})
