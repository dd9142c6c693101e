"""Compare every entry of the state with someone else's checkpoint, and list the changes that would load it."""

import copy
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from distckpt.errors import StateMismatchError
from distckpt.restore.rename import check_rename
from distckpt.state import meta_device
from distckpt.state.generators import RNG
from distckpt.state.lazy import LazyTensor
from distckpt.state.live import Live, classify
from distckpt.state.nodes import live_children, tensors_in
from distckpt.state.objects import held_by, kind_of
from distckpt.state.wording import abridged
from distckpt.weights import entries, names
from distckpt.weights.formats.blobs import ComputedTensor, parsing
from distckpt.weights.formats.opaque import DICTS, Opaque
from distckpt.weights.formats.torchfiles import as_state_dict
from distckpt.weights.importing.generators import plan_generator, plan_global_generators
from distckpt.weights.importing.layouts import Layout
from distckpt.weights.importing.objects import rebuilt, taken_apart
from distckpt.weights.importing.optimizers import plan_optimizer
from distckpt.weights.match import fill, match_weights, placed, untrained
from distckpt.weights.source import Source, Weights, materialized, refuse_opaque

log = logging.getLogger("distckpt")


class ImportPlan:
    """One rank's plan. Making it changes nothing, and raises a StateMismatchError that names every entry at fault.

    Unlike a resume, it cannot count on the file's structure: entries go by other names, an optimizer's state goes by
    position, and a value's kind is known only from its live counterpart. It belongs to the thread that made it.
    """

    def __init__(
        self,
        state: Mapping[str, object],
        source: Source,
        skip: Collection[str],
        rename: Mapping[str, str],
        rank: int,
        world: int,
    ) -> None:
        check_rename(state, rename)
        self._live, self._source, self._rename, self._world = Live(state), source, rename, world
        with parsing(source.label):
            self._layout = Layout(source.tree, source.format)
            self.step = self._layout.step()
            self.doubt = self._layout.doubt_about(self.step)  # for a warning
        self._changes: list[Callable[[], object]] = []
        self._last_changes: list[Callable[[], object]] = []  # they need the optimizers to be loaded
        problems = {}
        for name, obj in self._live.entries.items():
            try:
                if name not in skip and name != RNG:
                    self._item(obj, self._saved(name, obj), name)
            except StateMismatchError as error:
                problems[name] = error
        if problems:
            lines = "".join(f"\n{name}: {error}" for name, error in problems.items())
            raise StateMismatchError(
                f"{source.label} does not fit the state, which is unchanged.{lines}\n"
                f"To leave entries as they are, pass skip={list(problems)}. For other names, use `rename`."
            )
        if RNG not in skip:
            saved = self._layout.random_state(rank, state)
            self._last_changes += plan_global_generators(self._live.entries[RNG], saved, self._live.device)

    def apply(self) -> None:
        for change in (*self._changes, *self._last_changes):
            change()

    def _saved(self, name: str, obj: Any) -> Any:
        """The file's value for an entry. The only model or optimizer may have any of its usual names there."""
        layout, (kind, obj) = self._layout, classify(obj)
        there = list(layout.scopes[0])[:20]
        if name in self._rename:
            if found := layout.at(self._rename[name]):
                return found[0]
            raise StateMismatchError(f"the file has no {self._rename[name]!r}, only {there}")
        others = {other: item for other, item in self._live.entries.items() if other not in self._rename}
        is_only = [classify(item)[0] for item in others.values()].count(kind) == 1
        role = {"module": "model", "optimizer": "optimizer"}.get(kind) if is_only else None
        found = layout.find(name, role, taken={*others, *self._rename.values()})
        if not found and kind == "dict":
            found = layout.loose(obj)
        if not found and (role == "model" or (kind == "module" and name in entries.MODEL_KEYS)):
            found = layout.weights_at_top_level()
        if not found and kind == "stateful" and name in entries.MODEL_KEYS:  # a wrapper of models, as in torchtitan
            found = layout.loose(obj.state_dict())
        if found:
            return found[0]
        if kind == "stateful" and obj.state_dict() == {}:  # DCP stores nothing for an empty dict
            return {}
        raise StateMismatchError(f"the file has no such entry, only {there}")

    def _item(self, obj: Any, saved: Any, path: str) -> None:
        kind, obj = classify(obj)
        if kind == "module":
            return self._module(obj, saved)
        if kind == "per_rank":
            if self._world > 1:
                raise StateMismatchError("it is different on every rank, but the file holds one value")
            return self._item(obj.obj, saved, path)
        if kind in ("dict", "list"):
            return self._container(obj, saved, path)
        if kind == "object":
            return self._object(obj, saved, path)
        saved = self._rebuilt(saved, path, self._live.device if kind == "optimizer" else None)
        if kind == "optimizer":
            self._changes.append(plan_optimizer(self._live.optimizers[id(obj)], _single(saved)))
        elif kind == "stateful":
            self._stateful(obj, saved, path)
        elif kind == "generator":
            self._changes.append(plan_generator(obj, materialized(saved)))
        elif getattr(saved, "shape", None) != obj.shape:
            raise StateMismatchError(
                f"{path} has shape {tuple(obj.shape)}, but {getattr(saved, 'shape', None)} in the file"
            )
        elif kind == "array":
            self._changes.append(lambda: obj.__setitem__(..., materialized(saved)))
        else:
            lazy = saved if isinstance(saved, LazyTensor) else ComputedTensor.of(torch.tensor(saved))
            self._changes.append(partial(fill, obj, lazy))

    def _rebuilt(self, saved: Any, path: str, device: torch.device | None = None) -> Any:
        """With its configs and small values rebuilt. Raises if any other object is left in it."""
        with parsing(self._source.label):
            saved = rebuilt(saved, device)
        refuse_opaque({path: saved}, self._source.label)
        return saved

    def _object(self, obj: Any, saved: Any, path: str) -> None:
        """A config or the like, which is changed in place."""
        with parsing(self._source.label):
            parts = taken_apart(saved)
        if parts is None:
            found = type(self._rebuilt(saved, path)).__name__
            raise StateMismatchError(f"{path} is a {type(obj).__name__}, but a {found} in the file")
        (contents, details), kind, held = parts, kind_of(type(obj)), held_by(obj)
        if kind is None:  # a namespace
            self._container(vars(obj), contents, path)
        elif held is None:
            contents = self._rebuilt(contents, path)
            self._changes.append(lambda: kind.update(obj, materialized(contents), details))
        else:
            self._container(held, contents, path)
            self._changes.append(partial(kind.update, obj, held, details))

    def _module(self, module: Any, saved: Any) -> None:
        saved = as_state_dict(saved)
        if not isinstance(saved, Mapping):
            raise StateMismatchError("the file's value is not a state dict")
        view = self._live.view(module)
        with parsing(self._source.label):
            weights = Weights.of(saved)
        weights = weights.moved(names.unwrapped(weights.state, view.state))
        match = match_weights(view, weights, self._source, untrained(module, view))
        if not match.report.is_complete:
            raise StateMismatchError(f"the names or shapes differ\n{match.report}")
        if match.wrongly_tied:
            raise StateMismatchError(
                f"{match.wrongly_tied[0]} is tied to another parameter here, but has values of its own in the file. "
                "Build the model as the old run did"
            )
        self._changes.append(match.apply)

    def _stateful(self, obj: Any, saved: Any, path: str) -> None:
        template = obj.state_dict()
        if isinstance(template, Mapping) and template:
            saved = _single(saved)
            if not isinstance(saved, Mapping) or not set(map(str, template)) & set(map(str, saved)):
                raise StateMismatchError(f"the file's value is not the state of a {type(obj).__name__}")
            if isinstance(obj, LRScheduler) and list(saved) == ["last_epoch"] != list(template):
                return self._last_changes.append(partial(_continue_schedule, obj, materialized(saved["last_epoch"])))
        if missing := abridged(list(_missing_tensors(template, saved, path))):
            text = f"{self._source.label} lacks {missing}, so load_state_dict is not given that"
            self._changes.append(partial(log.warning, "%s", text))
        self._changes.append(lambda: meta_device.load_into(obj, template, self._read(saved, template), path))

    def _container(self, obj: Any, saved: Any, path: str) -> None:
        """Objects in it are restored in place, and plain values are replaced."""
        if isinstance(saved, Opaque):  # perhaps a config, or a subclass of list
            saved = self._rebuilt(saved, path)
            if not isinstance(saved, dict | list) and (parts := taken_apart(saved)):
                saved = parts[0]
        if not isinstance(saved, Mapping if isinstance(obj, dict) else (list, tuple)):
            raise StateMismatchError(f"{path} is a {type(obj).__name__}, but a {type(saved).__name__} in the file")
        live, items = entries.children(obj), self._keyed(entries.children(saved), entries.children(obj))
        items = dict(zip(self._rebuilt(list(items), f"a key of {path}"), items.values(), strict=True))
        objects = [key for key, item in live.items() if _holds_objects(item)]
        if not objects and isinstance(obj, list):
            values = self._rebuilt(list(saved), path)
            return self._changes.append(lambda: obj.__setitem__(slice(None), self._read(values, obj)))
        if any(key not in items for key in objects) or (isinstance(obj, list) and len(items) != len(obj)):
            raise StateMismatchError(f"{path} has the items {list(live)[:20]}, but {list(items)[:20]} in the file")
        for key, value in items.items():
            here = live.get(key)
            alike = isinstance(here, dict) and isinstance(value, dict)
            alike |= isinstance(here, torch.Tensor) and isinstance(value, LazyTensor) and here.shape == value.shape
            alike |= classify(here)[0] == "object" and _is_same_class(here, value)
            if alike or key in objects:
                self._item(here, value, f"{path}/{key}")
            else:
                self._changes.append(partial(self._assign, obj, key, self._rebuilt(value, f"{path}/{key}"), here))

    def _assign(self, container: Any, key: Any, saved: Any, template: Any) -> None:
        container[key] = self._read(saved, template)

    def _read(self, saved: Any, template: Any) -> Any:
        """A value in memory. Its live counterpart says how tensors are sharded, and what DCP did not record."""
        if type(saved) in (list, tuple) and isinstance(template, (list, tuple)) and len(saved) == len(template):
            return type(saved)(map(self._read, saved, template))
        if type(saved) not in DICTS:
            return placed(saved, template)
        live = template if isinstance(template, Mapping) else {}
        items = {key: self._read(item, live.get(key)) for key, item in self._keyed(saved, live).items()}
        if self._source.format == "dcp":
            items = {key: {} for key, item in live.items() if isinstance(item, dict) and not item} | items
            return Counter(items) if isinstance(live, Counter) else items
        result = copy.copy(saved)
        for key, item in items.items():
            result[key] = item
        return result

    def _keyed(self, saved: Mapping[Any, Any], live: Mapping[Any, Any]) -> Mapping[Any, Any]:
        """DCP turns every key into text."""
        if self._source.format != "dcp":
            return saved
        keys = {key: int(key) for key in saved if str(key).isdecimal()} | {str(key): key for key in live}
        return {keys.get(key, key): value for key, value in saved.items()}


def _continue_schedule(scheduler: LRScheduler, last_epoch: int) -> None:
    """torchtitan saves only a scheduler's position. Its learning rates are with the optimizer."""
    rates = [group["lr"] for group in scheduler.optimizer.param_groups]
    position = {"last_epoch": last_epoch, "_step_count": last_epoch + 1, "_last_lr": rates}
    scheduler.load_state_dict(scheduler.state_dict() | position)


def _missing_tensors(live: Any, saved: Any, path: str) -> Iterator[str]:
    """The paths of the tensors in an object's state that lie under a key that the file's dict lacks."""
    if not isinstance(saved, Mapping):
        return
    by_text = {str(key): value for key, value in saved.items()}  # DCP turns every key into text
    for key, item in live_children(live).items():
        if str(key) in by_text:
            yield from _missing_tensors(item, by_text[str(key)], f"{path}/{key}")
        else:
            yield from (name for name, _ in tensors_in(item, f"{path}/{key}"))


def _single(saved: Any) -> Any:
    """Lightning and mmengine keep lists of optimizers and schedulers, even of one."""
    return saved[0] if isinstance(saved, list) and len(saved) == 1 else saved


def _is_same_class(obj: Any, saved: Any) -> bool:
    """Whether the file's value was an object of this class, or may be one that a script saved as a dict."""
    name = saved.name.rpartition(".")[2] if isinstance(saved, Opaque) else type(saved).__name__
    return name in (type(obj).__name__, "dict")


def _holds_objects(item: Any) -> bool:
    kind, item = classify(item)
    if kind in ("dict", "list"):
        return any(map(_holds_objects, entries.children(item).values()))
    if kind == "object":
        return _holds_objects(held_by(item))
    return kind not in ("value", "tensor", "array")
