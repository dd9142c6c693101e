"""Lightning's checkpoint dict as distckpt entries."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lightning.fabric.utilities.data import AttributeDict

from distckpt.errors import StateMismatchError, UnsupportedValueError
from distckpt.format.trees import nodes_in
from distckpt.integrations.named_files import MARK
from distckpt.restore.checkpoint import Checkpoint
from distckpt.state.encode import Encoder
from distckpt.state.generators import RNG
from distckpt.state.objects import check_class
from distckpt.state.objects.registry import CODECS, register_type
from distckpt.state.objects.small import CLASS
from distckpt.state.wrappers import PlainValue


@dataclass(frozen=True)
class _Named:
    """A class, or a member of an enum, as checkpoints of format 1 name it. It is only read."""

    module: str
    qualname: str
    values: tuple[Any, ...]  # the member's value; none for a class


def to_entries(checkpoint: Mapping[Any, Any]) -> dict[str, object]:
    """One entry for each key. The keys that cannot name an entry go into one of their own."""
    values = {key: _without_annealing(value) for key, value in checkpoint.items()}
    other = {key: values.pop(key) for key in checkpoint if type(key) is not str or key in ("", RNG, MARK)}
    return {key: PlainValue(value) for key, value in {**values, MARK: other}.items()}


def from_entries(saved: Checkpoint) -> dict[str, Any]:
    if MARK not in saved.entries:
        raise StateMismatchError(f"{saved.info.path} is not a Lightning checkpoint: use distckpt.load_weights")
    for tree in saved.manifest.entries.values():  # `read` would give plain values for a class that is absent
        for node in nodes_in(tree):
            if node[0] == "object":
                check_class(node, moved=False)
    values = {name: saved.read(name) for name in saved.entries if name != RNG}
    other = values.pop(MARK)
    return {**values, **other}


def check_savable(value: Any, path: str) -> None:
    try:
        Encoder().value(value, path)
    except UnsupportedValueError as error:
        raise UnsupportedValueError(f"{error}, or leave it out with save_hyperparameters(ignore=[...])") from None


def _without_annealing(value: Any, depth: int = 0) -> Any:
    """The state of SWALR has a function under older torch, which its constructor sets anyway.

    It lies in a list of schedulers' states, or in a callback's state.
    """
    if type(value) is dict and depth < 3:
        kept = {key: item for key, item in value.items() if not (callable(item) and key == "anneal_func")}
        return {key: _without_annealing(item, depth + 1) for key, item in kept.items()}
    if type(value) is list and depth == 0:
        return [_without_annealing(item, depth + 1) for item in value]
    return value


def _look_up(fields: Any) -> Any:
    module, qualname, values = fields
    found = CLASS.build(type, f"{module}:{qualname}", {})
    if values and not issubclass(found, enum.Enum):
        raise StateMismatchError(f"the checkpoint names a member of {module}.{qualname}, which is not an enum")
    return found(values[0]) if values else found


register_type(_Named, lambda named: (named.module, named.qualname, named.values), _look_up)
if AttributeDict not in CODECS:
    register_type(AttributeDict, dict, AttributeDict)
