"""Copy checked bytes of a shard into the tensors that want them."""

import ctypes
from collections.abc import Sequence
from itertools import accumulate

import torch

from distckpt.errors import CheckpointError
from distckpt.format.geometry import Box, boxes_of_range
from distckpt.format.manifest import ITEM_SIZES, Manifest
from distckpt.restore.plan import Extent, Needs, find_extents, needs_of, touching
from distckpt.state import tensors
from distckpt.state.targets import Target
from distckpt.state.tensors import DTYPE_NAMES, DTYPES, MEMORY, as_integers

_SMALL = 64 << 10  # bytes that are quicker to copy than to release the GIL for


class Scatter:
    def __init__(self, manifest: Manifest, targets: Sequence[Target]) -> None:
        self._manifest, self._targets = manifest, targets
        self._extents = find_extents(manifest, ((record, version, box) for record, version, _, box in targets))
        self._reach = {shard: list(accumulate((e.end for e in found), max)) for shard, found in self._extents.items()}
        # Kernels that are still queued, on any stream, may use the targets' memory. Later ones follow the caller's.
        self._streams = {d: torch.cuda.current_stream(d) for d in {t.local.device for t in targets if t.local.is_cuda}}
        for device in self._streams:
            torch.cuda.synchronize(device)

    def needs(self) -> list[Needs]:
        """In two parts, since all ranks tend to share the first: whole tensors that were stored once, and the rest."""
        tensors, layouts = self._manifest.tensors, self._manifest.layouts
        common = [
            box.sizes == tensors[record].shape and len(layouts[tensors[record].layout].versions) == 1
            for record, _, _, box in self._targets
        ]
        return [
            needs_of({shard: [e for e in found if common[e.target] == kind] for shard, found in self._extents.items()})
            for kind in (True, False)
        ]

    def __call__(self, shard: int, offset: int, data: memoryview) -> None:
        """`data` is the shard's data from `offset`. Several threads may call this at once."""
        if shard not in self._extents:  # it is read only to be checked
            return
        address, end = ctypes.addressof(ctypes.c_char.from_buffer(data)), offset + len(data)
        for extent in touching(self._extents[shard], self._reach[shard], offset, end):
            start, stop, target, first, cell = extent
            record, _, local, box = self._targets[target]
            dtype = self._manifest.tensors[record].dtype
            size = ITEM_SIZES[dtype]
            if start < offset or stop > end:
                start, stop = max(offset, start), min(end, stop)
                first += (start - extent.offset) // size
            shift = 0 if cell == box else _shift(cell, box)
            if shift is not None and tensors.is_host_memory(local) and _as_stored(local, dtype):
                if not (base := local.data_ptr()):
                    raise CheckpointError(f"the memory of {self._manifest.tensors[record].name} has been freed")
                at = base + (first + shift) * size
                if stop - start < _SMALL:
                    MEMORY[at - 1 : at - 1 + stop - start] = data[start - offset : stop - offset]
                else:
                    ctypes.memmove(at, address + start - offset, stop - start)
            else:
                source = torch.frombuffer(data[start - offset : stop - offset], dtype=torch.uint8).view(DTYPES[dtype])
                if local.is_cuda:  # this thread starts on GPU 0 and its default stream
                    with torch.cuda.device(local.device), torch.cuda.stream(self._streams[local.device]):
                        _copy_boxes(source, first, extent, local, box)
                else:
                    _copy_boxes(source, first, extent, local, box)


def _as_stored(local: torch.Tensor, dtype: str) -> bool:
    return DTYPE_NAMES[local.dtype] == dtype and not local.is_conj() and not local.is_neg()


def _shift(cell: Box, box: Box) -> int | None:
    """What to add to a position in the cell to get that in the box, if the two differ only in their rows."""
    if cell.offsets[1:] != box.offsets[1:] or cell.sizes[1:] != box.sizes[1:]:
        return None
    return (cell.offsets[0] - box.offsets[0]) * torch.Size(cell.sizes[1:]).numel()


def _copy_boxes(source: torch.Tensor, first: int, extent: Extent, local: torch.Tensor, box: Box) -> None:
    """The path of torch operations alone: any device, strides, dtype and cut. On return `source` has been read."""
    destination, used = local.detach(), 0
    if source.dtype == local.dtype and not local.is_conj() and not local.is_neg():
        source, destination = as_integers(source), as_integers(local)
    with torch.inference_mode(local.is_inference()):
        for within in boxes_of_range(extent.cell.sizes, first, first + len(source)):
            have = Box(tuple(a + b for a, b in zip(within.offsets, extent.cell.offsets, strict=True)), within.sizes)
            values = source[used : (used := used + torch.Size(have.sizes).numel())].view(have.sizes)
            if part := have.overlap(box):
                destination[part.seen_from(box.offsets).slices()].copy_(values[part.seen_from(have.offsets).slices()])
