"""One look at the user's state: its entries, and the modules, optimizers and other objects in them."""

import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from typing import Any

import torch
from torch.utils.data import DataLoader

from distckpt.errors import InvalidArgumentError, UnsupportedValueError
from distckpt.format.nodes import is_flat
from distckpt.libraries import refuse_unsupported
from distckpt.state.kinds import adapter_of, classify
from distckpt.state.models.flat import FlatModel, as_flat, view_of
from distckpt.state.models.modules import ModuleView
from distckpt.state.optim.dummy_steps import dummy_steps_undone
from distckpt.state.optim.flat import FlatOptimizerView, models_stepped_by
from distckpt.state.optim.optimizers import OptimizerView, StateDictView, has_torch_shape, optimizer_in
from distckpt.state.optim.positions import Positions
from distckpt.state.optim.reach import Reach, reach
from distckpt.state.wrappers import Trainable
from distckpt.tensors.identity import place_of
from distckpt.values.encode import CODECS
from distckpt.values.generators import RNG, generators_kept, global_generators
from distckpt.values.mentions import MAX_DEPTH, too_deep
from distckpt.values.nodes import live_children, tensors_in
from distckpt.values.objects import held_by
from distckpt.values.objects.registry import refusal

Found = tuple[str, str, Any]  # a path in the state, a kind, and the object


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
        if kind == "value" and isinstance(obj, DataLoader):
            raise refusal(obj, name)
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
    """The state as it is during one save or load, on the caller's thread. Asks each object for its state only once."""

    def __init__(self, state: Mapping[str, object], view_of: Callable[[Any], ModuleView] = view_of) -> None:
        check_entries(state)
        self._view_of = view_of
        present = {name: obj for name, obj in state.items() if obj is not None}
        self.objects = objects_in(present)
        refuse_unsupported(obj for _, obj in self.of_kind("stateful"))
        self._to_be_loaded: set[int] = set()  # ids of stateful objects
        self._states: dict[int, Any] = {}
        self._stateless: set[int] = set()
        self._views: dict[int, ModuleView] = {}
        self._optimizers: dict[int, OptimizerView] = {}

        # A parameter that several modules hold is named by the largest, whatever their order in the state.
        modules = {id(obj): (path, self.view(obj)) for path, obj in reversed(self.of_kind("module"))}
        self.views = [view for _, view in modules.values()]
        self._names: dict[int, tuple[str, str]] = {}
        for path, view in sorted(modules.values(), key=lambda item: (len(item[1].parameters), item[0])):
            self._names.update({id(parameter): (path, name) for name, parameter in reversed(view.parameters.items())})
        self.device = self._device()

        # Modules come first, so that a tensor that is also held elsewhere goes by the module's name for it.
        order = sorted(present, key=lambda name: (classify(present[name])[0] == "per_rank", self.precedence(name) > 0))
        self.entries: dict[str, Any] = {name: present[name] for name in order} | {RNG: global_generators(self.device)}
        self.names = [*present, RNG]

    @cached_property
    def optimizers(self) -> dict[int, OptimizerView]:
        """Those that keep torch's `state_dict`, by id."""
        return {id(obj): self.view_as("optimizer", obj) for _, obj in self.of_kind("optimizer")}

    @cached_property
    def positions(self) -> Positions:
        """It is given a weak reference, since a cycle would keep the state's tensors alive after a save."""
        return Positions(weakref.proxy(self))

    @cached_property
    def reach(self) -> Reach:
        return reach(self.objects)

    @staticmethod
    def reach_from(path: str, stateful: object) -> Reach:
        return reach({path: [(path, "stateful", stateful)]})

    def of_kind(self, kind: str) -> list[tuple[str, Any]]:
        """The paths and objects of all modules, all optimizers or all stateful objects."""
        return [(path, obj) for found in self.objects.values() for path, each, obj in found if each == kind]

    def precedence(self, entry: str) -> int:
        """0 for an entry with a module, 1 for one with an optimizer or a stateful object, and 2 for any other."""
        return min((int(kind != "module") for _, kind, _ in self.objects.get(entry, ())), default=2)

    def view(self, module: Any) -> ModuleView:
        if id(module) not in self._views:
            self._views[id(module)] = self._view_of(module.module if isinstance(module, Trainable) else module)
        return self._views[id(module)]

    def view_as(self, tag: str, obj: Any, *, saved_as_one: bool = False) -> Any:
        """The view of a "module" or an "optimizer", or None if `obj` is not one.

        An optimizer with its own `state_dict` counts if that has torch's shape, or had when it was saved.
        """
        kind, obj = classify(obj)
        if tag == "module":
            return self.view(obj) if kind == "module" else None
        if id(obj) in self._optimizers:
            return self._optimizers[id(obj)]
        if kind == "optimizer" and (models := models_stepped_by(obj, self.views)):
            self._optimizers[id(obj)] = FlatOptimizerView(obj, self.name_of, models)
        elif kind == "optimizer":
            self._optimizers[id(obj)] = OptimizerView(obj, self.name_of)
        elif kind == "stateful" and (optimizer := optimizer_in(obj)):
            if optimizer is obj and any(view.slices for view in models_stepped_by(obj, self.views)):
                raise UnsupportedValueError(
                    f"{type(obj).__name__} has its own state_dict, so its state for a flat buffer cannot be saved by "
                    "the names of the parameters. Use an optimizer such as AdamW, Lion or SGD"
                )
            state = self.state_if_any(obj)
            if has_torch_shape(optimizer, state):
                self._optimizers[id(obj)] = StateDictView(obj, self.name_of, state)
            elif saved_as_one:
                return StateDictView(obj, self.name_of, None)
        return self._optimizers.get(id(obj))

    def state_of(self, obj: Any) -> Any:
        if id(obj) not in self._states:
            with dummy_steps_undone(keep_memory=id(obj) in self._to_be_loaded):
                self._states[id(obj)] = adapter_of(obj)[0].get_state(obj)
        return self._states[id(obj)]

    def state_if_any(self, obj: Any) -> Any:
        """None for a data loader, which would start its workers, and for an object that has no state before its use."""
        if id(obj) in self._states:
            return self._states[id(obj)]
        if not isinstance(obj, DataLoader) and id(obj) not in self._stateless:
            with suppress(Exception):  # a save asks again, and raises it
                return self.state_of(obj)
            self._stateless.add(id(obj))
        return None

    def ask_for_states(self, loading: Collection[str] = ()) -> None:
        """Before these entries are loaded. All ranks ask in the same order, since a `state_dict` may be collective."""
        self._to_be_loaded = {id(obj) for name in loading for _, _, obj in self.objects.get(name, ())}
        with self.generators_kept():
            for _, obj in self.of_kind("stateful"):
                self.state_if_any(obj)

    def generators_kept(self) -> AbstractContextManager[None]:
        """For code that asks objects for their state, which may draw random numbers."""
        return generators_kept(self.entries[RNG].values())

    def has_optimizer(self) -> bool:
        return any(optimizer_in(obj) for found in self.objects.values() for _, kind, obj in found if kind != "module")

    def name_of(self, parameter: torch.Tensor) -> tuple[str, str] | None:
        return self._names.get(id(parameter)) or self._wrapped_names.get(place_of(parameter))

    @cached_property
    def _wrapped_names(self) -> dict[object, tuple[str, str]]:
        """A model that is wrapped in a stateful object has its parameters' names in that object's state."""
        taken, names = {name for _, name in self._names.values()}, {}
        for path, obj in sorted(self.of_kind("stateful"), key=lambda item: item[0], reverse=True):
            state = self.state_if_any(obj)
            if has_torch_shape(optimizer_in(obj), state):
                continue
            for full_name, tensor in reversed(list(tensors_in(state, path))):
                name = full_name[len(path) + 1 :]
                names[place_of(tensor)] = path, full_name if name in taken or not name else name
        return names

    def _device(self) -> torch.device | None:
        """The rank's accelerator: where its parameters are, since not every script calls `set_device`."""
        for view in self.views:
            for parameter in view.parameters.values():
                if not (parameter.is_cpu or parameter.is_meta):
                    return parameter.device
        return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else None


def objects_in(state: Mapping[str, object]) -> dict[str, list[Found]]:
    """The modules, optimizers and stateful objects of each entry."""
    return {name: list(_objects_in(obj, name, 0, set())) for name, obj in state.items()}


def holders_in(state: Mapping[str, object]) -> list[Found]:
    """The modules and optimizers, at any depth, with their paths."""
    found = (item for name, obj in state.items() for item in _objects_in(obj, name, 0, set()))
    return [item for item in found if item[1] != "stateful"]


def flat_models_in(state: Mapping[str, object]) -> list[FlatModel]:
    return [flat for _, kind, obj in holders_in(state) if kind == "module" and (flat := as_flat(obj))]


def _objects_in(obj: Any, path: str, depth: int, searched: set[int]) -> Iterator[Found]:
    """`searched` has the ids of the containers that were gone through, so that each is gone through once."""
    kind, obj = classify(obj)
    if depth > MAX_DEPTH:
        raise too_deep(path)
    if depth and type(obj) in CODECS:
        return
    if kind in ("module", "optimizer", "stateful"):
        yield path, kind, obj
    elif kind == "per_rank":
        yield from _objects_in(obj.obj, path, depth, searched)
    elif kind == "object" and id(obj) not in searched:
        searched.add(id(obj))
        for key, item in live_children(held_by(obj)).items():
            yield from _objects_in(item, f"{path}/{key}", depth + 1, searched)
    elif kind in ("dict", "list") and id(obj) not in searched:
        searched.add(id(obj))
        if is_flat(obj.values() if kind == "dict" else obj):
            return
        for key, item in obj.items() if kind == "dict" else enumerate(obj):
            yield from _objects_in(item, f"{path}/{key}", depth + 1, searched)
