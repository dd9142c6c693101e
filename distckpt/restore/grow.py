"""`grow=True`: load a checkpoint into a model whose tensors have gained rows, as for a larger vocabulary.

The binder is offered the checkpoint as if it had the new shapes, and each read is then cut down to the saved rows.
"""

import copy
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from distckpt.format.geometry import Shape
from distckpt.format.manifest import Manifest
from distckpt.format.nodes import Node, OptimizerFields, ParameterNode, module_fields, optimizer_fields
from distckpt.restore.offer import BeforeWriting, Loadable, Offer
from distckpt.state.live import Live
from distckpt.state.optim.optimizers import OptimizerView, shape_of
from distckpt.state.targets import Targets
from distckpt.values.nodes import children_of, dense_name, items_of, live_children
from distckpt.wording import abridged

# What torch's optimizers start at zero. For other state, such as a copy of the weights, zeros would be wrong.
_MOMENTS = {
    *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer"),
    *("square_avg", "grad_avg", "acc_delta", "sum", "row_var", "variance"),
}
_WITHOUT_ROWS = {"col_var"}


class _Growth(NamedTuple):
    name: str  # of the saved tensor
    rows: int
    is_moment: bool


class GrownCheckpoint:
    """A `Loadable`. The new rows of a module keep their values, and those of an optimizer's moments are zero."""

    def __init__(self, source: Loadable) -> None:
        self._source = source

    def offer(self, live: Live, skip: Collection[str]) -> Offer:
        offer = self._source.offer(live, skip)
        manifest, trees, problems = offer.manifest, copy.deepcopy(offer.trees), dict(offer.problems)
        grown: dict[int, _Growth] = {}  # by record
        for entry in (name for name in live.entries if name in trees and name not in skip):
            unknown: list[str] = []
            for growth in _growth_in(live, live.entries[entry], trees[entry], manifest, unknown):
                grown[manifest.records_by_name[growth.name][0]] = growth
            if unknown:
                problems[entry] = f"{entry} has state for which new rows have no known value: {abridged(unknown)}"
        records = list(manifest.tensors)
        for index, growth in grown.items():
            records[index] = records[index]._replace(shape=(growth.rows, *records[index].shape[1:]))
        enlarged = replace(manifest, tensors=tuple(records))
        return Offer(offer.title, enlarged, trees, partial(_fill, offer, grown), problems)


def _growth_in(live: Live, obj: Any, node: Node, manifest: Manifest, unknown: list[str]) -> Iterator[_Growth]:
    if (module := module_fields(node)) and (view := live.view_as("module", obj)):
        for key, saved in module["state"].items():
            name, tensor = _sole_tensor(saved, manifest), view.state.get(key)
            if name and isinstance(tensor, torch.Tensor) and _has_more_rows(tensor.shape, _shape(name, manifest)):
                yield _Growth(name, tensor.shape[0], is_moment=False)
    elif (optimizer := optimizer_fields(node)) and (view := live.view_as("optimizer", obj)):
        yield from _grow_optimizer(view, optimizer, manifest, unknown)
    else:
        items = live_children(obj)
        for key, child in children_of(node).items():
            yield from _growth_in(live, items[key], child, manifest, unknown) if key in items else ()


def _grow_optimizer(
    view: OptimizerView, saved: OptimizerFields, manifest: Manifest, unknown: list[str]
) -> Iterator[_Growth]:
    """It also writes the parameters' new shapes into `saved`."""
    for key in (key for key in view.parameters if key in saved["params"]):
        shape, (position, group, before) = shape_of(view.parameters[key][1]), ParameterNode.of(saved["params"][key])
        if not _has_more_rows(shape, before):
            continue
        saved["params"][key] = ["tuple", position, group, *shape]
        for kind, node in (items_of(saved["state"].get(key)) or {}).items():
            name = _sole_tensor(node, manifest)
            is_scalar = not isinstance(node, list | dict) or (name and not _shape(name, manifest))
            if name and kind in _MOMENTS and _shape(name, manifest)[:1] == before[:1]:
                yield _Growth(name, shape[0], is_moment=True)
            elif not is_scalar and kind not in _WITHOUT_ROWS:
                unknown.append(f"{key}/{kind}")


def _sole_tensor(node: Node, manifest: Manifest) -> str | None:
    """Its name, if it is a plain tensor that had one shape on all ranks."""
    name = dense_name(node)
    return name if name and len(manifest.records_by_name[name]) == 1 else None


def _shape(name: str, manifest: Manifest) -> Shape:
    return manifest.tensors[manifest.records_by_name[name][0]].shape


def _has_more_rows(shape: Shape, saved: Shape) -> bool:
    return len(shape) == len(saved) > 0 and shape[0] > saved[0] and tuple(shape[1:]) == tuple(saved[1:])


def _fill(offer: Offer, grown: dict[int, _Growth], targets: Targets, before_writing: BeforeWriting) -> None:
    new_moments = []
    for index, target in enumerate(targets.all):
        if target.record in grown:
            saved_rows, local = offer.manifest.tensors[target.record].shape[0], target.local.detach()
            first = min(target.box.offsets[0], saved_rows)
            rows = min(target.box.sizes[0], saved_rows - first)
            targets.all[index] = target._replace(local=local[:rows], box=target.box.along(0, first, rows))
            new_moments += [local[rows:]] if grown[target.record].is_moment else []
    offer.fill(targets, before_writing)
    for rows_of_moment in new_moments:
        rows_of_moment.zero_()
