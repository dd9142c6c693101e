"""Name classes, and find them again among those that the program has loaded. Nothing here imports a module."""

import sys
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

from distckpt.errors import StateMismatchError

T = TypeVar("T")
BY_ATTRIBUTES: dict[type, None] = {}  # registered without functions, oldest first

_in_state: WeakValueDictionary[str, type] = WeakValueDictionary()  # of the values that this process has encoded


class CachedByClass(Generic[T]):
    """Like `functools.cache`, but it keeps no class alive: that of a parametrized module holds the module."""

    def __init__(self, function: Callable[[type], T]) -> None:
        self._function = function
        self._results: WeakKeyDictionary[type, T] = WeakKeyDictionary()

    def __call__(self, cls: type) -> T:
        try:
            return self._results[cls]
        except KeyError:
            return self._results.setdefault(cls, self._function(cls))

    def cache_clear(self) -> None:
        self._results.clear()


def name_of(cls: type) -> str:
    """`module:qualified.name`. Naming a class also makes it known as one that the state holds."""
    name = _name(cls)
    _in_state[name] = cls
    return name


def is_in_state(cls: type) -> bool:
    """Whether the program itself has given distckpt this class, so that it is not just a file's choice."""
    return cls in BY_ATTRIBUTES or _in_state.get(_name(cls)) is cls


def same_name(cls: type, name: str) -> bool:
    """Whether `name` is the class's, in whichever module or function it was defined."""
    return cls.__name__ == name.rpartition(":")[2].rpartition(".")[2] or _name(cls) == name


def find_class(name: str, *, moved: bool) -> type:
    """With `moved`, a class of the state that is now in another module is found too, if its name is unique."""
    for cls in _candidates(name):
        if isinstance(cls, type):
            return cls
    alike = {cls for cls in (*BY_ATTRIBUTES, *_in_state.values()) if moved and same_name(cls, name)}
    if len(alike) != 1:
        raise StateMismatchError(
            f"the checkpoint names the class {name.replace(':', '.')}, which the program has not loaded: "
            "import it before loading"
        )
    return alike.pop()


def registration_line(cls: type) -> str:
    """What a script must run to have the class saved by its attributes."""
    module, _, qualname = _name(cls).partition(":")
    call = f"distckpt.register_type({qualname.rpartition('<locals>.')[2]})"
    if module == "__main__" or "<locals>" in qualname:
        return call
    return f"from {module} import {qualname.partition('.')[0]}; {call}"


def _name(cls: type) -> str:
    # A process that multiprocessing has spawned knows the main script by another name.
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    return f"{module}:{cls.__qualname__}"


def _candidates(name: str) -> Iterator[object]:
    yield from (cls for cls in reversed(BY_ATTRIBUTES) if _name(cls) == name)
    module, _, qualname = name.partition(":")
    found: object = sys.modules.get(module)
    if found is None:
        return
    for part in qualname.split("."):
        found = _attribute(found, part)
    yield found
    # Classes that were made inside a function have no path.
    yield _in_state.get(name)
    yield from (cls for cls in reversed(_all_classes()) if cls.__qualname__ == qualname and _name(cls) == name)


def _attribute(holder: object, name: str) -> object:
    """Past `__getattr__` and `__getattribute__`, with which a lazy module imports what it is asked for."""
    if isinstance(holder, type):
        return vars(holder).get(name)
    return object.__getattribute__(holder, "__dict__").get(name) if isinstance(holder, type(sys)) else None


def _all_classes() -> list[type]:
    found: list[type] = [object]
    seen = {id(object)}
    for cls in found:
        subclasses: list[type] = type.__subclasses__(cls)
        for subclass in subclasses:
            if id(subclass) not in seen:
                seen.add(id(subclass))
                found.append(subclass)
    return found
