"""The view of a `FlatModel`: a module's, with a piece in the place of each parameter that lies in a flat buffer."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import nn

from distckpt.libraries import refuse_unsupported
from distckpt.state.flat import FlatModel as FlatModel
from distckpt.state.flat import Slice as Slice
from distckpt.state.models.fsdp1 import Fsdp1Model
from distckpt.state.models.modules import ModuleView
from distckpt.state.wrappers import Trainable, unwrap
from distckpt.tensors.identity import place_of


def as_flat(model: object) -> FlatModel | None:
    """`model` is a module of the state, in any of its forms."""
    model = model.module if isinstance(model, Trainable) else model
    if isinstance(model, FlatModel):
        return model
    module = unwrap(model, modules=False)
    return Fsdp1Model.of(module) if isinstance(module, nn.Module) else None


def view_of(model: Any) -> ModuleView:
    return FlatModuleView(flat) if (flat := as_flat(model)) else ModuleView(model)


class FlatModuleView(ModuleView):
    """Among its `parameters`, one that is a slice is a `Piece`, as it is in `state`."""

    def __init__(self, model: FlatModel) -> None:
        self.model = model
        super().__init__(model.module)
        self._described = self.state
        self.slices = {name: value for name, value in self.state.items() if isinstance(value, Slice)}
        pieces = {each: each.piece_of(each.flat) for each in self.slices.values()}
        self.state = {
            name: pieces[value] if name in self.slices else _detached(value) for name, value in self.state.items()
        }

    def check_supported(self) -> None:
        refuse_unsupported(self.modules.values())

    @cached_property
    def stand_ins(self) -> dict[Slice, torch.Tensor]:
        """What stands for each slice's parameter."""
        return {each: each.piece_of(each.flat).requires_grad_(each.requires_grad) for each in self.slices.values()}

    @cached_property
    def parameters(self) -> dict[str, nn.Parameter]:
        own, found = self._named_parameters(), dict[str, Any]()
        for name, value in self._described.items():
            if isinstance(value, Slice):
                found[name] = self.stand_ins[value]
            elif name in own:
                found[name] = own[name] if place_of(own[name]) == place_of(value) else value
        return found

    def values_of_parameters(self) -> dict[str, torch.Tensor]:
        """What this rank holds of each."""
        local = {each: each.elements_in(each.flat).requires_grad_(each.requires_grad) for each in self.slices.values()}
        return {name: local[self.slices[name]] if name in self.slices else p for name, p in self.parameters.items()}

    def stepped(self) -> set[int]:
        """The ids of the tensors that an optimizer would hold for this model."""
        return {id(self.slices[name].flat if name in self.slices else p) for name, p in self.parameters.items()}

    def load(self, state: Mapping[str, Any], metadata: Mapping[str, Any] | None) -> tuple[list[str], list[str]]:
        for name in self.parameters:
            if name in state and state[name] is not self.state[name]:  # it could not be read in place
                self.state[name].copy_(state[name])
        super().load({name: value for name, value in state.items() if name not in self.slices}, metadata)
        return [name for name in self.state if name not in state], []

    def _state_dict(self) -> dict[str, Any]:
        return self.model.state_dict()

    def _load_state_dict(self, state: dict[str, Any]) -> Any:
        self.model.load_state_dict(state)


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) else value
