"""A job that restarts with the same `resume(step=N)` rolls back only once."""

import os
import subprocess
import sys

import psutil
import pytest
import torch

from distckpt import CheckpointManager, list_checkpoints
from distckpt.checkpointer import process
from tests.support.faults import steps_in
from tests.support.ranks import run_ranks


def attempt(rank, directory, asked, steps, environment, launcher_pid=None):
    os.environ.update(environment)
    if launcher_pid:
        process.launcher = lambda: psutil.Process(launcher_pid)
    with CheckpointManager(directory, {"weights": torch.zeros(2)}) as manager:
        found = [manager.resume(step) for step in asked]
        for step in steps:
            manager.save(step)
    return found


def start(directory, asked, steps=(), launcher=None, world=1, **environment):
    results = run_ranks(world, attempt, directory, asked, steps, environment, launcher)
    assert results == results[:1] * world
    return results[0]


@pytest.mark.parametrize("back", [20, 0])
def test_a_restart_by_the_launcher_goes_on_and_any_other_start_goes_back(tmp_path, back):
    launcher, another = os.getpid(), os.getppid()
    start(tmp_path, [None], [10, 20, 30])
    assert start(tmp_path, [back], [25], launcher, world=2) == [back]
    assert start(tmp_path, [None], [90], launcher) == [25]
    assert start(tmp_path, [back, back], [], launcher, world=2) == [90, back]
    assert start(tmp_path, [10], [], launcher) == [10]
    assert start(tmp_path, [back], [], another) == start(tmp_path, [back]) == [back]
    assert [info.step for info in list_checkpoints(tmp_path) if not info.rolled_back] == [10, 20, 25, 90][
        0 if back else 2 :
    ]


def test_a_requeue_goes_on_and_a_second_start_in_the_allocation_goes_back(tmp_path):
    assert start(tmp_path, [0], [10], SLURM_JOB_ID="7") == [0]
    assert start(tmp_path, [0], SLURM_JOB_ID="7") == [0]
    assert start(tmp_path, [0], SLURM_JOB_ID="8", SLURM_RESTART_COUNT="1") == [0]
    assert start(tmp_path, [0], [20], SLURM_JOB_ID="7", SLURM_RESTART_COUNT="1") == [10]
    assert start(tmp_path, [0], SLURM_JOB_ID="7", SLURM_RESTART_COUNT="1") == [0]
    assert start(tmp_path, [0], SLURM_JOB_ID="7", SLURM_RESTART_COUNT="2") == [20]


def test_a_second_manager_in_one_process_goes_back(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "launcher", psutil.Process)
    assert [attempt(0, tmp_path, [0], [10], {}) for _ in range(2)] == [[0], [0]]


SCRIPT = """
import os, sys, torch, distckpt

model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
with distckpt.CheckpointManager(sys.argv[1], {"model": model, "optimizer": optimizer}, snapshot_every=1) as manager:
    first = manager.resume(step=0)
    print("resumed", first, flush=True)
    for step in range(first + 1, 7):
        optimizer.step()
        if step == 4 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os._exit(1)
        manager.maybe_save(step)
"""


@pytest.mark.slow
def test_plain_torchrun_goes_on_from_a_snapshot(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command += ["--local-addr=127.0.0.1", "--max-restarts=1", tmp_path / "train.py", tmp_path / "run"]
    output = subprocess.run(command, capture_output=True, text=True, timeout=240, check=True).stdout
    assert (output.splitlines(), steps_in(tmp_path / "run")) == (["resumed 0", "resumed 3"], [6])
