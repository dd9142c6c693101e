"""`Piece`: the part of a tensor that one rank holds, with its place in the whole."""

import operator
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import torch

from distckpt.errors import InvalidArgumentError
from distckpt.format.geometry import Box, Range, Region, Shape, boxes_of_range
from distckpt.tensors import internals

_aten = torch.ops.aten
_MAKE_ONE_ALIKE = {"detach", "clone", "empty_like", "zeros_like", "_to_copy"}


class Piece(torch.Tensor):
    """Says that `tensor` is part of a larger tensor of `shape`, of which other ranks hold the rest.

    It is the box whose first element is at `offsets`, or the elements from `start` on, in row-major order. It may be
    empty. Ranks that give the same part are replicas, and must have the same values.

    A piece stands wherever a tensor may, and a load fills `tensor` in place. Like a DTensor it has the `shape` of the
    whole. It only describes: compute with `tensor`.

    A box may itself be given as a piece, such as an optimizer's range of a tensor-parallel shard.
    """

    tensor: torch.Tensor
    offsets: Shape | None
    start: int | None
    _inner: "Piece | None"  # if `tensor` is only part of the box: which part

    __torch_function__ = internals.NO_TORCH_FUNCTION

    def __new__(
        cls,
        tensor: torch.Tensor,
        shape: Sequence[int],
        *,
        offsets: Sequence[int] | None = None,
        start: int | None = None,
    ) -> "Piece":
        inner = tensor if isinstance(tensor, Piece) and offsets is not None else None
        local, whole = _dense(tensor) if inner is None else inner.tensor, _counts("shape", shape)
        if (offsets is None) == (start is None):
            raise InvalidArgumentError("a Piece takes either offsets, for a box, or start, for a range of elements")
        if offsets is not None:
            _check_box(Box(offsets := _counts("offsets", offsets), tuple(tensor.shape)), whole)
        else:
            _check_range(local, start := _counts("start", [start])[0], whole)
        piece: Piece = internals.empty_wrapper(cls, whole, local.dtype, local.device)
        piece.tensor, piece.offsets, piece.start, piece._inner = local, offsets, start, inner
        return piece

    @property
    def region(self) -> Region:
        """Equal for pieces that hold the same elements, however they were given. Ask it only of `simple_pieces`."""
        if not (count := self.tensor.numel()):
            return Range(0, 0)
        if self.start is not None:
            return Range(self.start, self.start + count)
        return Box(self.offsets or (), tuple(self.tensor.shape)).simplest_in(self.shape)

    def simple_pieces(self) -> list["Piece"]:
        """At least one. Each is a box or a range of the whole."""
        if self._inner is None or not self.tensor.numel():
            return [self]
        return [Piece(view, self.shape, offsets=box.offsets) for view, box in self.boxes()]

    def boxes(self) -> Iterator[tuple[torch.Tensor, Box]]:
        """Views of `tensor` that are boxes of the whole. None of them is empty."""
        if self._inner is not None:
            for view, (offsets, sizes) in self._inner.boxes():
                yield view, Box(tuple(map(operator.add, offsets, self.offsets or ())), sizes)
            return
        if self.start is None:
            if self.tensor.numel():
                yield self.tensor, Box(self.offsets or (), tuple(self.tensor.shape))
            return
        flat, used = self.tensor.view(-1), 0
        for box in boxes_of_range(tuple(self.shape), self.start, self.start + len(flat)):
            yield flat[used : (used := used + prod(box.sizes))].view(box.sizes), box

    def with_tensor(self, tensor: torch.Tensor) -> "Piece":
        """The same part of a whole of the same shape, with other values."""
        part = tensor if self._inner is None else self._inner.with_tensor(tensor)
        return Piece(part, self.shape, offsets=self.offsets, start=self.start)

    def detach(self) -> "Piece":
        return self.with_tensor(self.tensor)

    def __repr__(self) -> str:  # type: ignore[override]
        place = f"offsets={self.offsets}" if self.start is None else f"start={self.start}"
        return f"Piece({self.tensor if self._inner is None else self._inner!r}, {tuple(self.shape)}, {place})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = args[0] if args else None
        if isinstance(first, Piece) and func.overloadpacket.__name__ in _MAKE_ONE_ALIKE:
            return first.with_tensor(func(first.tensor, *args[1:], **(kwargs or {})))
        if isinstance(first, Piece) and func is _aten.copy_.default:
            _copy(args[1], first)
            return first
        raise TypeError(f"a Piece only says where its values belong, and has no {func}: compute with its .tensor")


def _copy(source: torch.Tensor, piece: Piece) -> None:
    """From a piece of the same elements, or from the whole tensor."""
    if source.shape != piece.shape or (isinstance(source, Piece) and _regions(source) != _regions(piece)):
        raise InvalidArgumentError("a Piece can be copied only from the same part, or from the whole, of its shape")
    if isinstance(source, Piece):
        for values, part in zip(source.simple_pieces(), piece.simple_pieces(), strict=True):
            part.tensor.copy_(values.tensor.reshape(part.tensor.shape))
    else:
        for view, box in piece.boxes():
            view.copy_(source[box.slices()])


def _regions(piece: Piece) -> list[Region]:
    return [each.region for each in piece.simple_pieces()]


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, torch.Tensor) and (type(tensor) is not torch.Tensor or tensor.requires_grad):
        tensor = tensor.detach()
    if type(tensor) is not torch.Tensor:
        raise InvalidArgumentError(f"a Piece is made of an ordinary tensor, not of a {type(tensor).__name__}")
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise InvalidArgumentError("a Piece is made of a dense tensor, not of a sparse, nested or quantized one")
    return tensor


def _counts(name: str, values: Any) -> Shape:
    try:
        counts = tuple(map(operator.index, values))
    except TypeError:
        raise InvalidArgumentError(f"the {name} of a Piece must be whole numbers, not {values!r}") from None
    if counts and min(counts) < 0:
        raise InvalidArgumentError(f"the {name} of a Piece cannot be negative: {counts}")
    return counts


def _check_box(box: Box, shape: Shape) -> None:
    if prod(box.sizes) and not box.lies_in(shape):
        raise InvalidArgumentError(
            f"a Piece of shape {box.sizes} at the offsets {box.offsets} does not lie in a tensor of shape {shape}"
        )


def _check_range(tensor: torch.Tensor, start: int, shape: Shape) -> None:
    if (count := tensor.numel()) and start + count > prod(shape):
        raise InvalidArgumentError(
            f"a Piece of {count} elements from element {start} on does not lie in a tensor of shape {shape}, which "
            f"has {prod(shape)}: leave any padding out"
        )
    if tensor.ndim > 1 and not tensor.is_contiguous():
        raise InvalidArgumentError("a Piece with a start needs a tensor that is contiguous, or has one dimension")
