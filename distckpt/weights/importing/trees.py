"""Turn a file's value into the tree that a save of the same object would have made.

A file has only dicts, lists and tensors. The live object in the same place says what they stand for, and is never
changed here. Whether the tree fits it is for the binder to judge.
"""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from distckpt.classes import name_of
from distckpt.errors import StateMismatchError
from distckpt.format.nodes import Node
from distckpt.state.kinds import classify
from distckpt.state.live import Live
from distckpt.state.optim.optimizers import OptimizerView
from distckpt.tensors.lazy import LazyTensor
from distckpt.values.nodes import OBJECT_TAGS, live_children
from distckpt.values.objects import held_by, kind_of
from distckpt.weights import entries, names
from distckpt.weights.formats import dcp, deepspeed
from distckpt.weights.formats.blobs import parsing
from distckpt.weights.formats.opaque import Opaque, RecordedDict
from distckpt.weights.formats.torchfiles import as_state_dict
from distckpt.weights.importing.encoder import Encoded, FileEncoder
from distckpt.weights.importing.generators import generator_tree
from distckpt.weights.importing.modules import matched_fields
from distckpt.weights.importing.objects import taken_apart
from distckpt.weights.importing.optimizers import FileOptimizer, is_optimizer_state
from distckpt.weights.match import match_weights, untrained
from distckpt.weights.source import Source, Weights, materialized
from distckpt.wording import abridged


class TreeMaker:
    """Makes the trees for one look at the state, on the caller's thread. `encoder` collects their tensors."""

    def __init__(self, live: Live, source: Source, encoder: FileEncoder | None = None) -> None:
        self.encoder = encoder or FileEncoder(source.label)
        self._live, self._source = live, source
        self._rates: dict[int, Any] = {}  # the file's learning rate, by the id of a live parameter group

    def entry(self, obj: Any, saved: Any, name: str) -> Node:
        """Raises StateMismatchError if the value cannot be that of such an object."""
        return self._tree(obj, self._typed_like(obj, saved), name, 0)

    def _tree(self, obj: Any, saved: Any, path: str, depth: int) -> Node:
        kind, obj = classify(obj)
        if kind == "per_rank":
            return self._tree(obj.obj, self._typed_like(obj.obj, saved), path, 0)
        if kind == "module":
            return self._module(obj, saved, path)
        if kind == "generator":
            return generator_tree(self.encoder, obj, saved, path)
        if kind in ("optimizer", "stateful"):
            view = self._live.view_as("optimizer", obj)
            if kind == "optimizer" or (view and is_optimizer_state(_single(saved))):
                return self._optimizer(view, _single(saved), path)
            return self._stateful(obj, saved, path)
        # An item that is of another class in the file is replaced, unless that would lose the objects in it.
        if kind in ("dict", "list") and (not depth or _holds_objects(obj) or not _was_object(saved)):
            return self._container(obj, saved, path, depth)
        if kind == "object" and (not depth or _holds_objects(obj) or _is_same_class(obj, saved)):
            return self._object(obj, saved, path, depth)
        if kind == "tensor" and not depth and isinstance(saved, np.ndarray | np.generic):
            saved = torch.tensor(saved)
        elif kind == "array" and not depth and isinstance(saved, LazyTensor):
            saved = saved.read().numpy()
        return self.encoder.plain(saved, path, depth)

    def _module(self, module: Any, saved: Any, path: str) -> Node:
        """Its names go by the rules of `load_weights`."""
        saved = as_state_dict(saved)
        if not isinstance(saved, Mapping):
            raise StateMismatchError(f"the file's value for {path} is not a state dict")
        view = self._live.view(module)
        with parsing(self._source.label):
            weights = Weights.of(saved)
        weights = weights.moved(names.unwrapped(weights.state, view.state))
        match = match_weights(view, weights, self._source, untrained(module, view))
        if match.report.missing or match.report.mismatched:
            raise StateMismatchError(f"the names or shapes of {path} differ\n{match.report}")
        fields = matched_fields(self.encoder, match, match.weights.state, path)
        # They may be another pipeline stage's. The binder refuses those that no rank has.
        fields["state"] |= {name: None for name in match.report.unexpected if name not in match.used}
        if taken_in_vain := [name for name in match.report.unexpected if name in match.used]:
            raise StateMismatchError(f"{path} has no use for {abridged(taken_in_vain)}")
        return ["module", cast(Node, fields)]

    def _optimizer(self, view: OptimizerView, saved: Any, path: str) -> Node:
        saved = self.encoder.rebuilt(saved, path)
        if self._source.format == dcp.FORMAT and isinstance(saved, dict):
            saved = saved | {key: self._typed_like(view.extra[key], saved[key]) for key in view.extra.keys() & saved}
        optimizer = FileOptimizer(view, saved, omits_frozen=self._source.format == deepspeed.FORMAT)
        for live, group in zip(view.optimizer.param_groups, optimizer.groups, strict=False):
            self._rates[id(live)] = group.get("lr")
        return optimizer.tree(self.encoder, path)

    def _stateful(self, obj: Any, saved: Any, path: str) -> Node:
        current = self._live.state_of(obj) if isinstance(obj, DataLoader) else self._live.state_if_any(obj)
        if isinstance(current, Mapping) and current:
            saved = _single(saved)
            found = self.encoder.rebuilt(saved, path) if isinstance(saved, Opaque) else saved
            if not isinstance(found, Mapping) or not set(map(str, current)) & set(map(str, found)):
                raise StateMismatchError(f"the file's value for {path} is not the state of a {type(obj).__name__}")
            if isinstance(obj, LRScheduler) and list(found) == ["last_epoch"] != list(current):
                return ["stateful", self.encoder.plain({**current, **self._position(obj, found["last_epoch"])}, path)]
        return ["stateful", self.encoder.plain(self._typed_like(current, saved), path)]

    def _position(self, scheduler: LRScheduler, last_epoch: Any) -> dict[str, Any]:
        """torchtitan saves only a scheduler's position. Its learning rates are with the optimizer."""
        steps = materialized(last_epoch)
        rates = [self._rates.get(id(group), group["lr"]) for group in scheduler.optimizer.param_groups]
        return {"last_epoch": steps, "_step_count": steps + 1, "_last_lr": rates}

    def _container(self, obj: Any, saved: Any, path: str, depth: int) -> Node:
        """A script may have saved a plain dict for any kind of dict, so that stands for one of the live class."""
        if isinstance(saved, Opaque):  # perhaps a config, or a subclass of list
            saved = self.encoder.rebuilt(saved, path)
            if not isinstance(saved, dict | list) and (parts := taken_apart(saved)):
                saved = parts[0]
        if not isinstance(saved, dict if isinstance(obj, dict) else (list, tuple)):
            if _holds_objects(obj):
                raise StateMismatchError(f"{path} is a {type(obj).__name__}, but a {type(saved).__name__} in the file")
            return self.encoder.plain(saved, path, depth)
        # The binder would take a state dict that has no module to go to for a plain value.
        if isinstance(obj, list) and len(saved) != len(obj) and _holds_objects(obj):
            raise StateMismatchError(f"{path} has {len(obj)} items here and {len(saved)} in the file")

        live, found = live_children(obj), entries.children(saved)
        items = dict(zip(self.encoder.rebuilt(list(found), f"a key of {path}"), found.values(), strict=True))
        for key in (key for key in live if key in items and classify(live[key])[0] != "value"):
            items[key] = Encoded(self._tree(live[key], items[key], f"{path}/{key}", depth + 1))
        if isinstance(obj, list):
            node = self.encoder.plain(list(items.values()), path, depth)
        elif type(saved) in (OrderedDict, Counter, defaultdict) and type(obj) is dict and not _holds_objects(obj):
            return self.encoder.plain(saved, path, depth)
        else:
            node = self.encoder.plain(items, path, depth)
        if depth and (kind := kind_of(type(obj))):
            return ["object", name_of(type(obj)), node, self.encoder.value(kind.split(obj)[1], path, depth + 1)]
        return [type(obj).__name__, node, None] if type(obj) in (OrderedDict, Counter, defaultdict) else node

    def _object(self, obj: Any, saved: Any, path: str, depth: int) -> Node:
        """A config or the like. The file has such an object, or a dict of its contents."""
        with parsing(self._source.label):
            parts = taken_apart(saved)
        if parts is None:
            return self.encoder.plain(saved, path, depth)
        contents, details = parts
        if kind_of(type(obj)) is None:  # a namespace
            return [type(obj).__name__, self._container(vars(obj), contents, path, depth)]
        node = self._tree(held_by(obj), contents, path, depth + 1)
        return ["object", name_of(type(obj)), node, self.encoder.plain(details, path, depth + 1)]

    def _typed_like(self, live: Any, saved: Any) -> Any:
        return dcp.typed_like(live, saved, _is_object) if self._source.format == dcp.FORMAT else saved


def _single(saved: Any) -> Any:
    """Lightning and mmengine keep lists of optimizers and schedulers, even of one."""
    return saved[0] if isinstance(saved, list) and len(saved) == 1 else saved


def _was_object(saved: Any) -> bool:
    return isinstance(saved, Opaque | RecordedDict)


def _is_same_class(obj: Any, saved: Any) -> bool:
    """Whether the file's value was an object of this class, or may be one that a script saved as a dict."""
    name = saved.name.rpartition(".")[2] if isinstance(saved, Opaque) else type(saved).__name__
    return name in (type(obj).__name__, "dict")


def _is_object(item: Any) -> bool:
    return classify(item)[0] in (*OBJECT_TAGS, "per_rank")


def _holds_objects(item: Any) -> bool:
    inside = held_by(item) if classify(item)[0] == "object" else item
    return _is_object(item) or any(map(_holds_objects, live_children(inside).values()))
