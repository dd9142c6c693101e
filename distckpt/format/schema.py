"""Read and write frozen records as JSON, trusting nothing in the input."""

import dataclasses
import json
import math
import reprlib
import types
import typing
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, TypeVar

T = TypeVar("T")


class Json(str):
    """A value's JSON text, kept so that a large value is encoded only once."""


def to_json(value: object) -> Json:
    if type(value) is Json:
        return value
    return Json(json.dumps(value, separators=(",", ":"), allow_nan=False, check_circular=False, default=vars))


def json_object(items: Mapping[str, object]) -> Json:
    """Unlike `to_json`, this takes items that are `Json` already."""
    return Json("{" + ",".join(f"{to_json(name)}:{to_json(item)}" for name, item in items.items()) + "}")


def parse(kind: type[T], value: object) -> T:
    """`value`, which came from JSON, as a `kind`. Raises ValueError if it is not one. Every int is a count."""
    return typing.cast(T, _parser(typing.cast(Any, kind))(value))


def plain_float(number: float) -> float | str:
    """JSON has no infinities and no NaN, so they are spelled out."""
    return number if math.isfinite(number) else repr(number)


def _expect(kind: Any, value: Any) -> Any:
    if type(value) is not kind or (kind is int and not 0 <= value < 2**63):
        raise ValueError(f"expected {'a count' if kind is int else kind.__name__}, found {reprlib.repr(value)}")
    return value


def _float(value: Any) -> float:
    return float(value if value in ("nan", "inf", "-inf") or type(value) is float else _expect(int, value))


def _record(kind: Any, fields: Mapping[str, Callable[[Any], Any]], optional: set[str], value: Any) -> Any:
    """A field with a default may be absent, as it is from the files of the releases before it."""
    absent = optional.difference(_expect(dict, value))
    return kind(**{name: field(value.get(name)) for name, field in fields.items() if name not in absent})


def _optional(parser: Callable[[Any], Any], value: Any) -> Any:
    return None if value is None else parser(value)


def _one_of(usual: Callable[[Any], Any], records: Mapping[str, Callable[[Any], Any]], value: Any) -> Any:
    """Each record is known by its first field."""
    return next((parser for field, parser in records.items() if type(value) is dict and field in value), usual)(value)


@cache
def _parser(kind: Any) -> Callable[[Any], Any]:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return lambda value: value
    if kind is float:
        return _float
    if kind in (int, str, bool):
        return partial(_expect, kind)
    if origin in (types.UnionType, typing.Union):
        usual, *others = arguments
        if others == [types.NoneType]:
            return partial(_optional, _parser(usual))
        return partial(_one_of, _parser(usual), {dataclasses.fields(each)[0].name: _parser(each) for each in others})
    if origin is dict:
        item = _parser(arguments[1])
        return lambda value: {key: item(each) for key, each in _expect(dict, value).items()}
    if origin is list:
        item = _parser(arguments[0])
        return lambda value: list(map(item, _expect(list, value)))
    if origin is tuple and arguments[-1] is ...:
        item = _parser(arguments[0])
        return lambda value: tuple(map(item, _expect(list, value)))
    if dataclasses.is_dataclass(kind):
        fields = {name: _parser(hint) for name, hint in typing.get_type_hints(kind).items()}
        optional = {field.name for field in dataclasses.fields(kind) if field.default is not dataclasses.MISSING}
        return partial(_record, kind, fields, optional)
    items = [_parser(hint) for hint in arguments or typing.get_type_hints(kind).values()]
    make = tuple if arguments else kind._make
    return lambda value: make([item(each) for item, each in zip(items, _expect(list, value), strict=True)])
