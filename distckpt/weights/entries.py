"""Find the weights among a file's contents."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from distckpt.errors import CheckpointError
from distckpt.tensors.lazy import ComputedTensor, LazyTensor
from distckpt.weights.formats import limits
from distckpt.weights.formats.opaque import Opaque
from distckpt.weights.formats.torchfiles import as_state_dict

Entry = str | Sequence[str] | None
Keys = tuple[Any, ...]

MODEL_KEYS = ("model", "state_dict", "module", "model_state", "model_state_dict", "blobs", "net", "network", "weights")
_DEEPEST = 8


def dotted(keys: Keys) -> str:
    return ".".join(map(str, keys))


def children(node: Any) -> Mapping[Any, Any]:
    node = as_state_dict(node)
    if isinstance(node, (list, tuple)):
        return dict(enumerate(node))
    return node if isinstance(node, Mapping) else {}


def descend(tree: Any, keys: Keys) -> Any:
    for key in keys:
        tree = children(tree)[key]
    return as_state_dict(tree)


def walk(tree: Any) -> Iterator[tuple[Keys, Mapping[Any, Any]]]:
    """Every container once, outermost first, but for what is inside an optimizer's or a module's own state."""
    queue: list[tuple[Keys, Any]] = [((), tree)]
    seen = set()
    for keys, node in queue:
        if id(node) not in seen and (inside := children(node)):
            seen.add(id(node))
            yield keys, inside
            if len(keys) < _DEEPEST and "param_groups" not in inside:
                queue += [((*keys, key), value) for key, value in inside.items() if not _is_extra_state(key)]


def choose(tree: Any, entry: Entry, label: str) -> Keys:
    """The keys that lead to the weights."""
    found = candidates(tree)
    choices = ", ".join(repr(dotted(keys)) for keys in found)
    if entry is not None:
        for path in [entry] if isinstance(entry, (str, int)) else entry:
            if (keys := follow(tree, str(path))) is not None and children(descend(tree, keys)):
                return keys
        raise CheckpointError(f"{label} has no weights under {entry!r}. It has them under: {choices or 'no key'}.")
    if not found:
        raise CheckpointError(f"{label} holds no state dict. Its keys are {list(children(tree))[:20]}.")
    # A usual name counts only against its neighbours: "ema.module" is no likelier than "generator".
    usual = [keys for keys in found if keys and keys[-1] in MODEL_KEYS]
    usual = [
        keys
        for keys in usual
        if set(keys) <= set(MODEL_KEYS) or all(other[: len(keys) - 1] == keys[:-1] for other in found)
    ]
    best = [keys for keys in usual if len(keys) == 1] or usual or found
    if len(best) > 1:
        raise CheckpointError(f"{label} holds several sets of weights. Choose one with `entry`: {choices}.")
    return best[0]


def candidates(tree: Any) -> list[Keys]:
    """Where there are state dicts. A tensor or two beside one (a loss, a generator's state) do not make another."""
    nodes = {keys: node for keys, node in walk(tree) if not is_flat_optimizer(node)}
    found = {keys: names for keys, node in nodes.items() if (names := _weight_names(node))}
    parents = {keys[:depth] for keys in found for depth in range(len(keys))}

    def is_state_dict(keys: Keys) -> bool:
        if keys not in parents:
            return keys in found
        # A module's own state dict has dicts in it where its weights are tensor subclasses.
        return hasattr(nodes.get(keys), "_metadata") or any("." in name for name in found.get(keys, ()))

    return list(filter(is_state_dict, nodes))


def merged_chunks(node: Any) -> dict[str, Any] | None:
    """The one state dict that a list of modules' state dicts makes, if no name is in two of them."""
    if not isinstance(node, list) or not node or not all(hasattr(chunk, "_metadata") for chunk in node):
        return None
    merged = OrderedDict(item for chunk in node for item in chunk.items())
    vars(merged)["_metadata"] = {path: record for chunk in node for path, record in chunk._metadata.items()}
    return merged if len(merged) == sum(map(len, node)) else None


def is_flat_optimizer(node: Any) -> bool:
    """An optimizer's state under names like `state.fc.bias.exp_avg` and `param_groups.fc.bias.lr`, as torchtitan's."""
    return isinstance(node, Mapping) and any(isinstance(key, str) and key.startswith("param_groups.") for key in node)


def _weight_names(node: Mapping[Any, Any]) -> list[str]:
    names = [name for name, value in node.items() if isinstance(name, str) and _is_tensor(value)]
    return [name for name in names if node[name].dtype is not torch.uint8 or "." in name]


def follow(node: Any, path: str) -> Keys | None:
    """The keys that a dotted path stands for, if it leads anywhere."""
    if not path:
        return ()
    for key, value in sorted(children(node).items(), key=lambda pair: -len(str(pair[0]))):  # keys may hold dots
        if f"{path}.".startswith(f"{key}.") and (rest := follow(value, path[len(str(key)) + 1 :])) is not None:
            return (key, *rest)
    return None


def flatten(node: Any) -> dict[str, Any]:
    """A state dict with lazy tensors for NumPy's arrays, and dotted names for the state dicts inside it."""
    flat: dict[str, Any] = {}
    routes = {keys[:depth] for keys in candidates(node) for depth in range(len(keys) + 1)}
    for keys, inside in walk(node):
        for key, value in inside.items() if not keys or keys in routes else ():
            if (*keys, key) not in routes:
                is_array = isinstance(value, np.ndarray) and _is_tensor(value) and not _is_extra_state(key)
                name = limits.checked_name(dotted((*keys, key)))
                flat[name] = ComputedTensor.of(torch.from_numpy(value)) if is_array else value
    return flat


def _is_tensor(value: Any) -> bool:
    return isinstance(value, LazyTensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc")


def _is_extra_state(key: Any) -> bool:
    return isinstance(key, str) and key.endswith("_extra_state")


def is_odd_tensor(value: Any) -> bool:
    """A sparse, quantized or distributed tensor in a pickle."""
    return isinstance(value, Opaque) and value.name.startswith(("torch._utils._rebuild", "torch._tensor._rebuild"))


def is_module_state(name: str, value: Any) -> bool:
    """Tells what a module saved from the epoch or the config that someone put beside it."""
    return isinstance(value, LazyTensor) or is_odd_tensor(value) or "." in name or _is_extra_state(name)
