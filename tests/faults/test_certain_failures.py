"""What is certain to fail is raised by the next call, on all ranks, and what may pass is not."""

import errno
import os
import time

import pytest
import torch

from distckpt import CheckpointError, CheckpointManager, UnsupportedValueError
from tests.checkpointer.test_tracked import Projecting
from tests.support.faults import files_in, refuse, saved, steps_in, warnings_logged
from tests.support.ranks import run_ranks
from tests.support.training import tiny_state, train_step


def keep_calling(call):
    """The failure is found in the background."""
    for step in range(1, 2000):
        call(step)
        time.sleep(0.01)


def one_rank_has_unsavable_state(rank, directory):
    model = torch.nn.Linear(2, 2)
    optimizer = (Projecting if rank == 1 else torch.optim.SGD)(model.parameters())
    with CheckpointManager(directory, {"model": model, "optimizer": optimizer}) as manager:
        manager.resume()
        optimizer.step()
        with pytest.raises(UnsupportedValueError, match=r"rank 1.*first save.*Projector"):
            manager.maybe_save(1)


def test_state_that_cannot_be_saved(tmp_path):
    run_ranks(2, one_rank_has_unsavable_state, tmp_path)


def refuse_the_probes_rename(monkeypatch, code):
    real, before = os.replace, refuse(code, only=".distckpt-probe")
    monkeypatch.setattr(os, "replace", lambda path, target: before("replace", str(path)) or real(path, target))


def test_a_folder_that_cannot_take_a_rename(tmp_path, monkeypatch):
    with CheckpointManager(tmp_path, tiny_state()) as manager:
        manager.resume()
        refuse_the_probes_rename(monkeypatch, errno.ENOSYS)
        with pytest.raises(CheckpointError, match="first save"):
            keep_calling(manager.maybe_save)


def test_a_failure_that_may_pass_stops_nothing(tmp_path, monkeypatch):
    state = tiny_state()
    with warnings_logged() as logged, CheckpointManager(tmp_path, state, every=2) as manager:
        refuse_the_probes_rename(monkeypatch, errno.EIO)
        for step in range(manager.resume() + 1, 4):
            train_step(state)
            manager.maybe_save(step)
    assert steps_in(tmp_path) == [2, 3]
    assert ["first save may fail" in each for each in logged] == [True]


def test_a_used_folder_with_no_resume(tmp_path):
    saved(tmp_path, 1)
    with CheckpointManager(tmp_path, {}) as manager:
        with pytest.raises(CheckpointError, match=r"Call resume\(\) first"):
            manager.maybe_save(1)
        manager.resume()
        manager.maybe_save(2)
    assert steps_in(tmp_path) == [1, 2]


@pytest.mark.parametrize(("call", "resumed_step"), [("maybe_save", None), ("save", None), ("save", 5)])
def test_a_mirror_that_holds_another_run(tmp_path, call, resumed_step):
    saved(tmp_path / "other", 1, mirror=tmp_path / "mirror")
    before = files_in(tmp_path / "mirror")
    manager = CheckpointManager(tmp_path / "run", {}, mirror=tmp_path / "mirror", keep=1)
    if resumed_step:
        saved(tmp_path / "run", resumed_step)
        manager.resume(resumed_step)
    with pytest.raises(CheckpointError, match="a mirror of its own") as caught, manager:
        keep_calling(getattr(manager, call))
    assert call in [entry.name for entry in caught.traceback]
    assert files_in(tmp_path / "mirror") == before
