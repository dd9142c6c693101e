"""Take over a training run from a checkpoint that something else wrote: plan every entry, then change them."""

import copy
import logging
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import torch

from distckpt.comm import Group
from distckpt.errors import CheckpointError, StateMismatchError
from distckpt.run.catalog import Location
from distckpt.state.generators import RNG
from distckpt.state.lazy import LazyTensor
from distckpt.state.live import Live, classify
from distckpt.state.wrappers import Trainable
from distckpt.weights import entries, names
from distckpt.weights.blobs import ComputedTensor
from distckpt.weights.fit import fill, fit, placed
from distckpt.weights.layouts import Layout
from distckpt.weights.optimizers import plan_optimizer
from distckpt.weights.share import changing, open_everywhere
from distckpt.weights.source import Source, Weights, materialized, refuse_opaque
from distckpt.weights.torchfiles import as_state_dict

_log = logging.getLogger("distckpt")
_GENERATORS = {"torch": ("torch", "cpu"), "numpy": ("numpy", "np"), "python": ("python", "random"), "cuda": ("cuda",)}


def adopt(
    state: Mapping[str, object],
    source: Location,
    *,
    skip: Collection[str],
    group: Group,
    before_change: Callable[[], object] = lambda: None,
) -> int:
    """Load `state` on every rank, and return the step that the file names, or 0."""
    opened = open_everywhere(source, None, group)
    plan = group.together(lambda: _Plan(state, opened, skip, group.rank, group.world))
    changing(group, "The state", [before_change, *plan.changes])
    _log.info("Took over step %d from %s", plan.step, opened.label)
    if group.rank == 0 and plan.counts_from_zero:
        _log.warning(
            "%s names step %d, but its optimizer or scheduler has taken one more. If it counts from 0, as "
            "fvcore does, add 1 to what `load` returns, or that step runs twice.",
            opened.label,
            plan.step,
        )
    return plan.step


class _Plan:
    def __init__(
        self, state: Mapping[str, object], source: Source, skip: Collection[str], rank: int, world: int
    ) -> None:
        if source.format == "distckpt":
            raise CheckpointError(
                f"{source.label} is a distckpt checkpoint. Give its folder's own path, on every rank."
            )
        self.live, self.source, self.world, self.layout = Live(state), source, world, Layout(source.tree)
        self.step = self.layout.step()
        self.counts_from_zero = self.step + 1 in self.layout.steps_taken()
        self.changes: list[Callable[[], object]] = []
        problems = {}
        for name, obj in self.live.entries.items():
            try:
                if name not in skip and name != RNG:
                    self._item(obj, self._saved(name, obj), name)
            except StateMismatchError as error:
                problems[name] = error
        if problems:
            lines = "".join(f"\n{name}: {error}" for name, error in problems.items())
            raise StateMismatchError(
                f"{source.label} does not fit the state, which is unchanged.{lines}\n"
                f"To leave entries as they are, pass skip={list(problems)}."
            )
        if RNG not in skip and rank == 0:  # it wrote the file; on other ranks its state would repeat its numbers
            self._generators(*self.layout.find(RNG, RNG, state))

    def _saved(self, name: str, obj: Any) -> Any:
        """The only model or optimizer may have any of its usual names in the file."""
        kind, obj = classify(obj)
        is_only = [classify(other)[0] for other in self.live.entries.values()].count(kind) == 1
        role = {"module": "model", "optimizer": "optimizer"}.get(kind) if is_only else None
        if found := self.layout.find(name, role, self.live.entries) or (kind == "dict" and self.layout.loose(obj)):
            return found[0]
        if role == "model" and entries.candidates(self.source.tree) == [()]:
            return self.source.tree
        if kind == "stateful" and obj.state_dict() == {}:  # DCP stores nothing for an empty dict
            return {}
        raise StateMismatchError(f"the file has no such entry, only {list(self.layout.scopes[0])[:20]}")

    def _item(self, obj: Any, saved: Any, path: str) -> None:
        kind, obj = classify(obj)
        if kind == "module":
            return self._module(obj, saved)
        if kind == "per_rank":
            if self.world > 1:
                raise StateMismatchError("it is different on every rank, but the file holds one value")
            return self._item(obj.obj, saved, path)
        if kind in ("dict", "list"):
            return self._container(obj, saved, path)
        refuse_opaque({path: saved}, self.source.label)
        if kind == "optimizer":
            self.changes.append(plan_optimizer(self.live.optimizers[id(obj)], _single(saved)))
        elif kind == "stateful":
            self._stateful(obj, saved)
        elif kind == "generator":
            self.changes.append(_checked_generator(obj, materialized(saved)))
        elif getattr(saved, "shape", None) != obj.shape:
            raise StateMismatchError(
                f"{path} has shape {tuple(obj.shape)}, but {getattr(saved, 'shape', None)} in the file"
            )
        elif kind == "array":
            self.changes.append(lambda: obj.__setitem__(..., materialized(saved)))
        else:
            lazy = saved if isinstance(saved, LazyTensor) else ComputedTensor.of(torch.tensor(saved))
            self.changes.append(partial(fill, obj, lazy))

    def _module(self, module: Any, saved: Any) -> None:
        saved = as_state_dict(saved)
        if not isinstance(saved, Mapping):
            raise StateMismatchError("the file's value is not a state dict")
        view, weights = self.live.view(module), Weights.of(saved)
        frozen = [name for name, p in view.parameters.items() if isinstance(module, Trainable) and not p.requires_grad]
        result = fit(view, weights.moved(names.unwrapped(weights.state, view.state)), self.source, frozen)
        if not result.report.is_complete:
            raise StateMismatchError(f"the names or shapes differ\n{result.report}")
        self.changes.append(result.apply)

    def _stateful(self, obj: Any, saved: Any) -> None:
        template = obj.state_dict()
        if isinstance(template, Mapping) and template:
            saved = _single(saved)
            if not isinstance(saved, Mapping) or not set(map(str, template)) & set(map(str, saved)):
                raise StateMismatchError(f"the file's value is not the state of a {type(obj).__name__}")
        self.changes.append(lambda: obj.load_state_dict(self._read(saved, template)))

    def _container(self, obj: Any, saved: Any, path: str) -> None:
        """Objects in it are restored in place, and plain values are replaced."""
        if not isinstance(saved, Mapping if isinstance(obj, dict) else (list, tuple)):
            raise StateMismatchError(f"{path} is a {type(obj).__name__}, but a {type(saved).__name__} in the file")
        live, items = entries.children(obj), self._keyed(entries.children(saved), entries.children(obj))
        objects = [key for key, item in live.items() if _holds_objects(item)]
        if not objects and isinstance(obj, list):
            refuse_opaque({path: saved}, self.source.label)
            return self.changes.append(lambda: obj.__setitem__(slice(None), self._read(list(saved), obj)))
        if any(key not in items for key in objects) or (isinstance(obj, list) and len(items) != len(obj)):
            raise StateMismatchError(f"{path} has the items {list(live)[:20]}, but {list(items)[:20]} in the file")
        refuse_opaque({f"a key of {path}": list(items)}, self.source.label)
        for key, value in items.items():
            here = live.get(key)
            alike = isinstance(here, dict) and isinstance(value, dict)
            alike |= isinstance(here, torch.Tensor) and isinstance(value, LazyTensor) and here.shape == value.shape
            if alike or key in objects:
                self._item(here, value, f"{path}/{key}")
            else:
                refuse_opaque({f"{path}/{key}": value}, self.source.label)
                self.changes.append(partial(self._assign, obj, key, value, here))

    def _assign(self, container: Any, key: Any, saved: Any, template: Any) -> None:
        container[key] = self._read(saved, template)

    def _read(self, saved: Any, template: Any) -> Any:
        """A value in memory. Its live counterpart says how tensors are sharded, and what DCP did not record."""
        if type(saved) in (list, tuple) and isinstance(template, (list, tuple)) and len(saved) == len(template):
            return type(saved)(map(self._read, saved, template))
        if not isinstance(saved, dict):
            return placed(saved, template)
        live = template if isinstance(template, Mapping) else {}
        items = {key: self._read(item, live.get(key)) for key, item in self._keyed(saved, live).items()}
        if self.source.format == "dcp":
            items = {key: {} for key, item in live.items() if isinstance(item, dict) and not item} | items
            return Counter(items) if isinstance(live, Counter) else items
        result = copy.copy(saved)
        for key, item in items.items():
            result[key] = item
        return result

    def _keyed(self, saved: Mapping[Any, Any], live: Mapping[Any, Any]) -> Mapping[Any, Any]:
        """DCP turns every key into text."""
        if self.source.format != "dcp":
            return saved
        keys = {key: int(key) for key in saved if str(key).isdecimal()} | {str(key): key for key in live}
        return {keys.get(key, key): value for key, value in saved.items()}

    def _generators(self, saved: Any = None) -> None:
        states = {"torch": saved} if isinstance(saved, LazyTensor) else entries.children(saved)
        for name, generator in self.live.entries[RNG].items():
            for key in states.keys() & _GENERATORS.get(name, ()):
                try:
                    self.changes.append(_checked_generator(generator, materialized(states[key])))
                except StateMismatchError as error:
                    _log.warning("Left the %s generator as it is: %s", name, error)


def _checked_generator(generator: Any, state: Any) -> Callable[[], object]:
    """Only a generator knows which states it takes, so it tries this one and then gets its own back."""
    before = generator.get()
    try:
        generator.set(state)
    except Exception as error:
        raise StateMismatchError(f"the file's value is not the state of a {generator.kind} generator") from error
    finally:
        generator.set(before)
    return partial(generator.set, state)


def _single(saved: Any) -> Any:
    """Lightning and mmengine keep lists of optimizers and schedulers, even of one."""
    return saved[0] if isinstance(saved, list) and len(saved) == 1 else saved


def _holds_objects(item: Any) -> bool:
    kind, item = classify(item)
    if kind in ("dict", "list"):
        return any(map(_holds_objects, entries.children(item).values()))
    return kind not in ("value", "tensor", "array")
