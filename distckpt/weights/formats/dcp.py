"""Folders written by `torch.distributed.checkpoint`: `.metadata` says where each chunk lies, as a small torch file."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch

from distckpt.format.geometry import Box, Shape
from distckpt.tensors.lazy import LazyTensor
from distckpt.weights.formats import limits
from distckpt.weights.formats.blobs import Blob, parsing
from distckpt.weights.formats.opaque import Opaque
from distckpt.weights.formats.torchfiles import read_pickled

FORMAT = "dcp"


def is_metadata(value: Any) -> bool:
    return isinstance(value, Opaque) and value.name == "torch.distributed.checkpoint.metadata.Metadata"


def file_names(metadata: Opaque) -> list[str]:
    return sorted({place.state["relative_path"] for place in metadata.state["storage_data"].values()})


def read_tree(metadata: Opaque, files: dict[str, Blob]) -> dict[Any, Any]:
    chunks: dict[str, dict[tuple[int, ...], Blob]] = {}
    for index, place in metadata.state["storage_data"].items():
        if place.state.get("transform_descriptors"):
            raise ValueError("its chunks are compressed or encrypted by an extension")
        blob = files[place.state["relative_path"]].part(place.state["offset"], place.state["length"])
        chunks.setdefault(index.state["fqn"], {})[tuple(index.state.get("offset") or ())] = blob
    tree: dict[Any, Any] = {}
    for name, item in metadata.state["state_dict_metadata"].items():
        *parents, last = (metadata.state.get("planner_data") or {}).get(name, (name,))
        node = tree
        for key in parents:
            node = node.setdefault(key, {})
        is_tensor = item.name.endswith(".TensorStorageMetadata")
        node[last] = _tensor(name, item.state, chunks[name]) if is_tensor else read_pickled(chunks[name][()])[1]
    return {key: _with_lists(value) for key, value in tree.items()}


def _with_lists(node: Any) -> Any:
    """In DCP's paths the keys of dicts are strings, so numbers are positions in lists."""
    if type(node) is not dict or not node:
        return node
    if set(node) == set(range(len(node))):
        return [_with_lists(node[position]) for position in range(len(node))]
    return {key: _with_lists(value) for key, value in node.items()}


def typed_like(live: Any, saved: Any, is_opaque: Callable[[Any], bool]) -> Any:
    """`saved` with what DCP does not record, taken from the live value: empty dicts, a Counter, and keys' types.

    A part whose live value `is_opaque` stays as it is.
    """
    if type(saved) is list:
        known = live if isinstance(live, list | tuple) and len(live) == len(saved) else [None] * len(saved)
        return [typed_like(here, item, is_opaque) for here, item in zip(known, saved, strict=True)]
    if type(saved) is not dict or is_opaque(live):
        return saved
    live = live if isinstance(live, Mapping) else {}
    keys = {key: int(key) for key in saved if str(key).isdecimal()} | {str(key): key for key in live}
    items = {keys.get(key, key): item for key, item in saved.items()}
    items = {key: typed_like(live.get(key), item, is_opaque) for key, item in items.items()}
    items = {key: {} for key, item in live.items() if isinstance(item, dict) and not item} | items
    return Counter(items) if isinstance(live, Counter) else items


def _tensor(name: str, item: dict[str, Any], blobs: dict[tuple[int, ...], Blob]) -> LazyTensor:
    properties = item["properties"].state
    dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
    boxes = {tuple(chunk.state["offsets"]): tuple(chunk.state["sizes"]) for chunk in item["chunks"]}
    for shape in item["size"], *boxes, *boxes.values():
        limits.check_shape(shape)
    for offsets, sizes in boxes.items():
        if all(sizes) and any(at + size > end for at, size, end in zip(offsets, sizes, item["size"], strict=True)):
            raise ValueError(f"a chunk of {name} lies outside it")
    if sum(map(math.prod, boxes.values())) != math.prod(item["size"]):
        raise ValueError(f"the chunks of {name} do not add up to it")
    if sum(blob.size for blob in blobs.values()) < math.prod(item["size"]) * dtype.itemsize:
        raise ValueError(f"{name} is larger than the files that hold it")
    return _ChunkedTensor(name, tuple(item["size"]), dtype, [Box(*each) for each in boxes.items()], blobs)


class _ChunkedTensor(LazyTensor):
    """A rank reads only the chunks that hold some of its part."""

    def __init__(self, name: str, shape: Shape, dtype: torch.dtype, boxes: list[Box], blobs: dict[Shape, Blob]) -> None:
        self.shape, self.dtype = shape, dtype
        self._name, self._boxes, self._blobs = name, boxes, blobs

    def read(self) -> torch.Tensor:
        if len(self._boxes) == 1:
            return self._chunk(self._boxes[0])
        whole = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.read_part(Box.whole(self.shape), whole)
        return whole

    def read_part(self, box: Box, target: torch.Tensor) -> None:
        for chunk in self._boxes:
            if common := chunk.overlap(box):
                values = self._chunk(chunk)[common.seen_from(chunk.offsets).slices()]
                target.detach()[common.seen_from(box.offsets).slices()].copy_(values)

    def _chunk(self, box: Box) -> torch.Tensor:
        with parsing(f"The chunk of {self._name} at {box.offsets}"):
            tensor: torch.Tensor = read_pickled(self._blobs[box.offsets])[1].read()
            return tensor.view(box.sizes)
