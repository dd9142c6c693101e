"""`load_weights`: open, choose, rename, compare, and only then change the model."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from distckpt.comm import Cluster
from distckpt.errors import InvalidArgumentError, StateMismatchError
from distckpt.run.catalog import Location
from distckpt.state.modules import ModuleView
from distckpt.state.wrappers import unwrap
from distckpt.weights import names
from distckpt.weights.blobs import ComputedTensor
from distckpt.weights.entries import Entry
from distckpt.weights.fit import Fit, fit
from distckpt.weights.report import LoadReport
from distckpt.weights.share import changing, open_everywhere
from distckpt.weights.source import Source, Weights, materialized

Transform = Callable[[dict[str, Any]], Mapping[str, Any]]
_TIMEOUT = 1800  # seconds, as torch's own; a store's client may download for long with no sign of progress


def load_weights(
    model: object,
    source: Location,
    *,
    entry: Entry = None,
    prefix: str | None = None,
    rename: names.Rules = (),
    transform: Transform | None = None,
    strict: bool = True,
    ignore: Iterable[str] = (),
    checksum: str | None = None,
    collective: bool = True,
) -> LoadReport:
    """Fill `model` from a checkpoint of any known format, at a path or a URL, without running code from it.

    `entry` says where in the file the weights are, `prefix` takes one sub-module of them, `rename` is a list of
    (regular expression, replacement), and `transform` a function from state dict to state dict. With `strict`, any
    difference but in the `ignore` patterns is an error, raised before anything changes. Every rank makes the call,
    unless `collective` is false.
    """
    patterns = [ignore] if isinstance(ignore, str) else list(ignore or ())

    def prepare(opened: Source) -> Fit:
        view, weights = _view(model), opened.weights(entry)
        if prefix:
            weights = weights.moved(names.under(weights.state, prefix))
        weights = weights.moved(names.unwrapped(weights.state, view.state))
        weights = _transformed(weights.moved(names.renamed(weights.state, rename)), transform)
        result = fit(view, weights, opened, patterns)
        _judge(result, opened.label, strict)
        return result

    with Cluster.join(None, _TIMEOUT) if collective else Cluster.alone() as cluster:
        group = cluster.caller
        group.begin("load_weights")
        opened = open_everywhere(source, checksum, group)
        result = group.together(lambda: prepare(opened))
        changing(group, "The model", [result.apply])
        if group.rank == 0 or not result.report.is_complete:
            level = logging.INFO if result.report.is_complete else logging.WARNING
            logging.getLogger("distckpt").log(level, "Loaded weights from %s:\n%s", opened.label, result.report)
    return result.report


def match_suffixes(model: object) -> Transform:
    """A transform for a file that is a part of `model`: each of its names takes the longest that it ends with."""
    return _SuffixMatcher(frozenset(_view(model).state))


@dataclass(frozen=True)
class _SuffixMatcher:
    wanted: frozenset[str]

    def __call__(self, state: Mapping[str, Any]) -> dict[str, Any]:
        return {new: state[old] for new, old in names.by_suffix(state, sorted(self.wanted)).items()}


def _view(model: object) -> ModuleView:
    module = unwrap(model, modules=False)
    if not isinstance(module, nn.Module):
        raise InvalidArgumentError(
            f"The model must be an nn.Module, not a {type(model).__name__}. If that wraps one, use register_wrapper."
        )
    return ModuleView(module)


def _transformed(weights: Weights, transform: Transform | None) -> Weights:
    if transform is None:
        return weights
    before = weights.state if isinstance(transform, _SuffixMatcher) else materialized(weights.state)
    after = transform(dict(before))
    if not isinstance(after, Mapping) or not all(isinstance(name, str) for name in after):
        raise InvalidArgumentError(f"`transform` must return a state dict, not {after!r:.100}.")
    state = {name: _lazy(value) for name, value in after.items()}
    return replace(weights, state=state, metadata=names.moved_metadata(weights.metadata, names.traced(before, after)))


def _lazy(value: Any) -> Any:
    value = torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value
    return ComputedTensor.of(value.detach()) if isinstance(value, torch.Tensor) else value


def _judge(result: Fit, label: str, strict: bool) -> None:
    report = result.report
    if not report.loaded:
        advice = f"\n{report}" if report.mismatched else names.advice(result.weights.state, result.view.state)
        raise StateMismatchError(f"Nothing in {label} fits the model. {advice}")
    if strict and not report.is_complete:
        raise StateMismatchError(
            f"{label} does not fit the model, which is unchanged:\n{replace(report, loaded=[])}\n"
            "Pass strict=False to load what fits, or use `ignore`, `prefix` or `rename`."
        )
