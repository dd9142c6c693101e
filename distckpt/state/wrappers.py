"""Objects that only wrap what is to be saved."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from distckpt.classes import CachedByClass
from distckpt.errors import UnsupportedValueError
from distckpt.state import fabric_internals
from distckpt.state.flat import FlatModel
from distckpt.tensors.internals import WRAPPERS, lineage

_KNOWN = WRAPPERS | fabric_internals.MODULES | fabric_internals.OPTIMIZERS
_registered: dict[type, str] = {}


@dataclass(frozen=True, eq=False)
class PerRank:
    """Marks an entry that is different on every rank. It can be resumed only on the same number of ranks."""

    obj: Any


@dataclass(frozen=True)
class PlainValue:
    """An entry that is saved as a plain value and only read as one. What cannot come back as it went in is refused."""

    value: Any

    def state_dict(self) -> Any:
        return self.value

    def load_state_dict(self, _: Any) -> None:
        raise TypeError("this entry is read as new values, never in place")


class OptionalState:
    """A base for an object with `state_dict` that a checkpoint may lack. It then stays as it is, with a warning."""


@dataclass(eq=False)
class Trainable:
    """Marks a module of which only the buffers and the parameters that train are saved.

    The others must come from elsewhere before `resume`, which checks them against their saved fingerprints. A parameter
    that has once trained or been saved, or that changes after `resume`, is saved from then on even if it is frozen.
    """

    module: nn.Module | FlatModel
    saved: set[str] = field(default_factory=set, init=False, repr=False)
    changed: set[str] = field(default_factory=set, init=False, repr=False)  # and the other ranks do not know yet
    frozen: dict[str, Any] = field(default_factory=dict, init=False, repr=False)  # what is known of their values

    def __post_init__(self) -> None:
        if not isinstance(unwrap(self.module), nn.Module | FlatModel):
            raise UnsupportedValueError(f"Trainable takes an nn.Module, not a {type(self.module).__name__}")


def register_wrapper(cls: type, attribute: str) -> None:
    """Say that instances of `cls` only wrap their `attribute`, whose names are then used as they are."""
    if not isinstance(cls, type) or not isinstance(attribute, str):
        raise TypeError(f"register_wrapper takes a class and the name of an attribute, not {cls!r} and {attribute!r}")
    _registered[cls] = attribute
    _wrapped_attribute_of.cache_clear()


def registered_attributes() -> set[str]:
    return set(_registered.values())


def wrapped_attribute(obj: object) -> str | None:
    """The attribute that `obj` wraps. Found by type, so a child that is merely named `module` keeps its name."""
    cls: type = type(obj)
    return _wrapped_attribute_of(cls)


@CachedByClass  # each save asks for every submodule
def _wrapped_attribute_of(cls: type) -> str | None:
    for base, name in zip(cls.__mro__, lineage(cls), strict=True):
        if attribute := _registered.get(base) or _KNOWN.get(name):
            return attribute
    return None


def unwrap(obj: Any, *, modules: bool = True) -> Any:
    """What is inside any wrappers. With `modules=False`, stops at the first module: it may hold state of its own."""
    while (attribute := wrapped_attribute(obj)) and (modules or not _may_hold_state(obj)):
        obj = getattr(obj, attribute)
    return obj


def _may_hold_state(wrapper: object) -> bool:
    """Fabric's wrapper is a module, but its `state_dict` is that of the model, without any wrapper's name."""
    return isinstance(wrapper, nn.Module) and fabric_internals.MODULES.keys().isdisjoint(lineage(type(wrapper)))
