"""Rebuild the configs, small values and tensor subclasses of a pickle, as for a run that `manager.load` takes over.

Nothing of the pickle is run. What it recorded of an object is translated into the contents and details from which
distckpt rebuilds that kind of object in its own checkpoints, under the same rule: the class must be loaded, and of a
known kind or registered.
"""

import dataclasses
import datetime
import decimal
import enum
import sys
import uuid
import zoneinfo
from collections import deque
from typing import Any

import torch

from distckpt.classes import find_class
from distckpt.errors import StateMismatchError
from distckpt.tensors import internals
from distckpt.tensors.lazy import LazyTensor
from distckpt.tensors.subclasses import is_wrapper_class
from distckpt.values import objects
from distckpt.values.encode import MAX_DEPTH, NAMESPACES
from distckpt.values.objects import configs, records, small
from distckpt.weights.formats.opaque import DICTS, Opaque, Recorded, RecordedDict

_CONTAINERS = (*DICTS, list, tuple, set, frozenset, deque)
_MOMENTS = (datetime.datetime, datetime.date, datetime.time)
_MMENGINE = ("_cfg_dict", "_filename", "_text", "_env_variables", "_format_python_code", "_imported_names")
_OWN_SETSTATE = ("dataclasses", "attr.", "ml_collections.")  # modules whose `__setstate__` only sets attributes


class _Unknown(Exception):
    """An object cannot be rebuilt. The argument is the Opaque that stands for it, or for the part of it at fault."""


def rebuilt(value: Any) -> Any:
    """A copy in which objects are rebuilt where they can be. The others stay Opaque.

    Tensors inside a rebuilt object are read. All other tensors stay in the file.
    """
    return _Rebuilder().value(value, read=False)


def taken_apart(value: Any) -> tuple[Any, dict[str, Any]] | None:
    """The contents and details with which to update a live object from a file's value; None if it has none.

    A plain dict counts, since scripts often save `asdict(config)` or `vars(arguments)`.
    """
    if isinstance(value, Opaque) and value.name.startswith("omegaconf.") and "omegaconf" in sys.modules:
        try:  # without building it, which would lose the interpolations that the live config may still have
            return _Rebuilder().config(value)
        except _Unknown:
            return None
    value = rebuilt(value)
    if type(value) in NAMESPACES.values():
        return vars(value), {}
    if type(value) in _CONTAINERS:
        return (value, {}) if type(value) in (dict, list) else None
    kind = None if isinstance(value, Opaque) else objects.kind_of(type(value))
    return kind.split(value) if kind and kind.is_mutable(value) else None


class _Rebuilder:
    """One pass over a value. What the pickle shared stays shared."""

    def __init__(self) -> None:
        self._done: dict[tuple[int, bool], tuple[Any, Any]] = {}  # each value is kept, so that no id is used again

    def value(self, value: Any, read: bool) -> Any:
        """With `read` it is part of an object: its tensors are read, and anything Opaque raises `_Unknown`."""
        if type(value) not in _CONTAINERS and not isinstance(value, Opaque | LazyTensor):
            return value
        key = id(value), read
        if key not in self._done:
            self._done[key] = value, Opaque("a circular reference")
            try:
                self._done[key] = value, self._new(value, read)
            except _Unknown as unknown:
                self._done[key] = value, unknown.args[0]
        result = self._done[key][1]
        if read and isinstance(result, Opaque):
            raise _Unknown(result)
        return result

    def _new(self, value: Any, read: bool) -> Any:
        if isinstance(value, LazyTensor):
            return value.read().clone() if read else value
        if isinstance(value, Opaque):
            return self._object(value.recorded(), value) if value.recorded else value
        if isinstance(value, RecordedDict):
            try:
                return self._object(value.recorded(), Opaque("a subclass of dict"))
            except _Unknown:
                return self._new(dict(value), read)  # its items are still of use
        if isinstance(value, dict):
            result = value.copy()
            result.clear()
            for key, item in value.items():
                result[self.value(key, read)] = self.value(item, read)
            if hasattr(value, "_metadata"):
                vars(result).update(vars(value))
            return result
        items = [self.value(item, read) for item in value]
        return deque(items, value.maxlen) if isinstance(value, deque) else type(value)(items)

    def _object(self, recorded: Recorded, opaque: Opaque) -> Any:
        if recorded.name == "builtins:getattr" and len(recorded.args) == 2:
            return self._member(*recorded.args, opaque)
        if opaque.name == "torch._utils._rebuild_wrapper_subclass" and not recorded.is_class:
            return self._subclass(recorded, opaque)
        try:
            cls = find_class(recorded.name.replace("builtins:xrange", "builtins:range"), moved=True)
        except StateMismatchError:
            raise _Unknown(opaque) from None
        if recorded.is_class:
            return cls if small.is_nameable(cls) else opaque
        if cls in NAMESPACES.values():
            return cls(**self.value(recorded.state or {}, read=True))
        kind = objects.kind_of(cls)
        if kind is None or kind is small.CLASS:
            raise _Unknown(opaque)
        if configs.kind_of(cls):
            return kind.build(cls, *self.config(opaque))
        if kind is records.RECORD:
            return kind.build(cls, *self._record(cls, recorded, opaque))
        arguments = self.value(recorded.args, read=True)
        if cls in _MOMENTS:
            return cls(*arguments).replace()  # only `replace` checks the fields that the bytes gave
        if cls is uuid.UUID:
            return uuid.UUID(int=recorded.state["int"])
        is_its_argument = issubclass(cls, enum.Enum | str | decimal.Decimal | zoneinfo.ZoneInfo)
        return kind.build(cls, arguments[0] if is_its_argument else arguments, {})

    def _member(self, holder: Any, name: Any, opaque: Opaque) -> Any:
        """Some releases of Python pickle a member of an enum by its name."""
        cls = self.value(holder, read=False)
        if not (isinstance(cls, type) and issubclass(cls, enum.Enum) and name in cls.__members__):
            raise _Unknown(opaque)
        return cls.__members__[name]

    def _subclass(self, recorded: Recorded, opaque: Opaque) -> Any:
        """torch pickles a tensor subclass as its attributes, among which are its inner tensors and its context."""
        if recorded.name != "torch._tensor:_rebuild_from_type_v2":
            raise _Unknown(opaque)
        _, named, (_, dtype, shape, strides, *_), attributes = recorded.args
        try:
            cls: Any = find_class(named.recorded().name, moved=True)
        except StateMismatchError:
            raise _Unknown(Opaque(named.name)) from None
        if not is_wrapper_class(cls) or not isinstance(attributes, dict):
            raise _Unknown(Opaque(named.name))
        shell = internals.empty_wrapper(cls, shape, dtype)
        vars(shell).update(self.value(attributes, read=True))
        names, context = cls.__tensor_flatten__(shell)
        inner = {name: getattr(shell, name) for name in names}
        return cls.__tensor_unflatten__(inner, context, torch.Size(shape), strides)

    def _record(self, cls: type, recorded: Recorded, opaque: Opaque) -> tuple[Any, dict[str, Any]]:
        if not issubclass(cls, dict | list):
            attributes = _attributes(cls, recorded.state)
            if attributes is None or recorded.args:
                raise _Unknown(opaque)
            return records.arrange(cls, self.value(attributes, read=True))
        if isinstance(recorded.state, RecordedDict):  # `self.__dict__ = self`
            return self.value(recorded.items, read=True), {"is_its_attributes": True}
        parts = _items_and_attributes(cls, recorded)
        if parts is None:
            raise _Unknown(opaque)
        items, attributes = (self.value(part, read=True) for part in parts)
        return records.arrange(cls, attributes, items)

    def config(self, opaque: Opaque) -> tuple[Any, dict[str, Any]]:
        """OmegaConf pickles a tree of nodes, each with a link to its parent, where its interpolations may point."""
        root, path = opaque, list[Any]()
        while isinstance(parent := _state_of(root).get("_parent"), Opaque):
            path.insert(0, _state_of(_state_of(root)["_metadata"])["key"])
            root = parent
            if len(path) > MAX_DEPTH:
                raise _Unknown(opaque)
        flags = _state_of(_state_of(opaque)["_metadata"])["flags"] or {}
        return configs.split_raw(self._raw(root, set()), tuple(path), flags)

    def _raw(self, node: Opaque, seen: set[int]) -> Any:
        if id(node) in seen:  # each node has one parent
            raise _Unknown(node)
        seen.add(id(node))
        state = _state_of(node)
        content = state["_content"] if "_content" in state else state["_val"]
        if "_content" not in state:
            return self.value(content, read=True)
        if isinstance(content, dict):
            return {self.value(key, read=True): self._raw(child, seen) for key, child in content.items()}
        if isinstance(content, list | tuple):
            return type(content)(self._raw(child, seen) for child in content)
        return self._raw(content, seen) if isinstance(content, Opaque) else content


def _state_of(opaque: Opaque) -> dict[str, Any]:
    state = opaque.recorded().state if opaque.recorded else None
    if not isinstance(state, dict):
        raise _Unknown(opaque)
    return state


def _items_and_attributes(cls: type, recorded: Recorded) -> tuple[Any, dict[str, Any]] | None:
    """Of a subclass of dict or list; None if only the class's own code knows what the pickle means."""
    items, state = recorded.members if issubclass(cls, list) else recorded.items, recorded.state or {}
    if cls.__module__ == "mmengine.config.config" and len(recorded.args) == 1:
        return dict(recorded.args[0]), {}
    if recorded.args and not hasattr(cls, "__getnewargs__"):  # they were for its constructor
        return None
    setter = getattr(getattr(cls, "__setstate__", None), "__module__", None)
    if setter and isinstance(items, dict) and list(state) == list(items):  # it only repeats the items
        return items, {}
    if not isinstance(state, dict) or (setter and not setter.startswith("box.")):
        return None
    if setter and issubclass(cls, list):
        return state.get("items", items), {name: value for name, value in state.items() if name != "items"}
    return items, state


def _attributes(cls: Any, state: Any) -> dict[str, Any] | None:
    """From what `__getstate__` gave; None if only the class's own `__setstate__` knows what that means."""
    setter = str(getattr(getattr(cls, "__setstate__", None), "__module__", "dataclasses"))
    if setter.startswith("pydantic."):
        private = state.get("__private_attribute_values__", {})
        slots = {name: item for name, item in state.items() if name not in ("__dict__", "__private_attribute_values__")}
        return {**state["__dict__"], **slots, **private}
    if setter == "mmengine.config.config" and isinstance(state, tuple) and len(state) == len(_MMENGINE):
        return dict(zip(_MMENGINE, state, strict=True))
    if not setter.startswith(_OWN_SETSTATE):
        return None
    if isinstance(state, list) and dataclasses.is_dataclass(cls):  # a frozen one with slots
        return dict(zip((field.name for field in dataclasses.fields(cls)), state, strict=True))
    parts = state if isinstance(state, tuple) else (state,)  # its `__dict__`, and perhaps its slots
    if not all(part is None or isinstance(part, dict) for part in parts):
        return None
    return {name: item for part in parts if part for name, item in part.items()}
