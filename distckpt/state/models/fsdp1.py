"""A model under FullyShardedDataParallel (FSDP1), under the names and in the shapes that it had before."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from distckpt.errors import UnsupportedValueError
from distckpt.state.flat import FlatModel, Slice
from distckpt.tensors import internals
from distckpt.tensors.fsdp1_internals import (
    WITHOUT_WRAPPER,
    Attribute,
    Member,
    Unit,
    has_flattened_parameters,
    unflattened,
)
from distckpt.tensors.identity import place_of


class Fsdp1Model(FlatModel):
    """A module that is such a wrapper, or contains some. Nothing here is collective.

    The modules' own `state_dict` and `load_state_dict` run, with a *stand-in* on the meta device for each flattened
    parameter. So buffers, extra state and hooks work as in any model.
    """

    def __init__(self, module: nn.Module, wrappers: list[nn.Module]) -> None:
        self.module = module
        self._wrappers = wrappers
        self._units = Unit.all_of(wrappers)
        # These two are from the last `state_dict`.
        self._by_attribute: dict[Attribute, nn.Parameter] = {}
        self._by_key: dict[str, torch.Tensor] = {}

    @staticmethod
    def of(module: nn.Module) -> "Fsdp1Model | None":
        """None if FSDP1 has no part in the module. One from inside a wrapper cannot place its parameters."""
        modules = list(module.modules())
        wrappers = [each for each in modules if internals.FSDP1 in internals.lineage(type(each))]
        inside = {id(each) for wrapper in wrappers for each in wrapper.modules()}
        if any(has_flattened_parameters(each) for each in modules if id(each) not in inside):
            raise UnsupportedValueError(WITHOUT_WRAPPER)
        return Fsdp1Model(module, wrappers) if wrappers else None

    def state_dict(self) -> dict[str, Any]:
        members = [(member, _stand_in(member)) for unit in self._units for member in unit.members()]
        slices = {place_of(stand_in): _slice(member) for member, stand_in in members if not member.is_ordinary}
        self._by_attribute = {attribute: stand_in for member, stand_in in members for attribute in member.attributes}
        with unflattened(self._wrappers, self._units, self._by_attribute):
            state = self.module.state_dict()
        self._by_key = {key: value for key, value in state.items() if isinstance(value, torch.Tensor) and value.is_meta}
        for key, stand_in in self._by_key.items():
            state[key] = _slice_for(key, stand_in, slices)
        return state

    def load_state_dict(self, rest: dict[str, Any]) -> None:
        rest.update(self._by_key)
        with unflattened(self._wrappers, self._units, self._by_attribute):
            self.module.load_state_dict(rest, strict=False)
        for unit in self._units:
            if unit.has_unreduced_gradients():
                unit.drop_gradients()
            unit.adopt_values()

    def is_accumulating(self) -> bool | None:
        return any(unit.has_unreduced_gradients() for unit in self._units) or None


def _stand_in(member: Member) -> nn.Parameter:
    if member.is_ordinary:
        return member.stepped
    stand_in = nn.Parameter(torch.empty(member.shape, dtype=member.stepped.dtype, device="meta"), requires_grad=False)
    vars(stand_in).update(member.extras)
    return stand_in


def _slice(member: Member) -> Slice:
    return Slice(member.shape, member.stepped, member.offset, member.start, member.numel, member.stepped.requires_grad)


def _slice_for(key: str, value: torch.Tensor, slices: Mapping[object, Slice]) -> Slice:
    if place_of(value) not in slices or not value.is_contiguous():
        raise UnsupportedValueError(
            f"{key} is on the meta device, or state_dict() computes it from a parameter that FullyShardedDataParallel "
            "has flattened. Have state_dict() return such parameters as they are"
        )
    return slices[place_of(value)]
