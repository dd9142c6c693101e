"""The memory into which saved tensors are to be read: live tensors where they fit, new ones where not."""

import ctypes
import mmap
from collections.abc import Callable, Iterable
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import torch

from distckpt.errors import StateMismatchError
from distckpt.format.geometry import Box, Shape, cell_box
from distckpt.format.manifest import Manifest, TensorRecord
from distckpt.format.nodes import CustomNode, Node, ObjectNode, integers_of, nodes_in, options_of, tag_of, tensor_name
from distckpt.tensors import sharding, uneven
from distckpt.tensors.holdings import boxes_of, lists_its_pieces, local_of, whole_shape
from distckpt.tensors.identity import storage_of
from distckpt.tensors.pieces import Piece
from distckpt.tensors.sharding import DTYPES, Sharding, is_dtensor
from distckpt.tensors.subclasses import wrapper_class
from distckpt.values.decode import decode
from distckpt.values.encode_tensors import may_overlap
from distckpt.values.nodes import dense_name
from distckpt.values.objects import check_class
from distckpt.values.objects.registry import codec_named
from distckpt.values.subclass_nodes import SavedSubclass

_HUGE_PAGE = 2 << 20
_GAPS = 64 << 20  # bytes between the elements of slices, in one load, beyond a multiple of the checkpoint's size
_CPU = torch.device("cpu")
_whole = lru_cache(maxsize=1024)(Box.whole)


class Placed(NamedTuple):
    """Placements of its own, on the mesh of a live DTensor."""

    like: torch.Tensor
    placements: tuple[Any, ...]


# Given a "tensor" node and its record, the live tensor whose device and sharding a new one should follow, if any.
Template = Callable[[Node, TensorRecord], torch.Tensor | Placed | None]


class Target(NamedTuple):
    record: int
    version: int
    local: torch.Tensor
    box: Box  # of the whole tensor


class Targets:
    """Where each saved tensor is to go on this rank. Filled in on the caller's thread, before anything is read."""

    def __init__(self, manifest: Manifest, rank: int | None, device: torch.device | None) -> None:
        """`rank` is whose versions to take where ranks differed; None takes the lowest rank's."""
        self.manifest, self.rank, self.device = manifest, rank, device
        self.all: list[Target] = []
        self.optional: dict[int, str] = {}  # the saved names of some of `all`, by index: see `into`
        self.ambiguous: list[str] = []  # saved names, each of which takes the lowest rank's value
        self.uneven: list[uneven.UnevenCell] = []  # for `place_uneven`
        self._on_grids: dict[int, Sharding] = {}  # the DTensors among `all`, by index
        self._room_for_gaps = _GAPS + 16 * sum(shard.data_size for shard in manifest.shards)
        self._by_name: dict[str, torch.Tensor] = {}
        self._sharded_like: dict[int, torch.Tensor | None] = {}  # by the id of a "subclass" node
        self._claims: dict[tuple[int, int], tuple[str, torch.Tensor]] = {}

    def record(self, name: str) -> TensorRecord:
        return self.manifest.tensors[self.manifest.find(name, self.rank)[0]]

    def claim(self, live: torch.Tensor, name: str, *, views: bool = False) -> str:
        """The saved tensor that is to fill this memory: `name`, unless another came first.

        With `views`, another view of the memory, such as a transpose, is no rival: it was stored apart.
        """
        local = local_of(live)
        address = local.data_ptr()
        first, view = self._claims.setdefault((address, local.nbytes), (name, live)) if address else (name, live)
        return name if first != name and first and views and _form(view) != _form(live) else first

    def storages(self) -> set[object]:
        """The allocations of all that has been claimed."""
        return {storage_of(live) for _, live in self._claims.values()}

    def has(self, name: str) -> bool:
        return name in self._by_name

    def is_ambiguous(self, name: str) -> bool:
        return self.manifest.is_ambiguous(name, self.rank)

    def into(self, name: str, live: torch.Tensor, *, required: bool = False, box: Box | None = None) -> None:
        """Read a saved tensor into live memory: all of it, this rank's pieces, or else the part that `box` says.

        `required` says that any checkpoint that fits the state overwrites this memory or discards it. Otherwise the
        target is optional: an older checkpoint may leave it as it is, so a read that fails must not have touched it.
        """
        if self._by_name.get(name) is live:
            return
        self._by_name.setdefault(name, live)
        if self.is_ambiguous(name):
            self.ambiguous.append(name)
        before = len(self.all)
        self._add(*self.manifest.find(name, self.rank), live, box)
        if not required:
            self.optional |= dict.fromkeys(range(before, len(self.all)), name)

    def place_uneven(self, messages: Iterable[uneven.UnevenCell]) -> None:
        """Call it before reading, with the `uneven` of all ranks: they move other ranks' parts too."""
        unusual = uneven.by_name(messages)
        for index, held in self._on_grids.items():
            name, _, shape, _ = self.manifest.tensors[self.all[index].record]
            if name in unusual:
                self.all[index] = self.all[index]._replace(box=uneven.own_box(name, shape, held, unusual[name]))

    def value(self, node: Node, template: Template | None = None, rank: int | None = None) -> Callable[[], Any]:
        """Make room for the tensors of a plain value. The result builds the value once they have been read."""
        if type(node) is not list and type(node) is not dict:
            return lambda: node
        tags = set()
        for found in nodes_in(node):
            tags.add(tag := tag_of(found))
            if tag == "tensor":
                if tensor_name(found) not in self._by_name:
                    self._allocate(found, template, self.rank if rank is None else rank)
            elif custom := CustomNode.of(found):
                codec_named(custom.codec)
            elif instance := ObjectNode.of(found):
                check_class(instance)
            elif tag == "subclass" and (saved := SavedSubclass.of(found)):
                self._sharded_like[id(found)] = self._allocate_inner(saved, template)
        if "object" in tags and not tags & {"tensor", "subclass", "custom"}:
            built = decode(node)  # now, so that a class that no longer fits stops the load before any change
            return lambda: built
        return lambda: decode(node, self._fetch)

    def inner_boxes(self, saved: SavedSubclass, box: Box) -> dict[str, Box]:
        """What this rank needs of a subclass's inner tensors, to hold `box` of it."""
        return saved.inner_boxes(box, self.record, self.rank is not None)

    def _add(self, record: int, version: int, live: torch.Tensor, box: Box | None) -> None:
        held = None if box or not is_dtensor(live) or lists_its_pieces(live) else sharding.grid_of(live)
        if held and held.cell is not None:
            name, _, shape, _ = self.manifest.tensors[record]
            self._on_grids[len(self.all)] = held
            local = local_of(live)
            if not sharding.has_usual_size(live, held):
                self.uneven.append(uneven.Uneven(held, tuple(local.shape)).message(name))
            parts = [(local, cell_box(shape, held.grid, held.cell))]
        else:
            parts = [(live, box)] if box else boxes_of(live)
        self.all += [Target(record, version, *part) for part in parts]

    def _fetch(self, node: Node) -> torch.Tensor:
        saved = None if tag_of(node) == "tensor" else SavedSubclass.of(node)
        if saved is None:
            return self._by_name[tensor_name(node)]
        inner, context = decode(saved.inner, self._fetch), decode(saved.context, self._fetch)
        return saved.build(inner, context, self._sharded_like[id(node)])

    def _allocate_inner(self, saved: SavedSubclass, template: Template | None) -> torch.Tensor | None:
        """Make room for this rank's part of a subclass, if it is to be sharded. Returns the DTensor that it follows."""
        wrapper_class(saved.class_name)
        as_tensor: Node = ["tensor", saved.record.name, {"dtensor": True} if saved.was_sharded else {}]
        like = template(as_tensor, saved.record) if template else None
        like = like.like if isinstance(like, Placed) else like
        if like is None or not is_dtensor(like):
            self.inner_boxes(saved, _whole(saved.record.shape))  # refuses one rank's part for the whole
            return None
        if like.shape != saved.record.shape:
            raise saved.cannot_reshard()
        local, outer = sharding.box_of(like)
        for key, box in self.inner_boxes(saved, outer).items():
            name = dense_name(saved.inner[key])
            if name and name not in self._by_name:
                memory = torch.empty(box.sizes, dtype=DTYPES[self.record(name).dtype], device=local.device)
                self.into(name, memory, required=True, box=box)
        return like

    def _allocate(self, node: Node, template: Template | None, rank: int | None) -> None:
        name = tensor_name(node)
        index, version = self.manifest.find(name, rank)
        record, options = self.manifest.tensors[index], options_of(node)
        if record.dtype not in DTYPES:
            raise StateMismatchError(f"{record.name} has the dtype {record.dtype}, which this torch lacks: upgrade it")
        if rank == self.rank and self.is_ambiguous(name):
            self.ambiguous.append(name)
        like = template(node, record) if template else None
        like, placements = like if isinstance(like, Placed) else (like, None)
        result: torch.Tensor
        box = None
        if isinstance(like, Piece) and like.shape == record.shape:
            result = like.with_tensor(like.tensor.new_empty(like.tensor.shape, dtype=DTYPES[record.dtype]))
        elif like is not None and is_dtensor(like):
            result = sharding.sharded_like(like, record.shape, DTYPES[record.dtype], placements)
        else:
            device = like.device if like is not None else self.device if "device" in options else None
            result = self._empty(record.shape, options.get("strides"), DTYPES[record.dtype], device or _CPU)
            box = _whole(record.shape)
        if (local := local_of(result)).nbytes >= _HUGE_PAGE:
            advise_huge_pages(local)
        self._by_name[name] = result
        self._add(index, version, result, box)

    def _empty(self, shape: Shape, saved_strides: Node, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """A slice keeps the gaps between its elements, within a limit: strides are only a claim in a file."""
        strides = integers_of(saved_strides)
        if strides and len(strides) == len(shape) and 0 not in shape and not may_overlap(shape, strides):
            span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
            gaps = (span - prod(shape)) * dtype.itemsize
            if gaps <= self._room_for_gaps:
                self._room_for_gaps -= gaps
                return torch.empty_strided(shape, strides, dtype=dtype, device=device)
        return torch.empty(shape, dtype=dtype, device=device)


def _form(tensor: torch.Tensor) -> object:
    local = local_of(tensor)
    return whole_shape(tensor), local.shape, local.stride(), local.dtype


def advise_huge_pages(tensor: torch.Tensor) -> None:
    """Faulting in small pages one at a time would take longer than reading their contents."""
    if tensor.is_cpu and hasattr(mmap, "MADV_HUGEPAGE") and (address := tensor.data_ptr()):
        start = address - address % mmap.PAGESIZE
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(address + tensor.nbytes - start), mmap.MADV_HUGEPAGE)


_LIBC = ctypes.CDLL(None)
