"""What a checkpoint of any format holds: its entries, tensors, values and files."""

import math
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from distckpt.errors import CheckpointError
from distckpt.redaction import redact, redact_values
from distckpt.run.run import is_checkpoint
from distckpt.tensors.lazy import LazyTensor
from distckpt.weights import Source, is_fetched
from distckpt.weights.entries import Keys, children, dotted
from distckpt.weights.fetch.schemes import locate

MAX_SCALARS = 500  # whose values are read


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxstring, self.maxother, self.maxlevel = 80, 80, 2

    def repr_int(self, value: int, level: int) -> str:
        return super().repr_int(value, level) if _is_scalar(value) else f"<int of {value.bit_length()} bits>"


brief = _Brief().repr


class _Unquoted(str):
    """Stands for a value that JSON cannot hold, and is shown without quotes."""

    __repr__ = str.__str__


def _is_scalar(value: object) -> bool:
    """Whether JSON can hold it. Python refuses to print an enormous int."""
    return value.bit_length() < 1024 if isinstance(value, int) else value is None or isinstance(value, float | str)


def leaves(source: Source, under: str | None = None) -> dict[Keys, Any]:
    """Tensors and values by their keys, in the file's order. A list of numbers is one value."""
    found, seen = {}, set()
    stack: list[tuple[Keys, Any]] = [((), source.tree)]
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


def kind_of(tensor: LazyTensor) -> dict[str, Any]:
    return {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape)}


def describe(source: Source, under: str | None) -> dict[str, Any]:
    entries: dict[str, dict[str, Any]] = {}
    tensors, values = [], {}
    first_names: dict[int, str] = {}
    found = leaves(source, under)
    scalars = _read_scalars(found)
    for keys, value in found.items():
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
            facts = {"nbytes": nbytes(value), "tied_to": tied_to, "value": scalars.get(keys)}
            tensors.append({"name": name, **kind_of(value), **facts})
            entry["tensors"] += 1
            entry["nbytes"] += 0 if tied_to else nbytes(value)
        else:
            is_list = isinstance(value, list | tuple) and all(map(_is_scalar, value))
            if is_list or _is_scalar(value):
                values[name] = redact_values(value, str(keys[-1]) if keys else "")
            else:
                values[name] = _Unquoted(redact(brief(value)))
    return {"entries": list(entries.values()), "tensors": tensors, "values": values}


def _read_scalars(found: Mapping[Keys, Any]) -> dict[Keys, Any]:
    """The values of tensors with one element. Each is a request to a bucket, so an optimizer's many come last."""
    scalars = [keys for keys, value in found.items() if isinstance(value, LazyTensor) and math.prod(value.shape) == 1]
    values = {}
    for keys in sorted(scalars, key=lambda keys: "state" in keys)[:MAX_SCALARS]:
        # Its file may be on another node, or its dtype may have no Python number. The rest can still be shown.
        with suppress(CheckpointError, RuntimeError):
            values[keys] = found[keys].read().item()
    return values


def foreign_files(location: str) -> list[dict[str, Any]]:
    found = locate(location, None)
    paths = [] if isinstance(found, str) else found.values()
    return [{"name": path.name, "nbytes": path.stat().st_size, "copies": 1} for path in paths]


def is_run(location: str) -> bool:
    return not is_fetched(location) and is_checkpoint(location)
