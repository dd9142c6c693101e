"""`ResumableLoader.skip`, against a loop that loads the same batches and drops them."""

from itertools import chain, count, islice

import pytest
import torch

from distckpt import CheckpointError, CheckpointManager, InvalidArgumentError, ResumableLoader
from distckpt.cli import run as run_command


class Noisy:
    def __init__(self):
        self.loaded = 0

    def __len__(self):
        return 22

    def __getitem__(self, index):
        self.loaded += 1
        return index + torch.rand(())


KINDS = {
    "plain": lambda: ResumableLoader(Noisy(), 4),
    "one of two ranks": lambda: ResumableLoader(Noisy(), 2, rank=1, world_size=2, drop_last=True),
    "sampler": lambda: ResumableLoader(Noisy(), 4, sampler=torch.utils.data.RandomSampler(range(22))),
    "workers": lambda: ResumableLoader(Noisy(), 4, num_workers=1, persistent_workers=True),
}


def endless(loader):
    return chain.from_iterable(((loader.epoch, batch.tolist()) for batch in loader) for _ in count())


def take(batches, number):
    return list(islice(batches, number))


@pytest.mark.parametrize("kind", KINDS)
def test_the_next_batch_is_the_one_that_loading_would_have_led_to(kind):
    expected, loader = take(endless(KINDS[kind]()), 60), KINDS[kind]()
    batches, position = endless(loader), 0
    for skipped in (2, 0, 1, 1, 5, 4, 14, 3):
        loader.skip(skipped)
        position += skipped + 1
        assert next(batches) == expected[position - 1]
    assert loader.dataset.loaded <= 8 * 4


def test_a_skip_into_the_next_epoch_ends_the_loop_over_this_one():
    loader, seen = KINDS["plain"](), []
    for epoch in range(2):
        for _ in loader:
            seen.append((epoch, loader.epoch))
            if len(seen) == 4:
                loader.skip(5)
    assert seen == [(0, 0)] * 4 + [(1, 1)] * 3


def start(folder, until, skips=(), step=None, kind="plain"):
    """One start of a script. Returns the numbers that its batches have in a run without skips."""
    loader, numbers = KINDS[kind](), take(endless(KINDS[kind]()), 40)
    with CheckpointManager(folder, {"loader": loader}, every=2) as manager:
        first, seen = manager.resume(step) + 1, []
        for batches in skips:
            loader.skip(batches)
        for step, batch in zip(range(first, until + 1), endless(loader), strict=False):
            seen.append(numbers.index(batch))
            manager.maybe_save(step)
    return seen


@pytest.mark.parametrize("kind", ["plain", "sampler"])
def test_a_scripts_skip_counts_once_however_often_it_restarts(tmp_path, kind):
    assert start(tmp_path, 6, kind=kind) == [0, 1, 2, 3, 4, 5]
    run_command(["rollback", str(tmp_path), "--step", "2"])
    assert start(tmp_path, 2, [3], kind=kind) == []  # it ends before any save
    assert start(tmp_path, 4, [3], kind=kind) == [5, 6]
    assert start(tmp_path, 6, [3], kind=kind) == [7, 8]
    assert start(tmp_path, 7, kind=kind) == [9]
    assert start(tmp_path, 8, [3, 3], kind=kind) == [13]
    assert start(tmp_path, 9, [3, 3], kind=kind) == [14]


@pytest.mark.parametrize("by_command", [True, False])
def test_after_another_rollback_it_counts_anew(tmp_path, by_command):
    assert start(tmp_path, 6, [3]) == [3, 4, 5, 6, 7, 8]
    if by_command:
        run_command(["rollback", str(tmp_path), "--step", "4"])
    assert start(tmp_path, 6, [3], step=None if by_command else 4) == [10, 11]
    assert start(tmp_path, 8, [3]) == [12, 13]


def test_a_loop_that_goes_back_by_itself_skips_each_time(tmp_path):
    loader = ResumableLoader(range(100), 1, shuffle=False)
    with CheckpointManager(tmp_path, {"loader": loader}) as manager:
        for step in (1, 2, 3):
            manager.resume()
            loader.skip(10)
            assert next(iter(loader)).item() == 11 * step - 1
            manager.save(step)


def test_one_that_was_saved_in_mid_run_is_not_repeated_at_that_step():
    loader, resumed = (ResumableLoader(range(100), 1, shuffle=False) for _ in range(2))
    next(iter(loader))
    loader.skip(10)
    resumed.load_state_dict(loader.state_dict())
    resumed.skip(10)
    assert next(iter(resumed)).item() == 11
    resumed.skip(10)
    assert next(iter(resumed)).item() == 22


def test_bad_calls(tmp_path):
    start(tmp_path, 2)
    loader = KINDS["plain"]()
    for batches in (-1, 1.0, True, "2"):
        with pytest.raises(InvalidArgumentError, match="number of batches"):
            loader.skip(batches)
    loader.skip(1)
    with pytest.raises(CheckpointError, match="call that after resume"):
        CheckpointManager(tmp_path, {"loader": loader}).resume()
    with pytest.raises(CheckpointError, match="no batch to skip"):
        ResumableLoader(range(3), 4, drop_last=True).skip(1)
