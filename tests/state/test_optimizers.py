"""Optimizers and schedulers: every one of torch's, and the ways in which a load could bend them."""

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as lr

import distckpt
from tests.state.common import read, resume, save
from tests.support.training import assert_same, contents, tiny_model


def classes_in(module, base):
    found = {name: cls for name, cls in vars(module).items() if isinstance(cls, type) and issubclass(cls, base)}
    return {name: cls for name, cls in found.items() if cls is not base and not name.startswith("_")}


OPTIMIZERS = classes_in(optim, optim.Optimizer) | {
    "momentum": lambda parameters: optim.SGD(parameters, momentum=0.9),
    "amsgrad": lambda parameters: optim.Adam(parameters, amsgrad=True, foreach=True),
    "fused": lambda parameters: optim.AdamW(parameters, fused=True),
    "tensor lr": lambda parameters: optim.Adam(parameters, lr=torch.tensor(0.01)),
    "LBFGS": lambda parameters: optim.LBFGS(parameters, max_iter=2),
}


class Decay:
    def __init__(self):
        self.calls = 0

    def __call__(self, step):
        self.calls += 1
        return 1 / self.calls


def warm_then_cosine(optimizer, total=9):
    return lr.SequentialLR(optimizer, [lr.LinearLR(optimizer), lr.CosineAnnealingLR(optimizer, total)], [2])


SCHEDULERS = {
    "LambdaLR": lambda o: lr.LambdaLR(o, lambda step: 0.9**step),
    "MultiplicativeLR": lambda o: lr.MultiplicativeLR(o, Decay()),
    "StepLR": lambda o: lr.StepLR(o, 2),
    "MultiStepLR": lambda o: lr.MultiStepLR(o, [2, 4, 4]),
    "ConstantLR": lr.ConstantLR,
    "LinearLR": lr.LinearLR,
    "ExponentialLR": lambda o: lr.ExponentialLR(o, 0.9),
    "PolynomialLR": lr.PolynomialLR,
    "CosineAnnealingLR": lambda o: lr.CosineAnnealingLR(o, 5),
    "CosineAnnealingWarmRestarts": lambda o: lr.CosineAnnealingWarmRestarts(o, 2, 2),
    "CyclicLR": lambda o: lr.CyclicLR(o, 0.01, 0.1, 2, mode="triangular2"),
    "OneCycleLR": lambda o: lr.OneCycleLR(o, 0.1, 10),
    "ReduceLROnPlateau": lambda o: lr.ReduceLROnPlateau(o, patience=3),
    "SequentialLR": warm_then_cosine,
    "ChainedScheduler": lambda o: lr.ChainedScheduler([lr.ConstantLR(o), lr.ExponentialLR(o, 0.9)]),
    "SWALR": lambda o: optim.swa_utils.SWALR(o, 0.05, 5),
}


def build(make_optimizer, make_scheduler=None, sparse=False):
    model = nn.Embedding(6, 4, sparse=True) if sparse else nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 3, False))
    optimizer = make_optimizer(model.parameters())
    return {"model": model, "optimizer": optimizer, "scheduler": make_scheduler and make_scheduler(optimizer)}


def train(state, steps=3):
    def closure():
        state["optimizer"].zero_grad()
        loss = state["model"](batch).sin().sum()
        loss.backward()
        return loss

    for _ in range(steps):
        batch = torch.randint(6, (3,))
        state["optimizer"].step(closure)
        if scheduler := state["scheduler"]:
            scheduler.step(*[1.0] * isinstance(scheduler, lr.ReduceLROnPlateau))
    return contents(state)


def check_exact(folder, make):
    train(state := make())
    save(folder, state)
    saved, expected = contents(state), train(state)
    for target in (make(), state):  # a new process, and a rollback in mid-run
        resume(folder, target)
        assert_same(contents(target), saved)
        assert_same(train(target), expected)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_continues_exactly(tmp_path, name):
    check_exact(tmp_path, lambda: build(OPTIMIZERS[name], sparse=name == "SparseAdam"))


@pytest.mark.parametrize("name", [*classes_in(lr, lr.LRScheduler), "SWALR"])
def test_every_scheduler_continues_exactly_and_without_a_false_warning(tmp_path, name, caplog):
    check_exact(tmp_path, lambda: build(optim.AdamW, SCHEDULERS[name]))
    assert name == "ReduceLROnPlateau" or not caplog.messages


def test_sparse_momentum_continues_exactly(tmp_path):
    check_exact(tmp_path, lambda: build(OPTIMIZERS["momentum"], sparse=True))


def test_an_optimizer_with_its_own_state_dict_is_saved_through_it(tmp_path):
    class Container(optim.Optimizer):
        def __init__(self, parameters):
            self.parts = [optim.Adam([parameter]) for parameter in parameters]
            super().__init__([part.param_groups[0]["params"][0] for part in self.parts], {})

        def step(self, closure):
            closure()
            for part in self.parts:
                part.step()

        def state_dict(self):
            return {"parts": [part.state_dict() for part in self.parts]}

        def load_state_dict(self, state):
            for part, saved in zip(self.parts, state["parts"], strict=True):
                part.load_state_dict(saved)

    check_exact(tmp_path, lambda: build(Container))


def stepped(model, parameters, kind=optim.Adam):
    optimizer = kind(parameters)
    model(torch.randn(4, 4, dtype=model[0].weight.dtype)).square().sum().backward()
    optimizer.step()
    return optimizer


def test_state_follows_names_when_the_order_of_parameters_changes(tmp_path):
    saved, model = tiny_model(1), tiny_model(2)
    save(tmp_path, {"optimizer": (old := stepped(saved, saved.parameters())), "model": saved})
    resume(tmp_path, {"model": model, "optimizer": (new := optim.Adam([*model.parameters()][::-1]))})
    assert_same([new.state[p] for p in model.parameters()], [old.state[p] for p in saved.parameters()])
    assert list(read(tmp_path, "optimizer")["state"]) == [name for name, _ in model.named_parameters()]


@pytest.mark.parametrize("with_model", [(False, False), (True, False), (False, True)])
def test_parameters_of_no_saved_module_go_by_position(tmp_path, with_model):
    saved, model = tiny_model(1), tiny_model(2)
    old, new = stepped(saved, saved.parameters()), optim.Adam(model.parameters())
    save(tmp_path, {"optimizer": old, "model": saved if with_model[0] else None})
    resume(tmp_path, {"optimizer": new, "model": model if with_model[1] else None}, skip=["model"])
    assert_same(new.state_dict(), old.state_dict())


def test_a_parameter_that_had_no_gradient_has_no_state(tmp_path):
    saved, model = tiny_model(1), tiny_model(2)
    saved[0].requires_grad_(False)
    save(tmp_path, {"model": saved, "optimizer": (old := stepped(saved, saved.parameters()))})
    model[3].requires_grad_(False)
    resume(tmp_path, {"model": model, "optimizer": (new := stepped(model, model.parameters()))})
    assert_same(new.state_dict(), old.state_dict())
    assert model[0].weight not in new.state


def test_state_keeps_its_dtypes_and_strides(tmp_path):
    def make():
        model = nn.Conv2d(3, 4, 2, bias=False).bfloat16()
        return {"model": model, "optimizer": optim.SGD(model.parameters())}

    saved, state = make(), make()
    master = torch.randn(4, 3, 2, 2).to(memory_format=torch.channels_last)
    saved["optimizer"].state.update({saved["model"].weight: {"master": master, "codes": master.char()}, "count": 3})
    save(tmp_path, saved)
    resume(tmp_path, state)
    assert_same(state["optimizer"].state_dict(), saved["optimizer"].state_dict())
    assert state["optimizer"].state[state["model"].weight]["master"].stride() == master.stride()


def test_state_for_a_tensor_in_no_group_is_refused_and_not_dropped(tmp_path):
    optimizer = optim.SGD([nn.Parameter(torch.ones(1))])
    optimizer.state[torch.ones(1)] = {"slow": torch.ones(1)}
    with pytest.raises(distckpt.CheckpointError, match="optimizer has state for a tensor that is in none"):
        save(tmp_path, {"optimizer": optimizer})


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda a, b: optim.SGD([{"params": a}, {"params": b}]), "is a SGD here and a Adam"),
        (lambda a, b: optim.Adamax([{"params": a}, {"params": b}]), "is a Adamax here and a Adam"),
        (lambda a, b: optim.Adam([*a, *b]), "in a group with other parameters"),
        (lambda a, b: optim.Adam(a), r"optimizer/3\.weight is in the checkpoint, but not here"),
        (lambda a, b: optim.Adam([*a, nn.Parameter(torch.ones(1))]), "which the saved optimizer did not have"),
    ],
)
def test_another_optimizer_is_a_mismatch(tmp_path, make, complaint):
    model = tiny_model()
    groups = [{"params": model[0].parameters()}, {"params": model[3].parameters(), "lr": 1.0}]
    save(tmp_path, {"model": model, "optimizer": stepped(model, groups)})
    with pytest.raises(distckpt.StateMismatchError, match=complaint):
        resume(tmp_path, {"model": model, "optimizer": make(model[0].parameters(), model[3].parameters())})


@pytest.mark.parametrize(
    ("settings", "schedules", "line"),
    [
        ({"lr": 0.5}, (None, None), "optimizer: keeping the saved lr,"),
        ({"weight_decay": 0.2}, (None, None), "saved weight_decay,"),
        ({"lr": 0.5}, (lr.LinearLR, lr.LinearLR), "saved initial_lr,"),
        ({}, (lr.LinearLR, lambda o: lr.LinearLR(o, total_iters=50)), "scheduler: keeping the saved total_iters,"),
        ({}, (warm_then_cosine, lambda o: warm_then_cosine(o, 90)), "saved T_max,"),
    ],
)
def test_a_checkpoint_with_no_record_of_its_script_wins_and_says_so(tmp_path, caplog, settings, schedules, line):
    train(saved := build(optim.AdamW, schedules[0]))
    save(tmp_path, saved)
    resume(tmp_path, state := build(lambda parameters: optim.AdamW(parameters, **settings), schedules[1]))
    assert len(caplog.messages) == 1 and line in caplog.text and "assign it after resume()" in caplog.text
    assert_same(contents(state), contents(saved))
