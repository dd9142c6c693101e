"""Lay a checkpoint's trees over the live state, row by row of the state table.

Nothing changes until the tensors are read and the returned steps are taken, so every mismatch is known first.
"""

import logging
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from distckpt.format.manifest import TensorRecord
from distckpt.state.decode import decode, nodes_in, options_of, tag_of
from distckpt.state.encode import CODECS, Node, array_bytes
from distckpt.state.fitting import Finish, Fit, dense_name, fit_module, fit_optimizer, is_dense_tensor, note_schedule
from distckpt.state.generators import RNG, Generator
from distckpt.state.live import Live, classify, holders_in
from distckpt.state.targets import Template
from distckpt.state.tensors import DTYPE_NAMES, is_dtensor, local_part

_OBJECTS = ("module", "optimizer", "stateful", "generator")  # saved from a live object, and of no use without one


class Binding:
    def __init__(self, fit: Fit, live: Live, rank: int) -> None:
        self.fit, self.live, self.rank = fit, live, rank
        self._bound: dict[int, Node] = {}  # containers and arrays, by id
        self._sharded = {name: p for view in live.views for name, p in view.parameters.items() if is_dtensor(p)}

    def protect(self, skipped: list[str]) -> None:
        """Keep a skipped module's memory from being filled through another entry that shares it."""
        for _, kind, obj in holders_in({name: self.live.entries[name] for name in skipped}):
            for tensor in self.live.view(obj).state.values() if kind == "module" else ():
                if is_dense_tensor(tensor):
                    self.fit.targets.claim(tensor, "")

    def item(self, original: Any, node: Node, path: str, depth: int = 0) -> Finish:
        """The step that restores `original` and returns what is to stand in its place: itself, where it can."""
        (kind, obj), tag = classify(original), tag_of(node)
        if kind == "per_rank" or tag == "per_rank":
            return self._own(original, obj.obj if kind == "per_rank" else original, node, path, depth)
        finish = None if depth and type(obj) in CODECS else self._in_place(kind, obj, node, path, depth)
        if finish:
            return lambda: (finish(), original)[1]
        if not depth or (kind in _OBJECTS and tag != "custom"):
            saved = tag or type(node).__name__
            self.fit.problems.append(f"{path} is a {type(obj).__name__} here, but was saved from a {saved}")
        elif any(found[0] in _OBJECTS for found in nodes_in(node)):
            self.fit.notes.append(
                (logging.INFO, f"{path} is in the checkpoint but not in the state, and is left unread")
            )
        else:
            return self.fit.targets.value(node, self._template(obj, path))
        return lambda: original

    def _in_place(self, kind: str, obj: Any, node: Node, path: str, depth: int) -> Finish | None:
        if kind in _OBJECTS and tag_of(node) != kind:
            return None
        if kind == "module":
            return fit_module(self.fit, obj, self.live.view(obj), node[1], path)
        if kind == "optimizer":
            return fit_optimizer(self.fit, self.live.optimizers[id(obj)], node[1], path)
        if kind == "stateful":
            return self._stateful(obj, node[1], path)
        if kind == "generator":
            return self._generator(obj, node, path)
        if kind == "tensor":
            return self._tensor(obj, node, path, depth)
        if kind == "value" and type(obj) not in (set, deque):
            return None
        if id(obj) in self._bound:  # held twice here: unless it was then too, it cannot take both values
            return (lambda: None) if self._bound[id(obj)] == node or not depth else None
        self._bound[id(obj)] = node
        rows = {"array": self._array, "dict": self._dict, "list": self._list, "value": self._collection}
        return rows[kind](obj, node, path, depth)

    def _own(self, original: Any, obj: Any, node: Node, path: str, depth: int) -> Finish:
        if obj is None and original is not None:
            return lambda: original
        if self.fit.targets.rank is None:
            saved = self.fit.targets.manifest.commit.world_size
            self.fit.problems.append(f"{path} is PerRank, so it needs the {saved} ranks that saved it")
            return lambda: original
        finish = self.item(
            obj, node[1] if tag_of(node) == "per_rank" else node, path, 0 if obj is not original else depth
        )
        return finish if obj is original else lambda: (finish(), original)[1]

    def _stateful(self, obj: Any, node: Node, path: str) -> Finish:
        current = None
        # Asking for today's state can have effects, as on a data loader, so it is done only to find DTensors.
        sharded = self._sharded or not self.live.views or any("dtensor" in options_of(n) for n in nodes_in(node))
        if sharded and not isinstance(obj, DataLoader) and dist.is_available() and dist.is_initialized():
            with suppress(Exception):  # some objects have no state before their first use
                current = obj.state_dict()
        build = self.fit.targets.value(node, self._template(current, path, obj))

        def finish() -> None:
            saved = build()
            if isinstance(obj, LRScheduler) and isinstance(saved, dict):
                note_schedule(self.fit, path, obj.state_dict(), saved)
            obj.load_state_dict(saved)

        return finish

    def _template(self, current: Any, path: str, owner: object = None) -> Template:
        """Saved tensors are sharded like what now stands in their place, or else like the parameter they resemble."""
        present = dict(_dtensors(current, path))
        groups = getattr(owner, "param_groups", ()) if isinstance(owner, torch.optim.Optimizer) else ()
        listed = enumerate(parameter for group in groups for parameter in group["params"])
        by_position = {f"{path}/state/{index}": parameter for index, parameter in listed if is_dtensor(parameter)}

        def template(node: Node, record: TensorRecord) -> torch.Tensor | None:
            parameter = by_position.get(record.name.rpartition("/")[0])
            if parameter is not None and record.shape and len(record.shape) == parameter.ndim:
                return parameter  # type: ignore[no-any-return]
            if record.name in present or "dtensor" not in options_of(node):
                return present.get(record.name)
            alike = [
                (name in record.name, len(name), name) for name, p in self._sharded.items() if p.shape == record.shape
            ]
            return self._sharded[max(alike)[2]] if alike else None

        return template

    def _generator(self, generator: Generator, node: Node, path: str) -> Finish:
        if node[1] != generator.kind:
            self.fit.problems.append(
                f"{path} is a {generator.kind} generator here and a {node[1]} one in the checkpoint"
            )
        manifest, name = self.fit.targets.manifest, node[2][1]
        saved_by = manifest.holders(name)
        # A new rank keeps its own, unless this is a generator that the ranks keep in step.
        shared = len(saved_by) > 1 and not manifest.differs(name) and not path.startswith(f"{RNG}/")
        if self.rank not in saved_by and not shared:
            return lambda: None
        build = self.fit.targets.value(node, rank=self.rank)
        return lambda: generator.set(build())

    def _tensor(self, live: torch.Tensor, node: Node, path: str, depth: int) -> Finish | None:
        parameter = isinstance(live, torch.nn.Parameter)
        name = dense_name(node)
        if depth and not parameter:  # an item may be replaced, so it is filled only where that changes nothing else
            if name is None or not is_dense_tensor(live) or live.grad_fn or live.is_meta or 0 in live.stride():
                return None
            record = self.fit.targets.record(name)
            same = (record.shape, record.dtype) == (live.shape, DTYPE_NAMES[live.dtype])
            if not same or self.fit.targets.claim(live, name) != name:
                return None
        if self.fit.in_place(live, node, path, lenient=not parameter):
            return lambda: None
        if tag_of(node) not in ("sparse", "quantized", "nested", "mkldnn", "parameter", "variable"):
            return None
        build = self.fit.targets.value(node)
        return lambda: setattr(live, "data", build().detach())

    def _array(self, live: Any, node: Node, path: str, depth: int) -> Finish | None:
        if tag_of(node) != "ndarray":
            return None
        dtype, shape = np.lib.format.descr_to_dtype(decode(node[1])), tuple(node[2][1:])
        if (dtype, shape) != (live.dtype, live.shape) or not live.flags.writeable:
            if depth:
                return None
            here = f"{'' if live.flags.writeable else 'read-only '}{live.dtype} {live.shape}"
            self.fit.problems.append(f"{path} is an array of {here} here and of {dtype} {shape} in the checkpoint")
        elif (memory := array_bytes(live)) is not None and self.fit.targets.claim(memory, node[4][1]) == node[4][1]:
            self.fit.in_place(memory, node[4], path, lenient=True)
            return lambda: None
        elif memory is not None and depth:  # the memory is another value's
            return None
        build = self.fit.targets.value(node)
        return lambda: np.copyto(live, build())

    def _collection(self, live: Any, node: Node, path: str, depth: int) -> Finish | None:
        """A set or a deque keeps its identity, since the loop may know it by another name."""
        if tag_of(node) != type(live).__name__ or (type(live) is deque and node[2] != live.maxlen):
            return None
        build = self.fit.targets.value(node, self._template(None, path))
        return lambda: type(live).__init__(live, build(), *node[2:] if type(live) is deque else ())

    def _dict(self, live: dict[Any, Any], node: Node, path: str, depth: int) -> Finish | None:
        tag = "dict" if type(node) is dict else tag_of(node)
        if tag not in ("dict", "OrderedDict", "Counter", "defaultdict"):
            return None
        if depth and tag != type(live).__name__ and not any(found[0] in _OBJECTS for found in nodes_in(node)):
            return None
        items = node if tag == "dict" else node[1]
        if type(items) is not dict and any(n[0] == "tensor" for key in items[1::2] for n in nodes_in(key)):
            build = self.fit.targets.value(items, self._template(None, path))
            own = {_identity(key): key for key in live}  # a key that is a parameter of the model is to stay that one
            return lambda: dict.update(live, {own.get(_identity(key), key): value for key, value in build().items()})
        pairs = (
            items.items()
            if type(items) is dict
            else zip((decode(key) for key in items[1::2]), items[2::2], strict=True)
        )
        steps = {
            key: self.item(live.get(key), child, f"{path}/{key}", depth + 1)
            for key, child in pairs
            if key in live or tag_of(child) not in _OBJECTS
        }
        for key in live.keys() - steps.keys():
            if classify(live[key])[0] in _OBJECTS and path != RNG:
                self.fit.notes.append((logging.WARNING, f"{path}/{key} is not in the checkpoint, and is left as it is"))

        def finish() -> None:
            values = {key: step() for key, step in steps.items()}
            values |= {key: value for key, value in live.items() if key not in values}
            live.clear()  # so that the saved order comes back too
            for key, value in values.items():
                live[key] = value

        return finish

    def _list(self, live: list[Any], node: Node, path: str, depth: int) -> Finish | None:
        if tag_of(node) != "list":
            return None
        saved = node[1:]
        objects = sum(classify(item)[0] in _OBJECTS for item in live[len(saved) :])
        if objects or any(tag_of(child) in _OBJECTS for child in saved[len(live) :]):
            self.fit.problems.append(f"{path} has {len(live)} items here and {len(saved)} in the checkpoint")
        steps = [
            self.item(live[index] if index < len(live) else None, child, f"{path}/{index}", depth + 1)
            for index, child in enumerate(saved)
        ]
        return lambda: live.__setitem__(slice(None), [step() for step in steps])


def _identity(key: object) -> object:
    return (local_part(key)[0].data_ptr(), key.shape) if isinstance(key, torch.Tensor) else key


def _dtensors(value: Any, path: str) -> Iterator[tuple[str, torch.Tensor]]:
    if is_dtensor(value):
        yield path, value
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _dtensors(item, f"{path}/{key}")
