"""The variants of the recipes that their page does not run: other schedules, and notebook cells without `with`."""

import sys
import threading
from contextlib import suppress

import pytest
import torch
from torch.optim.lr_scheduler import ConstantLR, CosineAnnealingLR, LambdaLR, LinearLR, SequentialLR, StepLR

from distckpt import CheckpointManager
from distckpt.storage import LocalStorage
from tests.support.ranks import run_ranks


def in_phases(optimizer, *later):
    phases = [LinearLR(optimizer, 0.1, 1, 2), *(make(optimizer) for make in later)]
    return SequentialLR(optimizer, phases, [2, 6][: len(later)])


def stable(optimizer):
    return ConstantLR(optimizer, 1.0)


SCHEDULES = {
    "cosine": lambda optimizer: CosineAnnealingLR(optimizer, 20),
    "function": lambda optimizer: LambdaLR(optimizer, lambda step: min(1, (10 - step) / 5)),
    "two phases": lambda optimizer: in_phases(optimizer, stable),
    "three phases": lambda optimizer: in_phases(optimizer, stable, lambda each: LinearLR(each, 1, 0, 4)),
    "other phases": lambda optimizer: in_phases(optimizer, lambda each: LambdaLR(each, lambda step: 0.5**step)),
}


def build(schedule=lambda optimizer: StepLR(optimizer, 3)):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    return {"model": model, "optimizer": optimizer, "scheduler": schedule(optimizer)}


def train_step(state):
    """Returns the rate that it used."""
    rate = state["optimizer"].param_groups[0]["lr"]
    state["model"](torch.ones(2)).sum().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    state["scheduler"].step()
    return rate


def start(folder, schedule, end, parent=None):
    with CheckpointManager(folder, state := build(schedule)) as manager:
        first = manager.resume() or (manager.load(parent) if parent else 0)
        rates = [train_step(state) for _ in range(first, end)]
        manager.save(end)
    return rates


@pytest.mark.parametrize("old", SCHEDULES)
def test_a_branch_takes_a_schedule_of_any_class_at_the_parents_step(tmp_path, old):
    start(tmp_path / "parent", SCHEDULES[old], 4)
    for name, schedule in SCHEDULES.items():
        without_distckpt = build(schedule)
        expected = [train_step(without_distckpt) for _ in range(10)]
        rates = [rate for end in (7, 10) for rate in start(tmp_path / name, schedule, end, tmp_path / "parent")]
        assert rates == expected[4:], name


def test_a_cell_that_runs_again_resumes_the_save_that_is_still_being_written(tmp_path, monkeypatch):
    state, cell_runs_again, write = build(), threading.Event(), LocalStorage.write

    def write_late(storage, name, *arguments, **options):
        if name.endswith("manifest.json"):
            assert cell_runs_again.wait(60)
        write(storage, name, *arguments, **options)

    monkeypatch.setattr(LocalStorage, "write", write_late)
    manager = CheckpointManager(tmp_path, state)
    manager.save(manager.resume() + 1)
    manager = CheckpointManager(tmp_path, state)
    threading.Timer(0.2, cell_runs_again.set).start()
    with manager:
        assert manager.resume() == 1
        manager.save(2)


def run_cells(rank, folder):
    state, resumed = build(), []
    for _ in range(3):
        manager = CheckpointManager(folder / "open", state, snapshot_every=1)
        resumed.append(first := manager.resume())
        for step in range(first + 1, first + 4):
            train_step(state)
            manager.maybe_save(step)
    manager.close()
    for _ in range(3):
        with suppress(KeyboardInterrupt), CheckpointManager(folder / "with", state, snapshot_every=1) as manager:
            resumed.append(first := manager.resume())
            assert state["model"].weight.grad is None
            train_step(state)
            manager.maybe_save(first + 1)
            state["model"](torch.ones(2)).sum().backward()
            raise KeyboardInterrupt
    return resumed


@pytest.mark.skipif(sys.platform != "linux", reason="snapshots need Linux")
def test_with_snapshots_a_cell_goes_on_from_its_last_step(tmp_path):
    assert run_ranks(1, run_cells, tmp_path) == [[0, 3, 6, 0, 1, 2]]
