"""Lay the saved state of parameters into the state of the flat buffers that hold them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from distckpt.format.nodes import Node
from distckpt.state.flat import Slice
from distckpt.state.optim import adams, gradients
from distckpt.state.optim.flat import FlatOptimizerView, is_per_element
from distckpt.state.placement import beside
from distckpt.state.plan import Finish, LoadPlan, nothing
from distckpt.state.targets import advise_huge_pages
from distckpt.tensors.sharding import DTYPES
from distckpt.values.nodes import dense_name, items_of

SavedState = Mapping[Slice, Mapping[Any, Node]]


def bind_flat_state(
    plan: LoadPlan,
    view: FlatOptimizerView,
    nodes: Mapping[str, Node],
    groups: Mapping[int, Node],
    path: str,
    *,
    required: bool,
) -> dict[torch.Tensor, Finish]:
    """`nodes` has the saved state by live name, and `groups` the saved settings by live index.

    Returns the step that builds the state of each flat buffer that has any.
    """
    names = {each: name for name, each in view.sliced.items() if name in nodes}
    saved = {each: items_of(nodes[name]) or {} for each, name in names.items()}
    per_element = _keys_per_element(plan, saved)
    casts = adams.needs_dtype_of_parameter(view.inner)
    steps: dict[torch.Tensor, Finish] = {}
    for flat, slices in view.slices.items():
        if not (own := {each: saved[each] for each in slices if saved.get(each)}):
            continue
        keys = dict.fromkeys(key for state in own.values() for key in state)
        present = view.inner.state.get(flat, {})
        moments = {
            key: _bind_moment(plan, own, key, present.get(key), required=required, casts=casts)
            for key in keys
            if key in per_element
        }
        numbers = []
        for each, state in own.items():
            name = names[each]
            node = {key: value for key, value in state.items() if key not in per_element}
            if any(plan.targets.record(stored).shape for stored in map(dense_name, node.values()) if stored):
                plan.problems.append(
                    f"{path}/{name} has state that is not per element, which a flat buffer cannot take"
                )
            elif each.count or not any(other.count for other in own):
                template = beside(flat, node, groups[view.parameters[name][0]], None, True)
                numbers.append(plan.targets.value(node, template))
        steps[flat] = _builder(plan, list(keys), moments, numbers, path)
    return steps


def bind_flat_gradients(
    plan: LoadPlan, view: FlatOptimizerView, keys: Mapping[str, str], node: Node, path: str
) -> Finish:
    """Those of a save inside an accumulation. `keys` has the saved name for each live one."""
    summed = items_of(node) or {}
    if view.hides_gradients:
        if summed:
            plan.warn(f"{path} was saved inside a gradient accumulation, whose gradients this engine cannot take")
        return nothing
    by_flat: dict[torch.Tensor, dict[Slice, dict[str, Node]]] = {}
    for name, each in view.sliced.items():
        if each.count and dense_name(summed.get(keys[name])):
            by_flat.setdefault(each.flat, {})[each] = {"grad": summed[keys[name]]}
    builders = {flat: _bind_moment(plan, saved, "grad", None) for flat, saved in by_flat.items()}
    was_pending = gradients.backlog().is_pending(view.optimizer)

    def finish() -> None:
        for flat in {each.flat for each in view.sliced.values()} if summed or was_pending else ():
            flat.grad = builders[flat]().to(flat.dtype) if flat in builders else None
        if summed:
            gradients.backlog().note_loaded(view.optimizer)

    return finish


def _keys_per_element(plan: LoadPlan, saved: SavedState) -> set[Any]:
    """Those whose value has its parameter's shape, wherever it occurs. A scalar's count of steps only seems to."""
    fitting, others = set[Any](), {"step"}
    for each, state in saved.items():
        for key, node in state.items():
            stored = dense_name(node)
            (fitting if stored and plan.targets.record(stored).shape == tuple(each.shape) else others).add(key)
    return fitting - others


def _bind_moment(
    plan: LoadPlan, saved: SavedState, key: Any, present: Any, *, required: bool = True, casts: bool = False
) -> Finish:
    """`saved` is that of one flat buffer, and `present` what its state has under `key` now.

    With `casts` the moment gets the buffer's dtype, even if it was saved in a wider one.
    """
    stored = {each: name for each, state in saved.items() if (name := dense_name(state.get(key)))}
    first, name = next(iter(stored.items()))
    dtype = DTYPES[plan.targets.record(name).dtype]
    if dtype.is_floating_point:  # the moments of a model in 16 bits may come to master weights
        dtype = first.flat.dtype if casts else torch.promote_types(dtype, first.flat.dtype)
    if is_per_element(present, first.flat) and present.dtype == dtype:
        moment = present
    else:
        moment = torch.empty_like(first.flat, dtype=dtype)
        advise_huge_pages(moment)
    for each, name in stored.items():
        if each.count:
            plan.targets.into(name, each.piece_of(moment), required=required or moment is not present)

    def build() -> torch.Tensor:
        _zero_outside(moment, list(stored))
        return moment  # type: ignore[no-any-return]

    return build


def _zero_outside(buffer: torch.Tensor, filled: Sequence[Slice]) -> None:
    """The padding, and the parameters that had no state yet."""
    elements, end = buffer.view(-1), 0
    for each in sorted((each for each in filled if each.count), key=lambda each: each.offset):
        elements[end : each.offset].zero_()
        end = each.offset + each.count
    elements[end:].zero_()


def _builder(
    plan: LoadPlan, keys: Sequence[Any], moments: Mapping[Any, Finish], numbers: Sequence[Finish], path: str
) -> Finish:
    def build() -> dict[Any, Any]:
        by_steps = {float(each.get("step", 0)): each for each in (make() for make in numbers)}
        if len(by_steps) > 1:
            plan.warn(
                f"{path}: parameters that had taken different numbers of steps share a flat buffer here, which counts "
                "them once: taking the highest"
            )
        values = by_steps[max(by_steps)] | {key: make() for key, make in moments.items()}
        return {key: values[key] for key in keys if key in values}

    return build
