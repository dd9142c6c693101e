"""A saved tensor subclass: which parts of its inner tensors a rank needs, and how it is put together again."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from distckpt.errors import StateMismatchError
from distckpt.format.geometry import Box, Shape
from distckpt.format.manifest import TensorRecord
from distckpt.format.nodes import Node, SubclassNode, contents_of, integers_of, tag_of
from distckpt.tensors import subclasses
from distckpt.tensors.lazy import LazyTensor
from distckpt.tensors.sharding import DTYPES
from distckpt.values.nodes import dense_name


@dataclass(frozen=True)
class SavedSubclass:
    """The fields of a "subclass" node."""

    class_name: str
    inner: dict[str, Node]
    context: Node
    record: TensorRecord  # of the outer tensor, though the manifest lists only the inner ones
    strides: Shape
    was_sharded: bool
    own_box: Box | None  # set if the inner tensors are those of one rank, which held this part

    @staticmethod
    def of(node: Node) -> "SavedSubclass | None":
        if tag_of(node) in ("parameter", "variable"):
            node = contents_of(node)
        if (saved := SubclassNode.of(node)) is None:
            return None
        outer = saved.outer
        return SavedSubclass(
            class_name=saved.class_name,
            inner=saved.inner,
            context=saved.context,
            record=TensorRecord(outer["name"], outer["dtype"], integers_of(outer["shape"]), 0),
            strides=integers_of(outer["strides"]),
            was_sharded="dtensor" in outer,
            own_box=Box(integers_of(outer["offsets"]), integers_of(outer["sizes"])) if "sizes" in outer else None,
        )

    def inner_boxes(self, box: Box, record_of: Callable[[str], TensorRecord], same_ranks: bool) -> dict[str, Box]:
        """What a rank that holds `box` of the outer tensor needs of each inner one that is simply a tensor."""
        stored = {key: dense_name(node) for key, node in self.inner.items()}
        shapes = {key: record_of(name).shape for key, name in stored.items() if name}
        if box == (self.own_box or Box.whole(self.record.shape)) and (same_ranks or not self.own_box):
            return {key: Box.whole(shape) for key, shape in shapes.items()}
        cuts = subclasses.cuts_of(subclasses.wrapper_class(self.class_name), shapes, self.record.shape)
        boxes = {key: subclasses.inner_box(cuts.get(key), shapes[key], self.record.shape, box) for key in shapes}
        found = {key: part for key, part in boxes.items() if part}
        if self.own_box or len(found) < len(self.inner):
            raise self.cannot_reshard()
        return found

    def cannot_reshard(self) -> StateMismatchError:
        return StateMismatchError(
            f"{self.record.name} is a {self.class_name.rpartition(':')[2]}, whose blocks cannot be cut or joined for "
            "this layout. Load it on the ranks and the sharding that saved it, or skip its entry"
        )

    def build(self, inner: dict[str, Any], context: Any, like: Any) -> torch.Tensor:
        """From this rank's inner tensors. `like` is None, or the DTensor whose sharding those follow."""
        cls, shape = subclasses.wrapper_class(self.class_name), self.record.shape
        sizes = shape if like is None else subclasses.outer_box(like).sizes
        if not self.own_box:
            context = subclasses.context_for(cls, context, shape, sizes)
        strides = self.strides if sizes == shape else torch.empty(sizes, device="meta").stride()
        inner = {key: item.view(-1) if subclasses.is_flat_in(cls, key) else item for key, item in inner.items()}
        unflatten = _ordinary if cls is torch.Tensor else cls.__tensor_unflatten__
        local: torch.Tensor = unflatten(inner, context, torch.Size(sizes), strides)
        if like is None:
            return local
        from torch.distributed.tensor import DTensor

        mesh, placements = like.device_mesh, like.placements
        sharded: torch.Tensor = DTensor.from_local(local, mesh, placements, shape=like.shape, stride=self.strides)
        return sharded


def _ordinary(inner: dict[str, Any], *_: object) -> Any:
    """Takes the place of `__tensor_unflatten__` for a rank's part that was not quantized."""
    return inner[subclasses.ITSELF]


class InParts(LazyTensor):
    """Stands for a subclass of which each rank stored its own part, which nobody knows how to join."""

    def __init__(self, saved: SavedSubclass) -> None:
        self.shape, self.dtype = saved.record.shape, DTYPES[saved.record.dtype]
        self._saved = saved

    def read(self) -> torch.Tensor:
        raise self._saved.cannot_reshard()
