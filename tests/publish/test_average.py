"""`export(average=N)`, against the mean of the tensors that were saved."""

import json

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from distckpt import CheckpointError, CheckpointManager
from distckpt.cli import run as run_command
from distckpt.publish import export
from tests.support.ranks import run_ranks


def model_at(seed, dtype=torch.float32, width=6):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(50, width), nn.BatchNorm1d(width), nn.Linear(width, 50)).to(dtype)
    model[2].weight = model[0].weight
    model[1].num_batches_tracked += seed
    model.register_buffer("mask", torch.tensor([0, -torch.inf, torch.finfo(dtype).min], dtype=dtype))
    model.register_buffer("codes", torch.arange(4, dtype=torch.uint8))
    return model


def train(run, steps, dtype=torch.float32, back_to=None, **options):
    model = model_at(0, dtype)
    with CheckpointManager(run, {"model": model}, **options) as manager:
        manager.resume(back_to)
        for step in steps:
            model.load_state_dict(model_at(step, dtype).state_dict())
            manager.save(step)


def assert_is_mean(found, steps, dtype=torch.float32, result=None):
    states = [model_at(step, dtype).state_dict() for step in steps]
    assert found.keys() == states[-1].keys()
    for name, newest in states[-1].items():
        mean = torch.stack([state[name].double() for state in states]).mean(0)
        expected = mean.to(result or dtype) if newest.is_floating_point() else newest
        torch.testing.assert_close(found[name], expected, rtol=2e-7, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_mean_is_rounded_once_and_ties_and_counters_stay(tmp_path, dtype):
    train(tmp_path / "run", [1, 2, 3, 4], dtype)
    for result in (None, torch.float32):
        (file,) = export(tmp_path / "run", tmp_path / "mean.pth", average=3, dtype=result)
        found = torch.load(file)
        assert_is_mean(found, [2, 3, 4], dtype, result)
        assert found["0.weight"].data_ptr() == found["2.weight"].data_ptr()


def test_it_takes_the_line_that_led_to_the_step(tmp_path, capsys):
    run, out = tmp_path / "run", tmp_path / "mean.pth"
    train(run, [10, 20, 30, 40])
    train(run, [21], back_to=20)
    for options, steps in [([], [10, 20, 21]), (["--step", "40"], [20, 30, 40])]:
        assert run_command(["export", str(run), str(out), "--average", "3", "--json", *options]) == 0
        assert json.loads(capsys.readouterr().out)["averaged"] == steps
        assert_is_mean(torch.load(out), steps)
    run_command(["rollback", str(run), "--step", "20"])
    assert_is_mean(torch.load(export(run, out, average=2)[0]), [10, 20])


def test_a_running_job_prunes_none_of_them_meanwhile(tmp_path):
    run, steps = tmp_path / "run", [3, 4]
    train(run, [1, 2])

    def train_on(done, total):
        if steps:
            train(run, [steps.pop(0)], keep=1)

    (file,) = export(run, tmp_path / "mean.pth", average=2, progress=train_on)
    assert not steps
    assert_is_mean(torch.load(file), [1, 2])


def train_on_own_disk(rank, folders):
    train(folders[rank], [1, 2], copies=1)


@pytest.mark.slow
def test_from_several_nodes_and_from_a_bucket(tmp_path, s3_url):
    nodes = [tmp_path / "0", tmp_path / "1"]
    run_ranks(2, train_on_own_disk, nodes)
    train(s3_url, [1, 2])
    for source in (nodes, s3_url):
        export(source, tmp_path / "out", average=2)
        found = load_file(tmp_path / "out/model.safetensors")
        assert_is_mean({"2.weight": found.get("0.weight"), "0.weight": found.get("2.weight")} | found, [1, 2])


def test_what_has_no_mean_is_refused(tmp_path):
    run, out = tmp_path / "run", tmp_path / "out/mean.pth"
    models = [model_at(1, width=4), model_at(2), model_at(3)]
    models[2].codes += 1
    state = {"model": models[0]}
    with CheckpointManager(run, state) as manager:
        for step, state["model"] in enumerate(models, 1):
            manager.save(step)
    for average, reason in [(0, "1 or more"), (2, "codes, which is quantized"), (3, "0.weight"), (4, "steps 1, 2, 3")]:
        with pytest.raises(CheckpointError, match=reason):
            export(run, out, average=average)
    assert not out.exists()
