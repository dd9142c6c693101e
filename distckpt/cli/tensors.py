"""What show and diff find out about tensors. Imports torch."""

import math
import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from distckpt.errors import CheckpointError
from distckpt.publish.sources import tensors_of
from distckpt.publish.writers import pieces
from distckpt.run.run import is_checkpoint
from distckpt.state.lazy import LazyTensor
from distckpt.weights import Source, is_fetched
from distckpt.weights.entries import children, dotted
from distckpt.weights.fetch.schemes import locate

Report = Callable[[int, int], None]


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxstring, self.maxother, self.maxlevel = 80, 80, 2

    def repr_int(self, value: int, level: int) -> str:
        return super().repr_int(value, level) if _is_scalar(value) else f"<int of {value.bit_length()} bits>"


brief = _Brief().repr


class _Description(str):
    """Stands for a value that JSON cannot hold, and is shown without quotes."""

    __repr__ = str.__str__


def is_run(location: str) -> bool:
    return not is_fetched(location) and is_checkpoint(location)


def _is_scalar(value: object) -> bool:
    """Whether JSON can hold it. Python refuses to print an enormous int."""
    return value.bit_length() < 1024 if isinstance(value, int) else value is None or isinstance(value, float | str)


def leaves(source: Source, under: str | None = None) -> dict[tuple[Any, ...], Any]:
    """Tensors and values by their keys, in the file's order. A list of numbers is one value."""
    found, seen = {}, set()
    stack: list[tuple[tuple[Any, ...], Any]] = [((), source.tree)]
    while stack:
        keys, node = stack.pop()
        inside = children(node)
        is_flat = not isinstance(node, Mapping) and all(map(_is_scalar, inside.values()))
        if inside and not is_flat and id(node) not in seen:  # A pickle can hold itself.
            seen.add(id(node))
            stack += [((*keys, key), item) for key, item in reversed(list(inside.items()))]
        elif under is None or f"{dotted(keys)}.".startswith(f"{under}."):
            found[keys] = node
    if under is not None and not found:
        raise CheckpointError(f"{source.label} has no {under!r}. Its entries are {brief(list(children(source.tree)))}")
    return found


def nbytes(tensor: LazyTensor) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize


def _kind(tensor: LazyTensor) -> dict[str, Any]:
    return {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape)}


def signature(kind: dict[str, Any] | None) -> str:
    return f"{kind['dtype']} {kind['shape']}" if kind else ""


def describe(source: Source, under: str | None) -> dict[str, Any]:
    entries: dict[str, dict[str, Any]] = {}
    tensors, values = [], {}
    first_names: dict[int, str] = {}
    for keys, value in leaves(source, under).items():
        name = dotted(keys)
        top = (
            "(top level)"
            if isinstance(value, LazyTensor) and len(keys) < 2 and source.format != "distckpt"
            else dotted(keys[:1])
        )
        entry = entries.setdefault(top, {"name": top, "tensors": 0, "nbytes": 0})
        if isinstance(value, LazyTensor):
            tied_to = first_names.get(id(value))
            first_names.setdefault(id(value), name)
            tensors.append({"name": name, **_kind(value), "nbytes": nbytes(value), "tied_to": tied_to})
            entry["tensors"] += 1
            entry["nbytes"] += 0 if tied_to else nbytes(value)
        else:
            is_list = isinstance(value, list | tuple) and all(map(_is_scalar, value))
            values[name] = value if is_list or _is_scalar(value) else _Description(brief(value))
    return {"entries": list(entries.values()), "tensors": tensors, "values": values}


def foreign_files(location: str) -> list[dict[str, Any]]:
    found = locate(location, None)
    paths = [] if isinstance(found, str) else found.values()
    return [{"name": path.name, "nbytes": path.stat().st_size, "copies": 1} for path in paths]


def select(source: Source, entry: str | None, everything: bool) -> dict[str, LazyTensor]:
    """The tensors that diff compares. A file that is nothing but weights stands for any entry."""
    if all(isinstance(value, LazyTensor) for value in children(source.tree).values()):
        return source.state_dict()
    if not everything and (state := tensors_of(source, entry)[0]):
        return state
    return {dotted(keys): value for keys, value in leaves(source, entry).items() if isinstance(value, LazyTensor)}


def compare(a: Mapping[str, LazyTensor], b: Mapping[str, LazyTensor], report: Report) -> dict[str, Any]:
    shared = [name for name in a if name in b]
    alike = [name for name in shared if tuple(a[name].shape) == tuple(b[name].shape)]
    changed, done, total = [], 0, sum(nbytes(a[name]) for name in alike)
    for name in alike:
        if change := _change(a[name].read(), b[name].read()):
            changed.append({"name": name, **change})
        report(done := done + nbytes(a[name]), total)

    def rows(names: list[str]) -> list[dict[str, Any]]:
        sides = {"a": a, "b": b}.items()
        return [{"name": name, **{side: _kind(of[name]) for side, of in sides if name in of}} for name in names]

    return {
        "added": rows([name for name in b if name not in a]),
        "removed": rows([name for name in a if name not in b]),
        "reshaped": rows(sorted(set(shared) - set(alike))),
        "retyped": rows([name for name in alike if a[name].dtype != b[name].dtype]),
        "changed": sorted(changed, key=lambda change: -change["max_abs"]),
        "equal": len(alike) - len(changed),
    }


def _blocks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Dense blocks, of a dtype that has arithmetic."""
    dense = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    for piece in pieces(dense.detach()):
        yield piece.float() if piece.is_floating_point() and piece.itemsize == 1 else piece


def _change(a: torch.Tensor, b: torch.Tensor) -> dict[str, Any] | None:
    """NaN equals NaN here, and is infinitely far from anything else."""
    count, largest, squares, norm = 0, 0.0, 0.0, 0.0
    wide = torch.complex128 if a.is_complex() or b.is_complex() else torch.float64
    for old, new in zip(_blocks(a), _blocks(b), strict=True):
        if old.dtype != new.dtype:
            old, new = old.to(wide), new.to(wide)
        differs = (old != new) & ~(old.isnan() & new.isnan())
        norm += float(torch.linalg.vector_norm(old.to(wide).nan_to_num(0, 0, 0))) ** 2
        if differing := int(differs.sum()):
            gaps = (new.to(wide) - old.to(wide)).abs_().nan_to_num_(math.inf, math.inf).masked_fill_(~differs, 0)
            count, largest, squares = (
                count + differing,
                max(largest, float(gaps.max())),
                squares + float(gaps.square_().sum()),
            )
    relative = math.sqrt(squares / norm) if norm else math.inf
    return {"max_abs": largest, "relative": relative, "values": count} if count else None
