"""The containers of `torch.save` and TorchScript: a zip file, or pickles followed by the storages."""

import re
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from functools import cache
from typing import Any

from distckpt.errors import CheckpointError, CorruptCheckpointError
from distckpt.tensors.lazy import LazyTensor
from distckpt.weights.formats import limits
from distckpt.weights.formats.blobs import Blob
from distckpt.weights.formats.opaque import Opaque
from distckpt.weights.formats.pickle_notes import PickleNotes
from distckpt.weights.formats.pickles import Builder

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C


def read_pickled(blob: Blob) -> tuple[str, Any]:
    """The format's name and the contents of a plain pickle, or of anything that torch saves."""
    return _read_zip(blob) if blob.read(2) == b"PK" else _read_unzipped(blob)


def _read_unzipped(blob: Blob) -> tuple[str, Any]:
    stream, storages = blob.stream(), {}
    notes, kind = PickleNotes(stream), "pickle"
    if notes.root == _LEGACY_MAGIC:
        _protocol, _system, notes, keys = (PickleNotes(stream) for _ in range(4))
        offset, kind = stream.tell(), "torch-legacy"
        for name in (notes.storages[key] for key in keys.root):
            storages[name.key] = blob.part(offset + 8, name.count * name.dtype.itemsize)
            offset += 8 + storages[name.key].size
    return kind, _build(blob, notes, storages.__getitem__)


def _build(blob: Blob, notes: PickleNotes, storages: Callable[[str], Blob]) -> Any:
    def nested(data: bytes) -> Any:
        return _read_unzipped(Blob.of_bytes(blob.label, data))[1]

    return Builder(notes, storages, nested).build(notes.root)


def _read_zip(blob: Blob) -> tuple[str, Any]:
    try:
        archive = zipfile.ZipFile(blob.stream())
    except zipfile.BadZipFile:
        raise CorruptCheckpointError(
            f"{blob.label} is truncated: it starts as a zip file but lacks the end of one. Copy or download it again."
        ) from None
    members = {info.filename.partition("/")[2]: info for info in archive.infolist()}

    @cache
    def member(name: str) -> Blob:
        info = members[name]
        if info.compress_type == zipfile.ZIP_DEFLATED:
            return Blob(blob.label, lambda: archive.open(info), info.file_size)
        if info.compress_type != zipfile.ZIP_STORED:  # zipfile inflates the other kinds with no bound
            raise CheckpointError(f"{blob.label} is compressed in a way that torch does not read. Zip it with deflate.")
        lengths = struct.unpack("<HH", blob.part(info.header_offset + 26, 4).read())
        return blob.part(info.header_offset + 30 + sum(lengths), info.file_size)

    @cache
    def parsed_member(name: str) -> Blob:
        """In memory if it is deflated, since each seek in such a member inflates it from its start."""
        info = members[name]
        if info.compress_type == zipfile.ZIP_STORED:
            return member(name)
        limits.check_inflation(name, min(info.compress_size, blob.size), info.file_size)
        return Blob.of_bytes(blob.label, member(name).read())

    @cache
    def declared(name: str) -> Collection[str]:
        """The parameters and buffers of a TorchScript class; its other tensors are not in its state dict."""
        module, _, kind = name.rpartition(".")
        code = parsed_member(f"code/{module.replace('.', '/')}.py").read().decode()
        lists = re.search(rf"^class {re.escape(kind)}\(.*\n((?:  __(?:parameters|buffers)__ = .*\n)*)", code, re.M)
        return re.findall(r'"([^"]*)"', lists[1]) if lists else ()

    if "data.pkl" not in members:
        raise CheckpointError(f"{blob.label} is a zip archive that torch did not write. Unpack it first.")
    if "byteorder" in members and member("byteorder").read(3) == b"big":
        raise CheckpointError(f"{blob.label} is big-endian. Load it with torch and save it again.")
    tree = _build(blob, PickleNotes(parsed_member("data.pkl").stream()), lambda key: member(f"data/{key}"))
    if "constants.pkl" in members:
        return "torchscript", OrderedDict(_scripted(tree, "", declared))
    return "torch", tree


def _scripted(module: Opaque, prefix: str, declared: Callable[[str], Collection[str]]) -> Iterator[tuple[str, Any]]:
    for name, value in module.state.items() if isinstance(module.state, dict) else ():
        if isinstance(value, Opaque):
            yield from _scripted(value, limits.checked_name(f"{prefix}{name}."), declared)
        elif isinstance(value, LazyTensor) and name in declared(module.name):
            yield prefix + name, value


def as_state_dict(value: Any) -> Any:
    """A module that was pickled whole, as its state dict; any other value as it is."""
    return OrderedDict(_pickled(value, "")) if _is_module(value) else value


def _is_module(value: Any) -> bool:
    return isinstance(value, Opaque) and isinstance(value.state, dict) and "_modules" in value.state


def _pickled(module: Opaque, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in (*module.state["_parameters"].items(), *module.state["_buffers"].items()):
        if value is not None and name not in module.state.get("_non_persistent_buffers_set", ()):
            yield limits.checked_name(prefix + name), value
    for name, child in module.state["_modules"].items():
        if _is_module(child):
            yield from _pickled(child, limits.checked_name(f"{prefix}{name}."))
