"""A tiny model and loop, and exact comparison of whatever they produce."""

import copy
import math
import random

import numpy as np
import torch
from torch import nn


def tiny_model(seed=0, width=8):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Linear(width, 3))


def tiny_state(seed=0, wrap=lambda model: model):
    model = wrap(tiny_model(seed))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "progress": {"losses": []}}


def seed_everything(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def train_step(state):
    """Draws from every global generator, so that a resume that misses one goes astray."""
    batch = torch.randn(6, 4) * random.random() + np.random.rand()
    loss = state["model"](batch).square().mean()
    loss.backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    state["scheduler"].step()
    state["progress"]["losses"].append(loss.item())


def contents(state):
    """A deep copy of the state as torch itself sees it."""
    return copy.deepcopy({name: obj.state_dict() if hasattr(obj, "state_dict") else obj for name, obj in state.items()})


def assert_same(found, expected, path="value"):
    """Equal in type, order and every bit."""
    assert type(found) is type(expected), f"{path}: {type(found)} is not {type(expected)}"
    if isinstance(expected, torch.Tensor):
        assert (found.dtype, found.shape, found.layout) == (expected.dtype, expected.shape, expected.layout), path
        assert _bits(found) == _bits(expected), f"{path}: {found} is not {expected}"
    elif isinstance(expected, np.ndarray | np.generic):
        assert (found.dtype, found.shape, found.tobytes()) == (expected.dtype, expected.shape, expected.tobytes()), path
    elif isinstance(expected, dict):
        assert_same(list(found), list(expected), f"{path} keys")
        for (key, item), other in zip(expected.items(), found.values(), strict=True):
            assert_same(other, item, f"{path}/{key}")
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected), f"{path}: {found} is not {expected}"
        for index, (other, item) in enumerate(zip(found, expected, strict=True)):
            assert_same(other, item, f"{path}/{index}")
    elif isinstance(expected, float | complex):
        assert repr(found) == repr(expected), path
    else:
        assert found == expected, f"{path}: {found!r} is not {expected!r}"


def _bits(tensor):
    if tensor.is_quantized:
        return _bits(tensor.dequantize())
    dense = tensor.detach().to_dense().resolve_conj().resolve_neg().cpu()
    flat = torch.empty(math.prod(dense.shape), dtype=dense.dtype)
    if dense.itemsize == 1:
        return dense.view(torch.uint8).reshape(-1).tolist()
    return flat.copy_(dense.reshape(-1)).view(torch.uint8).numpy().tobytes()
