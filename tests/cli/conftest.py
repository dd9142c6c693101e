import json
import shutil
from dataclasses import dataclass

import pytest
import torch

import distckpt
from distckpt.cli import run as run_command
from tests.support.ranks import run_ranks

LOSSES = {10: 0.9, 20: 0.2, 30: 0.5, 40: float("nan"), 50: 0.4}


@dataclass
class Result:
    status: int
    out: str
    err: str


class Command:
    def __init__(self, capsys):
        self.capsys = capsys

    def __call__(self, *arguments, status=0):
        self.capsys.readouterr()
        result = Result(run_command([*map(str, arguments)]), *self.capsys.readouterr())
        assert result.status == status, result
        return result

    def json(self, *arguments, status=0):
        return json.loads(self(*arguments, "--json", status=status).out, parse_constant=pytest.fail)

    def error(self, *arguments, status=1):
        result = self(*arguments, status=status)
        assert result.err.startswith("error: ") and result.err.count("\n") == 1 and not result.out, result
        return result.err


@pytest.fixture
def cli(capsys):
    return Command(capsys)


def model_at(step):
    model = torch.nn.Sequential(torch.nn.Linear(300, 400), torch.nn.Linear(400, 2))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(torch.arange(parameter.numel()).view_as(parameter) % 251)
        model[1].bias += step
    return model


def steps_in(*folders):
    return [info.step for info in distckpt.list_checkpoints(folders)]


def shard_of(folder, step):
    return max((folder / f"step-{step:08d}").glob("*.safetensors"), key=lambda path: path.stat().st_size)


def flip(path, offset=-100):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def _train(rank, folders, losses, copies=None):
    model, progress = model_at(0), {"name": "first try", "worst": float("inf"), "huge": 10**5000}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25, momentum=0.9)
    state = {"model": model, "optimizer": optimizer, "progress": progress}
    keep = distckpt.Keep(last=10, best=1, metric="loss", mode="min")
    with distckpt.CheckpointManager(folders[rank], state, keep=keep, copies=copies) as manager:
        for step, loss in losses.items():
            model.load_state_dict(model_at(step).state_dict())
            manager.save(step, metrics={"loss": loss, "acc": step % 40})


@pytest.fixture(scope="session")
def _trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    _train(0, [root / "run"], LOSSES)
    run_ranks(2, _train, [root / "apart/0", root / "apart/1"], {10: 0.9, 20: 0.2}, 1)
    return root


@pytest.fixture
def run(_trained, tmp_path):
    """A finished run of one process, with the steps and losses of LOSSES."""
    return shutil.copytree(_trained / "run", tmp_path / "run")


@pytest.fixture
def nodes(_trained, tmp_path):
    """Two nodes' folders with steps 10 and 20, of which each has only its own shards."""
    return [shutil.copytree(_trained / "apart" / node, tmp_path / f"node{node}") for node in "01"]
