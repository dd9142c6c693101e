"""Reuse, from one save to the next, the encoding of the large tables of tensors that modules and optimizers have.

A table is a dict of tensors, or a dict of such dicts. Its encoding depends on its keys and on what `_describe` reads of
each tensor, never on their values. Every save reads all of that again from the live state, and any difference has the
table encoded anew. No tensor is kept, and none is recognised by its identity.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain, repeat
from operator import eq
from typing import Any

import torch

from distckpt.state import internals
from distckpt.state.encode import CODECS, Encoder, Leaf, Node
from distckpt.state.encode_tensors import empty_place

Description = tuple[Any, ...]  # of a tensor; its first item is where the tensor lies


@dataclass(frozen=True)
class _Encoded:
    """What encoding a table did, less the tensors."""

    keys: object
    descriptions: list[Description]
    node: Node  # shared by the trees of many saves, which nobody changes
    names: set[str]  # of its leaves
    places: set[object]  # of its tensors
    ties: list[object]  # for each leaf, what the encoder knows it by
    sources: list[int]  # for each leaf, which of the table's tensors it is
    structure: list[tuple[Any, ...]]  # the leaves' other fields, as one column for each


class TableCache:
    """The tables of the last walk over a state, by path. It belongs to the caller's thread."""

    def __init__(self) -> None:
        self._previous: dict[str, _Encoded] = {}
        self._current: dict[str, _Encoded] = {}

    def begin_walk(self) -> None:
        self._previous, self._current = self._current, {}

    def encode(self, encoder: Encoder, table: Mapping[str, Any], path: str) -> Node:
        """The same node, and the same leaves in `encoder`, as `encoder.items` gives. Any dict may be passed."""
        known = self._previous.pop(path, None)
        if (flat := _flatten(table)) is None:
            return encoder.items(table, path, 0, encoder.value)
        keys, tensors = (flat[0], encoder.per_rank), flat[1]
        if known and known.keys == keys and _reuse(encoder, known, tensors):
            self._current[path] = known
            return known.node

        descriptions = list(map(_describe, tensors))
        places = {description[0] for description in descriptions if description}
        stands_alone = all(descriptions) and not encoder.has_met(places, set())
        first = len(encoder.leaves)
        node = encoder.items(table, path, 0, encoder.value)
        leaves = encoder.leaves[first:]
        positions = {id(local): position for position, local in enumerate(_locals(tensors))}
        # A name that ends in a quote has given way to another. A leaf that is none of the tensors is a copy.
        if stands_alone and all(id(leaf.local) in positions and not leaf.name.endswith("'") for leaf in leaves):
            self._current[path] = _Encoded(
                keys=keys,
                descriptions=descriptions,
                node=node,
                names={leaf.name for leaf in leaves},
                places=places,
                ties=encoder.ties()[first:],
                sources=[positions[id(leaf.local)] for leaf in leaves],
                structure=list(zip(*leaves, strict=True))[1:],
            )
        return node


def _reuse(encoder: Encoder, known: _Encoded, tensors: list[torch.Tensor]) -> bool:
    """Add the leaves, if the tensors are as they were and none is tied to what the walk has met so far."""
    if not all(map(eq, map(_describe, tensors), known.descriptions)) or encoder.has_met(known.places, known.names):
        return False
    fields = zip(map(_locals(tensors).__getitem__, known.sources), *known.structure, strict=True)
    leaves = list(map(tuple.__new__, repeat(Leaf), fields))  # half the cost of calling `Leaf`
    encoder.add_leaves(leaves, known.ties, known.names)
    return True


def _flatten(table: Mapping[str, Any]) -> tuple[object, list[torch.Tensor]] | None:
    """The keys with their nesting, and the tensors. None if this is no table."""
    keys, values, row_lengths = list(table), list(table.values()), None
    kinds = set(map(type, values))
    if kinds == {dict} and dict not in CODECS:
        row_lengths = list(map(len, values))
        keys += chain.from_iterable(values)
        values = list(chain.from_iterable(map(dict.values, values)))
        kinds = set(map(type, values))
    if not all(kind is torch.Tensor or (internals.is_dtensor_type(kind) and kind not in CODECS) for kind in kinds):
        return None
    return ((keys, row_lengths), values) if set(map(type, keys)) <= {str} else None


def _locals(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor if type(tensor) is torch.Tensor else internals.local_of(tensor) for tensor in tensors]


def _describe(tensor: Any) -> Description:
    """All that `TensorEncoder` reads of a dense tensor, or of a DTensor of one. Empty for any other kind."""
    kind = type(tensor)
    if kind is not torch.Tensor and kind is not torch.nn.Parameter:
        local = _describe(internals.local_of(tensor)) if internals.is_dtensor_type(kind) else ()
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        return local and (
            *local,
            tensor.device_mesh,
            tensor.placements,
            tensor.shape,
            tensor.requires_grad,
            is_parameter,
        )
    if tensor.layout is not torch.strided or tensor.is_nested:
        return ()
    return (
        tensor.data_ptr() or empty_place(tensor),
        tensor.dtype,
        tensor.shape,
        tensor.stride(),
        tensor.is_cpu or tensor.device,
        tensor.requires_grad,
        tensor.is_conj(),
        tensor.is_neg(),
    )
