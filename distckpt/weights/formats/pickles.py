"""Read a pickle without running it.

Unpickling only takes notes: every name in the file becomes an inert class that records how it was used. A second
pass turns the records that it knows into values, and the rest into `Opaque`.
"""

import pickle
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any, ClassVar

import numpy as np
import torch

from distckpt.state.lazy import LazyTensor
from distckpt.weights.formats import limits
from distckpt.weights.formats.blobs import Blob, ComputedTensor, StoredTensor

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
class Recorded:
    """All that a pickle says of one object, as values."""

    name: str  # of what was called, as `module:name`
    is_class: bool = False  # nothing was called: the value is the class itself
    args: tuple[Any, ...] = ()
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)
    members: list[Any] = field(default_factory=list)


class RecordedDict(dict[Any, Any]):
    """The items of a subclass of dict."""

    recorded: Callable[[], Recorded]


DICTS = (dict, OrderedDict, defaultdict, Counter, RecordedDict)  # all that a file's tree has


@dataclass(frozen=True, eq=False)
class Opaque:
    """Stands for an object that was not rebuilt."""

    name: str
    state: Any = field(default=None, repr=False)  # its attributes, kept for torch's own classes
    recorded: Callable[[], Recorded] | None = field(default=None, repr=False)  # built only for who asks


@dataclass(frozen=True)
class StorageName:
    """How a pickle by torch refers to bytes that lie outside it."""

    key: str
    dtype: torch.dtype
    count: int


class _Record:
    """Stands for an object while a pickle is parsed. It notes its arguments, items and state, and does nothing."""

    name = "an object of a nested class"
    path = ""  # the same as `module:name`
    args: tuple[Any, ...]
    pairs: list[tuple[Any, Any]]
    members: list[Any]
    state: Any = None

    def __new__(cls: Any, /, *args: Any, **keywords: Any) -> "_Record":
        if len(args) + len(keywords) > limits.MOST_ARGUMENTS:  # they are copied for each call that mentions them
            raise ValueError(f"it has a call with more than {limits.MOST_ARGUMENTS} arguments")
        # A nested class is pickled as a call of `getattr`, so what stands for a class may itself be a record.
        self: _Record = object.__new__(cls if isinstance(cls, type) else _Record)
        self.args, self.pairs, self.members = args, [], []
        return self

    def __call__(self, *args: Any) -> "_Record":
        return _Record(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs.append((key, value))

    def extend(self, members: Iterable[Any]) -> None:
        self.members.extend(members)

    def append(self, member: Any) -> None:
        self.members.append(member)

    add = append


def _hashable(keys: Iterable[Any]) -> list[Any]:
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
        _hashable(notes.stack[keys])
        pickle._Unpickler.dispatch[opcode[0]](notes)

    return {opcode[0]: step}


class Notes(pickle._Unpickler):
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
            self._classes[name] = type("Record", (_Record,), {"name": name, "path": path})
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


class Builder:
    """Turns notes into values. `storages` finds a storage's bytes; `nested` reads a torch file inside this one."""

    def __init__(self, notes: Notes, storages: Callable[[str], Blob], nested: Callable[[bytes], Any]) -> None:
        self._notes, self._storages, self._nested = notes, storages, nested
        self._expanded = 0  # bytes of what has been built, counting a value again at each mention
        self._sizes: dict[int, int] = {}  # what each note added to that
        self._nested_bytes = 0
        self._built: dict[int, Any] = {}
        self._tensors: dict[tuple[Any, ...], LazyTensor] = {}

    def build(self, note: Any) -> Any:
        if note is None or isinstance(note, (int, float, str, bytes, bytearray)):
            return note
        if id(note) in self._built:
            self._expanded += self._sizes.get(id(note), 0)
        else:
            before = self._expanded
            self._built[id(note)] = Opaque("a circular reference")
            self._built[id(note)] = self._build(note)
            self._expanded += _size_of(self._built[id(note)])
            self._sizes[id(note)] = self._expanded - before
        limits.check_expansion(self._notes.size, self._expanded)
        return self._built[id(note)]

    def _build(self, note: Any) -> Any:
        if isinstance(note, dict):
            return self._pairs(note.items())
        if isinstance(note, (list, tuple)):
            return type(note)(map(self.build, note))
        if isinstance(note, (set, frozenset)):
            return type(note)(map(self._key, note))
        if isinstance(note, StorageName):
            return self._storages(note.key), note.dtype
        if isinstance(note, _Record):
            return self._call(note.name, note.args, note)
        return DTYPES.get(note.name) or Opaque(note.name, None, partial(Recorded, note.path, is_class=True))

    def _pairs(self, pairs: Iterable[Any]) -> dict[Any, Any]:
        return {self._key(key): self.build(value) for key, value in pairs}

    def _key(self, note: Any) -> Any:
        key = _hashable([self.build(note)])[0]
        return Opaque(note.name) if isinstance(key, dict) else key  # a frozen dict is one no more

    def _call(self, name: str, args: tuple[Any, ...], record: _Record) -> Any:
        match name:
            case "torch._utils._rebuild_tensor" | "torch._utils._rebuild_tensor_v2":
                (blob, dtype), *rest = map(self.build, args)
                return self._tensor(blob, dtype, *rest[:3], *rest[5:])
            case "torch._utils._rebuild_tensor_v3":
                (blob, _), *rest = map(self.build, args)
                return self._tensor(blob, rest[5], *rest[:3], *rest[6:])
            case "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state":
                return self.build(args[0])
            case "torch._tensor._rebuild_from_type_v2" | "torch._tensor._rebuild_from_type":
                return self._call(args[0].name, args[2], record)
            case "torch.storage._load_from_bytes":
                return self._storage_in(self.build(args[0]))
            case "numpy.core.multiarray._reconstruct":
                shape, dtype, fortran, data = record.state[-4:]
                return _array(self.build(data), dtype, shape, "F" if fortran else "C")
            case "numpy.core.numeric._frombuffer" if len(args) == 4:
                return _array(self.build(args[0]), *args[1:])
            case "numpy.core.multiarray.scalar":
                array = _array(self.build(args[1]), args[0], (), "C")
                return array if isinstance(array, Opaque) else array[()]
            case "collections.OrderedDict":
                ordered = OrderedDict(self._pairs([*(args[0] if args else ()), *record.pairs]))
                if isinstance(record.state, dict) and "_metadata" in record.state:
                    vars(ordered)["_metadata"] = self.build(record.state["_metadata"])
                return ordered
            case "collections.defaultdict":
                factory = _FACTORIES.get(getattr(args[0], "name", "")) if args else None
                return defaultdict(factory, self._pairs(record.pairs))
            case "collections.deque" if not any(args[:1]):
                return deque(map(self.build, record.members), *args[1:])
            case "copyreg._reconstructor" | "copy_reg._reconstructor":
                name = args[0].name
            case _ if name in _PLAIN:
                return _PLAIN[name](*map(self.build, args))
        if record.pairs:  # a subclass of dict
            items = RecordedDict(self._pairs(record.pairs))
            items.recorded = partial(self._recorded, record)
            return items
        is_module = isinstance(record.state, dict) and "_parameters" in record.state
        known = is_module or name.startswith(("__torch__.", "torch.distributed.checkpoint."))
        return Opaque(name, self.build(record.state) if known else None, partial(self._recorded, record))

    def _recorded(self, record: _Record) -> Recorded:
        args = tuple(map(self.build, record.args))
        members = [self.build(member) for member in record.members]
        return Recorded(record.path, False, args, self.build(record.state), self._pairs(record.pairs), members)

    def _storage_in(self, data: bytes) -> Any:
        """A plain pickle holds each storage as a small torch file, and holds it once."""
        self._nested_bytes += len(data)
        if self._nested_bytes > self._notes.size:
            raise ValueError("it reads the same bytes as one storage after another")
        return self._nested(data)

    def _tensor(
        self, blob: Blob, dtype: torch.dtype, offset: int, shape: Any, stride: Any, flags: Any = None
    ) -> LazyTensor:
        stored = StoredTensor(blob, dtype, shape, stride, offset)
        if not flags:
            return self._tensors.setdefault((blob, dtype, offset, stored.shape, tuple(stride)), stored)

        def compute() -> torch.Tensor:
            tensor = stored.read().conj_physical() if flags.get("conj") else stored.read()
            return -tensor if flags.get("neg") else tensor

        return ComputedTensor(shape, dtype, compute)


def _size_of(value: Any) -> int:
    """Without that of the values inside it. A NumPy array that is a view does not count its data by itself."""
    return sys.getsizeof(value) + (value.nbytes if isinstance(value, np.ndarray) and value.base is not None else 0)


def _array(data: Any, dtype: _Record, shape: Any, order: Any) -> Any:
    if dtype.name != "numpy.dtype" or dtype.args[0][0] not in "biufcSU":
        return Opaque("a NumPy array of objects, records or dates")
    limits.check_shape(shape)
    kind = np.dtype(dtype.args[0]).newbyteorder(dtype.state[1])
    raw = data.encode("latin1") if isinstance(data, str) else data  # Python 2 had one type for both
    if not kind.itemsize:  # empty text
        return np.zeros(shape, kind.char)
    return np.frombuffer(raw, kind).reshape(shape, order=order).astype(kind.newbyteorder("="))


_FACTORIES: dict[str, Any] = {f"builtins.{kind.__name__}": kind for kind in (dict, list, set, int, float)}
_PLAIN: dict[str, Callable[..., Any]] = {
    "_codecs.encode": lambda text, _: text.encode("latin1"),
    "builtins.bytes": lambda: b"",
    "builtins.complex": complex,
    "builtins.frozenset": lambda members=(): frozenset(_hashable(members)),
    "builtins.set": lambda members=(): set(_hashable(members)),
    "collections.Counter": lambda counts: Counter({**counts}),
    "pathlib.PosixPath": Path,
    "pathlib._local.PosixPath": Path,
    "torch.Size": torch.Size,
    "torch.device": torch.device,
}
