"""Compare a set of weights with a module, changing nothing; then put them in, one tensor at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from distckpt.errors import InvalidArgumentError, StateMismatchError
from distckpt.state.lazy import LazyTensor
from distckpt.state.modules import ModuleView
from distckpt.state.tensors import box_of, is_dtensor
from distckpt.weights import names
from distckpt.weights.blobs import StoredTensor
from distckpt.weights.rehearsal import awaits_buffer, rehearse
from distckpt.weights.report import Extras, LoadReport
from distckpt.weights.source import Source, Weights, materialized, refuse_opaque


@dataclass(frozen=True)
class Fit:
    view: ModuleView
    weights: Weights
    report: LoadReport
    used: list[str]  # the file's names that go into the model
    handed: frozenset[str]  # read whole and left to the module; the others go straight into the live tensors

    def apply(self) -> None:
        view, values, state = self.view, self.weights.state, {}
        for name in self.used:
            if name not in self.handed:
                # It is then copied onto itself at no cost, and hooks and versions work as in any other load.
                state[name] = view.state[name]
                fill(state[name], values[name])
                continue
            state[name] = placed(values[name], view.state.get(name))
            if awaits_buffer(view, name):
                path, dot, leaf = name.rpartition(".")
                near = next(view.modules[path + dot].parameters(), next(iter(view.parameters.values()), state[name]))
                state[name] = state[name].to(near.device, copy=True)
                setattr(view.modules[path + dot], leaf, state[name])
        view.load(state, self.weights.metadata)


def fit(view: ModuleView, weights: Weights, source: Source, ignore: Sequence[str] = ()) -> Fit:
    weights = weights.moved(names.aligned(weights.state, view.state))
    wanted = view.state | {name: None for name in weights.state if awaits_buffer(view, name)}
    differing = (weights.state.keys() ^ wanted.keys()) | _mismatched(weights.state, wanted).keys()
    rehearsal = rehearse(view, weights, differing)
    offered = rehearsal.state
    wanted |= {name: tensor for name, tensor in rehearsal.resized.items() if name in offered}
    mismatched = _mismatched(offered, wanted)
    fitting = {name for name in offered if name in wanted and name not in mismatched}
    covered = {_memory(view, name) for name in fitting - rehearsal.supplied}
    loaded = [name for name in wanted if _memory(view, name) in covered and name not in mismatched]
    ignore = (*ignore, *weights.optional)
    spare = {name: weights.state[name] for name in offered if name not in wanted and name in weights.state}
    missing = [name for name in wanted if name not in offered and _memory(view, name) not in covered]
    unexpected = [name for name in offered if name not in wanted]
    missing, unexpected = ([name for name in each if not names.matches(name, ignore)] for each in (missing, unexpected))
    report = LoadReport(loaded, missing, unexpected, mismatched, Extras(weights.extras | spare, source.keep))

    # In the model's order, so that of tied names that differ in the file the last counts, as in torch.
    used = [
        name
        for name in wanted | weights.state
        if name in weights.state and (name in fitting or (name in rehearsal.involved and name not in mismatched))
    ]
    refuse_opaque({name: weights.state[name] for name in used}, source.label)
    for name in sorted(fitting):
        _check(view, name, offered[name], source.label)
    # Code that changes a value on its way in must not be given the live tensor that it is to end up in.
    guarded = (*view.migrating(weights.metadata), *rehearsal.unknown)
    handed = [
        name
        for name in used
        if name in rehearsal.involved
        or name.startswith(guarded)
        or view.sizes_itself(name)
        or not _is_like(weights.state[name], view.state.get(name))
    ]
    return Fit(view, weights, report, used, frozenset(handed))


def _check(view: ModuleView, name: str, value: Any, label: str) -> None:
    if getattr(live := view.state.get(name), "is_meta", False):
        raise InvalidArgumentError(f"{name} is on the meta device. Call model.to_empty(device=...) first.")
    needs_tensor = (isinstance(live, torch.Tensor) or name not in view.state) and not name.endswith("_extra_state")
    if needs_tensor and not isinstance(value, (LazyTensor, torch.Tensor)):
        raise StateMismatchError(f"{name} in {label} is a {type(value).__name__}, not a tensor.")


def _mismatched(offered: dict[str, Any], wanted: dict[str, Any]) -> dict[str, tuple[tuple[int, ...], tuple[int, ...]]]:
    shapes = {
        name: (tuple(offered[name].shape), tuple(live.shape))
        for name, live in wanted.items()
        if _is_sized(live)
        and isinstance(offered.get(name), (LazyTensor, torch.Tensor))
        and not name.endswith("_extra_state")
    }
    # torch before 0.4 had no scalars, and torch still takes a vector of one for one.
    return {name: pair for name, pair in shapes.items() if pair[0] != pair[1] and pair != ((1,), ())}


def _is_sized(live: Any) -> bool:
    return isinstance(live, torch.Tensor) and not nn.parameter.is_lazy(live)


def _is_like(value: Any, live: Any) -> bool:
    return (
        isinstance(value, LazyTensor) and _is_sized(live) and value.shape == live.shape and live.layout is torch.strided
    )


def _memory(view: ModuleView, name: str) -> object:
    """Equal for tied names."""
    live = view.state.get(name)
    if name in view.parameters and (is_dtensor(live) or not _is_sized(live)):
        return id(view.parameters[name])
    if type(live) is torch.Tensor and live.layout is torch.strided and live.data_ptr():
        return live.data_ptr(), live.shape, live.stride()
    return name


def fill(live: torch.Tensor, value: LazyTensor) -> None:
    """Put this rank's part of `value` into a live tensor of its shape."""
    local, box = box_of(live)
    if local.numel() and isinstance(value, StoredTensor):
        value.window(box.offsets, box.sizes).read_into(local.detach())
    elif local.numel():
        local.detach().copy_(value.read()[box.slices()])


def placed(value: Any, live: Any) -> Any:
    """`value` in memory, and sharded if `live` is."""
    return like(live, value) if is_dtensor(live) and _is_like(value, live) else materialized(value)


def like(live: torch.Tensor, value: LazyTensor) -> torch.Tensor:
    """A new tensor with the dtype and the contents of `value`, and the device, strides and sharding of `live`."""
    fill(tensor := torch.empty_like(live, dtype=value.dtype, requires_grad=False), value)
    return tensor
