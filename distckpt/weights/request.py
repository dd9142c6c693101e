"""The arguments of `load_weights`: which weights they select and under which names, and whether the result will do."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from distckpt.errors import InvalidArgumentError, StateMismatchError
from distckpt.libraries.descriptions import read_description
from distckpt.state.models.flat import FlatModuleView, as_flat
from distckpt.state.models.modules import ModuleView
from distckpt.state.wrappers import Trainable, unwrap
from distckpt.tensors.lazy import ComputedTensor
from distckpt.tensors.subclasses import is_wrapper
from distckpt.weights import names
from distckpt.weights.entries import Entry
from distckpt.weights.formats.blobs import parsing
from distckpt.weights.match import WeightMatch, match_weights, read_while_matching, untrained
from distckpt.weights.report import LoadReport
from distckpt.weights.source import Source, Weights, materialized

log = logging.getLogger("distckpt")

Transform = Callable[[dict[str, Any]], Mapping[str, Any]]


@dataclass(frozen=True)
class WeightRequest:
    """One call of `load_weights`. Its methods are the stages of a load, in order, and none changes the model."""

    model: object
    entry: Entry
    prefix: str | None
    rename: names.Rules
    transform: Transform | None
    strict: bool
    ignore: Sequence[str]

    def select(self, source: Source) -> tuple[ModuleView, Weights]:
        """Reads no tensor."""
        view, weights = view_of(self.model), source.weights(self.entry)
        if self.prefix:
            weights = weights.moved(names.under(weights.names, self.prefix))
        weights = weights.moved(names.unwrapped(weights.names, view.state))
        weights = weights.moved(names.renamed(weights.names, self.rename))
        if isinstance(self.transform, _SuffixMatcher):
            weights = weights.moved(self.transform.origins(weights.names))
        return view, weights

    def read_by_match(self, view: ModuleView, weights: Weights) -> list[Any]:
        """The values that `match` is going to read."""
        return list(weights.state.values()) if self._reads_all else read_while_matching(view, weights)

    def match(self, view: ModuleView, weights: Weights, source: Source) -> WeightMatch:
        if self.transform and self._reads_all:
            weights = _transformed(weights, self.transform)
        return match_weights(view, weights, source, [*self.ignore, *untrained(self.model, view)])

    def judge(self, match: WeightMatch, report: LoadReport, label: str) -> None:
        """Raise if the load is not to go ahead."""
        if not report.loaded:
            raise StateMismatchError(f"Nothing in {label} fits the model. {_advice(match)}")
        view = match.view
        unexpected = [
            name for name in report.unexpected if not any(library.is_spare(view, name) for library in view.libraries)
        ]
        if conflicts := _conflicts(match):
            if self.strict:
                raise StateMismatchError(f"{label} does not fit the model, which is unchanged. {' '.join(conflicts)}")
            log.warning("%s: %s", label, " ".join(conflicts))
        if self.strict and (report.missing or report.mismatched or unexpected):
            cause = _cause_of_missing(match, report)
            raise StateMismatchError(
                f"{label} does not fit the model, which is unchanged:\n{replace(report, loaded=[])}{cause}\n"
                "Pass strict=False to load what fits, or use `ignore`, `prefix` or `rename`."
            )

    @property
    def _reads_all(self) -> bool:
        return self.transform is not None and not isinstance(self.transform, _SuffixMatcher)


def match_suffixes(model: object) -> Transform:
    """A transform for a file that is a part of `model`: each of its names takes the longest that it ends with."""
    return _SuffixMatcher(frozenset(view_of(model).state))


@dataclass(frozen=True)
class _SuffixMatcher:
    wanted: frozenset[str]

    def origins(self, found: Any) -> names.Origins:
        return names.by_suffix(found, sorted(self.wanted))

    def __call__(self, state: Mapping[str, Any]) -> dict[str, Any]:
        return {new: state[old] for new, old in self.origins(state).items()}


def view_of(model: object) -> ModuleView:
    module = unwrap(model.module if isinstance(model, Trainable) else model, modules=False)
    if flat := as_flat(module):
        return FlatModuleView(flat)
    if not isinstance(module, nn.Module):
        raise InvalidArgumentError(
            f"The model must be an nn.Module, not a {type(model).__name__}. If that wraps one, use register_wrapper."
        )
    return ModuleView(module)


def _transformed(weights: Weights, transform: Transform) -> Weights:
    before = materialized(weights.state)
    after = transform(dict(before))
    if not isinstance(after, Mapping) or not all(isinstance(name, str) for name in after):
        raise InvalidArgumentError(f"`transform` must return a state dict, not {after!r:.100}.")
    state = {name: _lazy(value) for name, value in after.items()}
    return replace(weights, state=state, metadata=names.moved_metadata(weights.metadata, names.traced(before, after)))


def _lazy(value: Any) -> Any:
    value = torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value
    return ComputedTensor.of(value.detach()) if isinstance(value, torch.Tensor) else value


def _conflicts(match: WeightMatch) -> list[str]:
    view, weights = match.view, match.weights
    if not view.libraries:
        return []
    with parsing("the description of the model"):
        _, description = read_description(weights.metadata.get("", {})) or (None, None)
    return [text for library in view.libraries for text in library.conflicts(view, description, weights.configs)]


def _cause_of_missing(match: WeightMatch, report: LoadReport) -> str:
    if match.frozen.keys() & set(report.missing):
        return "\nFrozen parameters were not saved, and have other values here. Load the same base model first."
    holders = {name.rpartition(".")[0] for name in report.unexpected}
    if any(name in holders and is_wrapper(match.view.state.get(name)) for name in report.missing):
        return "\nThese are the inner tensors of a tensor subclass. `manager.load` puts them together from a run."
    return ""


def _advice(match: WeightMatch) -> str:
    """For a file of which nothing fits."""
    if match.report.mismatched:
        return f"\n{match.report}"
    for library in match.view.libraries:
        if advice := library.advice(match.view, match.weights.names):
            return advice
    return names.advice(match.weights.state, match.view.state)
