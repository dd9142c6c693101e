"""Mixed precision without ZeRO, where DeepSpeed saves its master weights with no names.

Each is recognised by the 16-bit weight that was rounded from it. Weights that are equal in 16 bits are told apart only
by their order, so the names are not trusted further: the optimizer's state goes by position, as torch's does.
"""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch

from distckpt.format.geometry import boxes_of_range
from distckpt.tensors.lazy import LazyTensor
from distckpt.weights.formats.deepspeed.optimizers import FlatBuffer, State, Unwrapped, from_buffers
from distckpt.weights.formats.deepspeed.partitions import Shapes, cut_as_one, view_at
from distckpt.weights.formats.opaque import Opaque

log = logging.getLogger("distckpt")
_SAMPLE = 4096  # elements at each end of a weight, which are compared


def from_mixed_precision(saved: State, weights: Mapping[str, LazyTensor], label: str) -> Unwrapped:
    """`saved` is the state of DeepSpeed's FP16 optimizer, which serves bfloat16 too. `weights` has no tied names."""
    finder = _WeightFinder(weights)
    unwrapped = _unfused(saved, finder) if "fp32_groups" in saved else _fused(saved, finder)
    if finder.has_failed:
        log.warning("%s has 16-bit weights that were changed after its last step, so those are taken", label)
        return Unwrapped({}, unwrapped.optimizer)
    return unwrapped


class _WeightFinder:
    """Gives each weight to one master at most. A search goes on from the last one found, as a group's parameters do."""

    def __init__(self, weights: Mapping[str, LazyTensor]) -> None:
        self._left = [(name, weight) for name, weight in weights.items() if math.prod(weight.shape)]
        self._next = 0
        self.has_failed = False

    def of_list(self, masters: Sequence[LazyTensor]) -> dict[str, LazyTensor]:
        self._next = 0
        found = [(self._take(partial(_is_rounded_from, master)), master) for master in masters]
        return {pair[0]: master for pair, master in found if pair}

    def of_buffer(self, flat: LazyTensor) -> Shapes:
        shapes: dict[str, Sequence[int]] = {}
        offset, self._next = 0, 0
        while offset < flat.shape[0] and (pair := self._take(partial(_lies_at, flat, offset))):
            name, weight = pair
            shapes[name] = weight.shape
            offset += math.prod(weight.shape)
        return shapes

    def _take(self, fits: Callable[[LazyTensor], bool]) -> tuple[str, LazyTensor] | None:
        for index in () if self.has_failed else (*range(self._next, len(self._left)), *range(self._next)):
            if fits(self._left[index][1]):
                self._next = index
                return self._left.pop(index)
        self.has_failed = True
        return None


def _unfused(saved: State, finder: _WeightFinder) -> Unwrapped:
    """It has a master for each parameter."""
    masters = {name: master for group in saved["fp32_groups"] for name, master in finder.of_list(group).items()}
    return Unwrapped(masters, saved["optimizer_state_dict"])


def _fused(saved: State, finder: _WeightFinder) -> Unwrapped:
    """It has a flat buffer for each group."""
    inner = saved["optimizer_state_dict"]
    buffers = [
        FlatBuffer([flat], [inner["state"].get(index, {})], [0], partial(cut_as_one, shapes=finder.of_buffer(flat)))
        for index, flat in enumerate(saved["fp32_groups_flat"])
    ]
    if finder.has_failed:
        return Unwrapped({}, Opaque("the state of flat buffers whose parameters are not known"))
    named = from_buffers(buffers, inner)
    positions = {name: position for position, name in enumerate(named.masters)}
    state = {positions[name]: each for name, each in named.optimizer["state"].items()}
    groups = [each | {"params": list(map(positions.get, each["params"]))} for each in named.optimizer["param_groups"]]
    return Unwrapped(named.masters, {"state": state, "param_groups": groups})


def _lies_at(flat: LazyTensor, offset: int, weight: LazyTensor) -> bool:
    has_room = offset + math.prod(weight.shape) <= flat.shape[0]
    return has_room and _is_rounded_from(view_at(flat, offset, weight.shape), weight)


def _is_rounded_from(master: LazyTensor, weight: LazyTensor) -> bool:
    if master.shape != weight.shape or not weight.dtype.is_floating_point:
        return False
    count = math.prod(weight.shape)
    for start in {0, max(0, count - _SAMPLE)}:
        for box in boxes_of_range(weight.shape, start, min(start + _SAMPLE, count)):
            rounded, found = (torch.empty(box.sizes, dtype=weight.dtype, device="cpu") for _ in range(2))
            master.read_part(box, rounded)
            weight.read_part(box, found)
            if not torch.allclose(rounded, found, rtol=0, atol=0, equal_nan=True):
                return False
    return True
