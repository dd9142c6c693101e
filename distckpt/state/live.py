"""What kind of thing each part of the user's state is, and the modules and optimizers in it."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from distckpt.errors import InvalidArgumentError, UnsupportedValueError
from distckpt.state.encode import CODECS, MAX_DEPTH
from distckpt.state.generators import RNG, as_generator, global_generators
from distckpt.state.modules import ModuleView
from distckpt.state.optimizers import OptimizerView, is_plain_optimizer
from distckpt.state.wrappers import PerRank, Trainable, unwrap

Kind = Literal["per_rank", "module", "optimizer", "stateful", "generator", "tensor", "array", "dict", "list", "value"]
_SCALARS = frozenset((int, float, str, bool, type(None)))


def classify(obj: Any) -> tuple[Kind, Any]:
    """The row of the state table that applies, and the object to which it applies, inside any wrappers."""
    if type(obj) in _SCALARS:
        return "value", obj
    obj = unwrap(obj, modules=False)
    if isinstance(obj, PerRank):
        return "per_rank", obj
    if isinstance(obj, nn.Module | Trainable):
        return "module", obj
    if is_plain_optimizer(obj):
        return "optimizer", obj
    if generator := as_generator(obj):
        return "generator", generator
    if isinstance(obj, torch.Tensor | np.ndarray):
        return "tensor" if isinstance(obj, torch.Tensor) else "array", obj
    # Asked of the class where the object is a dict, since some answer to any attribute.
    asked = type(obj) if isinstance(obj, dict) else obj
    if all(callable(getattr(asked, name, None)) for name in ("state_dict", "load_state_dict")) and not isinstance(
        obj, type
    ):
        return "stateful", obj
    return "dict" if isinstance(obj, dict) else "list" if isinstance(obj, list) else "value", obj


def check_entries(state: object) -> None:
    if not isinstance(state, Mapping):
        raise InvalidArgumentError(
            f"state must map names to objects, as in {{'model': model}}, not be a {type(state).__name__}"
        )
    for name, obj in state.items():
        if type(name) is not str or not name or name == RNG:
            raise InvalidArgumentError(
                f"{name!r} cannot name an entry: use a string other than {RNG!r}, which is reserved"
            )
        kind, obj = classify(obj)
        if kind == "per_rank":
            kind, obj = classify(obj.obj)
        if kind == "value" and obj is not None:
            fix = (
                "put it in a list or dict"
                if isinstance(obj, tuple)
                else f"put it in a dict, as in 'progress': {{{name!r}: ...}}"
            )
            raise UnsupportedValueError(
                f"the entry {name!r} is of type {type(obj).__name__}, which cannot be restored in place: {fix}, "
                "or give it state_dict and load_state_dict methods"
            )


class Live:
    """One look at the whole state."""

    def __init__(self, state: Mapping[str, object]) -> None:
        check_entries(state)
        by_entry = {name: list(_holders(obj, name, 0, set())) for name, obj in state.items()}
        found = [holder for holders in by_entry.values() for holder in holders]
        with_modules = {name for name, holders in by_entry.items() if any(kind == "module" for _, kind, _ in holders)}
        self._views = {
            id(obj): (path, ModuleView(obj.module if isinstance(obj, Trainable) else obj))
            for path, kind, obj in reversed(found)
            if kind == "module"
        }
        # A parameter that several modules hold is named by the largest, whatever their order in the state.
        self.views = [view for _, view in self._views.values()]
        names: dict[int, tuple[str, str]] = {}
        for path, view in sorted(self._views.values(), key=lambda item: (len(item[1].parameters), item[0])):
            names.update({id(parameter): (path, name) for name, parameter in reversed(view.parameters.items())})
        self.optimizers = {id(obj): OptimizerView(obj, names) for _, kind, obj in found if kind == "optimizer"}
        self.device = self._device()

        # Modules come first, so that a tensor that is also held elsewhere goes by the module's name for it.
        present = {name: obj for name, obj in state.items() if obj is not None}
        order = sorted(present, key=lambda name: (classify(present[name])[0] == "per_rank", name not in with_modules))
        self.entries: dict[str, Any] = {name: present[name] for name in order} | {RNG: global_generators(self.device)}
        self.names = [*present, RNG]

    def view(self, module: object) -> ModuleView:
        return self._views[id(module)][1]

    def _device(self) -> torch.device | None:
        """The rank's accelerator: where its parameters are, since not every script calls `set_device`."""
        for view in self.views:
            for parameter in view.parameters.values():
                if not (parameter.is_cpu or parameter.is_meta):
                    return parameter.device
        return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else None


def holders_in(state: Mapping[str, object]) -> list[tuple[str, Kind, Any]]:
    """The modules and optimizers, at any depth, with their paths."""
    return [item for name, obj in state.items() for item in _holders(obj, name, 0, set())]


def _holders(obj: Any, path: str, depth: int, searched: set[int]) -> Iterator[tuple[str, Kind, Any]]:
    """`searched` has the ids of the containers that were gone through, so that each is gone through once."""
    kind, obj = classify(obj)
    if depth > MAX_DEPTH:
        raise UnsupportedValueError(f"{path:.200} contains itself, or is nested more than {MAX_DEPTH} deep")
    if depth and type(obj) in CODECS:
        return
    if kind in ("module", "optimizer"):
        yield path, kind, obj
    elif kind == "per_rank":
        yield from _holders(obj.obj, path, depth, searched)
    elif kind in ("dict", "list") and id(obj) not in searched:
        searched.add(id(obj))
        if _SCALARS.issuperset(map(type, obj.values() if kind == "dict" else obj)):
            return
        for key, item in obj.items() if kind == "dict" else enumerate(obj):
            if type(item) not in _SCALARS:
                yield from _holders(item, f"{path}/{key}", depth + 1, searched)
