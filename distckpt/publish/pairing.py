"""Give the tensors of two checkpoints the same names where they are the same thing, whichever tool saved them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from distckpt.errors import CheckpointError
from distckpt.publish.describe import leaves
from distckpt.publish.sources import tensors_of
from distckpt.tensors.lazy import LazyTensor
from distckpt.weights import Source, entries, names
from distckpt.weights.entries import Keys, dotted

Tensors = dict[str, LazyTensor]


@dataclass(frozen=True)
class _Optimizer:
    """An optimizer's `state_dict`. Its parameters are listed group by group."""

    keys: Keys
    group_sizes: list[int]
    state_keys: list[str]  # positions in torch's own, names in distckpt's
    names: list[str] | None


def pair(a: Source, b: Source, entry: str | None, everything: bool) -> tuple[Tensors, Tensors]:
    """One entry's weights, or with `everything` all tensors. A file that is nothing but weights is any entry."""
    if not everything:
        return _weights(a, entry), _weights(b, entry)
    moves_a: dict[Keys, Keys] = {}
    moves_b: dict[Keys, Keys] = {}
    model_a, model_b = _model_keys(a, entry), _model_keys(b, entry)
    if model_a is not None and model_b is not None:
        moves_a[model_a] = moves_b[model_b] = model_a or model_b
    for first, second in _partners(_optimizers(a), _optimizers(b)):
        for moves, optimizer, other in ((moves_a, first, second), (moves_b, second, first)):
            for key, label in zip(optimizer.state_keys, _labels(optimizer, other), strict=True):
                moves[(*optimizer.keys, "state", key)] = (*first.keys, "state", label)
    tensors_a, tensors_b = _moved(a, entry, moves_a), _moved(b, entry, moves_b)
    return tensors_a, {new: tensors_b[old] for new, old in names.aligned(tensors_b, tensors_a).items()}


def _is_only_weights(source: Source) -> bool:
    return all(isinstance(value, LazyTensor) for value in entries.children(source.tree).values())


def _weights(source: Source, entry: str | None) -> Tensors:
    if _is_only_weights(source):
        return source.state_dict()
    return tensors_of(source, entry)[0] or _moved(source, entry, {})


def _model_keys(source: Source, entry: str | None) -> Keys | None:
    if _is_only_weights(source):
        return ()
    try:
        return tuple(map(str, entries.choose(source.tree, entry, source.label))) or None
    except CheckpointError:  # There is none, or there are several, which are then matched by their names.
        return None


def _optimizers(source: Source) -> list[_Optimizer]:
    found = []
    for keys, node in entries.walk(source.tree):
        groups: Any = node.get("param_groups")
        if isinstance(groups, list) and all(map(_is_group, groups)):
            state_keys = [key for group in groups for key in group["params"]]
            labels = [label for group in groups for label in group.get("param_names") or group["params"]]
            is_named = len(labels) == len(state_keys) and all(isinstance(label, str) for label in labels)
            sizes = [len(group["params"]) for group in groups]
            found.append(
                _Optimizer(tuple(map(str, keys)), sizes, [*map(str, state_keys)], labels if is_named else None)
            )
    return found


def _is_group(group: object) -> bool:
    return isinstance(group, Mapping) and isinstance(group.get("params"), list)


def _partners(a: list[_Optimizer], b: list[_Optimizer]) -> list[tuple[_Optimizer, _Optimizer]]:
    """Those of one name, or the only one of each side."""
    if len(a) == len(b) == 1:
        return [(a[0], b[0])]
    return [(first, second) for first in a for second in b if first.keys == second.keys]


def _labels(optimizer: _Optimizer, other: _Optimizer) -> list[str]:
    """An optimizer without names takes the other's by position, as a load would match them."""
    if optimizer.names is None and optimizer.group_sizes == other.group_sizes:
        return other.names or optimizer.state_keys
    return optimizer.names or optimizer.state_keys


def _moved(source: Source, entry: str | None, moves: Mapping[Keys, Keys]) -> Tensors:
    """By dotted name. The longest beginning of a tensor's keys that is in `moves` is replaced."""
    tensors: Tensors = {}
    for keys, value in leaves(source, None if _is_only_weights(source) else entry).items():
        if isinstance(value, LazyTensor):
            keys = tuple(map(str, keys))
            length = next((length for length in range(len(keys), -1, -1) if keys[:length] in moves), 0)
            name = dotted((*moves.get(keys[:length], ()), *keys[length:]))
            while name in tensors:  # No tensor may hide another.
                name += "'"
            tensors[name] = value
    return tensors
