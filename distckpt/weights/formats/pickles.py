"""Turn the notes of a parsed pickle into values: those records that are known, and the rest into `Opaque`."""

import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch

from distckpt.tensors.lazy import ComputedTensor, LazyTensor
from distckpt.values.encode import PATHS
from distckpt.weights.formats import limits
from distckpt.weights.formats.blobs import Blob, StoredTensor
from distckpt.weights.formats.opaque import Opaque, Recorded, RecordedDict
from distckpt.weights.formats.pickle_notes import DTYPES, NotedObject, PickleNotes, StorageName, hashable


class Builder:
    """Turns notes into values. `storages` finds a storage's bytes; `nested` reads a torch file inside this one."""

    def __init__(self, notes: PickleNotes, storages: Callable[[str], Blob], nested: Callable[[bytes], Any]) -> None:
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
        if isinstance(note, NotedObject):
            return self._call(note.name, note.args, note)
        return DTYPES.get(note.name) or Opaque(note.name, None, partial(Recorded, note.path, is_class=True))

    def _pairs(self, pairs: Iterable[Any]) -> dict[Any, Any]:
        return {self._key(key): self.build(value) for key, value in pairs}

    def _key(self, note: Any) -> Any:
        key = hashable([self.build(note)])[0]
        return Opaque(note.name) if isinstance(key, dict) else key  # a frozen dict is one no more

    def _call(self, name: str, args: tuple[Any, ...], record: NotedObject) -> Any:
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

    def _recorded(self, record: NotedObject) -> Recorded:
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


def _array(data: Any, dtype: NotedObject, shape: Any, order: Any) -> Any:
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
    "builtins.frozenset": lambda members=(): frozenset(hashable(members)),
    "builtins.set": lambda members=(): set(hashable(members)),
    "collections.Counter": lambda counts: Counter({**counts}),
    **{f"{module}.{name}": kind for name, kind in PATHS.items() for module in ("pathlib", "pathlib._local")},
    "torch.Size": torch.Size,
    "torch.device": torch.device,
}
