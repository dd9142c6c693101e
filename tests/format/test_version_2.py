"""A checkpoint of format 2 still loads. `python -m tests.format.test_version_2 FOLDER` wrote it; it is not remade."""

import dataclasses
import datetime
import enum
import json
import socket
import sys
import typing
from pathlib import Path

import torch
from omegaconf import OmegaConf

import distckpt
from tests.state.common import resume, save
from tests.state.test_subclasses import scaled, spelled_out
from tests.support.ranks import run_ranks
from tests.support.training import assert_same

FIXTURE = Path(__file__).parent / "fixtures" / "v2" / "values"


class Phase(enum.Enum):
    MAIN = "main"


class Size(typing.NamedTuple):
    width: int


@dataclasses.dataclass
class Config:
    phase: Phase
    size: Size
    norm: type


class Items(dict):
    pass


def objects():
    return {
        "config": Config(Phase.MAIN, Size(3), torch.nn.LayerNorm),
        "items": Items(a=1),
        "small": [range(3), datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc), datetime.timedelta(1)],
        "hydra": OmegaConf.create({"a": 1, "b": ["${a}"]}),
    }


def test_it_loads():
    found = {entry: distckpt.open_checkpoint(FIXTURE).read(entry) for entry in ("objects", "subclass")}
    assert repr(found["objects"]) == repr(objects()) and type(found["objects"]["items"]) is Items
    assert_same(spelled_out(found["subclass"]), spelled_out(scaled(1)))


def only_one_rank_has_an_object(rank, folder):
    value = Phase.MAIN if rank else "plain"
    save(folder, {"progress": {"value": value}})
    resume(folder, {"progress": (progress := {})})
    assert progress == {"value": value}


def test_the_version_covers_every_ranks_own_values(tmp_path):
    run_ranks(2, only_one_rank_has_an_object, tmp_path)
    manifest = json.loads((tmp_path / "step-00000001/manifest.json").read_bytes())
    assert (manifest["version"], manifest["entries"]["progress"]) == (2, {"value": "plain"})


if __name__ == "__main__":
    from tests.format import test_version_2  # under its own name, which the checkpoint records for the classes

    socket.gethostname = lambda: "node"  # shards name their host
    save(sys.argv[1], {"objects": test_version_2.objects(), "subclass": scaled(1)}, step=7)
