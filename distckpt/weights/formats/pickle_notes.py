"""Parse a pickle without running it: every name in it becomes an inert class that records how it was used."""

import pickle
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import IO, Any, ClassVar

import numpy as np
import torch

from distckpt.weights.formats import limits

DTYPES = {f"torch.{name}": value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
_STORAGES = {
    **{f"{name}Storage": DTYPES[f"torch.{name.lower()}"] for name in ("Double", "Float", "Half", "BFloat16", "Bool")},
    **{f"{name}Storage": DTYPES[f"torch.{name.lower()}"] for name in ("Long", "Int", "Short")},
    "CharStorage": torch.int8,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
    "QInt32Storage": torch.int32,
}


@dataclass(frozen=True)
class StorageName:
    """How a pickle by torch refers to bytes that lie outside it."""

    key: str
    dtype: torch.dtype
    count: int


class NotedObject:
    """Stands for an object while a pickle is parsed. It notes its arguments, items and state, and does nothing."""

    name = "an object of a nested class"
    path = ""  # the same as `module:name`
    args: tuple[Any, ...]
    pairs: list[tuple[Any, Any]]
    members: list[Any]
    state: Any = None

    def __new__(cls: Any, /, *args: Any, **keywords: Any) -> "NotedObject":
        if len(args) + len(keywords) > limits.MOST_ARGUMENTS:  # they are copied for each call that mentions them
            raise ValueError(f"it has a call with more than {limits.MOST_ARGUMENTS} arguments")
        # A nested class is pickled as a call of `getattr`, so what stands for a class may itself be a record.
        self: NotedObject = object.__new__(cls if isinstance(cls, type) else NotedObject)
        self.args, self.pairs, self.members = args, [], []
        return self

    def __call__(self, *args: Any) -> "NotedObject":
        """What is called is an attribute of a class. Of those, only the one that makes a time zone is known."""
        is_unpickler = self.name == "builtins.getattr" and self.args[1:] == ("_unpickle",)
        if is_unpickler and getattr(self.args[0], "name", None) == "zoneinfo.ZoneInfo":
            return self.args[0](*args[:1])  # type: ignore[no-any-return]
        return NotedObject(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs.append((key, value))

    def extend(self, members: Iterable[Any]) -> None:
        self.members.extend(members)

    def append(self, member: Any) -> None:
        self.members.append(member)

    add = append


def hashable(keys: Iterable[Any]) -> list[Any]:
    """Python hashes tuples by recursion with no limit: a deep one would overflow the stack and end the process."""
    keys = list(keys)
    for parts in ([key] for key in keys if isinstance(key, tuple)):
        for part in parts:
            parts += part if isinstance(part, tuple) else ()
            if len(parts) > limits.MOST_KEY_PARTS:
                raise ValueError(f"it has a key of more than {limits.MOST_KEY_PARTS} parts")
    return keys


def _checking(opcode: bytes, keys: slice) -> dict[int, Callable[[Any], None]]:
    """The opcode's step, after a look at the `keys` on the stack that it is going to hash."""

    def step(notes: Any) -> None:
        hashable(notes.stack[keys])
        pickle._Unpickler.dispatch[opcode[0]](notes)

    return {opcode[0]: step}


class PickleNotes(pickle._Unpickler):
    """One pickle, parsed. The C unpickler would allocate gigabytes for one damaged memo index; this one does not."""

    # A bytearray would be allocated at its stated length before any of it is read.
    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)
    dispatch[pickle.BYTEARRAY8[0]] = dispatch[pickle.BINBYTES8[0]]
    dispatch |= _checking(pickle.SETITEM, np.s_[-2:-1]) | _checking(pickle.SETITEMS, np.s_[::2])
    dispatch |= _checking(pickle.DICT, np.s_[::2])
    dispatch |= _checking(pickle.ADDITEMS, np.s_[:]) | _checking(pickle.FROZENSET, np.s_[:])

    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream, encoding="latin1")
        self._classes: dict[str, type] = {}
        self.storages: dict[str, StorageName] = {}
        start = stream.tell()
        self.root = self.load()
        self.size = stream.tell() - start

    def find_class(self, module: str, name: str) -> type:
        path = f"{module}:{name}".replace("__builtin__:", "builtins:").replace("numpy._core.", "numpy.core.")
        name = path.replace(":", ".", 1)
        if limits.checked_name(name) not in self._classes:
            if len(self._classes) >= limits.MOST_CLASSES:
                raise ValueError(f"it names more than {limits.MOST_CLASSES:,} classes")
            self._classes[name] = type("NotedObject", (NotedObject,), {"name": name, "path": path})
        return self._classes[name]

    def get_extension(self, code: int) -> None:
        """The inherited one shares a cache with the process's other unpicklers, which holds real functions."""
        self.append(self.find_class("copyreg", f"extension {code}"))  # type: ignore[attr-defined]

    def persistent_load(self, pid: Any) -> Any:
        if pid[0] == "module":  # the legacy format adds the source text of a module's class
            return pid[1]
        _, kind, key, _, count, *view = pid
        if any(view):
            raise ValueError("it has storage views, which torch stopped writing in 0.4")
        dtype = _STORAGES.get(kind.name.rpartition(".")[2], torch.uint8)
        self.storages[str(key)] = StorageName(str(key), dtype, count)
        return self.storages[str(key)]
