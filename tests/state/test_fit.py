"""A checkpoint that does not fit the state is put right or refused, and one that only looks so is loaded."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.placement_types import Partial

import distckpt
from distckpt import StateMismatchError
from tests.state.common import Wrapper, read, resume, save
from tests.support.ranks import run_ranks
from tests.support.training import assert_same, tiny_model, tiny_state
from tests.test_setups import descend


def layers(seed, order="abc", frozen=""):
    """All have the same shapes, so only their names tell them apart."""
    made = {}
    for name in order:
        torch.manual_seed(100 * seed + ord(name))
        made[name] = nn.Linear(3, 3).requires_grad_(name not in frozen)
    return nn.ModuleDict(made)


def loss_of(model):
    return model["c"](model["b"](model["a"](torch.ones(3))).tanh()).square().sum()


class Learner:
    def __init__(self, seed, order="abc"):
        self.model = layers(seed)
        self.optimizer = torch.optim.Adam([p for name in order for p in self.model[name].parameters()], lr=0.1)

    def train(self):
        for _ in range(2):
            descend(self.optimizer, loss_of(self.model))
        return self

    def state_dict(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])


@pytest.mark.parametrize("order", ["abc", "cab"])
def test_a_nested_optimizers_moments_follow_their_parameters(tmp_path, order):
    save(tmp_path, {"learner": (saved := Learner(0).train())})
    assert_same(read(tmp_path, "learner"), saved.state_dict())
    resume(tmp_path, {"learner": (learner := Learner(1, order))})
    assert_same(learner.train().model.state_dict(), Learner(0).train().train().model.state_dict())


def test_a_nested_optimizer_of_other_parameters_is_refused(tmp_path):
    save(tmp_path, {"learner": Learner(0, "ab").train()})
    with pytest.raises(StateMismatchError, match=r"learner/optimizer holds state for model/a\.weight"):
        resume(tmp_path, {"learner": Learner(1, "bc")})


class Average:
    """As in diffusers, it does not hold the model."""

    def __init__(self, tensors):
        self.shadow = tensors

    def state_dict(self):
        return {"shadow": self.shadow}

    def load_state_dict(self, state):
        self.shadow = state["shadow"]


def averaged(hold, seed, **options):
    model = layers(seed, **options)
    return {"model": model, "ema": hold([p.detach() / 2 for p in model.parameters() if p.requires_grad])}


@pytest.mark.parametrize("hold", [list, Average])
def test_averages_in_a_list_follow_their_parameters_or_are_refused(tmp_path, hold):
    save(tmp_path, averaged(hold, 0, frozen="a"))
    for options in ({}, {"order": "cab"}):
        resume(tmp_path, state := averaged(hold, 1, frozen="a", **options))
        expected = averaged(list, 0, frozen="a", **options)["ema"]
        assert_same(getattr(state["ema"], "shadow", state["ema"]), expected)
    for frozen in ("", "c"):
        with pytest.raises(StateMismatchError, match=r"ema.* each of a\.weight.* for b\.weight"):
            resume(tmp_path, averaged(hold, 1, frozen=frozen))


def test_averages_that_were_saved_without_their_model_are_counted(tmp_path):
    save(tmp_path, averaged(Average, 0, frozen="a") | {"model": None})
    with pytest.raises(StateMismatchError, match="follows 6 parameters here, but the checkpoint has 4 tensors"):
        resume(tmp_path, averaged(Average, 1), skip=["model"])


def test_any_other_list_of_tensors_takes_the_saved_length(tmp_path):
    save(tmp_path, {"model": layers(0), "queue": [torch.ones(3, 3)] * 4})
    resume(tmp_path, {"model": layers(1), "queue": (queue := [torch.zeros(3, 3) for _ in range(6)])})
    assert_same(queue, [torch.ones(3, 3)] * 4)


def test_a_module_that_was_renamed_in_a_dict_is_refused_and_a_new_one_is_not(tmp_path, caplog):
    save(tmp_path, {"nets": {"body": tiny_model(), "head": nn.Linear(2, 3)}})
    with pytest.raises(StateMismatchError, match=r"nets/trunk is not in the checkpoint.* under 'body'"):
        resume(tmp_path, {"nets": {"trunk": tiny_model(1), "head": nn.Linear(2, 3)}})
    resume(tmp_path, {"nets": {"body": (body := tiny_model(1)), "copy": tiny_model(2), "wider": nn.Linear(2, 5)}})
    assert_same(body.state_dict(), tiny_model().state_dict())
    assert not caplog.messages


class Translating(Wrapper):
    def load_state_dict(self, state):
        super().load_state_dict({name.replace("old", "new"): tensor for name, tensor in state.items()})


def test_a_layer_that_was_renamed_in_a_lenient_wrapper_is_refused_unless_that_translates(tmp_path):
    save(tmp_path, {"model": Wrapper(nn.ModuleDict({"old": (layer := nn.Linear(2, 3))}))})
    with pytest.raises(StateMismatchError, match=r"model/new\.weight, model/new\.bias got no values"):
        resume(tmp_path, {"model": Wrapper(model := nn.ModuleDict({"new": nn.Linear(2, 3)}))})
    resume(tmp_path, {"model": Translating(model)})
    assert_same(model["new"].state_dict(), layer.state_dict())
    resume(tmp_path, {"model": Wrapper(nn.ModuleDict({"old": nn.Linear(2, 3), "added": nn.Linear(2, 3)}))})


def test_a_slip_in_skip_is_an_error_and_a_name_for_another_script_is_not(tmp_path, caplog):
    save(tmp_path / "used", tiny_state())
    for folder in (tmp_path / "empty", tmp_path / "used"):
        for slip in ("optimiser", "Optimizer", "optimizers"):
            with pytest.raises(distckpt.CheckpointError, match="Did you mean 'optimizer'"):
                resume(folder, tiny_state(), skip=[slip])
        resume(folder, tiny_state(), skip=["ema", "scaler", "optimizer_1", "optimizer_d"])
        resume(folder, tiny_state(), skip=["optimizer", "optimiser", "scheduler"])
    assert not caplog.messages


@pytest.mark.parametrize("hold", [lambda model: model, Wrapper])
def test_a_conversion_that_would_give_infinities_is_refused(tmp_path, hold):
    def masked(seed, largest):
        model = tiny_model(seed)
        model.register_buffer("mask", torch.tensor([0, -1e9, -torch.inf]))
        model[1].running_var[0] = largest
        return model

    save(tmp_path / "fits", {"model": hold(masked(0, 6e4))})
    resume(tmp_path / "fits", {"model": hold(model := masked(1, 1).half())})
    assert_same(model.state_dict(), masked(0, 6e4).half().state_dict())
    save(tmp_path / "large", {"model": hold(masked(0, 7e4))})
    with pytest.raises(StateMismatchError, match=r"model/1\.running_var holds values as large as 70000.*float16"):
        resume(tmp_path / "large", {"model": hold(model)})
    resume(tmp_path / "large", {"model": hold(model := masked(1, 1).bfloat16())})
    assert_same(model.state_dict(), masked(0, 7e4).bfloat16().state_dict())


def partial_sums(rank, folder):
    mesh, model = init_device_mesh("cpu", (2,)), nn.Linear(2, 8, bias=False)
    model.weight = nn.Parameter(DTensor.from_local(torch.ones(8, 2), mesh, [Partial()]))
    with pytest.raises(distckpt.CheckpointError, match=r"model/weight.*Shard and Replicate"):
        resume(folder, {"model": model})


def test_a_dtensor_that_cannot_be_saved_is_refused_at_the_first_resume(tmp_path):
    run_ranks(2, partial_sums, tmp_path)


class WithAttribute(torch.optim.SGD):
    def state_dict(self):
        return super().state_dict() | {"schedule": self.schedule}

    def load_state_dict(self, state):
        self.schedule = state.pop("schedule")
        super().load_state_dict(state)


def test_an_object_among_an_optimizers_attributes_is_refused_at_the_first_resume(tmp_path):
    optimizer = WithAttribute((model := tiny_model()).parameters())
    optimizer.schedule = [0.1, 0.2]
    resume(tmp_path, state := {"model": model, "optimizer": optimizer})
    optimizer.schedule = lambda step: step
    with pytest.raises(distckpt.CheckpointError, match="optimizer/extra/schedule is a function"):
        resume(tmp_path, state)
