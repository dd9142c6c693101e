"""One table of cases through every source: the same state loads, or is refused, alike whoever wrote the checkpoint."""

import argparse
import copy
import dataclasses
import random
import weakref
from collections import Counter, defaultdict, deque

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import distckpt
from distckpt import StateMismatchError
from tests.weights.models import assert_same, net, take_over, train

pytestmark = pytest.mark.filterwarnings("ignore")


def values_of(obj):
    """As a script that knows nothing of distckpt would save it."""
    if hasattr(obj, "state_dict"):
        return obj.state_dict()
    if isinstance(obj, torch.Generator):
        return obj.get_state()
    if isinstance(obj, random.Random):
        return obj.getstate()
    if type(obj) is dict:
        return {key: values_of(item) for key, item in obj.items()}
    return list(map(values_of, obj)) if type(obj) is list else obj


def by_distckpt(state, path):
    with distckpt.CheckpointManager(path, state) as manager:
        manager.save(1)


def by_torch_save(state, path):
    torch.save(values_of(state), path)


def by_accelerate(state, path):
    """A folder with a file for each part, as `save_state` writes it. Other entries are its custom checkpoints."""
    path.mkdir()
    torch.save({}, path / "random_states_0.pkl")
    files = {"model": "pytorch_model.bin", "optimizer": "optimizer.bin"}
    custom = {name: f"custom_checkpoint_{n}" for n, name in enumerate(name for name in state if name not in files)}
    for name, value in values_of(state).items():
        torch.save(value, path / (files.get(name) or f"{custom[name]}.pkl"))
    return custom


def by_dcp(state, path):
    dcp.save(values_of(state), checkpoint_id=path)


@pytest.fixture(params=[by_distckpt, by_torch_save, by_dcp, by_accelerate])
def load(request, tmp_path):
    def load(old, new, rename=()):
        names = request.param(old, tmp_path / "old") or {}
        wanted = {name: name for name in new} | dict(rename)
        rename = {name: names.get(saved, saved) for name, saved in wanted.items() if names.get(saved, saved) != name}
        take_over(new, tmp_path / "old", rename=rename or None)
        return new

    return load


def trained(make, steps=3, seed=0, model=None, **settings):
    model = model or net(seed)
    state = {"model": model, "optimizer": make(model.parameters(), **settings)}
    train(state, range(steps))
    return state


def test_a_tensor_of_another_dtype_or_shape_in_a_dict_is_replaced(load):
    old = {"best": torch.tensor(0.93), "seen": torch.arange(3)}
    new = load({"progress": old}, {"progress": {"best": torch.tensor(0), "seen": torch.arange(0)}})
    assert_same(new["progress"], old)


@dataclasses.dataclass
class Progress:
    epoch: int
    losses: list


@pytest.mark.parametrize(
    ("old", "empty"),
    [
        ([1.5, 2.5], []),
        (deque([1, 2], 5), deque(maxlen=5)),
        ({1, 2}, set()),
        ({3: "a"}, {}),
        (Counter(a=2), Counter()),
        (defaultdict(list, a=[1]), defaultdict(list)),
        (np.arange(3.0), np.zeros(3)),
        (torch.arange(3.0), torch.zeros(3)),
        (Progress(2, [0.5]), Progress(0, [])),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_item_that_the_loop_also_holds_is_filled_in_place(load, old, empty):
    held = copy.deepcopy(empty)
    new = load({"progress": {"held": old}}, {"progress": {"held": held}})
    assert new["progress"]["held"] is held
    assert np.all(held.tolist() == old.tolist() if isinstance(old, torch.Tensor) else held == old)


def test_entries_of_every_kind_are_restored_in_place(load):
    def state_with(seed):
        generators = {"noise": torch.Generator().manual_seed(seed), "order": random.Random(seed)}
        arrays = {"scale": torch.full((2,), float(seed)), "counts": np.full(2, seed)}
        return generators | arrays | {"arguments": argparse.Namespace(seed=seed), "parts": {"a": [net(seed)]}}

    new, old = load(state_with(1), state_with(2)), state_with(1)
    assert torch.rand(1, generator=new["noise"]) == torch.rand(1, generator=old["noise"])
    assert new["order"].random() == old["order"].random()
    assert new["scale"].tolist() == new["counts"].tolist() == [1, 1] and new["arguments"].seed == 1
    assert_same(new["parts"]["a"][0], net(1))


@pytest.mark.parametrize("name", ["AdamW", "Adafactor", "NAdam", "ASGD"])
def test_an_optimizer_continues_bit_for_bit(load, name):
    make = getattr(torch.optim, name)
    old = trained(make, lr=0.01)
    new = load(old, trained(make, steps=0, seed=1, lr=0.5))
    assert train(new, range(3, 6)) == train(old, range(3, 6))


def test_schedulers_in_a_chain_a_scaler_and_a_tensor_as_the_rate_continue(load):
    def state_with(steps):
        state = trained(torch.optim.Adam, steps=0, seed=steps, lr=torch.tensor(0.1))
        optimizer, schedules = state["optimizer"], torch.optim.lr_scheduler
        parts = [schedules.LinearLR(optimizer, total_iters=2), schedules.MultiStepLR(optimizer, [1, 3])]
        state["scheduler"] = schedules.SequentialLR(optimizer, parts, [2])
        train(state, range(steps))
        return state | {"scaler": torch.amp.GradScaler("cpu", init_scale=2.0**steps)}

    old, new = state_with(3), state_with(0)
    rate = new["optimizer"].param_groups[0]["lr"]
    load(old, new)
    assert new["optimizer"].param_groups[0]["lr"] is rate and new["scaler"].get_scale() == 8
    assert train(new, range(3, 7)) == train(old, range(3, 7))


def test_a_step_that_the_optimizer_keeps_as_a_number_stays_one(load):
    def state_with(steps):
        model = nn.Embedding(4, 2, sparse=True)
        optimizer = torch.optim.SparseAdam(model.parameters())
        for _ in range(steps):
            model(torch.tensor([1])).sum().backward()
            optimizer.step()
        return {"model": model, "optimizer": optimizer}

    new = load(state_with(2), state_with(0))
    assert repr(new["optimizer"].state[new["model"].weight]["step"]) == "2"


def test_a_lazy_layer_takes_its_shape_from_the_checkpoint(load):
    old = {"model": nn.Linear(3, 2)}
    assert_same(load(old, {"model": nn.LazyLinear(2)})["model"], old["model"])


def test_a_stateful_loader_goes_on_with_the_next_batch(load):
    from torchdata.stateful_dataloader import StatefulDataLoader

    old = StatefulDataLoader(range(6), batch_size=2)
    next(iter(old))
    new = load({"loader": old}, {"loader": StatefulDataLoader(range(6), batch_size=2)})
    assert [batch.tolist() for batch in new["loader"]] == [[2, 3], [4, 5]]


def test_moments_get_the_strides_of_their_parameter(load):
    def state_with(steps):
        model = nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(steps):
            model(torch.ones(1, 2, 3, 3)).sum().backward()
            optimizer.step()
        return {"model": model, "optimizer": optimizer}

    new = load(state_with(1), state_with(0))
    assert new["optimizer"].state[new["model"].weight]["exp_avg"].stride() == new["model"].weight.stride()


def tied(is_tied, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    if is_tied:
        model[1].weight = model[0].weight
    return {"model": model}


def test_tied_weights_stay_tied(load_model):
    model = load_model(tied(True, 0)["model"], tied(True, 1)["model"])
    assert model[1].weight is model[0].weight
    assert_same(model, tied(True, 0)["model"])


def test_a_buffer_that_is_none_until_its_first_use_is_made(load_model):
    def model_with(mean):
        model = nn.Linear(2, 2)
        model.register_buffer("mean", mean)
        return model

    assert load_model(model_with(torch.ones(2)), model_with(None)).mean.tolist() == [1, 1]


class Renaming(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *rest):
        if f"{prefix}gain" in state:
            state[f"{prefix}bias"] = 2 * state.pop(f"{prefix}gain")
        super()._load_from_state_dict(state, prefix, *rest)


def test_a_module_upgrades_an_old_state_with_its_own_code(load_model):
    old = nn.Linear(2, 2, bias=False)
    old.gain = nn.Parameter(torch.ones(2))
    assert load_model(old, Renaming(2, 2)).bias.tolist() == [2, 2]


class Window:
    """Its `load_state_dict` clears its memory first."""

    def __init__(self, value):
        self.values = torch.full((1 << 19,), value)

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values.zero_().add_(state["values"])


def test_an_object_cannot_spoil_what_it_is_given(load):
    assert load({"window": Window(1.0)}, {"window": Window(2.0)})["window"].values.eq(1).all()


def test_entries_that_take_the_same_value_share_no_memory(load):
    new = load({"best": {"w": torch.ones(2)}}, {"best": {}, "copy": {}}, rename={"copy": "best"})
    new["best"]["w"].zero_()
    assert new["copy"]["w"].tolist() == [1, 1]


@pytest.fixture(params=["load", "load_weights"])
def load_model(request, load, tmp_path):
    """Both ways into a model, from each source."""

    def load_model(old, new):
        load({"model": old}, {"model": new} if request.param == "load" else {})
        if request.param == "load_weights":
            distckpt.load_weights(new, tmp_path / "old")
        return new

    return load_model


def test_values_are_converted_to_the_models_dtype(load_model):
    assert_same(load_model(net(0), net(1).half()), net(0).half())


def test_values_that_overflow_the_models_dtype_are_refused(load_model):
    (old := net(0)).head.bias.data[0] = 1e6
    with pytest.raises(StateMismatchError, match=r"head\.bias .* do not fit in float16"):
        load_model(old, net(1).half())


class Rounded(torch.Tensor):
    """A subclass that quantizes what is copied into it, and notes how many such values were in memory."""

    given, most_alive = [], 0

    def __new__(cls, integers):
        return torch.Tensor._make_wrapper_subclass(cls, integers.shape, dtype=torch.float32)

    def __init__(self, integers):
        self.integers = integers

    def __tensor_flatten__(self):
        return ["integers"], None

    @classmethod
    def __tensor_unflatten__(cls, inner, *_):
        return cls(inner["integers"])

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.copy_.default and not isinstance(args[1], cls):
            cls.given.append(weakref.ref(args[1].untyped_storage()))
            cls.most_alive = max(cls.most_alive, sum(each() is not None for each in cls.given))
            args[0].integers.copy_(args[1].round())
        return cls(args[0].integers)


def test_a_quantized_model_takes_a_files_plain_weights_one_at_a_time(tmp_path):
    old, new = (nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(3))) for _ in range(2))
    for number in range(3):
        old[number].weight.data.fill_(number + 0.9)
        new[number].weight = nn.Parameter(Rounded(torch.zeros(2, 2, dtype=torch.int8)), requires_grad=False)
    torch.save(old.state_dict(), tmp_path / "old")
    distckpt.load_weights(new, tmp_path / "old")
    assert [layer.weight.integers.unique().item() for layer in new] == [1, 2, 3]
    assert Rounded.most_alive == 1


def optimizers(old, new):
    return lambda: trained(getattr(torch.optim, old)), lambda: trained(getattr(torch.optim, new), steps=0, seed=1)


REFUSED = {
    "Adam into AdamW": optimizers("Adam", "AdamW"),
    "AdamW into Adam": optimizers("AdamW", "Adam"),
    "NAdam into Adam": optimizers("NAdam", "Adam"),
    "RMSprop into SGD": optimizers("RMSprop", "SGD"),
    "another shape": (lambda: {"model": net(0, classes=4)}, lambda: {"model": net(1)}),
    "a layer too few": (lambda: {"model": net(0)[:1]}, lambda: {"model": net(1)}),
    "a layer too many": (lambda: {"model": net(0).append(nn.Linear(3, 3))}, lambda: {"model": net(1)}),
    "weights that are tied only here": (lambda: tied(False, 0), lambda: tied(True, 1)),
    "an absent entry": (lambda: {"model": net(0)}, lambda: {"model": net(1), "ema": net(2)}),
    "a module too many in a list": (
        lambda: {"model": net(0), "heads": [net(2), net(3)]},
        lambda: {"model": net(1), "heads": [net(4)]},
    ),
    "a tensor of another shape": (
        lambda: {"model": net(0), "scale": torch.ones(2)},
        lambda: {"model": net(1), "scale": torch.ones(3)},
    ),
    "an array of another dtype": (
        lambda: {"model": net(0), "counts": np.full(2, 0.5)},
        lambda: {"model": net(1), "counts": np.zeros(2, int)},
    ),
    "a list for a dict": (lambda: {"model": net(0), "log": [1]}, lambda: {"model": net(1), "log": {}}),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_does_not_fit_is_refused_before_any_change(load, case):
    if case.startswith("Adam") and "decoupled_weight_decay" not in trained(torch.optim.Adam, 0)["optimizer"].defaults:
        pytest.skip("in this torch's files nothing tells Adam from AdamW")
    old, new = REFUSED[case]
    with pytest.raises(StateMismatchError, match="does not fit the state"):
        load(old(), state := new())
    assert_same(state["model"], new()["model"])
