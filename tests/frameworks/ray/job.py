"""A small job under Ray Train, and what the tests need around it."""

import os
import signal
from pathlib import Path

import torch
from ray import train
from ray.train.torch import TorchTrainer, prepare_model
from torch.distributed.tensor import DTensor

import distckpt
from tests.support.training import seed_everything, tiny_state, train_step

STEPS = 12


def rank():
    return train.get_context().get_world_rank()


def new_state(wrap=prepare_model):
    state = tiny_state(wrap=wrap)
    seed_everything(rank())
    return state


def weights(model):
    """Of the parameters, as lists: Ray refuses tensors in a result."""
    return [(each.full_tensor() if isinstance(each, DTensor) else each).tolist() for each in model.parameters()]


def weights_in(checkpoint):
    model = tiny_state(seed=99)["model"]
    with checkpoint.as_directory() as folder:
        distckpt.load_weights(model, folder)
    return weights(model)


def undisturbed():
    """The weights after each step, without distckpt."""
    state, history = new_state(), {}
    for step in range(1, STEPS + 1):
        train_step(state)
        history[step] = weights(state["model"])
    return history


def fit(function, storage, *args, workers=2, failures=0, **rules):
    """`rules` are for the CheckpointConfig."""
    run = train.RunConfig(
        name="job",
        storage_path=str(storage),
        checkpoint_config=train.CheckpointConfig(**rules),
        failure_config=train.FailureConfig(max_failures=failures),
    )
    scaling = train.ScalingConfig(num_workers=workers)
    return TorchTrainer(lambda: function(*args), scaling_config=scaling, run_config=run).fit()


def die_once(mark: Path):
    if not mark.exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)


def note(file: Path, value):
    if rank() == 0:
        with file.open("a") as out:
            print(value, file=out)


def noted(file: Path):
    return list(map(int, file.read_text().split()))


def listed(result):
    """The steps that Ray names, worst first. Each must open, and be the step that Ray says."""
    for checkpoint, metrics in result.best_checkpoints:
        with checkpoint.as_directory() as folder:
            opened = distckpt.open_checkpoint(folder)
            opened.verify()
        assert opened.info.step == metrics["step"]
    return [metrics["step"] for _, metrics in result.best_checkpoints]


def steps_in(run):
    return [info.step for info in distckpt.list_checkpoints(run)]


def poison(model):
    with torch.no_grad():
        next(model.parameters()).fill_(torch.nan)
