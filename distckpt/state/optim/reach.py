"""The optimizers and schedulers of a state: its entries, and those that its stateful objects hold as attributes."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from distckpt.state.kinds import classify
from distckpt.state.optim.optimizers import groups_of
from distckpt.state.wrappers import unwrap
from distckpt.tensors import internals

_SEARCHED = 16  # items of an attribute that is a container. If none of these is an object, it is taken for data


class Reached(NamedTuple):
    entry: str  # the one with the shortest way to it
    path: str
    obj: Any


class Reach(NamedTuple):
    optimizers: list[Reached]
    schedulers: list[Reached]  # without those inside another


def reach(objects: Mapping[str, Sequence[tuple[str, str, Any]]]) -> Reach:
    """From `Live.objects`. It asks no object for its state."""
    queue = deque(
        Reached(entry, path, obj) for entry, found in objects.items() for path, kind, obj in found if kind != "module"
    )
    result, seen = Reach([], []), set()
    while queue:
        entry, path, obj = found = queue.popleft()
        if id(obj) in seen:
            continue
        seen.add(id(obj))
        held = dict(held_objects(obj))
        if groups_of(obj):
            result.optimizers.append(found)
            if internals.ZERO in internals.lineage(type(obj)):  # it keeps the one inside in step with itself
                continue
        elif (optimizer := scheduled_by(obj)) is not None:
            result.schedulers.append(found)
            held = {"optimizer": optimizer}
        queue += (Reached(entry, f"{path}/{name}", each) for name, each in held.items())
    return result


def held_objects(obj: object) -> Iterator[tuple[str, Any]]:
    """The optimizers and stateful objects among the attributes of `obj`, and in its lists, tuples and dicts."""
    for name, value in getattr(obj, "__dict__", {}).items():
        if type(value) not in (list, tuple, dict):
            candidates = {name: value}
        elif any(map(_has_state, islice(value.values() if type(value) is dict else value, _SEARCHED))):
            items = value.items() if type(value) is dict else enumerate(value)
            candidates = {f"{name}/{key}": item for key, item in items}
        else:
            continue
        yield from ((key, unwrap(item, modules=False)) for key, item in candidates.items() if _has_state(item))


def scheduled_by(obj: Any) -> Any:
    """The optimizer of a scheduler, or None if `obj` is not one.

    Not every library derives from `LRScheduler`. Then a scheduler is what steps, and holds one optimizer and no model.
    """
    if isinstance(obj, LRScheduler):
        return unwrap(getattr(obj, "optimizer", None), modules=False)
    if not callable(getattr(type(obj), "step", None)) or groups_of(obj):
        return None
    attributes = getattr(obj, "__dict__", {}).values()
    optimizers = [value for value in attributes if isinstance(value, torch.optim.Optimizer)]
    if len(optimizers) != 1 or any(isinstance(value, nn.Module) for value in attributes):
        return None
    return unwrap(optimizers[0], modules=False)


def _has_state(value: object) -> bool:
    return classify(value)[0] in ("optimizer", "stateful")
