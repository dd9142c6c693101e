"""Reuse, from one save to the next, the encoding of the large tables of tensors that modules and optimizers have.

A table is a dict of tensors, or a dict of such dicts. Its encoding depends on its keys and on what `_describe` reads of
its tensors, never on their values. Every save reads all of that again from the live state, and any difference has the
table encoded anew. No tensor is kept, and none is recognised by its identity.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import chain, compress, repeat
from operator import attrgetter, is_not
from typing import Any

import torch

from distckpt.format.nodes import Node
from distckpt.tensors import internals
from distckpt.tensors.holdings import CHUNK_LIST, GLOBAL_SHAPE
from distckpt.values.encode import CODECS, Encoder, Leaf
from distckpt.values.encode_tensors import empty_place

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_PROPERTIES: tuple[Callable[[torch.Tensor], object], ...] = (
    *map(attrgetter, ("dtype", "shape", "is_cpu", "requires_grad")),
    *(torch.Tensor.get_device, torch.Tensor.stride, torch.Tensor.is_conj, torch.Tensor.is_neg),
)
Columns = list[list[Any]]  # for each property of some tensors, its value for each. First comes where they lie.


@dataclass(frozen=True)
class _EncodedTable:
    """What encoding a table did, less the tensors."""

    keys: object
    columns: Columns
    places: set[object]  # of its tensors
    node: Node  # shared by the trees of many saves, which nobody changes
    names: set[str]  # of its leaves
    ties: list[object]  # for each leaf, what the encoder knows it by
    sources: list[int]  # for each leaf, which of the table's tensors it is
    structure: list[tuple[Any, ...]]  # the leaves' other fields, as one column for each


class TableCache:
    """The tables of the last walk over a state, by path. It belongs to the caller's thread."""

    def __init__(self) -> None:
        self._previous: dict[str, _EncodedTable] = {}
        self._current: dict[str, _EncodedTable] = {}

    def begin_walk(self) -> None:
        self._previous, self._current = self._current, {}

    def encode(self, encoder: Encoder, table: Mapping[str, Any], path: str, *, detach: bool = False) -> Node:
        """The same node, and the same leaves in `encoder`, as `encoder.items` gives. Any dict may be passed.

        With `detach` it is a dict of tensors, and stands for `detached(table)`.
        """
        known, flat = self._previous.pop(path, None), _flatten(table, _PLAIN if detach else (torch.Tensor,))
        keys = flat and (flat[0], encoder.per_rank, detach)
        locals_ = _locals(flat[1]) if flat else []
        columns = _describe(flat[1], locals_) if flat else None
        is_alike = known and known.keys == keys and known.columns == columns
        if known and is_alike and not encoder.has_met(known.places, known.names):
            _reuse(encoder, known, locals_, detach)
            self._current[path] = known
            return known.node

        table = detached(table) if detach else table
        if not columns or encoder.has_met(places := set(columns[0]), set()):
            return encoder.items(table, path, 0, encoder.value)
        first = len(encoder.leaves)
        node = encoder.items(table, path, 0, encoder.value)
        leaves = encoder.leaves[first:]
        encoded = _locals(list(table.values())) if detach else locals_
        positions = {id(local): position for position, local in enumerate(encoded)}
        # A name that ends in a quote has given way to another. A leaf that is none of the tensors is a copy.
        if all(id(leaf.local) in positions and not leaf.name.endswith("'") for leaf in leaves):
            self._current[path] = _EncodedTable(
                keys=keys,
                columns=columns,
                places=places,
                node=node,
                names={leaf.name for leaf in leaves},
                ties=encoder.ties()[first:],
                sources=[positions[id(leaf.local)] for leaf in leaves],
                structure=list(zip(*leaves, strict=True))[1:],
            )
        return node


def detached(tensors: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tensor.detach() for name, tensor in tensors.items()}


def _reuse(encoder: Encoder, known: _EncodedTable, locals_: list[torch.Tensor], detach: bool) -> None:
    sources = map(locals_.__getitem__, known.sources)
    fields = zip(map(torch.Tensor.detach, sources) if detach else sources, *known.structure, strict=True)
    leaves = list(map(tuple.__new__, repeat(Leaf), fields))  # half the cost of calling `Leaf`
    encoder.add_leaves(leaves, known.ties, known.names)


def _flatten(table: Mapping[str, Any], plain: tuple[type, ...]) -> tuple[object, list[torch.Tensor]] | None:
    """The keys with their nesting, and the tensors. None if this is no table."""
    keys, values, row_lengths = list(table), list(table.values()), None
    kinds = set(map(type, values))
    if kinds == {dict} and dict not in CODECS:
        row_lengths = list(map(len, values))
        keys += chain.from_iterable(values)
        values = list(chain.from_iterable(map(dict.values, values)))
        kinds = set(map(type, values))
    if not all(kind in plain or (internals.is_dtensor_type(kind) and kind not in CODECS) for kind in kinds):
        return None
    return ((keys, row_lengths), values) if set(map(type, keys)) <= {str} else None


def _locals(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor if type(tensor) in _PLAIN else internals.local_of(tensor) for tensor in tensors]


def _describe(tensors: list[torch.Tensor], locals_: list[torch.Tensor]) -> Columns | None:
    """All that `TensorEncoder` reads of dense tensors, and of DTensors of such. None if any is of another kind.

    By columns, so that no Python runs for each tensor.
    """
    kinds = list(map(type, locals_))
    if not set(kinds) <= set(_PLAIN) or not set(map(attrgetter("layout"), locals_)) <= {torch.strided}:
        return None
    if any(map(attrgetter("is_nested"), locals_)) or any(map(hasattr, locals_, repeat(GLOBAL_SHAPE))):
        return None
    places: list[Any] = list(map(torch.Tensor.data_ptr, locals_))
    if not all(places):
        places = [address or empty_place(local) for address, local in zip(places, locals_, strict=True)]
    is_sharded = list(map(is_not, tensors, locals_))
    sharded = list(compress(tensors, is_sharded))
    if any(map(hasattr, compress(locals_, is_sharded), repeat(CHUNK_LIST))):
        return None
    return [
        *(places, kinds, is_sharded),
        *(list(map(read, locals_)) for read in _PROPERTIES),
        *(list(map(read, sharded)) for read in (internals.form_of, attrgetter("requires_grad"))),
        internals.are_parameters(sharded),
    ]
