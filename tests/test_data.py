import itertools
import json
import multiprocessing
import os
import random
import signal
import time
from collections import Counter

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import ChainDataset, DataLoader, IterableDataset, TensorDataset, get_worker_info

import distckpt
from distckpt import CheckpointError, ResumableLoader, StateMismatchError
from tests.support.ranks import run_ranks, try_ranks


def draw():
    return torch.rand(()).item(), np.random.standard_normal(), random.gauss(0, 1)


class Augmented:
    def __init__(self, length):
        self.length = length
        self.reads = 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.reads += 1
        return index, *draw()


class Batched(Augmented):
    def __getitems__(self, indices):
        return [("batched", index, *draw()) for index in indices]


class Pids(Augmented):
    def __getitem__(self, index):
        return os.getpid()


class Stuck(Augmented):
    def __getitem__(self, index):
        time.sleep(0 if index < 2 else 600)
        return os.getpid()


def make(dataset, batch_size, **options):
    return ResumableLoader(dataset, batch_size, **{"collate_fn": list, **options})


def flat(batches):
    return [sample for batch in batches for sample in batch]


def ended(pid):
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.02)
    os.kill(pid, signal.SIGKILL)
    return False


def run_epochs(loader, epochs):
    """What the loop does, each event with the state that a save right after it would hold."""
    events = []
    for epoch in range(loader.epoch, epochs):
        for batch in loader:
            events.append((batch, loader.state_dict()))
        events.append((f"end of epoch {epoch}", loader.state_dict()))
    return events


@pytest.mark.parametrize(
    "options",
    [{}, {"drop_last": True}, {"shuffle": False}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}],
    ids=str,
)
def test_the_epoch_loop_is_exact_from_every_save_point(options):
    whole = run_epochs(make(Augmented(8), 3, **options), 2)
    assert len(whole) == 2 * (1 + len(make(Augmented(8), 3, **options)))
    for point, (_, state) in enumerate(whole):
        loader = make(Augmented(8), 3, **options)
        loader.load_state_dict(json.loads(json.dumps(state)))
        assert run_epochs(loader, 2) == whole[point + 1 :]


@pytest.mark.parametrize("drop_last", [False, True])
def test_unshuffled_batches_equal_a_dataloaders(drop_last):
    dataset = TensorDataset(torch.arange(20).view(10, 2), torch.arange(10.0))
    ours, theirs = (kind(dataset, 4, shuffle=False, drop_last=drop_last) for kind in (ResumableLoader, DataLoader))
    assert len(ours) == len(theirs)
    torch.testing.assert_close(list(ours), list(theirs))


layouts = st.tuples(st.integers(1, 5), st.integers(1, 6), st.integers(0, 3))


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.integers(1, 60), st.lists(layouts, max_size=3), layouts)
def test_each_sample_is_seen_once_with_the_same_augmentation_whatever_the_layouts(length, earlier, last):
    order = flat(make(Augmented(length), 1))
    assert sorted(sample[0] for sample in order) == list(range(length))
    state, seen = make(Augmented(length), 1).state_dict(), []
    for world, batch_size, steps in [*earlier, (*last[:2], length)]:
        loaders = [make(Augmented(length), batch_size, rank=rank, world_size=world) for rank in range(world)]
        for loader in loaders:
            loader.load_state_dict(state)
        for batches in zip(*(itertools.islice(loader, steps) for loader in loaders), strict=True):
            seen += flat(zip(*batches, strict=True))
        state = loaders[0].state_dict()
        assert all(loader.state_dict() == state for loader in loaders)
        if len(seen) >= length:
            break
    assert seen[:length] == order
    padding = [sample[0] for sample in seen[length:]]
    assert len(padding) < world
    assert padding == [order[place % length][0] for place in range(len(padding))]


def test_drop_last_drops_the_step_that_cannot_fill_every_rank():
    loaders = [make(range(23), 2, rank=rank, world_size=3, drop_last=True) for rank in range(3)]
    assert [len(loader) for loader in loaders] == [3, 3, 3]
    assert sorted(flat(flat(loaders))) == sorted(flat(make(range(23), 1))[:18])


def test_a_long_epoch_is_a_permutation_with_full_batches():
    batches = list(make(Batched(10_001), 700))
    assert [len(batch) for batch in batches] == [700] * 14 + [201]
    assert sorted(sample[1] for sample in flat(batches)) == list(range(10_001))


def test_all_orders_are_about_equally_likely():
    loader = make(range(3), 3)
    counts = Counter(tuple(flat(loader)) for _ in range(600))
    assert len(counts) == 6
    assert all(65 < count < 135 for count in counts.values()), counts


def test_the_order_is_the_one_that_existing_checkpoints_rely_on():
    assert flat(make(range(10), 4, seed=1)) == [7, 4, 6, 2, 1, 9, 5, 0, 8, 3]


def test_order_and_augmentation_change_with_epoch_seed_and_sample():
    loader = make(Augmented(30), 4)
    epochs = [flat(loader), flat(loader), flat(make(Augmented(30), 4, seed=1))]
    assert len({tuple(sample[0] for sample in epoch) for epoch in epochs}) == 3
    assert len({value for sample in flat(epochs) for value in sample[1:]}) == 3 * 30 * 3


def collate_with_noise(samples):
    return samples, draw()


@pytest.mark.parametrize("kind", [Augmented, Batched])
def test_augmentation_is_the_same_for_any_workers(kind):
    def two_epochs(**options):
        return run_epochs(make(kind(7), 2, collate_fn=collate_with_noise, **options), 2)

    assert two_epochs() == two_epochs(num_workers=1) == two_epochs(num_workers=2, persistent_workers=True)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_global_generators_are_left_alone(workers):
    def draws(batches):
        torch.manual_seed(1), np.random.seed(2), random.seed(3)
        return [draw() for _ in batches()] + [draw()]

    assert draws(lambda: make(Augmented(6), 2, num_workers=workers)) == draws(lambda: range(3))


def test_a_huge_data_set_resumes_without_replaying():
    dataset = Augmented(10**15)
    loader = make(dataset, 4)
    loader.load_state_dict({**loader.state_dict(), "epoch": 3, "position": 10**15 - 6})
    assert len(loader) == 10**15 // 4
    assert len({sample[0] for sample in flat(loader)}) == dataset.reads == 6
    assert (loader.epoch, loader.position) == (4, 0)


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str)
def test_a_loop_that_was_left_or_rolled_back_goes_on_from_what_it_consumed(options):
    expected = list(make(Augmented(20), 2))
    loader = make(Augmented(20), 2, **options)
    assert list(itertools.islice(loader, 3)) == expected[:3]
    state, iterator = loader.state_dict(), iter(loader)
    assert [next(iterator), next(iterator)] == expected[3:5]
    loader.load_state_dict(state)
    assert (list(iterator), loader.epoch) == (expected[3:], 1)


def test_a_batch_that_failed_is_not_consumed():
    dataset = {0: "a", 1: "b", 5: "c"}
    loader = make(dataset, 1, shuffle=False)
    with pytest.raises(KeyError):
        list(loader)
    dataset[2] = dataset.pop(5)
    assert list(loader) == [["c"]]


def set_offset(worker_id):
    get_worker_info().dataset[:] = [100 * (worker_id + 1) + value for value in range(4)]


def test_worker_init_fn_sees_the_users_data_set():
    loader = make([0] * 4, 2, shuffle=False, num_workers=2, worker_init_fn=set_offset)
    assert list(loader) == [[100, 101], [202, 203]]


def test_a_data_set_of_another_length_is_refused():
    dataset = list(range(12))
    loader = make(dataset, 2)
    with pytest.raises(StateMismatchError, match=r"had 10 samples .* has 12 .*skip"):
        loader.load_state_dict({**make(range(10), 2).state_dict(), "epoch": 2})
    with pytest.raises(StateMismatchError, match="not a ResumableLoader's"):
        loader.load_state_dict({"_num_yielded": 3})
    assert loader.epoch == 0
    dataset.append(12)
    with pytest.raises(CheckpointError, match=r"had 12 samples .* has 13"):
        list(loader)


def test_the_saved_seed_wins(caplog):
    saved, loader = make(range(20), 2, seed=1), make(range(20), 2, seed=2)
    next(iter(saved))
    loader.load_state_dict(saved.state_dict())
    assert list(loader) == list(saved) and not caplog.messages


def test_a_change_of_shuffle_counts_from_the_next_epoch():
    saved, loader, again = make(range(20), 2, shuffle=False), make(range(20), 2), make(range(20), 2)
    next(iter(saved))
    loader.load_state_dict(saved.state_dict())
    again.load_state_dict(loader.state_dict())
    assert flat(loader) == flat(again) == list(range(2, 20))
    list(shuffled := make(range(20), 2))
    assert flat(loader) == flat(shuffled) != list(range(20))


def seeded_by_rank(rank, folder):
    """Of two replicas of two ranks each, every one goes through all the data with a seed of its own."""

    def loaders():
        replica = make(range(64), 4, seed=rank // 2, rank=rank % 2, world_size=2)
        return {"shared": make(range(64), 4, seed=42 + rank), "replica": replica}

    seen = {"shared": [], "replica": []}
    for batches in (1, 99):
        with distckpt.CheckpointManager(folder, state := loaders()) as manager:
            step = manager.resume()
            for name, loader in state.items():
                seen[name] += flat(itertools.islice(loader, batches))
            manager.save(step + 1)
    assert seen["replica"] == flat(loaders()["replica"])
    return seen["shared"]


def test_ranks_that_share_a_data_set_agree_on_one_seed(tmp_path):
    assert sorted(flat(run_ranks(4, seeded_by_rank, tmp_path))) == list(range(64))


def test_a_plain_dataloader_is_told_which_loaders_work(tmp_path):
    loader = torch.utils.data.DataLoader(range(4))
    for entry in (loader, {"train": loader}):
        with (
            pytest.raises(CheckpointError, match=r"ResumableLoader.*StatefulDataLoader"),
            distckpt.CheckpointManager(tmp_path, {"loader": entry}) as manager,
        ):
            manager.resume()


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (ChainDataset([]), {}, "map-style"),
        (iter([1]), {}, "map-style"),
        ([], {}, "empty"),
        ([1], {"batch_size": 0}, "positive"),
        ([1], {"batch_size": None}, "positive"),
        ([1], {"sampler": (index for index in [0])}, "iterated anew"),
        ([1], {"batch_sampler": [[0]], "batch_size": 2}, "no batch_size"),
        ([1], {"generator": torch.Generator()}, "no generator"),
        ([1], {"in_order": False}, "in_order"),
        ([1], {"rank": 0}, "both"),
        ([1], {"rank": 2, "world_size": 2}, "rank=2"),
    ],
)
def test_bad_arguments_are_refused(dataset, options, message):
    with pytest.raises(CheckpointError, match=message):
        ResumableLoader(dataset, **{"batch_size": 1, **options})


def consume(rank, folder, batch_size, steps, workers):
    loader = make(range(30), batch_size, num_workers=workers)
    with distckpt.CheckpointManager(folder, {"loader": loader}) as manager:
        start = manager.resume()
        iterator = iter(loader)
        seen = flat(itertools.islice(iterator, steps))
        manager.save(start + steps)
    return seen


def test_saved_on_four_ranks_and_resumed_on_three_in_mid_epoch(tmp_path):
    before, after = run_ranks(4, consume, tmp_path, 1, 3, 1), run_ranks(3, consume, tmp_path, 4, 99, 0)
    assert [len(seen) for seen in before + after] == [3] * 4 + [6] * 3
    assert sorted(flat(before + after)) == list(range(30))


class Stream(IterableDataset):
    def __init__(self, rank):
        self.rank = rank

    def __iter__(self):
        return iter(range(100 * self.rank, 100 * self.rank + 10))


def stop_and_resume_a_stream(rank, folder):
    from torchdata.stateful_dataloader import StatefulDataLoader

    seen = []
    for batches in (1 + rank, 99):
        loader = StatefulDataLoader(Stream(rank), batch_size=2, collate_fn=list)
        with distckpt.CheckpointManager(folder, {"loader": distckpt.PerRank(loader)}) as manager:
            start = manager.resume()
            seen += flat(itertools.islice(loader, batches))
            manager.save(start + 1)
    return seen


def test_a_stateful_dataloader_resumes_through_per_rank(tmp_path):
    assert run_ranks(2, stop_and_resume_a_stream, tmp_path) == [list(Stream(0)), list(Stream(1))]


def signal_group():
    os.killpg(os.getsid(0), signal.SIGTERM)


def signal_each(pids):
    for pid, number in itertools.product(pids, [signal.SIGTERM, signal.SIGUSR1]):
        os.kill(pid, number)


def become_a_job():
    os.setsid()
    multiprocessing.set_start_method("fork", force=True)
    received = []
    signal.signal(signal.SIGTERM, lambda *_: received.append(True))
    return received


def load_through_signals(rank, method):
    received = become_a_job()
    loader = make(Pids(40), 1, num_workers=1, multiprocessing_context=method)
    iterator = iter(loader)
    pids = next(iterator)
    signal_group()
    stranger = multiprocessing.Process(target=signal_each, args=(pids,))
    stranger.start()
    stranger.join()
    assert flat(iterator) == pids * 39
    assert received
    assert ended(pids[0])


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_survive_the_signals_that_stop_a_job_and_end_with_the_epoch(method):
    run_ranks(1, load_through_signals, method)


def load_with_a_signal_at_birth(rank):
    received = become_a_job()
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    os.register_at_fork(after_in_child=signal_group)
    assert sorted(flat(make(range(6), 2, num_workers=2))) == list(range(6))
    assert received


def test_workers_survive_a_signal_that_comes_as_they_start():
    run_ranks(1, load_with_a_signal_at_birth)


def test_persistent_workers_end_with_the_loader():
    loader = make(Pids(4), 1, num_workers=2, persistent_workers=True)
    pids = set(flat(loader))
    assert len(pids) == 2
    assert set(flat(loader)) == pids
    del loader
    assert all(ended(pid) for pid in pids)


def leave_stuck_workers(rank, file, how):
    become_a_job()
    iterator = iter(make(Stuck(9), 1, shuffle=False, num_workers=2))
    file.write_text(json.dumps(flat(itertools.islice(iterator, 2))))
    if how == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for worker in multiprocessing.active_children():  # what multiprocessing does at exit
        worker.terminate()
        worker.join()


@pytest.mark.parametrize("how", ["killed", "exits"])
def test_stuck_workers_end_with_their_parent(tmp_path, how):
    [outcome] = try_ranks(1, leave_stuck_workers, tmp_path / "pids", how)
    assert (outcome.error, outcome.status) == (None, -signal.SIGKILL if how == "killed" else 0)
    assert [ended(pid) for pid in json.loads((tmp_path / "pids").read_text())] == [True, True]
