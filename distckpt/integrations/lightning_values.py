"""Lightning's checkpoint dict as distckpt entries, with the types that hyper-parameters and callbacks hold."""

import copy
import enum
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from lightning.fabric.utilities.data import AttributeDict

from distckpt.errors import StateMismatchError, UnsupportedValueError
from distckpt.integrations.named_files import MARK
from distckpt.restore.checkpoint import Checkpoint
from distckpt.state.encode import CODECS, MAX_DEPTH, NAMESPACES, Encoder, register_type
from distckpt.state.generators import RNG

# A module calls the classes among its hyper-parameters, so a checkpoint may not name just any.
_NAMEABLE = (enum.Enum, torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)


@dataclass(frozen=True)
class _Entry:
    """Saved as a plain value, so that what cannot come back as it went in is refused."""

    value: Any

    def state_dict(self) -> Any:
        return self.value

    def load_state_dict(self, _: Any) -> None:
        raise TypeError("a Lightning checkpoint is read as new values, never in place")


@dataclass(frozen=True)
class _Named:
    """A class, or a member of an enum, by its name."""

    module: str
    qualname: str
    values: tuple[Any, ...]  # the member's value; none for a class


def to_entries(checkpoint: Mapping[Any, Any]) -> dict[str, object]:
    """One entry for each key. The keys that cannot name an entry go into one of their own."""
    values = {key: _with_names(value) for key, value in checkpoint.items()}
    other = {key: values.pop(key) for key in checkpoint if type(key) is not str or key in ("", RNG, MARK)}
    return {key: _Entry(value) for key, value in {**values, MARK: other}.items()}


def from_entries(saved: Checkpoint) -> dict[str, Any]:
    if MARK not in saved.entries:
        raise StateMismatchError(f"{saved.info.path} is not a Lightning checkpoint: use distckpt.load_weights")
    return {**{name: saved.read(name) for name in saved.entries if name not in (RNG, MARK)}, **saved.read(MARK)}


def check_savable(value: Any, path: str) -> None:
    try:
        Encoder().value(_with_names(value), path)
    except UnsupportedValueError as error:
        raise UnsupportedValueError(f"{error}, or leave it out with save_hyperparameters(ignore=[...])") from None


def _nameable(kind: object) -> bool:
    return isinstance(kind, type) and (issubclass(kind, _NAMEABLE) or kind in CODECS)


def _with_names(value: Any, depth: int = 0) -> Any:
    """A copy of the containers, in which classes and members of enums are names."""
    kind = type(value)
    if depth > MAX_DEPTH or (kind in CODECS and kind is not AttributeDict):
        return value
    if isinstance(value, enum.Enum) and "<locals>" not in kind.__qualname__:
        return _Named(kind.__module__, kind.__qualname__, (_with_names(value.value, depth + 1),))
    if _nameable(value) and "<locals>" not in value.__qualname__:
        return _Named(value.__module__, value.__qualname__, ())
    if kind in (list, tuple, set, frozenset):
        return kind(_with_names(item, depth + 1) for item in value)
    if kind in NAMESPACES.values():
        return kind(**_with_names(vars(value), depth + 1))
    if isinstance(value, dict) and (kind is AttributeDict or kind.__module__ in ("builtins", "collections")):
        result = copy.copy(value)  # with its `_metadata` or its factory
        result.clear()
        for key, item in value.items():
            if not (callable(item) and key == "anneal_func"):  # in SWALR under older torch; its constructor sets it
                result[_with_names(key, depth + 1)] = _with_names(item, depth + 1)
        return result
    return value


def _look_up(fields: Any) -> Any:
    """Only among what is already imported: a checkpoint cannot make code run."""
    module, qualname, values = fields
    found: Any = sys.modules.get(module)
    found = reduce(lambda outer, name: getattr(outer, "__dict__", {}).get(name), qualname.split("."), found)
    if not _nameable(found) or (values and not issubclass(found, enum.Enum)):
        raise StateMismatchError(
            f"the checkpoint names {module}.{qualname}, which is not an imported enum, module, optimizer, scheduler "
            "or registered type: import it before loading"
        )
    return found(values[0]) if values else found


register_type(_Named, lambda named: (named.module, named.qualname, named.values), _look_up)
if AttributeDict not in CODECS:
    register_type(AttributeDict, dict, AttributeDict)
