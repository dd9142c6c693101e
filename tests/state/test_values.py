"""Plain values come back as they went in, and any other is refused by its path."""

import argparse
import collections
import dataclasses
import pathlib
import tempfile
import types

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from torch import nn

import distckpt
from distckpt.values.encode import CODECS
from tests.state.common import read, resume, save
from tests.support.training import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SEEDED = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
ALL_DTYPES = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
DTYPES = sorted((dtype for dtype in ALL_DTYPES if not str(dtype).startswith("torch.q")), key=str)


def random_bits(shape, dtype, seed=0):
    count = torch.Size(shape).numel() * dtype.itemsize
    bits = torch.randint(2 if dtype is torch.bool else 256, (count,), generator=torch.Generator().manual_seed(seed))
    return bits.to(torch.uint8).view(dtype).view(shape) if count else torch.empty(shape, dtype=dtype)


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.integers(0, 4), max_size=5))
    tensor = random_bits(shape, draw(st.sampled_from(DTYPES)), draw(st.integers(0, 9)))
    tensor = tensor.permute(draw(st.permutations(range(tensor.ndim))))
    tensor = tensor[tuple(slice(draw(st.integers(0, 1)), None, draw(st.integers(1, 2))) for _ in shape)]
    return tensor.expand(2, *tensor.shape) if draw(st.booleans()) else tensor


arrays = npst.arrays(
    npst.scalar_dtypes() | npst.unicode_string_dtypes() | npst.array_dtypes(max_size=2),
    npst.array_shapes(min_dims=0, min_side=0, max_side=3),
)
text = st.text(st.characters(codec=None), max_size=6) | st.sampled_from(
    ["tensor", "a/b", "__metadata__", "1", "\ud800"]
)
hashable = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-3, 3) | st.integers(-(2**80), 2**80),
    st.floats(allow_nan=False),
    st.complex_numbers(allow_nan=False),
    text,
    st.binary(max_size=4),
    st.sampled_from(
        [*ALL_DTYPES.intersection(DTYPES[:3]), torch.device("cuda:1"), torch.Size([2]), pathlib.Path("/a")]
    ),
)
keys = hashable | st.tuples(hashable, hashable) | st.frozensets(hashable, max_size=2)
leaves = st.one_of(
    hashable,
    st.floats(),
    tensors(),
    arrays,
    arrays.map(lambda array: array.T),
    npst.scalar_dtypes().flatmap(npst.from_dtype),
    st.sets(keys, max_size=3),
    st.binary(max_size=3).map(lambda data: data * 2000),
)


def containers(items):
    lists, dicts, named = st.lists(items, max_size=3), *(st.dictionaries(k, items, max_size=3) for k in (keys, text))
    return st.one_of(
        *(lists.map(kind) for kind in (list, tuple, collections.deque, lambda items: collections.deque(items, 5))),
        *(dicts.map(kind) for kind in (dict, collections.OrderedDict, collections.Counter)),
        dicts.map(lambda items: collections.defaultdict(list, items)),
        named,
        named.map(lambda items: argparse.Namespace(**items)),
        named.map(lambda items: types.SimpleNamespace(**items)),
    )


def spelled_out(value):
    """In the terms that `assert_same` compares bit for bit, with whatever else a type carries."""
    if isinstance(value, dict):
        items = [(spelled_out(key), spelled_out(item)) for key, item in value.items()]
        return type(value), getattr(value, "default_factory", None), items
    if isinstance(value, list | tuple | collections.deque):
        return type(value), getattr(value, "maxlen", None), [spelled_out(item) for item in value]
    if isinstance(value, set | frozenset):
        return type(value), sorted(repr(spelled_out(item)) for item in value)
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return type(value), spelled_out(vars(value))
    if isinstance(value, torch.Tensor) and value.itemsize <= 2:
        return value.dtype, value.view(torch.uint8 if value.itemsize == 1 else torch.int16)
    return value


class Holder:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


@settings(SEEDED, max_examples=25)
@given(st.lists(st.recursive(leaves, containers, max_leaves=6), min_size=4, max_size=8))
def test_any_tree_of_plain_values_round_trips(path_taken, values):
    with tempfile.TemporaryDirectory() as folder:
        save(folder, {"items": list(values), "holder": Holder(values)})
        state = {"items": [], "holder": Holder()}
        resume(folder, state)
        for found in (state["items"], state["holder"].value, read(folder, "items")):
            assert_same(spelled_out(found), spelled_out(values))


def test_every_dtype_keeps_its_bits_in_every_order_of_memory(tmp_path, path_taken):
    def make(seed):
        blocks = [random_bits((2, 3, 4, 5), dtype, seed) for dtype in DTYPES]
        return [view for t in blocks for view in (t[0], t[1].permute(2, 0, 1))] + [
            random_bits(shape, dtype, seed) for dtype in DTYPES for shape in ((), (0, 3))
        ]

    save(tmp_path, {"live": make(1)})
    live = make(2)
    before = list(live)
    resume(tmp_path, {"live": live})
    assert all(a is b for a, b in zip(live, before, strict=True))
    for found in (live, read(tmp_path, "live")):
        assert_same(spelled_out(found), spelled_out(make(1)))
        assert [t.stride() for t in found if t.numel()] == [t.stride() for t in make(1) if t.numel()]


def test_every_layout_comes_back(tmp_path, path_taken):
    dense = torch.arange(16.0).view(4, 4).triu()
    scales, zeros = torch.tensor([0.1, 0.2, 0.3, 0.4]), torch.tensor([0, 1, 2, 3])
    values = {
        "uncoalesced": torch.sparse_coo_tensor([[0, 0, 2]], [1.0, 2.0, 3.0], (4,)),
        "coo": dense.to_sparse(),
        "hybrid": dense.to_sparse(1),
        "no elements": torch.zeros(3).to_sparse(),
        "csr": dense.to_sparse_csr(),
        "csc": dense.to_sparse_csc(),
        "bsr": dense.to_sparse_bsr((2, 2)),
        "bsc": dense.to_sparse_bsc((2, 2)),
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "negative": torch.tensor([1 + 2j]).conj().imag,
        "channels last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "parameter": nn.Parameter(dense + 1),
        "frozen": nn.Parameter(dense + 2, requires_grad=False),
        "variable": (dense + 3).requires_grad_(),
        "per channel": torch.quantize_per_channel(dense, scales, zeros, 0, torch.qint8),
        **{
            str(dtype): torch.quantize_per_tensor(dense, 0.5, 1, dtype)
            for dtype in (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2)
        },
    }
    others = [torch.nested.nested_tensor([dense[0], dense[1, :2]]), torch.empty(2, 3, device="meta")]
    save(tmp_path, {"values": values, "others": others})
    found, found_others = {}, []
    resume(tmp_path, {"values": found, "others": found_others})
    assert_same(found, values)
    assert [t.requires_grad for t in found.values()] == [t.requires_grad for t in values.values()]
    assert not found["uncoalesced"].is_coalesced() and found["coo"].is_coalesced()
    assert found["channels last"].stride() == values["channels last"].stride()
    assert_same(found_others[0].unbind(), others[0].unbind())
    assert found_others[1].is_meta and found_others[1].shape == (2, 3)


def test_extremes_of_size(tmp_path):
    huge = -(7**9000)
    values = {"huge": huge, "text": "é" * 100_000, huge: 1}
    save(tmp_path, {"values": {"inner": (values,)}})
    assert read(tmp_path, "values")["inner"][0] == values


class Colour:
    """Like an enum, but of no kind that distckpt knows."""

    name = "RED"


Colour.RED = Colour()


def a_cycle():
    cycle = []
    cycle.append(cycle)
    return cycle


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "value",
    [
        object(),
        Colour.RED,
        len,
        collections.defaultdict(lambda: 3),
        np.array([None]),
        np.ma.array([1]),
        torch.zeros(1).as_subclass(Tagged),
        a_cycle(),
    ],
    ids=lambda value: type(value).__name__,
)
def test_other_values_are_refused_by_path_at_resume_and_at_save(tmp_path, value):
    with distckpt.CheckpointManager(tmp_path, {"progress": (progress := {"notes": [1, value]})}) as manager:
        for call in (manager.resume, lambda: manager.save(1)):
            with pytest.raises(distckpt.CheckpointError, match="progress/notes/1"):
                call()
        progress["notes"] = []
        manager.save(1)
        progress["notes"] = [1, value]
        with pytest.raises(distckpt.CheckpointError, match="progress/notes/1"):
            manager.resume()
    assert len(distckpt.list_checkpoints(tmp_path)) == 1


def test_resume_looks_into_objects_extra_state_and_settings(tmp_path):
    class Extra(nn.Linear):
        def get_extra_state(self):
            return {"colour": Colour.RED}

        def set_extra_state(self, state):
            pass

    optimizer = torch.optim.SGD([{"params": [nn.Parameter(torch.ones(1))], "colour": Colour.RED}])
    cases = {"x/value": Holder(Colour.RED), "x/_extra_state/colour": Extra(1, 1), "x/groups/0/colour": optimizer}
    for path, obj in cases.items():
        with pytest.raises(distckpt.CheckpointError, match=f"{path} is a .*Colour.*register_type"):
            resume(tmp_path, {"x": obj})


@dataclasses.dataclass
class Config:
    colour: Colour
    scale: torch.Tensor


@pytest.fixture
def registry():
    before = dict(CODECS)
    distckpt.register_type(Colour, lambda colour: colour.name, lambda name: getattr(Colour, name))
    distckpt.register_type(Config, vars, lambda fields: Config(**fields))
    yield
    CODECS.clear()
    CODECS.update(before)


def test_registered_types_nest_and_may_be_keys(tmp_path, registry):
    save(tmp_path, {"progress": {Colour.RED: Config(Colour.RED, torch.ones(2))}})
    progress = {Colour.RED: Config(None, None)}
    resume(tmp_path, {"progress": progress})
    assert_same(vars(progress[Colour.RED]), {"colour": Colour.RED, "scale": torch.ones(2)})


def test_a_type_that_is_not_registered_stops_the_resume_before_any_change(tmp_path, registry):
    save(tmp_path, {"weights": torch.ones(2), "progress": {"colour": Colour.RED}})
    del CODECS[Colour]
    state = {"weights": torch.zeros(2), "progress": {}}
    with pytest.raises(distckpt.StateMismatchError, match=r"Colour.*register_type"):
        resume(tmp_path, state)
    assert not state["weights"].any()


def test_a_failing_decode_function_is_not_taken_for_damage(tmp_path, registry):
    with distckpt.CheckpointManager(tmp_path, {"config": (config := {})}) as manager:
        manager.save(1)
        config["colour"] = Colour.RED
        manager.save(2)
        distckpt.register_type(Colour, str, Colour)
        with pytest.raises(distckpt.StateMismatchError, match=r"decode function of .*Colour"):
            manager.peek("config")


@dataclasses.dataclass
class Pair:
    first: object
    second: object


@pytest.mark.parametrize(
    "pair", [lambda x: [x, x], lambda x: (x, x), lambda x: {"a": x, "b": x}, lambda x: [x] * 99, lambda x: Pair(x, x)]
)
def test_a_value_that_mentions_another_again_at_every_level_is_refused(tmp_path, pair):
    save(tmp_path, {"shared": {"few": pair(pair([1]))}})
    assert read(tmp_path, "shared") == {"few": pair(pair([1]))}
    value = [1]
    for _ in range(40):
        value = pair(value)
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])  # the search for its parameter's name goes everywhere
    for state in ({"shared": {"many": value}}, {"optimizer": optimizer, "shared": Holder(value)}):
        for call in (resume, save):
            with pytest.raises(distckpt.CheckpointError, match=r"is mentioned so often|nested more than"):
                call(tmp_path, state)


def test_long_lists_of_scalars_keep_every_value_and_the_moment_of_the_save(tmp_path):
    def make():
        odd = [None, True, "text", 0.5, -0.0, float("nan"), float("inf"), 2**63 - 1, 2**63, -(2**63) - 1, 10**400]
        lists = [[*[first] * 20, last] for first in (1, 1.5, "a") for last in odd]
        return [*lists, *map(tuple, lists), *({str(key): item for key, item in enumerate(each)} for each in lists)]

    values = make()
    with distckpt.CheckpointManager(tmp_path, {"values": values}) as manager:
        manager.save(1)
        values[0].clear(), values[-1].clear()
    assert_same(read(tmp_path, "values"), make())


def test_a_list_of_objects_may_be_both_an_entry_and_part_of_a_state_dict(tmp_path):
    def make(value):
        shared = [Holder(value)]
        return {"list": shared, "outer": Holder(shared)}

    save(tmp_path, make(1))
    resume(tmp_path, state := make(2))
    assert state["outer"].value[0] is state["list"][0] and state["list"][0].value == 1
