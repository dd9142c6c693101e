"""Saving and resuming in one line each, as separate managers would."""

import copy

import torch
from torch.distributed.tensor import DTensor

import distckpt


def save(folder, state, step=1, **options):
    with distckpt.CheckpointManager(folder, state, **options) as manager:
        return manager.save(step).result()


def resume(folder, state, **arguments):
    with distckpt.CheckpointManager(folder, state) as manager:
        return manager.resume(**arguments)


def read(folder, entry):
    return distckpt.open_checkpoint(folder).read(entry)


def whole(value):
    """A copy in which every DTensor is gathered. Collective if there is one."""
    if isinstance(value, torch.Tensor):
        return (value.full_tensor() if isinstance(value, DTensor) else value).detach().clone()
    if isinstance(value, dict):
        return {key: whole(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(whole, value))
    return copy.deepcopy(value)


def problems(error):
    """The lines of a StateMismatchError between its first and its advice."""
    return [line.strip() for line in str(error.value).splitlines()[1:-1]]


class Wrapper:
    """Holds a model as torchtitan does: it is no module, and has only the two methods."""

    def __init__(self, model, strict=False):
        self.model, self.strict = model, strict

    def state_dict(self):
        return self.model.state_dict()

    def load_state_dict(self, state):
        self.model.load_state_dict(state, strict=self.strict)
