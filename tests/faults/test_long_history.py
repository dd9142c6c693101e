"""A steady save looks at as little in a long history as in a short one, and still sees what matters."""

import shutil
import threading
from collections import Counter

import pytest

from distckpt import CheckpointError, Keep
from distckpt.cli import run as command
from tests.support.faults import Job, intercepted, saved, step_path, steps_in
from tests.support.history import lengthen_history
from tests.support.ranks import run_ranks


def make_history(directory, count):
    """Steps 1 to `count`, much faster than by saving them."""
    saved(directory, 1)
    lengthen_history(directory, count)


def calls_of_a_steady_save(root, count, **options):
    calls, uploaded = Counter(), threading.Event()

    def on_event(event):
        if (event.kind, event.step) == ("mirrored", count + 3):
            uploaded.set()

    with Job(root / "run", on_event=on_event, **options) as job:
        job.resume()
        for step in (count + 1, count + 2):
            job.put(step)
            job.wait()
        with intercepted(root, lambda call, _: calls.update([call]), ["scandir", "listdir", "open", "stat", "lstat"]):
            job.put(count + 3)
            if "mirror" in options:  # or the round that wait() asks for may take the place of the save's, or follow it
                assert uploaded.wait(60)
            job.wait()
    return calls.total()


@pytest.mark.parametrize("rule", ["all", "last", "every", "mirror"])
def test_a_steady_save_makes_as_many_calls_with_300_kept_as_with_10(tmp_path, rule):
    costs = []
    for count in (10, 300):
        root = tmp_path / str(count)
        make_history(root / "run", count)
        options = {"last": {"keep": count}, "every": {"keep": Keep(last=2, every=1)}}.get(rule, {})
        if rule == "mirror":
            options = {"mirror": shutil.copytree(root / "run", root / "mirror")}
        costs.append(calls_of_a_steady_save(root, count, **options))
        assert len(steps_in(root / "run")) == (count if rule == "last" else count + 3)
    assert costs[1] <= 1.2 * costs[0]


def listings_on_a_shared_disk(rank, root):
    listed = []
    with Job(root, host=str(rank), keep=2) as job:
        job.put(1, blocking=True)
        with intercepted(root, lambda _, path: listed.append(path), ["scandir", "listdir"]):
            job.put(2)
            job.put(3, blocking=True)
    return bool(listed)


def test_one_rank_lists_a_disk_that_several_hosts_share(tmp_path):
    assert run_ranks(3, listings_on_a_shared_disk, tmp_path) == [True, False, False]


def test_a_pin_on_a_checkpoint_that_was_not_looked_at_lately_holds(tmp_path):
    make_history(tmp_path, 60)
    with Job(tmp_path, keep=60) as job:
        job.resume()
        for step in range(61, 71):
            job.put(step, blocking=True)
            if step % 3 == 1:
                assert command(["pin", str(tmp_path), "--step", str(step - 58)]) == 0
    assert steps_in(tmp_path) == [3, 6, 9, *range(11, 71)]


@pytest.mark.parametrize(("foreign_step", "saves_at_most"), [(500, 1), (0, 1), (20, 6)])
def test_another_jobs_commit_is_caught(tmp_path, foreign_step, saves_at_most):
    make_history(tmp_path / "run", 40)
    with Job(tmp_path / "run") as job:
        job.resume()
        job.put(41, blocking=True)
        saved(shutil.copytree(tmp_path / "run", tmp_path / "other"), foreign_step)
        shutil.copytree(
            step_path(tmp_path / "other", foreign_step), step_path(tmp_path / "run", foreign_step), dirs_exist_ok=True
        )
        with pytest.raises(CheckpointError, match="another job writes there"):
            for step in range(42, 42 + saves_at_most):
                job.put(step, blocking=True)
