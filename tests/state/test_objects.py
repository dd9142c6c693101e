"""Configs and small types come back as they were, with no registration, and no file chooses what code runs."""

import argparse
import collections
import copy
import dataclasses
import datetime
import decimal
import enum
import fractions
import json
import sys
import typing
import uuid

import addict
import easydict
import munch
import pydantic
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

import distckpt
from distckpt.classes import BY_ATTRIBUTES
from tests.format.fuzz import sealed, unsealed
from tests.state.common import read, resume, save
from tests.state.test_values import Holder
from tests.support.training import assert_same


class Phase(enum.Enum):
    WARM = "warm"
    COLD = object()


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Size(typing.NamedTuple):
    height: int
    width: int = 3


@dataclasses.dataclass(frozen=True, slots=True)
class Key:
    name: str
    size: Size


@dataclasses.dataclass
class Config:
    width: int
    phase: Phase = Phase.WARM
    norm: type = nn.LayerNorm
    keys: list = dataclasses.field(default_factory=list)

    def __post_init__(self):
        self.width *= 2  # would show if it ran again
        self.derived = self.width + 1


class Settings(pydantic.BaseModel, extra="allow"):
    rate: float = 0.1
    phase: Phase = Phase.WARM
    _private: int = 0


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class History(list):
    pass


def values():
    zone = datetime.timezone(datetime.timedelta(hours=-3), "west")
    nested = {"a": 1, "b": {"c": [1, {"d": 2}]}}
    settings = Settings(rate=0.5, more=[1])
    settings._private = 7
    return {
        "enums": [Phase.WARM, Phase.COLD, Access.READ, Access.READ | Access.WRITE, Access(0)],
        "times": [
            datetime.datetime(2020, 1, 2, 3, 4, 5, 6, zone, fold=1),
            datetime.datetime.min,
            datetime.time(1, 2, tzinfo=datetime.timezone.utc),
            datetime.date(2020, 2, 29),
            datetime.timedelta(-1, 2, 3),
        ],
        "small": [range(9, 1, -2), slice(None, 3), decimal.Decimal("1.10"), fractions.Fraction(1, 3), uuid.UUID(int=5)],
        "version": torch.__version__,
        "keyed": {Key("a", Size(1)): {Size(2, 2)}, Phase.WARM: 1},
        "config": Config(2, Phase.COLD, nn.GroupNorm, [Key("b", Size(4))]),
        "settings": settings,
        "dicts": [Attributes(a=[1]), addict.Dict(nested), easydict.EasyDict(nested), munch.munchify(nested)],
        "default": munch.DefaultMunch("none", a=1),
        "history": History([1, Size(1)]),
        "hydra": OmegaConf.create({**nested, "twice": "${a}", "unset": "???", "text": r"\${a}", "phase": Phase.WARM}),
    }


def assert_alike(found, expected):
    assert found == expected
    assert repr(found) == repr(expected)
    assert list(map(type, leaves(found))) == list(map(type, leaves(expected)))


def leaves(value):
    yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)


def version_of(folder):
    return json.loads(next(folder.glob("*/manifest.json")).read_bytes())["version"]


def test_they_come_back_wherever_they_occur(tmp_path):
    def state_with(content):
        optimizer = torch.optim.SGD([{"params": [nn.Parameter(torch.ones(1))], "note": content}])
        return {"progress": {"all": content}, "holder": Holder(content), "optimizer": optimizer}

    save(tmp_path, state_with(values()))
    resume(tmp_path, state := state_with(None))
    places = state["progress"]["all"], state["holder"].value, state["optimizer"].param_groups[0]["note"]
    for found in (*places, read(tmp_path, "progress")["all"]):
        assert_alike(found, values())
        assert found["version"] > "2.0" and found["config"].derived == 5 and found["default"].absent == "none"
        assert all(each.a is each["a"] for each in found["dicts"]) and found["dicts"][2].b is found["dicts"][2]["b"]
        assert found["settings"].model_fields_set == {"rate", "more"} and found["settings"]._private == 7
        found["hydra"].a = 5
        assert (found["hydra"].twice, found["hydra"].text) == (5, "${a}")
    assert version_of(tmp_path) == 2


def test_a_checkpoint_without_them_stays_format_1(tmp_path):
    save(tmp_path, {"config": addict.Dict(text='["object",', object=["object", 1])})
    assert version_of(tmp_path) == 1


def rewrite(folder, entry, tree):
    fields = unsealed(manifest := next(folder.glob("*/manifest.json")))
    fields["entries"][entry] = tree(fields["entries"][entry]) if callable(tree) else tree
    manifest.write_bytes(sealed(fields, version=2))


@dataclasses.dataclass
class Finalized:
    def __del__(self):
        pytest.fail("it was built")


@pytest.mark.parametrize(
    "node",
    [
        ["object", "subprocess:Popen", {"args": "true"}, {}],
        ["object", "os:system", "true", {}],
        ["object", f"{__name__}:Finalized", {}, {}],
        ["object", "builtins:type", "subprocess:Popen", {}],
        ["object", "zoneinfo:ZoneInfo", "../../this", {}],
    ],
    ids=lambda node: node[1],
)
def test_a_file_cannot_have_any_other_class_rebuilt(tmp_path, node):
    save(tmp_path, {"progress": {}})
    rewrite(tmp_path, "progress", {"value": node})
    with pytest.raises(distckpt.StateMismatchError):
        resume(tmp_path, {"progress": {}})


def test_a_resolver_in_a_file_is_never_called(tmp_path):
    calls = []
    OmegaConf.register_resolver("count", lambda: calls.append(1) or len(calls), replace=True)
    save(tmp_path, {"progress": {"config": OmegaConf.create({"a": "${count:}", "b": "${absent:}"})}})
    assert OmegaConf.to_container(read(tmp_path, "progress")["config"]) == {"a": 1, "b": "???"}
    rewrite(tmp_path, "progress", lambda tree: {"config": [*tree["config"][:2], {"a": "${count:}"}, {}]})
    assert read(tmp_path, "progress")["config"].a == "${count:}"
    assert calls == [1]


def test_hydras_betas_are_saved_as_they_resolve(tmp_path):
    def state_with(second):
        config = OmegaConf.create({"second": second, "betas": [0.5, "${second}"]})
        optimizer = torch.optim.AdamW([nn.Parameter(torch.ones(1))])
        optimizer.param_groups[0]["betas"] = config.betas
        return {"optimizer": optimizer}

    save(tmp_path, state_with(0.75))
    resume(tmp_path, state := state_with(0.25))
    assert_alike(state["optimizer"].param_groups[0]["betas"], OmegaConf.create([0.5, 0.75]))


def test_a_class_may_gain_fields_but_not_lose_a_saved_member(tmp_path):
    def classes(members, *fields):
        point = collections.namedtuple("Point", ["x", *fields], defaults=[9] * len(fields))
        more = [(name, list, dataclasses.field(default_factory=lambda: [9])) for name in fields]
        return dataclasses.make_dataclass("Box", ["x", *more]), point, enum.Enum("Mode", members)

    box, point, mode = classes("A B")
    save(tmp_path, {"progress": {"all": (box(1), point(2), mode.B)}})
    box, point, mode = classes("B A", "y")
    resume(tmp_path, {"progress": (progress := {"all": (box(0), point(0), mode.A)})})
    assert progress["all"] == (box(1, [9]), point(2, 9), mode.B)
    state = {"weights": torch.zeros(1), "progress": {"all": (box(0), point(0), classes("A")[2].A)}}
    with pytest.raises(distckpt.StateMismatchError, match="Mode has no member 'B'"):
        resume(tmp_path, state, skip=["weights"])


class Projector:
    __slots__ = ("__dict__", "rank")

    def __init__(self, rank):
        self.rank, self.basis = rank, [torch.full((2,), rank)]


def test_the_error_gives_the_line_that_registers_a_class_by_its_attributes(tmp_path):
    def run_advice(call):
        with pytest.raises(distckpt.CheckpointError) as caught:
            call()
        exec(str(caught.value).split("`")[1], {"distckpt": distckpt})
        call()
        del BY_ATTRIBUTES[Projector]

    run_advice(lambda: save(tmp_path, {"progress": {"projector": Projector(3)}}))
    assert read(tmp_path, "progress")["projector"]["rank"] == 3
    progress = {}
    run_advice(lambda: resume(tmp_path, {"progress": progress}))
    assert type(progress["projector"]) is Projector
    assert (progress["projector"].rank, progress["projector"].basis[0].tolist()) == (3, [3, 3])


@pytest.mark.parametrize("arguments", [(torch.Generator,), (collections.defaultdict,), (Projector, str), (len,)])
def test_register_type_refuses_what_it_could_not_bring_back(arguments):
    with pytest.raises(TypeError, match="register_type"):
        distckpt.register_type(*arguments)


def test_an_object_that_can_change_is_an_entry_and_keeps_its_identity(tmp_path):
    def state_with(number):
        inner = {"a": number, "b": {"c": [number] * number}, "twice": "${a}", "home": "${oc.env:PATH}"}
        hydra = OmegaConf.create({**inner, f"only_{number}": "${a}"}, flags={"readonly": True, "struct": True})
        nested = {"config": Config(number), "dict": addict.Dict(inner), "history": History([number]), "hydra": hydra}
        return copy.deepcopy(nested) | {
            "nested": nested,
            "settings": Settings(rate=number),
            "arguments": argparse.Namespace(rate=number),
        }

    save(tmp_path, state_with(1))
    state, expected = state_with(2), state_with(1)
    held = [*state["nested"].values(), state["dict"].b, state["hydra"].b]
    resume(tmp_path, state)
    assert list(map(id, held)) == list(map(id, [*state["nested"].values(), state["dict"].b, state["hydra"].b]))
    for hydra in (state.pop("hydra"), state["nested"].pop("hydra")):
        assert OmegaConf.to_container(hydra) == OmegaConf.to_container(expected["hydra"]) | {"only_2": "${a}"}
        assert OmegaConf.is_readonly(hydra)
    del expected["hydra"], expected["nested"]["hydra"]
    assert_alike(state, expected)
    with pytest.raises(distckpt.CheckpointError, match="cannot be restored in place"):
        save(tmp_path, {"key": Key("a", Size(1))})


@dataclasses.dataclass
class Training:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    step: int = 0


def test_a_dataclass_may_hold_the_model_and_its_optimizer(tmp_path):
    def make():
        model = nn.Linear(2, 2)
        return Training(model, torch.optim.AdamW(model.parameters()))

    saved, found = make(), make()
    saved.model(torch.ones(2)).sum().backward()
    saved.optimizer.step()
    saved.step = 1
    save(tmp_path, {"training": saved})
    resume(tmp_path, {"training": found})
    assert found.step == 1
    assert_same(*([each.model.state_dict(), each.optimizer.state_dict()] for each in (found, saved)))
    assert list(read(tmp_path, "training").optimizer["state"]) == ["weight", "bias"]


def test_a_missing_class_stops_a_resume_before_any_change(tmp_path):
    save(tmp_path, {"weights": torch.ones(1), "progress": {"config": Config(1, keys=[torch.ones(1)])}})
    rewrite(tmp_path, "progress", lambda tree: json.loads(json.dumps(tree).replace(f"{__name__}:", "this:Other")))
    state = {"weights": torch.zeros(1), "progress": {}}
    with pytest.raises(distckpt.StateMismatchError, match=r"this\.Other.*import it"):
        resume(tmp_path, state)
    assert "this" not in sys.modules and not state["weights"].any()


@dataclasses.dataclass
class Layer:
    width: int = 1
    phase: Phase = Phase.WARM


@dataclasses.dataclass
class Schema:
    head: Layer | None = None
    layers: list[Layer] = dataclasses.field(default_factory=list)


def test_a_structured_config_keeps_its_schema(tmp_path):
    saved = OmegaConf.structured(Schema(Layer(2), [Layer(3, Phase.COLD)]))
    save(tmp_path, {"config": saved})
    resume(tmp_path, {"config": (found := OmegaConf.structured(Schema))})
    assert OmegaConf.to_object(found) == OmegaConf.to_object(saved)


def test_a_reader_without_the_classes_gets_plain_values(tmp_path):
    save(tmp_path, {"progress": {key: values()[key] for key in ("keyed", "config")}})
    rewrite(tmp_path, "progress", lambda tree: json.loads(json.dumps(tree).replace(f"{__name__}:", "this:Other")))
    config = {"width": 4, "phase": "COLD", "norm": nn.GroupNorm, "keys": [{"name": "b", "size": (4, 3)}], "derived": 5}
    keyed = {(("name", "a"), ("size", (1, 3))): {(2, 2)}, "warm": 1}
    assert read(tmp_path, "progress") == {"keyed": keyed, "config": config}
    assert distckpt.open_checkpoint(tmp_path).lazy("progress")["config"]["keys"] == config["keys"]
    assert "this" not in sys.modules
