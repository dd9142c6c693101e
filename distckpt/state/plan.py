"""What one rank finds when it lays a checkpoint over its state."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch

from distckpt.classes import same_name
from distckpt.format.geometry import Box
from distckpt.format.nodes import (
    DequeNode,
    Node,
    ObjectNode,
    contents_of,
    integers_of,
    options_of,
    tag_of,
    tensor_names_in,
)
from distckpt.state.models.buckets import Rebuild
from distckpt.state.models.frozen import Share
from distckpt.state.targets import Targets
from distckpt.tensors import subclasses
from distckpt.tensors.holdings import is_sharded, lists_its_pieces, local_of, whole_shape
from distckpt.tensors.identity import place_of, storage_of
from distckpt.tensors.pieces import Piece
from distckpt.tensors.sharding import DTYPE_NAMES
from distckpt.values.encode import NAMESPACES, Encoder
from distckpt.values.nodes import children_of, dense_name, live_children
from distckpt.values.objects import kind_of
from distckpt.values.subclass_nodes import SavedSubclass

Finish = Callable[[], Any]  # a step to take once all tensors have been read


def nothing() -> None:
    """The step for an object that is complete once its tensors have been read."""


@dataclass(frozen=True)
class Note:
    """A line for the log, if the load goes ahead."""

    level: int
    text: str


@dataclass
class LoadPlan:
    """The memory to read into, the mismatches, and what to tell the user. Making it changes nothing in the state.

    The adapters fill it in on the caller's thread. It is local: `restore/load.py` compares the ranks' plans.
    """

    targets: Targets
    resuming: bool  # rather than loading another run
    may_lend: bool = True  # whether an object's `load_state_dict` may be given that object's own memory
    continues: bool = True  # the training that saved it; known only once all ranks have bound
    entry: str = ""  # the one that is being bound
    problems: list[str] = field(default_factory=list)
    remedies: dict[str, str] = field(default_factory=dict)  # by path: better advice than to skip its entry
    unclaimed: dict[str, list[str]] = field(default_factory=dict)  # by path; a problem if no rank claims them
    frozen: list[Share] = field(default_factory=list)
    rebuilds: list[Rebuild] = field(default_factory=list)  # of DDP's buckets, once all ranks have finished
    lent: dict[str, list[torch.Tensor]] = field(default_factory=dict)  # by entry: see `lend`
    notes: list[Note] = field(default_factory=list)
    _referred: dict[object, str | None] = field(default_factory=dict)  # see `refer`

    def warn(self, text: str) -> None:
        self.notes.append(Note(logging.WARNING, text))

    def in_place(self, live: Any, node: Node, path: str, *, lenient: bool = False, required: bool = False) -> bool:
        """Arrange to read a saved tensor straight into `live`. If their shapes differ, that is a problem.

        With `lenient`, another rank's value will do. For `required`, see `Targets.into`.
        """
        if not subclasses.is_wrapper(live):
            node = subclasses.plain_equivalent(node)
        name = dense_name(node)
        if name is None and isinstance(live, torch.Tensor) and (saved := SavedSubclass.of(node)):
            return self._subclass_in_place(live, saved, path, lenient, required)
        if name is None and lists_its_pieces(live):
            self.problems.append(f"{path} is a piece of a tensor here, but no ordinary tensor in the checkpoint")
            return True
        if name is None or not (is_dense_tensor(live) or lists_its_pieces(live)):
            return False
        record = self.targets.record(name)
        if local_of(live).is_meta:
            self.problems.append(f"{path} is on the meta device, so it has no memory to load into")
        elif record.shape != (shape := whole_shape(live)):
            self.problems.append(f"{path} has the shape {shape} here and {record.shape} in the checkpoint")
        else:
            self._read_into(live, name, path, lenient, required)
        return True

    def _subclass_in_place(self, live: Any, saved: SavedSubclass, path: str, lenient: bool, required: bool) -> bool:
        """False if `live` is of the saved class but made up otherwise: the class's own `copy_` may know what to do."""
        cls = type(live if lists_its_pieces(live) else local_of(live))
        if not subclasses.is_wrapper(live) or not same_name(cls, saved.class_name):
            self.problems.append(
                f"{path} is a {cls.__name__} here and a {saved.class_name.rpartition(':')[2]} in the checkpoint: "
                "quantize or convert it in the same way before loading"
            )
        elif live.is_meta:
            self.problems.append(f"{path} is on the meta device, so it has no memory to load into")
        elif saved.record.shape != live.shape:
            shapes = f"{tuple(live.shape)} here and {saved.record.shape} in the checkpoint"
            self.problems.append(f"{path} has the shape {shapes}")
        elif (inner := self._inner_targets(live, saved)) is None:
            return False
        else:
            for name, tensor, box in inner:
                self._read_into(tensor, name, path, lenient, required, box)
        return True

    def _inner_targets(self, live: Any, saved: SavedSubclass) -> list[tuple[str, torch.Tensor, Box | None]] | None:
        """Each saved inner tensor with its live place and its part; None unless `live` is made up as the saved one."""
        flat, boxes = subclasses.flatten(live), self.targets.inner_boxes(saved, subclasses.outer_box(live))
        if flat.inner.keys() != saved.inner.keys():
            return None
        context = flat.context
        if flat.own_box and not saved.own_box:
            context = subclasses.context_for(flat.cls, context, flat.own_box.sizes, saved.record.shape)
        if Encoder().value(context, f"{saved.record.name}/context") != saved.context:
            return None
        found = []
        for key, (tensor, _, _) in flat.inner.items():
            name = dense_name(saved.inner[key])
            if name is None or not is_dense_tensor(tensor):
                return None
            if subclasses.is_flat_in(flat.cls, key) and tensor.numel() == prod(boxes[key].sizes):
                tensor = tensor.view(boxes[key].sizes)
            if (boxes[key].sizes, self.targets.record(name).dtype) != (tensor.shape, DTYPE_NAMES[tensor.dtype]):
                return None
            found.append((name, tensor, None if is_sharded(tensor) else boxes[key]))
        return found

    def _read_into(
        self, live: torch.Tensor, name: str, path: str, lenient: bool, required: bool, box: Box | None = None
    ) -> None:
        record = self.targets.record(name)
        if not lenient and self.targets.is_ambiguous(name):
            self.problems.append(f"{path} differed between the ranks that saved it, so it needs as many ranks")
        elif (other := self.targets.claim(live, name, views=True)) != name:
            if self.targets.manifest.held_together(name, other):
                self.problems.append(f"{path} is tied to {other} here, but not in the checkpoint")
        else:
            if record.dtype != DTYPE_NAMES[live.dtype]:
                text = f"{self.entry}: converting {record.dtype} to {DTYPE_NAMES[live.dtype]}"
                self.notes.append(Note(logging.INFO, text))
            self.targets.into(name, live, required=required, box=box)

    def can_hold(self, live: Any, node: Node) -> bool:
        """Whether `live` can take the saved tensor just as it is, and is not the place of another. Claims it if so."""
        name = dense_name(node)
        if name is None or not is_dense_tensor(live) or live.grad_fn or live.is_meta or 0 in live.stride():
            return False
        record = self.targets.record(name)
        if (record.shape, record.dtype) != (live.shape, DTYPE_NAMES[live.dtype]):
            return False
        if self._referred and self._referred.get(place_of(live), name) != name:
            return False
        return self.targets.claim(live, name) == name

    def refer(self, live: torch.Tensor, node: Node) -> None:
        """Note that an object's `load_state_dict` may fill `live` from `node`, so that no other value is read into it.

        A dict of best weights, say, may begin as references to a wrapped model's.
        """
        place, name = place_of(live), dense_name(node)
        self._referred[place] = name if self._referred.get(place, name) == name else None

    def reuse(self, pairs: Iterable[tuple[torch.Tensor, Node]], *, required: bool = False) -> list[torch.Tensor]:
        """Read saved tensors into the live ones that they are to replace, to save memory. Returns those that fit.

        Pieces are not replaced but filled, whether they fit or not, and are not returned.
        """
        reused = []
        for live, node in pairs:
            name = dense_name(node)
            if lists_its_pieces(live):
                self.in_place(live, node, name or self.entry, required=required)
            elif name and self.can_hold(live, node) and _has_saved_strides(live, node) and not self.targets.has(name):
                self.targets.into(name, live.detach() if live.requires_grad else live, required=required)
                reused.append(live)
            elif subclasses.is_wrapper(live) and (saved := SavedSubclass.of(node)) and saved.record.shape == live.shape:
                for inner_name, tensor, box in self._inner_targets(live, saved) or ():
                    if self.targets.claim(tensor, inner_name) == inner_name and not self.targets.has(inner_name):
                        self.targets.into(inner_name, tensor, required=required, box=box)
        return reused

    def fill_pieces(self, value: Any, node: Node) -> None:
        """For a value that is built anew from `node`. Its pieces are filled, and the new value has the same ones."""
        self.reuse(_paired_pieces(value, node))

    def lend(self, pairs: Iterable[tuple[torch.Tensor, Node]], *, required: bool = False) -> None:
        """`reuse`, for tensors that then go to an object's own `load_state_dict`.

        That code may spoil them, say by clearing a buffer before it copies into it. So the loader looks whether they
        have changed afterwards, and if so loads the entry again from copies.
        """
        pairs = list(pairs)
        self.reuse((pair for pair in pairs if lists_its_pieces(pair[0])), required=required)
        if not self.may_lend:
            return
        taken = self.targets.storages()
        dense = [(live, node) for live, node in pairs if not lists_its_pieces(live) and is_dense_tensor(live)]
        free = [(live, node) for live, node in dense if storage_of(live) not in taken]
        self.lent.setdefault(self.entry, []).extend(map(local_of, self.reuse(free, required=required)))


def is_dense_tensor(value: Any) -> bool:
    """Or a DTensor of one, or a `Piece`."""
    plain = type(value) in (torch.Tensor, torch.nn.Parameter, Piece) or (
        is_sharded(value) and not lists_its_pieces(value)
    )
    plain = plain and not subclasses.is_wrapper(value)
    return plain and value.layout is torch.strided and value.dtype in DTYPE_NAMES and not value.is_nested


def _paired_pieces(value: Any, node: Node) -> Iterator[tuple[torch.Tensor, Node]]:
    """Unlike `paired_tensors`, it also looks into objects, namespaces and deques."""
    if isinstance(value, torch.Tensor):
        yield from [(value, node)] if lists_its_pieces(value) else []
    elif (instance := ObjectNode.of(node)) and tensor_names_in(node) and (kind := kind_of(type(value))):
        yield from _paired_pieces(kind.split(value)[0], instance.contents)
    elif (saved := DequeNode.of(node)) and isinstance(value, deque):
        yield from _paired_pieces(list(value), saved.items)
    elif tag_of(node) in NAMESPACES and type(value) in NAMESPACES.values():
        yield from _paired_pieces(vars(value), contents_of(node))
    elif live := live_children(value):
        for key, child in children_of(node).items():
            yield from _paired_pieces(live.get(key), child)


def _has_saved_strides(live: torch.Tensor, node: Node) -> bool:
    strides = options_of(node).get("strides")
    if is_sharded(live):
        return True
    return integers_of(strides) == live.stride() if strides else live.is_contiguous()
