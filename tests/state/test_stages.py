"""Pipeline stages that are cut anew, however their layers and optimizers are held."""

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import distckpt
from tests.state.common import Wrapper, read, resume, save, whole
from tests.support.faults import warnings_logged
from tests.support.ranks import run_ranks
from tests.support.training import assert_same, tiny_model


class OwnStateDict(torch.optim.Adam):
    def state_dict(self):
        return super().state_dict() | {"calls": getattr(self, "calls", None)}

    def load_state_dict(self, state):
        self.calls = state.pop("calls")
        super().load_state_dict(state)


class ByNumber(Wrapper):
    def state_dict(self):
        return {int(name): layer.state_dict() for name, layer in self.model.items()}

    def load_state_dict(self, state):
        for number, layer in state.items():
            self.model[str(number)].load_state_dict(layer)


class Holder:
    def __init__(self, optimizer):
        self.inner = optimizer
        self.state_dict, self.load_state_dict = optimizer.state_dict, optimizer.load_state_dict


def stage(names, seed):
    layers = {}
    for name in names:
        torch.manual_seed(10 * seed + int(name))
        layers[name] = nn.Linear(2, 2)
    return nn.ModuleDict(layers)


def held(kind, chunks, seed):
    """The state of a rank with these chunks, its layers, and its optimizers."""
    parts = [stage(names, seed) for names in (chunks.split() if "parts" in kind else [chunks.replace(" ", "")])]
    if kind == "parts with optimizers":
        optimizers = [torch.optim.Adam(part.parameters()) for part in parts]
        return {"model": parts, "optimizer": optimizers}, parts, optimizers
    optimizer = (OwnStateDict if kind == "own state_dict" else torch.optim.Adam)(nn.ModuleList(parts).parameters())
    entries = {"wrapper": Wrapper(parts[0], strict=True), "by number": ByNumber(parts[0]), "parts": parts}
    entry = Holder(optimizer) if kind == "held optimizer" else optimizer
    return {"model": entries.get(kind, parts[0]), "optimizer": entry}, parts, [optimizer]


def step(parts, optimizers):
    for layer in (layer for part in parts for layer in part.values()):
        layer(torch.ones(2)).square().sum().backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def weights(parts):
    return {name: value for part in parts for name, value in part.state_dict().items()}


KINDS = ["wrapper", "by number", "own state_dict", "held optimizer", "parts", "parts with optimizers"]


def saving(rank, root, cut):
    for kind in KINDS:
        state, parts, optimizers = held(kind, cut[rank], 0)
        optimizers[0].calls = 7
        step(parts, optimizers)
        save(root / kind, state)


def continuing(rank, root, cuts):
    for kind, cut in ((kind, cut) for kind in KINDS for cut in cuts):
        _, expected, optimizers = held(kind, cut[rank], 0)
        step(expected, optimizers)
        step(expected, optimizers)
        state, parts, optimizers = held(kind, cut[rank], 1)
        with warnings_logged() as warnings:
            resume(root / kind, state)
        step(parts, optimizers)
        assert_same(weights(parts), weights(expected), f"{kind} as {cut}")
        assert warnings == [] and getattr(optimizers[0], "calls", 7) == 7, kind


def test_each_layer_gets_its_weights_and_moments_from_whichever_rank_saved_them(tmp_path):
    run_ranks(2, saving, tmp_path, ["0 1", "2 3"])
    run_ranks(2, continuing, tmp_path, [["0 1", "2 3"], ["01 2", "3"], ["3", "0 1 2"]])
    run_ranks(3, continuing, tmp_path, [["0", "2 1", "3"]])
    continuing(0, tmp_path, [["0123"]])
    assert [list(part)[::2] for part in read(tmp_path / "parts", "model")] == [
        ["0.weight", "2.weight"],
        ["1.weight", "3.weight"],
    ]
    assert read(tmp_path / "own state_dict", "optimizer")["calls"] == 7


class Flattened:
    """A stage's optimizer as torchtitan holds it: one flat dict under the parameters' names."""

    options = StateDictOptions(flatten_optimizer_state_dict=True)

    def __init__(self, model, optimizer):
        self.parts = model, optimizer

    def state_dict(self):
        return get_optimizer_state_dict(*self.parts, options=self.options)

    def load_state_dict(self, state):
        set_optimizer_state_dict(*self.parts, state, options=self.options)


def sharded_stages(rank, folder):
    """Two stages of two ranks each, large enough to be read in place."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "data"))["data"]

    def start(cut, seed):
        model = nn.ModuleDict()
        for name in cut[rank // 2]:
            torch.manual_seed(10 * seed + int(name))
            model[name] = fully_shard(nn.Linear(512, 512), mesh=mesh)
        optimizer = torch.optim.Adam(model.parameters())

        def train():
            for layer in model.values():
                layer(torch.ones(512)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            return whole(model.state_dict())

        return {"model": Wrapper(model), "optimizer": Flattened(model, optimizer)}, train

    state, train = start(["01", "23"], 0)
    train()
    save(folder, state)
    _, train = start(["012", "3"], 0)
    expected = [train(), train()][1]
    state, train = start(["012", "3"], 1)
    resume(folder, state)
    assert_same(train(), expected)


@pytest.mark.slow
def test_sharded_stages_that_are_wrapped_as_in_torchtitan(tmp_path):
    run_ranks(4, sharded_stages, tmp_path)


class Everything:
    def __init__(self, names):
        self.model = stage(names, 0)
        self.optimizer = torch.optim.Adam(self.model.parameters())
        step([self.model], [self.optimizer])

    def state_dict(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])


def swapping(rank, folder):
    save(folder, {"all": Everything("01"[rank])})
    resume(folder, {"all": Everything("01"[rank])})
    with pytest.raises(distckpt.StateMismatchError, match="all/optimizer is an optimizer's state by position"):
        resume(folder, {"all": Everything("10"[rank])})


def test_moments_that_cannot_follow_their_layers_are_refused(tmp_path):
    run_ranks(2, swapping, tmp_path)


@pytest.mark.parametrize("wrap", [lambda part: part, distckpt.Trainable])
def test_parts_and_the_whole_model_load_into_each_other(tmp_path, wrap):
    def make(chunks, seed):
        parts = [stage(names, seed) for names in chunks]
        for part in (part for part in parts if "1" in part):
            part["1"] = stage("1", 0)["1"].requires_grad_(False)
        return parts

    save(tmp_path / "parts", {"model": [wrap(part) for part in make(["0", "12"], 0)]})
    resume(tmp_path / "parts", {"model": (model := wrap((entire := make(["012"], 1))[0]))})
    save(tmp_path / "whole", {"model": model})
    parts = make(["01", "2"], 2)
    resume(tmp_path / "whole", {"model": [wrap(part) for part in parts]})
    assert_same((weights(entire), weights(parts)), (weights(make(["012"], 0)),) * 2)
    with pytest.raises(distckpt.StateMismatchError, match=r"model/2\.weight is in the checkpoint, but not here"):
        resume(tmp_path / "parts", {"model": make(["0", "1"], 1)})


def test_an_ensemble_goes_by_position(tmp_path):
    save(tmp_path, {"members": [tiny_model(1), tiny_model(2)]})
    resume(tmp_path, {"members": (members := [tiny_model(3), tiny_model(4)])})
    assert_same([each.state_dict() for each in members], [tiny_model(seed).state_dict() for seed in (1, 2)])
    with pytest.raises(distckpt.StateMismatchError, match="has 1 items here and 2 in the checkpoint"):
        resume(tmp_path, {"members": members[:1]})
