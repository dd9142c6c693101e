"""Checkpoints that earlier versions wrote still load, and the documented format is the one that is written."""

import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

import distckpt
from distckpt.tensors import sharding
from distckpt.values import decode, encode
from tests.format import samples
from tests.format.reader import Reader, unseal
from tests.support.ranks import run_ranks
from tests.support.training import assert_same, contents

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(params=["v1", "today"])
def saved(request, tmp_path):
    source = samples.FIXTURES if request.param == "v1" else request.getfixturevalue("fresh")
    return shutil.copytree(source, tmp_path / "saved")


def raw(tensor):
    data = bytes(tensor.contiguous().reshape(-1).view(torch.uint8).tolist())
    return str(tensor.dtype).removeprefix("torch."), list(tensor.shape), data


def draws(generators):
    return torch.rand(1, generator=generators[0]).item(), generators[1].random(), generators[2].random()


def test_every_type_of_value_loads(saved):
    state = {"values": {}, "odd": {}, "generators": samples.generators(2)}
    with distckpt.CheckpointManager(saved / "values", state) as manager:
        assert manager.resume() == samples.STEP
    assert_same(manager.restored.metrics, {"loss": 0.5, "accuracy": float("nan")})
    assert_same(state["values"], samples.plain_values())
    assert state["values"]["tied"][0] is state["values"]["tied"][1]
    assert state["values"]["shapes"][3].is_contiguous(memory_format=torch.channels_last)
    assert state["odd"]["meta"].is_meta and torch.nn.parameter.is_lazy(state["odd"]["lazy"])
    assert_same(state["odd"]["nested"].unbind(), samples.odd_tensors()["nested"].unbind())
    assert draws(state["generators"]) == draws(samples.generators(1))
    assert (random.random(), np.random.rand()) == (random.Random(0).random(), np.random.RandomState(0).rand())


@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_training_state_loads_into_one_process(saved, kind):
    state, expected = samples.training_state(), contents(samples.fill(samples.training_state()))
    with distckpt.CheckpointManager(saved / kind, state) as manager:
        assert manager.resume() == samples.STEP
    found = contents(state)
    assert_same(found["model"], expected["model"])
    assert_same(found["optimizer"]["state"], expected["optimizer"]["state"])
    assert (state["optimizer"].param_groups[0]["lr"], state["scheduler"].last_epoch) == (0.0625, samples.STEP)


def resume_own_values(rank, folder):
    state = {**samples.training_state(samples.sharded), "own": distckpt.PerRank(own := {})}
    with distckpt.CheckpointManager(folder, state) as manager:
        manager.resume()
    assert_same(own, {"rank": rank, "seen": samples.ramp(rank + 1)})
    assert_same(state["model"][2].weight.full_tensor().detach(), samples.ramp(460, 5, start=12))
    return state["model"][1].running_mean[0].item()


def test_each_rank_gets_its_own_values(saved):
    assert run_ranks(2, resume_own_values, saved / "ddp") == [1, 2]


@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_an_independent_reader_gets_the_training_state(saved, kind):
    reader = Reader(saved / kind / "step-00000007")
    for rank in (None, 0, 1):
        state = samples.fill(samples.training_state(), rank or 0)
        assert reader.entry("model", rank) == {name: raw(value) for name, value in state["model"].state_dict().items()}
        assert reader.entry("optimizer", rank) == {
            name: {key: raw(value) for key, value in state["optimizer"].state[parameter].items()}
            for name, parameter in state["model"].named_parameters()
        }
        assert reader.entry("own", rank) == {"rank": rank or 0, "seen": raw(samples.ramp((rank or 0) + 1))}
    labels = unseal(saved / kind / "step-00000007/labels.json", "distckpt-labels")
    assert (labels["id"], labels["metrics"]["accuracy"]) == (reader.manifest["commit"]["id"], "nan")


def test_an_independent_reader_gets_every_dtype(saved):
    reader = Reader(saved / "values/step-00000007")
    found = reader.value(reader.manifest["entries"]["values"]["dtypes"], None)
    assert found == {name: raw(value) for name, value in samples.plain_values()["dtypes"].items()}


def save_grids(_, folder):
    mesh, whole = init_device_mesh("cpu", (2, 2)), samples.ramp(5, 3)
    cuts = [(Shard(0), Shard(1)), (Shard(1), Shard(1)), (Replicate(), Shard(0))]
    state = {"cut": [distribute_tensor(whole, mesh, cut) for cut in cuts], "large": samples.ramp(300_001)}
    with distckpt.CheckpointManager(folder, state) as manager:
        manager.save(1)


def test_an_independent_reader_gets_grids_and_tensors_of_many_blocks(tmp_path):
    run_ranks(4, save_grids, tmp_path)
    reader = Reader(tmp_path / "step-00000001")
    assert reader.entry("cut") == [raw(samples.ramp(5, 3))] * 3
    assert reader.entry("large") == raw(samples.ramp(300_001))


def test_every_tag_is_documented():
    page = (Path(__file__).parents[2] / "docs/format.md").read_text()
    tags = {*decode._BUILDERS, *encode.SEQUENCES, "tensor", "custom"}
    assert tags - set(re.findall(r"`(\w+)`", page)) == set()


def test_a_dtype_that_this_torch_lacks_is_no_reason_to_go_back_a_step(saved, monkeypatch):
    monkeypatch.delitem(sharding.DTYPES, "float8_e5m2fnuz")
    manager = distckpt.CheckpointManager(saved / "values", {"values": {}})
    with manager, pytest.raises(distckpt.StateMismatchError, match="float8_e5m2fnuz, which this torch lacks"):
        manager.resume()
