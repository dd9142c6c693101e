"""Copy checked bytes of a shard into the tensors that want them."""

import ctypes
from collections.abc import Sequence
from itertools import accumulate

import torch

from distckpt.errors import CheckpointError
from distckpt.format.geometry import Box, boxes_of_range
from distckpt.format.manifest import ITEM_SIZES, Manifest
from distckpt.restore.plan import Needs, ReadExtent, find_extents, needs_of, touching
from distckpt.state.targets import Target
from distckpt.tensors import sharding
from distckpt.tensors.conversion import check_range
from distckpt.tensors.sharding import DTYPE_NAMES, DTYPES, as_integers, memory_at

_SMALL = 64 << 10  # bytes that are quicker to copy than to release the GIL for


class Scatter:
    """Knows where each byte of a checkpoint goes on this rank. Made on the caller's thread, called by the readers."""

    def __init__(self, manifest: Manifest, targets: Sequence[Target]) -> None:
        self._manifest, self._targets = manifest, targets
        self._extents = find_extents(manifest, ((record, version, box) for record, version, _, box in targets))
        self._reach = {shard: list(accumulate((e.end for e in found), max)) for shard, found in self._extents.items()}
        # Asked here, since some of these questions release the GIL, which the readers would then have to wait for.
        self._by_address = [_takes_bytes(each.local, manifest.tensors[each.record].dtype) for each in targets]
        # Kernels that are still queued, on any stream, may use the targets' memory. Later ones follow the caller's.
        self._streams = {d: torch.cuda.current_stream(d) for d in {t.local.device for t in targets if t.local.is_cuda}}
        for device in self._streams:
            torch.cuda.synchronize(device)

    def devices(self) -> list[torch.device]:
        """Where blocks for all ranks may arrive, the best first. A rank with several GPUs has none that is its own."""
        return [*(self._streams if len(self._streams) == 1 else ()), torch.device("cpu")]

    def needs(self) -> list[Needs]:
        """In three parts, so that ranks can share the first two: whole tensors, slices, and a rank's own versions."""
        parts = [self._part_of(target) for target in self._targets]
        return [
            needs_of({shard: [e for e in found if parts[e.target] == part] for shard, found in self._extents.items()})
            for part in ("whole", "slice", "own")
        ]

    def _part_of(self, target: Target) -> str:
        record = self._manifest.tensors[target.record]
        if len(self._manifest.layouts[record.layout].versions) > 1:
            return "own"
        return "whole" if target.box.sizes == record.shape else "slice"

    def __call__(self, shard: int, offset: int, data: memoryview) -> None:
        """`data` is the shard's data from `offset`. Several threads may call this at once."""
        if shard not in self._extents:  # it is read only to be checked
            return
        address, end = ctypes.addressof(ctypes.c_char.from_buffer(data)), offset + len(data)
        for_gpus: dict[torch.device, list[ReadExtent]] = {}
        for extent in touching(self._extents[shard], self._reach[shard], offset, end):
            start, stop, target, first, cell = extent
            record, _, local, box = self._targets[target]
            size = ITEM_SIZES[self._manifest.tensors[record].dtype]
            if start < offset or stop > end:
                start, stop = max(offset, start), min(end, stop)
                first += (start - extent.offset) // size
                extent = ReadExtent(start, stop, target, first, cell)
            shift = 0 if cell == box else _shift(cell, box)
            if shift is not None and self._by_address[target]:
                if not (base := local.data_ptr()):
                    raise CheckpointError(f"the memory of {self._manifest.tensors[record].name} has been freed")
                at = base + (first + shift) * size
                if stop - start < _SMALL:
                    memory_at(at, stop - start)[:] = data[start - offset : stop - offset]
                else:
                    ctypes.memmove(at, address + start - offset, stop - start)
            elif local.is_cuda:
                for_gpus.setdefault(local.device, []).append(extent)
            else:
                self._copy_with_torch(extent, data[start - offset : stop - offset])
        for device, extents in for_gpus.items():
            self._upload(device, extents, address - offset)

    def _upload(self, device: torch.device, extents: list[ReadExtent], origin: int) -> None:
        """Copy through one page-locked block, and wait once. The other threads go on reading meanwhile.

        `origin` is the address that the shard's data would begin at.
        """
        start, stop = min(extent.offset for extent in extents), max(extent.end for extent in extents)
        stream = self._streams[device]
        with torch.cuda.device(device), torch.cuda.stream(stream):  # this thread starts on GPU 0 and its default stream
            block = torch.empty(stop - start, dtype=torch.uint8, device="cpu", pin_memory=True)  # torch reuses these
            ctypes.memmove(block.data_ptr(), origin + start, stop - start)
            data = memory_at(block.data_ptr(), stop - start)
            try:
                for extent in extents:
                    self._copy_with_torch(extent, data[extent.offset - start : extent.end - start])
            finally:
                stream.synchronize()

    def _copy_with_torch(self, extent: ReadExtent, data: memoryview) -> None:
        record, _, local, box = self._targets[extent.target]
        source = torch.frombuffer(data, dtype=torch.uint8).view(DTYPES[self._manifest.tensors[record].dtype])
        _copy_boxes(source, extent, local, box, self._manifest.tensors[record].name)


def _takes_bytes(local: torch.Tensor, dtype: str) -> bool:
    """Whether stored bytes of this dtype can be copied to the tensor's address just as they are."""
    if not sharding.is_host_memory(local):
        return False
    return DTYPE_NAMES[local.dtype] == dtype and not local.is_conj() and not local.is_neg()


def _shift(cell: Box, box: Box) -> int | None:
    """What to add to a position in the cell to get that in the box, if the two differ only in their rows."""
    if cell.offsets[1:] != box.offsets[1:] or cell.sizes[1:] != box.sizes[1:]:
        return None
    return (cell.offsets[0] - box.offsets[0]) * torch.Size(cell.sizes[1:]).numel()


def _copy_boxes(source: torch.Tensor, extent: ReadExtent, local: torch.Tensor, box: Box, name: str) -> None:
    """The path of torch operations alone: any device, strides, dtype and cut.

    For a CUDA tensor the copies may be only queued, and `source` must stay as it is until the stream has run them.
    """
    destination, used, queued = local.detach(), 0, False
    if source.dtype == local.dtype and not local.is_conj() and not local.is_neg():
        source, destination, queued = as_integers(source), as_integers(local), local.is_cuda
    with torch.inference_mode(local.is_inference()):
        for within in boxes_of_range(extent.cell.sizes, extent.first, extent.first + len(source)):
            have = Box(tuple(a + b for a, b in zip(within.offsets, extent.cell.offsets, strict=True)), within.sizes)
            values = source[used : (used := used + torch.Size(have.sizes).numel())].view(have.sizes)
            if part := have.overlap(box):
                wanted = values[part.seen_from(have.offsets).slices()]
                place = destination[part.seen_from(box.offsets).slices()]
                check_range(wanted, place, name)
                place.copy_(wanted, non_blocking=queued)
