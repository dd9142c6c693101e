"""The README's first example keeps its promise, under the README's launch command."""

import re
import sys
from itertools import pairwise

import pytest
import torch

from distckpt import open_checkpoint
from tests.launcher.jobs import launched
from tests.support.training import assert_same
from tests.test_docs import ROOT, blocks

SEED = "import torch; torch.manual_seed(0)\n"
FAULTS = """
import os
from torch.optim.optimizer import register_optimizer_step_post_hook

os.chdir(os.environ["RECORDS"])

def strike(optimizer, *_):
    weight, attempt = optimizer.param_groups[0]["params"][0], int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    done = int(optimizer.state[weight]["step"])
    print("did", done)
    if (attempt, done) == (0, 150):
        os._exit(1)
    if (attempt, done) == (1, 250):
        weight.data.fill_(float("nan"))

register_optimizer_step_post_hook(strike)
"""


@pytest.mark.slow
def test_a_crash_and_a_nan_cost_a_step_and_the_end_is_that_of_a_loop_without_distckpt(tmp_path):
    readme = (ROOT / "README.md").read_text()
    (tmp_path / "train.py").write_text(SEED + FAULTS + blocks(readme)[0])
    command = re.search(r"^(distckpt run .*?) train\.py", readme, re.MULTILINE)[1].split()
    with launched([sys.executable, "-m", *command], tmp_path, tmp_path / "train.py") as job:
        assert job.wait() == 0, job.output
    steps = list(map(int, re.findall(r"^did (\d+)", job.output, re.MULTILINE)))
    assert [after for before, after in pairwise(steps) if after <= before] == [150, 250]

    torch.manual_seed(0)
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(1000):
        optimizer.zero_grad()
        model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()
    assert_same(dict(open_checkpoint(tmp_path / "checkpoints", 1000).read("model")), dict(model.state_dict()))
