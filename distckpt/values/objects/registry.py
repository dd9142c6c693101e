"""The types that the program has registered."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch.utils.data import DataLoader

from distckpt.classes import BY_ATTRIBUTES, registration_line
from distckpt.errors import StateMismatchError, UnsupportedValueError
from distckpt.values.objects.records import has_only_attributes

Class = TypeVar("Class", bound=type)


class Codec(NamedTuple):
    name: str
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


CODECS: dict[type, Codec] = {}  # registered with functions, oldest first


def register_type(
    cls: Class, encode: Callable[[Any], Any] | None = None, decode: Callable[[Any], Any] | None = None
) -> Class:
    """Let values of exactly this type be saved. Returns the class, so it also works as a decorator.

    Without functions, an object is saved as its attributes, and rebuilt from them with no call of its constructor.
    Otherwise `encode` turns one into plain values, and `decode` turns them back.
    """
    by_attributes = encode is None and decode is None
    if not isinstance(cls, type) or not (by_attributes or (callable(encode) and callable(decode))):
        raise TypeError("register_type takes a class, alone or with two functions")
    if by_attributes and not has_only_attributes(cls):
        raise TypeError(f"a {cls.__qualname__} holds more than its attributes: call register_type(cls, encode, decode)")
    CODECS.pop(cls, None)
    BY_ATTRIBUTES.pop(cls, None)
    if encode is None or decode is None:
        BY_ATTRIBUTES[cls] = None
    else:
        CODECS[cls] = Codec(f"{cls.__module__}.{cls.__qualname__}", encode, decode)
    return cls


def codec_named(name: str) -> Codec:
    """A class that moved to another module, as from a script into a package, is still found if its name is unique."""
    codecs = [codec for codec in reversed(CODECS.values()) if codec.name == name]
    alike = [codec for codec in CODECS.values() if codec.name.rpartition(".")[2] == name.rpartition(".")[2]]
    if not codecs and len(alike) != 1:
        raise StateMismatchError(
            f"the checkpoint holds a {name}: call distckpt.register_type for it, with its two functions, before loading"
        )
    return (codecs or alike)[0]


def refusal(value: object, path: str) -> UnsupportedValueError:
    """The error for a value that cannot be saved, with the way to register its type."""
    cls = type(value)
    kind = f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")
    problem = f"{path} is a {kind}{' of objects' if cls is np.ndarray else ''}, which cannot be saved without pickle"
    if hasattr(cls, "state_dict") and hasattr(cls, "load_state_dict"):
        # Registering it would restore a copy, and leave the object that trains as it is.
        return UnsupportedValueError(
            f"{problem} here. It is restored in place as an entry, or inside dicts and lists, but not inside a tuple "
            "or another value that is built anew"
        )
    if isinstance(value, DataLoader):
        return UnsupportedValueError(
            f"{path} is a DataLoader, which does not know where it is in its data. Use distckpt.ResumableLoader or "
            "torchdata's StatefulDataLoader in its place, or with accelerate, state_of(accelerator)"
        )
    if isinstance(value, type):
        problem = f"{path} is the class {value.__qualname__}, which is saved by its name only if it is registered"
        cls = value
    if has_only_attributes(cls) and cls is not object:
        return UnsupportedValueError(
            f"{problem}. To save it by its attributes, add to the script `{registration_line(cls)}`"
        )
    return UnsupportedValueError(
        f"{problem}. Turn it into plain values, or call distckpt.register_type(cls, encode, decode)"
    )
