"""Write weights as safetensors or as a `.pth`, one tensor at a time. Equal weights give equal bytes."""

import io
import json
import math
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from distckpt.errors import CheckpointError
from distckpt.format.safetensors import DTYPE_CODES, MAX_HEADER_BYTES, METADATA, encode_header
from distckpt.tensors.lazy import LazyTensor

INDEX = "model.safetensors.index.json"
# These mark a file as ours, which a later export may replace.
_MARK = {"exporter": "distckpt"}
_ARCHIVE = "distckpt.export"
_BLOCK = 1 << 22  # elements converted at a time
_MAX_EXPANSION = 1 << 30  # bytes that a tensor may have beyond those in its file


@dataclass(frozen=True, eq=False)
class Weight:
    """A tensor on its way out. Tied names share one."""

    name: str
    source: LazyTensor
    dtype: torch.dtype
    advance: Callable[[int], None]  # told of every block's size

    @property
    def nbytes(self) -> int:
        return math.prod(self.source.shape) * self.dtype.itemsize

    def blocks(self) -> Iterator[memoryview]:
        tensor = self.source.read().detach()
        if tensor.layout != torch.strided:
            tensor = tensor.to_dense()
        if tensor.is_quantized:
            raise CheckpointError(
                f"{self.name} is quantized, which cannot be exported: export the model before convert"
            )
        for piece in pieces(tensor):
            block = piece.to(self.dtype).resolve_conj().resolve_neg().contiguous()
            if piece.dtype != self.dtype and not all(map(math.isfinite, torch.aminmax(block))):
                block = self._without_overflow(piece, block)
            yield block.as_strided([block.numel()], [1]).view(torch.uint8).numpy().data
            self.advance(block.nbytes)

    def _without_overflow(self, piece: torch.Tensor, block: torch.Tensor) -> torch.Tensor:
        """The most extreme number of a dtype, as masks hold it, stands for that of any other."""
        overflows = block.isinf() & piece.isfinite()
        if too_large := int((overflows & (piece.abs() != torch.finfo(piece.dtype).max)).sum()):
            raise CheckpointError(
                f"{self.name}: {too_large} value(s) are too large for {self.dtype} and would become infinite. Choose "
                "a dtype with a wider range, such as bfloat16"
            )
        return torch.where(overflows, block.sign() * torch.finfo(self.dtype).max, block)


def total_size(weights: Mapping[str, Weight]) -> int:
    return sum(weight.nbytes for weight in set(weights.values()))


def pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Small views that cover a dense tensor in row-major order, whatever its strides."""
    if tensor.nbytes > (stored := tensor.untyped_storage().nbytes()) + _MAX_EXPANSION:
        raise CheckpointError(
            f"a tensor of shape {tuple(tensor.shape)} only repeats {stored:,} stored bytes, and would expand to "
            f"{tensor.nbytes:,}: the file is damaged, or the tensor was saved after expand()"
        )
    if tensor.numel() > _BLOCK:
        rows = _BLOCK // (tensor.numel() // len(tensor))
        for part in tensor.split(rows) if rows else tensor.unbind():
            yield from pieces(part)
    elif tensor.numel():
        yield tensor


def _header_entry(weight: Weight) -> tuple[str, str, tuple[int, ...], int]:
    dtype = str(weight.dtype).removeprefix("torch.")
    if dtype not in DTYPE_CODES:
        raise CheckpointError(f"safetensors has no {dtype}, the dtype of {weight.name}")
    if weight.name == METADATA:
        raise CheckpointError(f"safetensors reserves the name {weight.name}: export to a .pth file")
    return weight.name, dtype, weight.source.shape, weight.nbytes


def write_safetensors(path: Path, weights: Mapping[str, Weight], notes: Mapping[str, str] | None = None) -> None:
    """Tied weights are stored under their first name; the metadata maps the others to it, as `save_model` does."""
    aliases = {name: weight.name for name, weight in sorted(weights.items()) if name != weight.name}
    # Descending item sizes keep every tensor aligned.
    stored = sorted(set(weights.values()), key=lambda weight: (-weight.dtype.itemsize, weight.name))
    header = encode_header(
        {**aliases, **(notes or {}), "format": "pt", **_MARK}, map(_header_entry, stored), alignment=8
    )
    with path.open("wb") as file:
        file.write(header)
        for weight in stored:
            file.writelines(weight.blocks())


def write_index(path: Path, shards: Mapping[str, Mapping[str, Weight]]) -> None:
    stored = {weight: file for file, weights in shards.items() for weight in weights.values()}
    metadata = {"total_size": sum(weight.nbytes for weight in stored), **_MARK}
    index = {"metadata": metadata, "weight_map": {weight.name: file for weight, file in stored.items()}}
    path.write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


class _Pickler(pickle.Pickler):
    """Describes weights as `torch.save` would, by asking torch how it describes an empty tensor of that dtype."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=2)
        self.stored: list[Weight] = []

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Weight):
            return NotImplemented
        kind, rebuild, rest = _pickled_form(value.dtype)
        shape = tuple(value.source.shape)
        count = value.nbytes if kind is torch.UntypedStorage else math.prod(shape)
        storage = _StorageReference(("storage", kind, str(len(self.stored)), "cpu", count))
        self.stored.append(value)
        return rebuild, (storage, 0, shape, torch.empty(shape, device="meta").stride(), False, OrderedDict(), *rest)

    def persistent_id(self, value: Any) -> Any:
        return tuple(value) if isinstance(value, _StorageReference) else None


class _StorageReference(tuple[Any, ...]):
    """The reference from a pickle to a record of the archive."""


def _pickled_form(dtype: torch.dtype) -> tuple[type, Callable[..., Any], tuple[Any, ...]]:
    rebuild, (_, _, _, _, _, _, *rest) = torch.empty(0, dtype=dtype).__reduce_ex__(2)
    # Old dtypes are told by the storage's class, FloatStorage for a FloatTensor; new ones by a further argument.
    name = torch.empty(0, dtype=dtype).type().replace("Tensor", "Storage").removeprefix("torch.")
    return (torch.UntypedStorage if rest else getattr(torch, name)), rebuild, tuple(rest)


def write_pth(path: Path, weights: Mapping[str, Weight]) -> None:
    """The archive that `torch.save` writes, which itself needs every tensor in memory at once."""
    pickler = _Pickler(description := io.BytesIO())
    pickler.dump(dict(weights))
    with path.open("wb") as file, zipfile.ZipFile(file, "w") as archive:

        def add(name: str, size: int, blocks: Any) -> None:
            info = zipfile.ZipInfo(f"{_ARCHIVE}/{name}")  # dated 1980, not now
            info.CRC, large = 0, size >= 1 << 30
            # `torch.load(mmap=True)` needs aligned records; torch pads with this extra field.
            padding = -(file.tell() + len(info.FileHeader(large)) + 4) % 64
            info.extra = b"FB" + struct.pack("<H", padding) + b"Z" * padding
            with archive.open(info, "w", force_zip64=large) as record:
                record.writelines(blocks)

        for name, content in [("data.pkl", description.getvalue()), ("byteorder", b"little"), ("version", b"3\n")]:
            add(name, len(content), [content])
        for number, weight in enumerate(pickler.stored):
            add(f"data/{number}", weight.nbytes, weight.blocks())


def metadata_of(path: Path) -> dict[str, Any]:
    """Of a safetensors file. Empty if this is none."""
    try:
        with path.open("rb") as file:
            size = min(int.from_bytes(file.read(8), "little"), MAX_HEADER_BYTES)
            return dict(json.loads(file.read(size))[METADATA])
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return {}


def is_ours(path: Path) -> bool:
    """Whether one of the functions above wrote this file."""
    if path.suffix == ".safetensors":
        return _MARK.items() <= metadata_of(path).items()
    try:
        with path.open("rb") as file:
            if path.name == INDEX:
                return bool(_MARK.items() <= json.load(file)["metadata"].items())
            return f"{_ARCHIVE}/data.pkl" in zipfile.ZipFile(file).namelist()
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError, zipfile.BadZipFile):
        return False
