"""Small values that never change: enums, named tuples, dates, ranges and the like, and classes themselves."""

import datetime
import decimal
import enum
import fractions
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any

import torch
from torch.torch_version import TorchVersion

from distckpt.classes import BY_ATTRIBUTES, find_class, name_of
from distckpt.errors import StateMismatchError, UnsupportedValueError
from distckpt.values.objects import records
from distckpt.values.objects.kind import Details, Kind
from distckpt.values.objects.registry import CODECS

# A program calls the classes in its config, so a checkpoint may not name just any.
_NAMEABLE = (enum.Enum, dict, torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)


def kind_of(cls: type) -> Kind | None:
    if issubclass(cls, enum.Enum):
        return _ENUM
    if issubclass(cls, tuple) and hasattr(cls, "_fields") and hasattr(cls, "_field_defaults"):
        return None if hasattr(cls, "__del__") else _NAMED_TUPLE
    return _BY_CLASS.get(cls)


def is_nameable(cls: type) -> bool:
    """Whether the class itself may be saved as a value."""
    return issubclass(cls, _NAMEABLE) or cls in CODECS or cls in BY_ATTRIBUTES


def _build_class(_: type, name: str, details: Details) -> type:
    cls = find_class(name, moved=False)
    if not is_nameable(cls):
        raise StateMismatchError(
            f"the checkpoint names {name.replace(':', '.')}, which is not an enum, a dict, a module, an optimizer, "
            "a scheduler or a registered type"
        )
    return cls


def _split_enum(member: enum.Enum) -> tuple[Any, Details]:
    """By name, which stays when `auto()` numbers the members anew. A combination of flags has only its value."""
    named = member.name in type(member).__members__
    plain = type(member.value) in (int, float, str, bool, type(None))
    return member.value if plain or not named else member.name, {"name": member.name} if named else {}


def _build_enum(cls: Any, value: Any, details: Details) -> Any:
    if "name" in details:
        found = [member for name, member in cls.__members__.items() if name == details["name"]]
    elif issubclass(cls, enum.Flag) and type(value) is int:
        found = [cls(value)]
    else:
        found = [member for member in cls.__members__.values() if member.value == value]
    if not found:
        raise StateMismatchError(f"{cls.__qualname__} has no member {details.get('name', value)!r} any more")
    return found[0]


def _split_named_tuple(value: Any) -> tuple[Any, Details]:
    if records.attributes_of(value):
        raise UnsupportedValueError("it is a named tuple with attributes beside its fields")
    return tuple(tuple.__iter__(value)), {"fields": value._fields}


def _build_named_tuple(cls: Any, items: Any, details: Details) -> Any:
    saved = details.get("fields", cls._fields[: len(items)])
    values = cls._field_defaults | dict(zip(saved, items, strict=True))
    if values.keys() != set(cls._fields):
        raise StateMismatchError(f"{cls.__qualname__} has the fields {cls._fields}, and the saved one had {saved}")
    return tuple.__new__(cls, [values[name] for name in cls._fields])


def _split_moment(value: Any) -> tuple[Any, Details]:
    return value.isoformat(), {"tzinfo": value.tzinfo, "fold": value.fold}


def _build_moment(cls: Any, text: str, details: Details) -> Any:
    return cls.fromisoformat(text).replace(tzinfo=details["tzinfo"], fold=details["fold"])


def _build_zone(cls: Any, key: str, details: Details) -> Any:
    # The key becomes a path, or the name of a package to import.
    if key not in zoneinfo.available_timezones():
        raise StateMismatchError(f"this machine does not know the time zone {key!r}: install tzdata")
    return cls(key)


def _from_arguments(arguments: Callable[[Any], tuple[Any, ...]]) -> Kind:
    return Kind(lambda value: (arguments(value), {}), lambda cls, values, _: cls(*values))


CLASS = Kind(lambda cls: (name_of(cls), {}), _build_class)
_ENUM = Kind(_split_enum, _build_enum)
_NAMED_TUPLE = Kind(_split_named_tuple, _build_named_tuple)
_TEXT = Kind(lambda value: (str(value), {}), lambda cls, text, _: cls(str(text)))
_BY_CLASS: dict[type, Kind] = {
    type: CLASS,
    **dict.fromkeys((TorchVersion, decimal.Decimal, uuid.UUID), _TEXT),
    **dict.fromkeys((range, slice), _from_arguments(lambda value: (value.start, value.stop, value.step))),
    fractions.Fraction: _from_arguments(lambda value: (value.numerator, value.denominator)),
    **dict.fromkeys((datetime.datetime, datetime.time), Kind(_split_moment, _build_moment)),
    datetime.date: Kind(lambda value: (value.isoformat(), {}), lambda cls, text, _: cls.fromisoformat(text)),
    datetime.timedelta: _from_arguments(lambda value: (value.days, value.seconds, value.microseconds)),
    datetime.timezone: _from_arguments(lambda value: value.__getinitargs__()),
    zoneinfo.ZoneInfo: Kind(lambda value: (value.key, {}), _build_zone),
}
