"""`manager.load` takes over the configs and small values of a `torch.save` file, and runs none of it."""

import argparse
import dataclasses
import datetime
import pathlib
import subprocess
import zoneinfo

import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

import distckpt
from tests.state.test_objects import Config, Phase, Settings, assert_alike, values
from tests.state.test_values import Holder


def load(folder, saved, state):
    torch.save(saved, folder / "old.pt")
    with distckpt.CheckpointManager(folder / "run", state) as manager:
        manager.load(folder / "old.pt")
    return state


def picklable():
    """Without what `torch.load` does not bring back either, or only the class's own code could."""
    found = values()
    found["enums"].remove(Phase.COLD)
    found["config"].phase = Phase.WARM
    found["times"][0] = found["times"][0].replace(fold=0)
    del found["default"]
    found["zoned"] = datetime.datetime(2020, 1, 1, tzinfo=zoneinfo.ZoneInfo("Europe/Paris"))
    found["paths"] = [pathlib.PurePosixPath("a/b"), pathlib.PureWindowsPath("c:/d")]
    return found | {"arguments": argparse.Namespace(phase=Phase.WARM)}


def test_they_are_rebuilt_wherever_they_occur(tmp_path):
    def state_with(content):
        optimizer = torch.optim.SGD([{"params": [nn.Parameter(torch.ones(1))], "note": content}])
        return {"progress": {"all": content}, "holder": Holder(content), "optimizer": optimizer}

    saved = {name: obj if name == "progress" else obj.state_dict() for name, obj in state_with(picklable()).items()}
    state = load(tmp_path, saved, state_with(None))
    for found in (state["progress"]["all"], state["holder"].value, state["optimizer"].param_groups[0]["note"]):
        assert_alike(found, picklable())
        assert all(each.a is each["a"] for each in found["dicts"]) and found["settings"]._private == 7


def test_an_entry_is_changed_in_place_from_an_object_or_from_a_dict(tmp_path):
    def state_with(number):
        hydra = OmegaConf.create({"a": {"b": number}, "same": "${a.b}", "path": "${oc.env:PATH}"})
        objects = {"config": Config(number), "settings": Settings(rate=number), "hydra": hydra}
        return objects | {"arguments": argparse.Namespace(rate=number), "progress": {"config": Config(number)}}

    state = state_with(2)
    nested = state["progress"]["config"]
    assert_alike(load(tmp_path, state_with(1), state), state_with(1))
    assert state["progress"]["config"] is nested
    load(tmp_path, {"progress": {"config": dataclasses.asdict(Config(4))}}, {"progress": state["progress"]})
    assert state["progress"]["config"] is nested and nested.width == 8


def test_a_part_of_a_config_follows_its_parent_and_calls_no_resolver(tmp_path):
    OmegaConf.register_resolver("never", pytest.fail, replace=True)
    config = OmegaConf.create({"second": 0.75, "optimizer": {"betas": [0.5, "${second}", "${never:called}"]}})
    state = load(tmp_path, {"progress": {"betas": config.optimizer.betas}}, {"progress": {}})
    assert OmegaConf.to_container(state["progress"]["betas"]) == [0.5, 0.75, "???"]


class Command:
    def __reduce__(self):
        return subprocess.Popen, (["true"],)


def test_any_other_object_is_still_refused_by_name_even_inside_a_config(tmp_path):
    with pytest.raises(distckpt.CheckpointError, match=r"progress.config .*\.Popen, which"):
        load(tmp_path, {"progress": {"config": Config(1, keys=[Command()])}}, {"progress": {}})


@pytest.mark.slow
def test_the_configs_of_other_libraries_come_back_both_ways(tmp_path):
    import attrs
    import box
    import ml_collections
    from mmengine.config import Config as MMConfig
    from yacs.config import CfgNode

    def make(number):
        tree = {"a": number, "b": {"c": [1, 2]}}
        return [kind(tree) for kind in (box.Box, ml_collections.ConfigDict, MMConfig, CfgNode)]

    def check(found):
        assert list(map(type, found)) == list(map(type, make(1)))
        assert [(each.a, list(each.b.c)) for each in found] == [(1, [1, 2])] * 4
        for each in found:
            each.b.more = 3
            assert each["b"]["more"] == 3

    check(load(tmp_path, {"configs": make(1)}, {"configs": []})["configs"])
    slotted = attrs.make_class("Slotted", ["x"], slots=True, frozen=True)
    with distckpt.CheckpointManager(tmp_path / "own", {"configs": make(1), "attrs": [slotted(1)]}) as manager:
        manager.save(1)
    for configs in ([], make(2)):
        with distckpt.CheckpointManager(tmp_path / "own", {"configs": configs, "attrs": (others := [])}) as manager:
            manager.resume()
        check(configs)
        assert others == [slotted(1)]
