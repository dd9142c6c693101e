"""launch/train.py on ranks from the fork server, which costs a fraction of torchrun."""

import logging
import os
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from launch.model import GPT, SIZES, digest
from tests.support.ranks import run_ranks

LAUNCH = Path(__file__).parents[2] / "launch"


def train(rank, *arguments):
    """Run the script in the group that is already there, or in none if that has one rank. Return what it logged."""
    if dist.get_world_size() == 1:
        dist.destroy_process_group()
    else:
        os.environ.update(RANK=str(rank), TORCHELASTIC_RUN_ID="test")
    lines = []
    logging.getLogger("train").addFilter(lambda record: lines.append(record.getMessage()))
    sys.path.insert(0, str(LAUNCH))
    sys.argv = ["train.py", "--device=cpu", "--workers=0", *arguments]
    with mock.patch.object(dist, "init_process_group"):
        runpy.run_path(str(LAUNCH / "train.py"), run_name="__main__")
    return "\n".join(lines)


def weights(output):
    return re.search(r"final weights (\w+)", output)[1]


@pytest.mark.parametrize(("world", "options"), [(1, []), (3, []), (2, ["--fsdp"])], ids=["python", "ddp", "fsdp"])
def test_a_resumed_run_ends_with_the_uninterrupted_runs_weights(tmp_path, world, options):
    text = tmp_path / "my text.txt"
    text.write_bytes((LAUNCH / "model.py").read_bytes()[: 32 * 8 * 3 * world])  # three steps to an epoch

    def run(folder, steps):
        arguments = [f"--folder={tmp_path / folder}", f"--steps={steps}", "--every=2", f"--text={text}", *options]
        return run_ranks(world, train, *arguments)[0]

    whole, first, second = run("whole", 8), run("parts", 4), run("parts", 8)
    assert "starting after step 4" in second
    assert weights(second) == weights(whole) != weights(first)


def test_a_run_continues_from_the_mirror_alone(tmp_path):
    def run(folder):
        return run_ranks(1, train, f"--folder={tmp_path / folder}", f"--mirror={tmp_path / 'mirror'}", "--steps=3")[0]

    first, second = run("old"), run("new")
    assert "starting after step 3" in second
    assert weights(second) == weights(first)


@pytest.mark.parametrize(("option", "message"), [("--fsdp", "needs torchrun"), ("--text=absent", "must be a file")])
def test_bad_arguments_are_refused(monkeypatch, capsys, option, message):
    monkeypatch.syspath_prepend(LAUNCH)
    monkeypatch.setattr(sys, "argv", ["train.py", option])
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(str(LAUNCH / "train.py"), run_name="__main__")
    assert message in capsys.readouterr().err


def test_the_largest_model_has_gpt2s_parameters():
    with torch.device("meta"):
        model = GPT(SIZES["gpt2"])
    assert sum(parameter.numel() for parameter in model.parameters()) == 124_439_808
    assert model.head.weight is model.tokens.weight


def test_the_digest_notices_one_bit():
    state = GPT(SIZES["tiny"]).state_dict()
    before = digest(state)
    state["blocks.1.qkv.bias"].view(torch.int32)[5] ^= 1
    assert digest(state) != before
