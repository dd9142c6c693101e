"""torchtitan's own `main`, with a tiny Llama and real flags. A rank may run several jobs, one after another."""

import hashlib
import os
import sys
from dataclasses import dataclass, field
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks.titan_setup import llama_config

# isort: split
import torchtitan.models.llama3.config_registry
import torchtitan.train
from torch.distributed.tensor import DTensor
from torchtitan.trainer import Trainer

from distckpt import list_checkpoints
from distckpt.integrations.torchtitan import CheckpointManager

STEPS = 8
config = None  # the function that `--config` names


@dataclass
class Trace:
    """What a job did. A state is a digest for each name in the model and in the optimizers."""

    start: int = 0
    states: dict = field(default_factory=dict)  # by step: after the load, and at the end
    batches: dict = field(default_factory=dict)  # by step: the tokens of each data-parallel rank
    tokens: int = 0

    @property
    def first(self):
        return self.states[self.start]

    @property
    def last(self):
        return self.states[max(self.states)]


def weights_in(state):
    return {name: digest for name, digest in state.items() if not name.startswith("moment ")}


def digest_of(tensor):
    whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    return hashlib.sha256(whole.detach().float().numpy().tobytes()).hexdigest()[:12]


def united(own):
    of_ranks = [None] * dist.get_world_size()
    dist.all_gather_object(of_ranks, own)
    return {key: value for each in of_ranks for key, value in each.items()}


def state_of(trainer):
    tensors = {name: value for part in trainer.model_parts for name, value in part.state_dict().items()}
    for optimizer in trainer.optimizers:
        for group in optimizer.param_groups:
            for name, parameter in zip(group["param_names"], group["params"], strict=True):
                tensors |= {f"moment {name} {key}": each for key, each in optimizer.state.get(parameter, {}).items()}
    return united({name: digest_of(tensor) for name, tensor in tensors.items()})


def train(folder, flags="", *, ours=True, before_step=lambda trainer: None, edit=lambda config: None, idle=False):
    """One job, in `folder`. The assets lie beside that. If it is `idle`, its steps do nothing but count."""
    trace, batches = Trace(), {}

    def make_config():
        made = llama_config(folder.parent / "assets", dim=32, layers=2)
        made.dump_folder, made.training.steps = str(folder), STEPS
        manager = CheckpointManager if ours else torchtitan.components.checkpointer.CheckpointManager
        made.checkpoint = manager.Config(enable=True, interval=3)
        edit(made)
        return made

    real_batches, real_step = Trainer.batch_generator, Trainer.train_step

    def batch_generator(trainer, loader):
        trace.start, trace.states[trainer.step] = trainer.step, state_of(trainer)
        return real_batches(trainer, loader)

    def train_step(trainer, data):
        before_step(trainer)
        if idle:
            return
        seen = []
        real_step(trainer, (seen.append(batch[1].tolist()) or batch for batch in data))
        batches[trainer.step, trainer.dataloader.dp_rank], trace.tokens = seen, trainer.ntokens_seen
        if not ours or trainer.step == trainer.config.training.steps:
            trace.states[trainer.step] = state_of(trainer)

    os.environ.update(RANK=str(dist.get_rank()), LOCAL_RANK="0", WORLD_SIZE=str(dist.get_world_size()))
    with (
        mock.patch.object(sys, "argv", ["train", "--module", __name__, "--config", "config", *flags.split()]),
        mock.patch(f"{__name__}.config", make_config),
        mock.patch.multiple(Trainer, batch_generator=batch_generator, train_step=train_step),
        mock.patch("torchtitan.trainer.time", mock.Mock(wraps=torchtitan.trainer.time, sleep=lambda _: None)),
        mock.patch.object(torch.distributed, "destroy_process_group"),
    ):
        torchtitan.train.main()
    for (step, dp_rank), seen in united(batches).items():
        trace.batches.setdefault(step, {})[dp_rank] = seen
    return trace


def run_stock(rank, folder):
    return train(folder, ours=False)


def steps_in(folder):
    return [info.step for info in list_checkpoints(folder / "checkpoint")]


def assert_continues(trace, stock, start):
    """From `start` on, it had the batches of the undisturbed run, and it began and ended with its state."""
    assert trace.start == start
    assert trace.batches == {step: stock.batches[step] for step in range(start + 1, STEPS + 1)}
    assert trace.states == {step: stock.states[step] for step in (start, STEPS)}
    assert trace.tokens == (stock.tokens if start < STEPS else 0)
