"""`state_of(accelerator)`. The oracle is the same loop with no manager and no interruption."""

import os
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, IterableDataset

import distckpt
from tests.support.ranks import run_ranks
from tests.support.training import assert_same, seed_everything

EPOCHS, SAMPLES = 3, 20


class Noisy(Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return torch.full((4,), index / SAMPLES) + torch.rand(4) / 10


class Stream(IterableDataset):
    def __iter__(self):
        return (torch.full((4,), index / SAMPLES) for index in range(SAMPLES))


class Augmented(Dataset):
    """It owns a generator, and its transform makes another when it is first used."""

    def __init__(self):
        self.generator, self.transform = np.random.default_rng(1), Jitter()

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return self.transform(torch.full((4,), index / SAMPLES + self.generator.random()))


class Jitter:
    generator = None

    def __call__(self, sample):
        self.generator = self.generator or torch.Generator().manual_seed(2)
        return sample + torch.rand(4, generator=self.generator)


class Reshuffled(IterableDataset):
    def __init__(self):
        self.generator, self.indices, self.passes = random.Random(3), list(range(SAMPLES)), 0

    def __iter__(self):
        self.passes += 1
        self.generator.shuffle(self.indices)
        return (torch.full((4,), index / SAMPLES + self.passes) for index in self.indices)


class Sharded(Dataset):
    """Its number says what its cache holds, and must not come back without it."""

    def __init__(self):
        self.shard, self.cache = -1, None

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        if self.shard != index // 10:
            self.shard, self.cache = index // 10, torch.arange(10.0) + index // 10
        return self.cache[index % 10].repeat(4)


class Counters:
    epoch = batches = 0

    def state_dict(self):
        return {"epoch": self.epoch, "batches": self.batches}

    def load_state_dict(self, state):
        vars(self).update(state)


LOADERS = {
    "shuffled": ({}, lambda: DataLoader(Noisy(), 2, shuffle=True)),
    "own generator": ({}, lambda: DataLoader(Noisy(), 2, shuffle=True, generator=torch.Generator().manual_seed(1))),
    "seedable": ({"use_seedable_sampler": True}, lambda: DataLoader(Noisy(), 2, shuffle=True)),
    "stateful": ({"use_stateful_dataloader": True}, lambda: DataLoader(Noisy(), 2, shuffle=True)),
    "workers": ({}, lambda: DataLoader(Noisy(), 2, shuffle=True, num_workers=1)),
    "stateful stream": ({"use_stateful_dataloader": True}, lambda: DataLoader(Stream(), 2)),
    "stream": ({}, lambda: DataLoader(Stream(), 2)),
    "augmented": ({}, lambda: DataLoader(Augmented(), 2, shuffle=True)),
    "augmented in a worker": ({}, lambda: DataLoader(Augmented(), 2, shuffle=True, num_workers=1)),
    "reshuffled stream": ({}, lambda: DataLoader(Reshuffled(), 2)),
    "cached": ({}, lambda: DataLoader(Sharded(), 2)),
}


def train(kind, folder=None, stop_at=None, seed=0):
    """Returns the batches by their number, and the weights."""
    from accelerate import Accelerator, DataLoaderConfiguration

    from distckpt.integrations.accelerate import state_of

    settings, make_loader = LOADERS[kind]
    accelerator = Accelerator(
        cpu=True, gradient_accumulation_steps=3, dataloader_config=DataLoaderConfiguration(**settings)
    )
    seed_everything(seed + accelerator.process_index)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, make_loader())
    accelerator.register_for_checkpointing(counters := Counters())
    state = state_of(accelerator) if folder or "stateful" in kind else None  # which draws its first order anew
    manager = distckpt.CheckpointManager(folder, state) if folder else None
    if manager:
        manager.resume()
    seen = {}
    while counters.epoch < EPOCHS:
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch).square().mean())
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            counters.batches += 1
            seen[counters.batches] = batch
            if counters.batches == stop_at:
                manager.save(counters.batches)
                manager.close()
                return seen, None
        counters.epoch += 1
    if manager:
        manager.close()
    return seen, dict(accelerator.unwrap_model(model).state_dict())


def stop_and_resume(rank, folder, kinds):
    world = dist.get_world_size()
    if world == 1:
        dist.destroy_process_group()
    else:  # accelerate goes by these, and then finds that the process group exists
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    per_epoch = SAMPLES // 2 // world
    # In an accumulation and at its end; at an epoch's first, last but one and last batch.
    stops = [1, 3, per_epoch - 1, per_epoch, per_epoch + 1, 2 * per_epoch + 4]
    for kind in kinds:
        seen = {}
        for attempt, stop_at in enumerate([*stops, None]):
            batches, weights = train(kind, folder / kind, stop_at, seed=10 * attempt)
            assert not set(batches) & set(seen)
            seen |= batches
        assert_same((seen, weights), train(kind), kind)


@pytest.mark.parametrize(
    ("world", "kinds"),
    [
        pytest.param(1, ["shuffled", "augmented"], id="plain"),
        pytest.param(1, list(LOADERS)[1:], marks=pytest.mark.slow, id="other loaders"),
        pytest.param(
            2,
            ["shuffled", "seedable", "stateful", "stream", "augmented", "reshuffled stream"],
            marks=pytest.mark.slow,
            id="two ranks",
        ),
    ],
)
def test_a_loop_that_stops_again_and_again_ends_as_one_that_never_did(tmp_path, world, kinds):
    run_ranks(world, stop_and_resume, tmp_path, kinds, timeout=280)


def name_entries(rank):
    from accelerate import Accelerator, DistributedType

    from distckpt.integrations.accelerate import state_of

    dist.destroy_process_group()
    accelerator = Accelerator(cpu=True)
    with pytest.raises(ValueError, match="prepared nothing"):
        state_of(accelerator)
    first, second = accelerator.prepare(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1))
    accelerator.scaler = torch.amp.GradScaler("cpu")
    state = state_of(accelerator)
    assert list(state) == ["model", "model_1", "scaler", "accumulation"]
    assert (state["model"], state["model_1"], state["scaler"]) == (first, second, accelerator.scaler)

    del accelerator._custom_objects
    with pytest.raises(ImportError, match="_custom_objects"):
        state_of(accelerator)
    accelerator.state.distributed_type = DistributedType.MEGATRON_LM
    with pytest.raises(ValueError, match="shard with FSDP2"):
        state_of(accelerator)


def test_the_entries_names_and_what_is_refused():
    run_ranks(1, name_entries)
