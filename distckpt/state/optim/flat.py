"""An optimizer that steps a `FlatModel`'s buffers, seen as one that steps the model's parameters."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import prod
from typing import Any

import torch

from distckpt.errors import UnsupportedValueError
from distckpt.state.flat import Slice
from distckpt.state.models.flat import FlatModuleView
from distckpt.state.optim.optimizers import NameOf, OptimizerView, groups_of
from distckpt.values.nodes import tensors_in


def models_stepped_by(optimizer: Any, views: Iterable[object]) -> list[FlatModuleView]:
    """The flat ones among `views`."""
    if not (flat := [view for view in views if isinstance(view, FlatModuleView)]):
        return []
    groups = groups_of(optimizer)
    held, known = {id(each) for group in groups for each in group["params"]}, set(map(id, groups))
    return [view for view in flat if held & view.stepped() or any(id(s.group) in known for s in view.slices.values())]


class FlatOptimizerView(OptimizerView):
    """In its `parameters`, a flat buffer is replaced by the stand-ins of the slices in it."""

    def __init__(self, optimizer: Any, name_of: NameOf, models: Sequence[FlatModuleView]) -> None:
        self.hides_gradients = any(view.model.is_accumulating() is not None for view in models)
        self._stand_ins = {each: stand_in for view in models for each, stand_in in view.stand_ins.items()}
        self.slices: dict[torch.Tensor, list[Slice]] = {}  # by flat buffer
        for each in self._stand_ins:
            self.slices.setdefault(each.flat, []).append(each)
        super().__init__(optimizer, name_of)
        by_id = {id(stand_in): each for each, stand_in in self._stand_ins.items()}
        self.sliced = {name: by_id[id(p)] for name, (_, p) in self.parameters.items() if id(p) in by_id}
        # An empty buffer is never stepped, so this rank cannot tell whether its parameter has state.
        self._own |= {id(self._stand_ins[each]) for each in self.sliced.values() if each.flat.numel()}

    def flat_moments(self) -> Iterator[torch.Tensor]:
        for flat in self.slices:
            yield from (value for value in self.inner.state.get(flat, {}).values() if is_per_element(value, flat))

    def gradient_holders(self) -> dict[str, torch.Tensor]:
        holders = {} if self.hides_gradients else super().gradient_holders()
        return {name: parameter for name, parameter in holders.items() if name not in self.sliced}

    def gradient_pieces(self) -> dict[str, torch.Tensor]:
        """One that a rank has whole is a plain tensor, since replicas may not have averaged theirs yet."""
        found = {}
        for name, each in ({} if self.hides_gradients else self.sliced).items():
            if (gradient := each.flat.grad) is not None and is_per_element(gradient, each.flat):
                is_whole = each.count == prod(each.shape)
                found[name] = each.elements_in(gradient).view(each.shape) if is_whole else each.piece_of(gradient)
        return found

    def split_state(self, path: str) -> tuple[dict[str, Any], dict[Any, Any]]:
        state, other = super().split_state(path)
        by_slice: dict[Slice, dict[str, Any]] = {}
        for flat, slices in self.slices.items():
            for key, value in self.inner.state.get(flat, {}).items():
                for each, part in zip(slices, self._cut(value, flat, f"{path}: {key!r}"), strict=True):
                    by_slice.setdefault(each, {})[key] = part
        state |= {name: by_slice[each] for name, each in self.sliced.items() if each in by_slice}
        return {name: state[name] for name in self.parameters if name in state}, other

    def install(
        self, settings: Mapping[int, Mapping[str, Any]], state: Mapping[Any, Any], extra: Mapping[str, Any] = {}
    ) -> None:
        """`state` has that of the slices by their flat buffers."""
        super().install(settings, state, extra)
        self.inner.state.update({flat: state[flat] for flat in self.slices if flat in state})

    def _listed(self) -> list[tuple[int, torch.Tensor]]:
        listed: list[tuple[int, torch.Tensor]] = []
        for index, group in enumerate(self.optimizer.param_groups):
            unlisted = [flat for flat, slices in self.slices.items() if slices[0].group is group]
            for held in dict.fromkeys([*group["params"], *unlisted]):
                inside = [self._stand_ins[each] for each in self.slices[held]] if held in self.slices else [held]
                listed += [(index, parameter) for parameter in inside]
        return listed

    def _cut(self, value: Any, flat: torch.Tensor, what: str) -> Sequence[Any]:
        """One value of a flat buffer's state, for each of its slices."""
        slices = self.slices[flat]
        if is_per_element(value, flat):
            return [each.piece_of(value) for each in slices]
        if isinstance(value, torch.Tensor) and value.ndim == 0:
            return value.detach().repeat(len(slices)).unbind()  # copies, since a plain optimizer counts in each
        if any(tensors_in(value, "")):
            raise UnsupportedValueError(
                f"{what} of {type(self.inner).__name__} is neither one number nor one for each element, so it cannot "
                "be told which parameter of a flat buffer it belongs to. Use an optimizer such as AdamW, Lion or SGD"
            )
        return [value] * len(slices)

    def _has_stray_state(self) -> bool:
        held = (key for key, value in self.inner.state.items() if isinstance(key, torch.Tensor) and len(value))
        return any(not self.owns(key) and key not in self.slices for key in held)


def is_per_element(value: Any, flat: torch.Tensor) -> bool:
    return type(value) is torch.Tensor and value.shape == flat.shape and value.is_contiguous()
