"""Spare a save the call of a large module's `state_dict`, by remembering where that found each tensor.

An *outline* says at which position among a module's contents each name is found. It serves any module of the same
structure, and every save reads that structure again. It keeps no module and no tensor.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any, TypeVar

from torch import nn

from distckpt.state.models.flat import view_of
from distckpt.state.models.modules import ModuleView
from distckpt.state.wrappers import unwrap, wrapped_attribute
from distckpt.tensors.module_internals import ModuleContents, contents_of

T = TypeVar("T")
Positions = dict[str, int]


@dataclass(frozen=True)
class _Outline:
    structure: object
    modules: Positions  # these two among the modules
    ddp: Positions
    state: Positions  # these two among the tensors
    parameters: Positions
    names: dict[str, Any]  # the attributes of a view that hold nothing live


class _OutlinedView(ModuleView):
    def __init__(self, outline: _Outline, contents: ModuleContents) -> None:
        vars(self).update(outline.names)
        self.module = contents.modules[0]
        self.modules = _look_up(outline.modules, contents.modules)
        self.ddp = _look_up(outline.ddp, contents.modules)
        self.parameters = _look_up(outline.parameters, contents.tensors)
        self.attached = _look_up(outline.state, contents.tensors)
        self.check_supported()

    @cached_property
    def state(self) -> dict[str, Any]:  # type: ignore[override]
        return {name: tensor.detach() for name, tensor in (self.attached or {}).items()}


class Outlines:
    """Those of the modules in the last walk over a state. It belongs to the caller's thread."""

    def __init__(self) -> None:
        self._previous: dict[int, _Outline] = {}  # by the module's id, which only says which one to try
        self._current: dict[int, _Outline] = {}

    def begin_walk(self) -> None:
        self._previous, self._current = self._current, {}

    def view(self, module: Any) -> ModuleView:
        """It gives the same answers as `view_of(module)`."""
        root = unwrap(module, modules=False)
        if not isinstance(root, nn.Module) or not (contents := contents_of(root)):  # as for any flat model
            return view_of(module)
        outline = self._previous.get(id(root))
        if not outline or outline.structure != _structure(contents):
            outline = _outline_of(view_of(module), contents)
        self._current[id(root)] = outline
        return _OutlinedView(outline, contents)


def _structure(contents: ModuleContents) -> object:
    """With the ties, so that of the positions of one object, any will do."""
    wrappers = list(map(wrapped_attribute, contents.by_class.values()))
    return contents.structure, wrappers, _first_positions(contents.modules), _first_positions(contents.tensors)


def _first_positions(objects: list[Any]) -> list[int]:
    first: dict[int, int] = {}
    return list(map(first.setdefault, map(id, objects), count()))


def _outline_of(view: ModuleView, contents: ModuleContents) -> _Outline:
    def positions(named: dict[str, Any], objects: list[Any]) -> Positions:
        by_id = dict(zip(map(id, objects), count()))
        return {name: by_id[id(obj)] for name, obj in named.items()}

    attached = dict(zip(view.state, view.module.state_dict(keep_vars=True).values(), strict=True))
    return _Outline(
        structure=_structure(contents),
        modules=positions(view.modules, contents.modules),
        ddp=positions(view.ddp, contents.modules),
        state=positions(attached, contents.tensors),
        parameters=positions(view.parameters, contents.tensors),
        names={name: vars(view)[name] for name in ModuleView.NAMES},
    )


def _look_up(positions: Positions, objects: list[T]) -> dict[str, T]:
    return dict(zip(positions, map(objects.__getitem__, positions.values()), strict=True))
