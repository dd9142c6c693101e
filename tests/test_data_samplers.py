"""ResumableLoader with a sampler of the user's."""

import copy
import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, WeightedRandomSampler

import distckpt
from distckpt import ResumableLoader, StateMismatchError
from tests.support.ranks import run_ranks
from tests.test_data import Augmented, draw, flat, make

LENGTH = 8


class ShuffledInPlace:
    """Buckets of like length, in an order that depends on all earlier epochs."""

    def __init__(self):
        self.batches = [[0, 1, 2], [3], [4, 5], [6, 7]]

    def __iter__(self):
        random.shuffle(self.batches)
        return iter(self.batches)


class RepeatedAugmentation:
    """Counts its own epochs, at their end, and draws as it goes."""

    def __init__(self):
        self.passes = 0
        self.generator = np.random.default_rng(5)

    def __iter__(self):
        for _ in range(4):
            yield from [(self.passes + self.generator.integers(LENGTH) + np.random.randint(LENGTH)) % LENGTH] * 2
        self.passes += 1


def own_generator(seed=1):
    return RandomSampler(range(LENGTH), generator=torch.Generator().manual_seed(seed))


OPTIONS = {
    "weighted": lambda: {"batch_size": 3, "sampler": WeightedRandomSampler(range(1, LENGTH + 1), LENGTH)},
    "own generator": lambda: {"batch_size": 3, "sampler": own_generator(), "drop_last": True},
    "set_epoch": lambda: {"batch_sampler": BatchSampler(DistributedSampler(range(LENGTH), 2, 1), 3, False)},
    "in place": lambda: {"batch_sampler": ShuffledInPlace()},
    "repeated": lambda: {"batch_size": 3, "sampler": RepeatedAugmentation()},
}


def build(kind, **more):
    return ResumableLoader(Augmented(LENGTH), collate_fn=list, **OPTIONS[kind](), **more)


def run_epochs(loader, after_each=lambda: None):
    events = []
    for epoch in range(loader.epoch, 3):
        for batch in loader:
            events.append(batch)
            after_each()
        events.append(f"end of epoch {epoch}")
        after_each()
    return events


def samples_in(events):
    return flat(event for event in events if isinstance(event, list))


@pytest.mark.parametrize("kind", OPTIONS)
def test_a_resume_or_a_rollback_is_exact_from_every_point_and_loads_no_sample_twice(kind, caplog):
    first, states = build(kind), []
    whole = run_epochs(first, lambda: states.append(copy.deepcopy(first.state_dict())))
    for point, state in enumerate(states):
        for loader in (build(kind), first):
            draw()  # the loop's own generators do not matter
            loader.load_state_dict(copy.deepcopy(state))
            loader.dataset.reads = 0
            assert run_epochs(loader) == whole[point + 1 :]
            assert loader.dataset.reads == len(samples_in(whole[point + 1 :]))
    assert not caplog.text


@pytest.mark.parametrize("persistent", [False, True])
def test_what_workers_have_prefetched_does_not_count(persistent):
    whole = run_epochs(build("repeated"))
    loader, resumed = build("repeated", num_workers=2, persistent_workers=persistent), build("repeated")
    assert [*loader, "end of epoch 0", next(iter(loader))] == whole[:5]
    resumed.load_state_dict(loader.state_dict())
    assert run_epochs(resumed) == run_epochs(loader) == whole[5:]


def test_the_batches_are_a_dataloaders():
    for make_sampler in (own_generator, lambda: DistributedSampler(range(LENGTH), 2, 0)):
        sampler = make_sampler()
        ours, theirs = make(range(LENGTH), 3, sampler=make_sampler()), DataLoader(range(LENGTH), 3, sampler=sampler)
        assert len(ours) == len(theirs)
        for epoch in range(3):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
            assert list(ours) == [batch.tolist() for batch in theirs]


def test_repeated_samples_and_other_ranks_get_other_random_numbers_and_the_loop_keeps_its_own():
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    expected = draw()
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    ranks = [samples_in(run_epochs(build("repeated", rank=rank, world_size=2))) for rank in range(2)]
    assert draw() == expected
    assert len(set(flat(ranks))) == 2 * 3 * LENGTH
    assert [sample[0] for sample in ranks[0]] != [sample[0] for sample in ranks[1]]


class Endless:
    def __iter__(self):
        while True:
            yield from torch.randperm(LENGTH)


def test_an_endless_sampler_resumes():
    saved, resumed = (make(Augmented(LENGTH), 3, sampler=Endless()) for _ in range(2))
    list(itertools.islice(saved, 10))
    resumed.load_state_dict(saved.state_dict())
    assert list(itertools.islice(resumed, 5)) == list(itertools.islice(saved, 5))


def test_a_sampler_that_raised_does_not_end_the_epoch():
    failures = [OSError("not now")]

    class Flaky:
        def __iter__(self):
            yield from range(4)
            if failures:
                raise failures.pop()
            yield from range(4, LENGTH)

    loader, seen = make(range(LENGTH), 2, sampler=Flaky()), []
    with pytest.raises(OSError, match="not now"):
        seen.extend(loader)
    assert flat([*seen, *loader]) == list(range(LENGTH))


class Unseeded:
    def __iter__(self):
        return iter(np.random.default_rng().permutation(32).tolist())


def test_a_sampler_that_does_not_repeat_itself_is_refused_in_mid_epoch():
    saved, resumed = (make(range(32), 8, sampler=Unseeded()) for _ in range(2))
    next(iter(saved))
    resumed.load_state_dict(saved.state_dict())
    for _ in range(2):
        with pytest.raises(StateMismatchError, match=r"does not repeat the first 1 batches of epoch 0.*position = 0"):
            list(resumed)
    resumed.position = 0
    assert sorted(flat(resumed)) == list(range(32))
    saved.load_state_dict(resumed.state_dict())  # between epochs there is nothing to repeat
    assert sorted(flat(saved)) == list(range(32))


def test_a_sampler_with_replacement_may_have_new_weights(caplog):
    saved, resumed = (make(range(2), 1, sampler=WeightedRandomSampler(weights, 3)) for weights in ([1, 0], [0, 1]))
    next(iter(saved))
    resumed.load_state_dict(saved.state_dict())
    assert list(resumed) == [[1], [1]] and not caplog.messages


def test_another_layout_is_refused_in_mid_epoch_and_taken_between_epochs(caplog):
    saved = make(range(LENGTH), 2, sampler=own_generator())
    next(iter(saved))
    other = make(range(LENGTH), 4, sampler=own_generator(), rank=1, world_size=2)
    with pytest.raises(StateMismatchError, match=r"world_size was 1 and is 2 and batch_size was 2 and is 4.*epoch = 0"):
        other.load_state_dict(saved.state_dict())
    with pytest.raises(StateMismatchError, match="had a sampler when it was saved and has none now"):
        make(range(LENGTH), 2).load_state_dict(saved.state_dict())
    list(saved)
    other.load_state_dict(saved.state_dict())
    assert (other.epoch, len(list(other))) == (1, 2)
    assert "['sampler.generator'] of its sampler start afresh" in caplog.text


def test_rank_0s_state_serves_all_ranks_if_their_samplers_keep_nothing(caplog):
    """Lightning saves no other."""
    first, second, resumed = (build("weighted", rank=rank, world_size=2) for rank in (0, 1, 1))
    next(iter(first)), next(iter(second))
    resumed.load_state_dict(first.state_dict())
    assert run_epochs(resumed) == run_epochs(second)
    assert not caplog.text


def stop_and_resume(rank, folder):
    def loaders():
        own = make(Augmented(LENGTH), 3, sampler=own_generator(rank))
        return {"own": own, **{kind: build(kind) for kind in OPTIONS}}

    saved, resumed = loaders(), loaders()
    with distckpt.CheckpointManager(folder, saved) as manager:
        for loader in saved.values():
            list(loader), next(iter(loader))
        manager.save(1)
    with distckpt.CheckpointManager(folder, resumed) as manager:
        manager.resume()
    for name in saved:
        assert run_epochs(resumed[name]) == run_epochs(saved[name]), name


def resume_elsewhere(rank, folder):
    manager = distckpt.CheckpointManager(folder, {"weighted": build("weighted")})
    with manager, pytest.raises(StateMismatchError, match="world_size was 2 and is 1"):
        manager.resume()


def test_each_rank_resumes_its_own_sampler_from_a_checkpoint(tmp_path):
    run_ranks(2, stop_and_resume, tmp_path)
    run_ranks(1, resume_elsewhere, tmp_path)


@pytest.mark.slow
def test_the_length_grouped_sampler_of_transformers_resumes():
    from transformers.trainer_pt_utils import LengthGroupedSampler

    saved, resumed = (
        make(Augmented(40), 4, sampler=LengthGroupedSampler(4, lengths=[index % 3 for index in range(40)]))
        for _ in range(2)
    )
    list(saved), next(iter(saved))
    resumed.load_state_dict(saved.state_dict())
    assert run_epochs(resumed) == run_epochs(saved)


def train_beside_dropout(folder, stop):
    """The example in docs/data.md."""
    from torchdata.stateful_dataloader import StatefulDataLoader

    torch.manual_seed(0)
    stream = StatefulDataLoader(torch.ones(12, 20), batch_size=2, generator=torch.Generator())
    seen = []
    with distckpt.CheckpointManager(folder, {"stream": stream}) as manager:
        start = manager.resume()
        for step, batch in enumerate(stream, start + 1):
            seen.append(torch.nn.functional.dropout(batch).tolist())
            if step == stop:
                manager.save(step)
                break
    return seen


def test_a_stateful_dataloader_with_its_own_generator_is_exact_beside_dropout(tmp_path):
    resumed = train_beside_dropout(tmp_path / "stopped", 2) + train_beside_dropout(tmp_path / "stopped", None)
    assert resumed == train_beside_dropout(tmp_path / "whole", None)
