"""Objects that are nothing but their attributes and items: dataclasses, pydantic models, subclasses of dict and list.

They are read and written past their classes' own hooks, so no constructor, validator or setter ever runs.
"""

import copy
import ctypes
import dataclasses
import types
from collections import OrderedDict
from typing import Any

from distckpt.classes import is_in_state
from distckpt.errors import StateMismatchError
from distckpt.tensors.internals import lineage
from distckpt.values.objects.kind import Details, Kind

_PYDANTIC = ("pydantic.main.BaseModel", "pydantic.v1.main.BaseModel")
# Configs that keep their contents in one attribute.
_CONTENTS_IN = {
    "ml_collections.config_dict.config_dict.ConfigDict": "_fields",
    "mmengine.config.config.Config": "_cfg_dict",
}
_CONTAINERS: tuple[Any, ...] = (OrderedDict, dict, list)
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9  # of `type.__flags__`

# Unlike `vars`, this finds the real attributes of a class that makes `__dict__` a property, as Munch does.
_generic_get_dict = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_void_p)(
    ("PyObject_GenericGetDict", ctypes.pythonapi)
)


def kind_of(cls: type) -> Kind | None:
    known = (
        dataclasses.is_dataclass(cls)
        or issubclass(cls, dict | list)
        or hasattr(cls, "__attrs_attrs__")
        or any(name in _PYDANTIC or name in _CONTENTS_IN for name in lineage(cls))
    )
    # A finalizer would run on whatever attributes a file gave the object.
    harmless = known and cls not in _CONTAINERS and not hasattr(cls, "__del__")
    return RECORD if harmless and has_only_attributes(cls) else None


def has_only_attributes(cls: type) -> bool:
    """Whether no class that is written in C keeps a part of the object, other than the items of a dict or a list."""
    return all(
        base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
        and not isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        for base in cls.__mro__
        if base is not object and base not in _CONTAINERS
    )


def attributes_of(obj: Any) -> dict[str, Any]:
    """Those in its `__dict__` and those in its slots."""
    attributes = dict(dict.items(_instance_dict(obj)))
    for name, slot in _slots(type(obj)).items():
        try:
            attributes[name] = slot.__get__(obj)
        except AttributeError:
            continue  # it was never set
    return attributes


def arrange(cls: type, attributes: dict[str, Any], items: Any = None) -> tuple[Any, Details]:
    """The contents and details of an object with these attributes and, if it is a dict or a list, these items."""
    attributes = dict(attributes)
    if items is not None:
        keyed = items if isinstance(items, dict) else {}
        # Some dicts keep each item as an attribute too.
        mirrored = [name for name, value in attributes.items() if name in keyed and keyed[name] is value]
        for name in mirrored:
            del attributes[name]
        return items, {"attributes": attributes, "mirrored": mirrored}
    if holder := _holder_of_contents(cls):
        return attributes.pop(holder), {"attributes": attributes}
    bookkeeping = {name: attributes.pop(name) for name in list(attributes) if name.startswith("__")}
    return attributes, {"attributes": bookkeeping} if bookkeeping else {}


def _split(obj: Any) -> tuple[Any, Details]:
    base = _container_base(type(obj))
    if base is None:
        return arrange(type(obj), attributes_of(obj))
    items = list.copy(obj) if base is list else dict(base.items(obj))
    if _instance_dict(obj) is obj:  # `self.__dict__ = self`
        return items, {"is_its_attributes": True}
    return arrange(type(obj), attributes_of(obj), items)


def _build(cls: Any, contents: Any, details: Details) -> Any:
    base = _container_base(cls)
    obj = (base or object).__new__(cls)
    _update(obj, contents, details)
    if base is None:
        _add_new_fields(obj)
    return obj


def _update(obj: Any, contents: Any, details: Details) -> None:
    base, attributes = _container_base(type(obj)), dict(details.get("attributes", {}))
    if base is list:
        list.__setitem__(obj, slice(None), contents)
    elif base is not None:
        base.clear(obj)
        for key, value in contents.items():
            base.__setitem__(obj, key, value)
        attributes |= {name: contents[name] for name in details.get("mirrored", ())}
        if details.get("is_its_attributes"):
            object.__setattr__(obj, "__dict__", obj)
    elif holder := _holder_of_contents(type(obj)):
        attributes[holder] = contents
    else:
        attributes |= contents
    _set_attributes(obj, attributes)


def _is_mutable(obj: Any) -> bool:
    cls: Any = type(obj)
    if dataclasses.is_dataclass(cls):
        return not cls.__dataclass_params__.frozen  # type: ignore[union-attr]
    if _PYDANTIC[0] in lineage(cls) and hasattr(cls, "model_config"):
        return not cls.model_config.get("frozen")
    # Other frozen classes show it by hashing their contents.
    return cls.__hash__ is None or cls.__hash__ is object.__hash__ or isinstance(obj, dict | list)


def _set_attributes(obj: Any, attributes: dict[str, Any]) -> None:
    slots, own = _slots(type(obj)), _instance_dict(obj)
    for name, value in attributes.items():
        if name in slots:
            slots[name].__set__(obj, value)
        else:
            dict.__setitem__(own, name, value)


def _add_new_fields(obj: Any) -> None:
    """Give their defaults to the fields that the class has gained since the save."""
    cls, present = type(obj), attributes_of(obj)
    for name, (default, factory) in _declared_fields(cls).items():
        if name in present:
            continue
        if default is not dataclasses.MISSING:
            _set_attributes(obj, {name: default})
        elif factory in (list, dict, set, tuple) or (callable(factory) and is_in_state(cls)):
            _set_attributes(obj, {name: factory()})
        else:
            raise StateMismatchError(f"{cls.__qualname__} has the field {name!r}, which the saved one did not have")


def fields_with_factory(cls: type) -> set[str]:
    """The fields whose default is made anew for each object."""
    if dataclasses.is_dataclass(cls):
        return {field.name for field in dataclasses.fields(cls) if field.default_factory is not dataclasses.MISSING}
    if hasattr(cls, "__attrs_attrs__"):
        return {field.name for field in cls.__attrs_attrs__ if hasattr(field.default, "factory")}
    return {name for name, (_, factory) in _declared_fields(cls).items() if factory}


def _declared_fields(cls: Any) -> dict[str, tuple[Any, Any]]:
    """The default and the default's factory of each field that the constructor sets."""
    if dataclasses.is_dataclass(cls):
        return {field.name: (field.default, field.default_factory) for field in dataclasses.fields(cls) if field.init}
    fields = cls.model_fields if _PYDANTIC[0] in lineage(cls) and hasattr(cls, "model_fields") else {}
    return {
        name: (dataclasses.MISSING, field.default_factory)
        if field.is_required() or field.default_factory
        else (copy.copy(field.default), None)
        for name, field in fields.items()
    }


def _instance_dict(obj: Any) -> dict[str, Any]:
    """The object's own `__dict__`, or an empty dict if it has none."""
    try:
        attributes: dict[str, Any] = _generic_get_dict(ctypes.py_object(obj), None)
    except AttributeError:
        return {}
    return attributes


def _slots(cls: type) -> dict[str, Any]:
    return {
        name: slot
        for base in reversed(cls.__mro__)
        if "__slots__" in vars(base)
        for name, slot in vars(base).items()
        if isinstance(slot, types.MemberDescriptorType)
    }


def _container_base(cls: type) -> Any:
    return next((base for base in _CONTAINERS if issubclass(cls, base)), None)


def _holder_of_contents(cls: type) -> str | None:
    return next((_CONTENTS_IN[name] for name in lineage(cls) if name in _CONTENTS_IN), None)


RECORD = Kind(_split, _build, _is_mutable, _update, holds_state=True)
