"""Compare the tensors of two checkpoints, of any formats, one pair at a time."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from distckpt.publish.describe import kind_of, nbytes
from distckpt.publish.writers import pieces
from distckpt.tensors.lazy import LazyTensor

Tensors = Mapping[str, LazyTensor]


def compare(a: Tensors, b: Tensors, report: Callable[[int, int], None]) -> dict[str, Any]:
    tied = {"a": _left_out_as_tied(a, b), "b": _left_out_as_tied(b, a)}
    a = {**a, **{name: a[other] for name, other in tied["a"].items()}}
    b = {**b, **{name: b[other] for name, other in tied["b"].items()}}
    shared = [name for name in a if name in b]
    alike = [name for name in shared if tuple(a[name].shape) == tuple(b[name].shape)]
    changed, done, total = [], 0, sum(nbytes(a[name]) for name in alike)
    for name in alike:
        if change := _change(a[name].read(), b[name].read()):
            changed.append({"name": name, **change})
        report(done := done + nbytes(a[name]), total)

    def rows(names: list[str]) -> list[dict[str, Any]]:
        sides = {"a": a, "b": b}.items()
        return [{"name": name, **{side: kind_of(of[name]) for side, of in sides if name in of}} for name in names]

    return {
        "added": rows([name for name in b if name not in a]),
        "removed": rows([name for name in a if name not in b]),
        "reshaped": rows(sorted(set(shared) - set(alike))),
        "retyped": rows([name for name in alike if a[name].dtype != b[name].dtype]),
        "changed": sorted(changed, key=lambda change: -change["max_abs"]),
        "tied": [{"name": name, "to": to, "once_in": side} for side in tied for name, to in tied[side].items()],
        "equal": len(alike) - len(changed),
    }


def _left_out_as_tied(side: Tensors, other: Tensors) -> dict[str, str]:
    """`save_pretrained` stores tied weights under one name. For each name that `side` so lacks, the one that it has."""
    kept = {id(tensor): name for name, tensor in other.items() if name in side}
    return {name: kept[id(tensor)] for name, tensor in other.items() if name not in side and id(tensor) in kept}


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
