"""Compare a set of weights with a module, changing nothing."""

import glob
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from distckpt.errors import InvalidArgumentError, StateMismatchError
from distckpt.state.models import meta_device
from distckpt.state.models.modules import ModuleView
from distckpt.state.wrappers import Trainable
from distckpt.tensors.holdings import is_on_meta, is_sharded, whole_shape
from distckpt.tensors.lazy import LazyTensor
from distckpt.tensors.subclasses import is_wrapper
from distckpt.weights import entries, names, ties
from distckpt.weights.formats.blobs import parsing
from distckpt.weights.hooks import dry_run_load_hooks, stays_unread
from distckpt.weights.importing.objects import rebuilt
from distckpt.weights.report import Extras, LoadReport
from distckpt.weights.source import Source, Weights, refuse_opaque


@dataclass(frozen=True)
class WeightMatch:
    """How a set of weights fits a module. Nothing changes before `untie`."""

    view: ModuleView
    weights: Weights  # under the model's names
    report: LoadReport
    used: list[str]  # the names that go into the model
    handed: frozenset[str]  # read whole and left to the module; the others go straight into the live tensors
    frozen: dict[str, str]  # fingerprints of the parameters that the model should have already
    wrongly_tied: list[str]  # in the model, by the rules of its library

    def untie(self) -> None:
        for name in self.wrongly_tied:
            ties.untie(self.view, name)

    def last_of_tied(self) -> dict[str, Any]:
        """The value for each name in `used`. Names that stay tied all get that of the last, as in torch."""
        places = {name: name if name in self.wrongly_tied else _memory(self.view, name) for name in self.used}
        last = {places[name]: self.weights.state[name] for name in self.used if name not in self.handed}
        return {name: self.weights.state[name] if name in self.handed else last[places[name]] for name in self.used}


def match_weights(view: ModuleView, weights: Weights, source: Source, ignore: Sequence[str] = ()) -> WeightMatch:
    """Names that fit the `ignore` patterns may be missing or extra."""
    weights = weights.moved(names.aligned(weights.names, view.state))
    weights = _translated(view, weights)
    weights = _with_subclasses(view, weights, source.label)
    wanted = view.state | {name: None for name in weights.state if view.awaits_buffer(name)}
    wanted |= {name: None for name in view.scales if view.sizes_itself(name)}  # so that any length fits
    differing = (weights.state.keys() ^ wanted.keys()) | _mismatched(weights.state, wanted).keys()
    hooks = dry_run_load_hooks(view, weights, differing)
    offered = hooks.state
    wanted |= {name: tensor for name, tensor in hooks.resized.items() if name in offered}
    mismatched = _mismatched(offered, wanted)
    fitting = {name for name in offered if name in wanted and name not in mismatched}
    covered = {_memory(view, name) for name in fitting - hooks.supplied}
    loaded = [name for name in wanted if _memory(view, name) in covered and name not in mismatched]

    def counts(name: str) -> bool:
        return name not in weights.excused and not names.matches(name, (*ignore, *weights.optional))

    absent = [name for name in wanted if name not in offered and _memory(view, name) not in covered and counts(name)]
    frozen = {name: weights.frozen[name] for name in absent if name in weights.frozen and _has_values(view, name)}
    missing = [name for name in absent if name not in frozen]
    unexpected = [name for name in offered if name not in wanted and counts(name)]
    spare = {name: weights.state[name] for name in offered if name not in wanted and name in weights.state}
    report = LoadReport(loaded, missing, unexpected, mismatched, Extras(weights.extras | spare, source.keep))

    # In the model's order, so that of tied names that differ in the file the last counts, as in torch.
    used = [
        name
        for name in wanted | weights.state
        if name in weights.state and (name in fitting or (name in hooks.involved and name not in mismatched))
    ]
    refuse_opaque({name: weights.state[name] for name in used}, source.label)
    for name in sorted(fitting):
        _check(view, name, offered[name], source.label)
    # Code that changes a value on its way in must not be given the live tensor that it is to end up in.
    guarded = (*view.migrating(weights.metadata), *hooks.unknown)
    handed = [
        name
        for name in used
        if name in hooks.involved
        or name.startswith(guarded)
        or view.sizes_itself(name)
        or not _is_like(weights.state[name], view.state.get(name))
    ]
    wrongly_tied = ties.to_untie(view, {name: weights.state[name] for name in used})
    return WeightMatch(view, weights, report, used, frozenset(handed), frozen, wrongly_tied)


def _translated(view: ModuleView, weights: Weights) -> Weights:
    """As the model's own libraries would read them."""
    for library in view.libraries:
        translation = library.translate(view, {name: weights.state.get(name) for name in weights.names})
        weights = weights.moved(translation.origins)
        weights = replace(
            weights, state=weights.state | translation.made, excused=weights.excused | translation.excused
        )
    return weights


def _with_subclasses(view: ModuleView, weights: Weights, label: str) -> Weights:
    """A pickled tensor subclass is rebuilt for a tensor of the model that is of its class, and not sharded."""
    found = {}
    for name, value in weights.state.items():
        live = view.state.get(name)
        if entries.is_odd_tensor(value) and is_wrapper(live) and not is_sharded(live):
            with parsing(label):
                found[name] = rebuilt(value)
            if is_wrapper(found[name]) and type(found[name]) is not type(live):
                kinds = f"a {type(live).__name__} here and a {type(found[name]).__name__} in {label}"
                raise StateMismatchError(f"{name} is {kinds}: quantize or convert it in the same way before loading.")
    return replace(weights, state=weights.state | found)


def read_while_matching(view: ModuleView, weights: Weights) -> list[Any]:
    """The values of which `match_weights` needs more than the shape, for a reader that must fetch them beforehand."""
    values = [value for value in weights.state.values() if not stays_unread(value)]
    return [*values, *ties.tied_pairs(view, weights.state).values()]


def untrained(module: object, view: ModuleView) -> list[str]:
    """Patterns for the names that a `Trainable` does not expect a file to have."""
    parameters = view.parameters if isinstance(module, Trainable) else {}
    frozen = {name for name, parameter in parameters.items() if not parameter.requires_grad}
    return [glob.escape(name) for name in view.state if view.scales.get(name, name) in frozen]


def _has_values(view: ModuleView, name: str) -> bool:
    parameter = view.parameters.get(name)
    return parameter is not None and _is_sized(parameter) and not parameter.is_meta


def _check(view: ModuleView, name: str, value: Any, label: str) -> None:
    if is_on_meta(live := view.state.get(name)):
        raise InvalidArgumentError(f"{name} is on the meta device. First {meta_device.advice(view)}.")
    needs_tensor = (isinstance(live, torch.Tensor) or name not in view.state) and not name.endswith("_extra_state")
    if needs_tensor and not isinstance(value, (LazyTensor, torch.Tensor)):
        raise StateMismatchError(f"{name} in {label} is a {type(value).__name__}, not a tensor.")


def _mismatched(offered: dict[str, Any], wanted: dict[str, Any]) -> dict[str, tuple[tuple[int, ...], tuple[int, ...]]]:
    shapes = {
        name: (tuple(offered[name].shape), whole_shape(live))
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
        isinstance(value, LazyTensor)
        and _is_sized(live)
        and value.shape == whole_shape(live)
        and live.layout is torch.strided
    )


def _memory(view: ModuleView, name: str) -> object:
    """Equal for tied names."""
    live = view.state.get(name)
    if name in view.parameters and (is_sharded(live) or not _is_sized(live)):
        return id(view.parameters[name])
    if type(live) is torch.Tensor and live.layout is torch.strided and live.data_ptr():
        return live.data_ptr(), live.shape, live.stride()
    return name
