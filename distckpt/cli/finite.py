"""Count NaNs and infinities in a checkpoint's bytes while `verify` reads them. Imports torch."""

from bisect import bisect_right
from math import prod
from typing import Any

import torch

from distckpt.format.geometry import cell_box, cell_count
from distckpt.format.manifest import Manifest
from distckpt.tensors.sharding import DTYPES


class Census:
    def __init__(self, manifest: Manifest) -> None:
        self._found: list[tuple[str, int, int]] = []
        # For each shard, where its floats end and start, their dtype, and whose they are.
        self._floats: list[list[tuple[int, int, torch.dtype, str]]] = [[] for _ in manifest.shards]
        for index, record in enumerate(manifest.tensors):
            if not record.dtype.startswith(("float", "bfloat", "complex")) or record.dtype.startswith("float4"):
                continue
            dtype, (grid, versions) = DTYPES[record.dtype], manifest.layouts[record.layout]
            for variant in range(cell_count(grid) * len(versions)):
                version, cell = divmod(variant, cell_count(grid))
                name = f"{record.name} (rank {versions[version][0]})" if manifest.differs(record.name) else record.name
                for shard, segment in manifest.locate(index, variant, prod(cell_box(record.shape, grid, cell).sizes)):
                    end = segment.offset + (segment.stop - segment.start) * dtype.itemsize
                    self._floats[shard].append((end, segment.offset, dtype, name))
        for floats in self._floats:
            floats.sort(key=lambda each: each[0])

    def look(self, shard: int, at: int, chunk: memoryview) -> None:
        """Take in a chunk of a shard's data. Several threads may call this at once."""
        floats = self._floats[shard]
        for index in range(bisect_right(floats, at, key=lambda each: each[0]), len(floats)):
            end, start, dtype, name = floats[index]
            if start >= at + len(chunk):
                break
            values = torch.frombuffer(chunk[max(start - at, 0) : end - at], dtype=dtype.to_real())
            values = values.float() if dtype.itemsize == 1 else values
            # A finite sum proves that every value is finite, and costs far less than a mask.
            if not values.sum().isfinite():
                self._found.append((name, int(values.isnan().sum()), int(values.isinf().sum())))

    def rows(self) -> list[dict[str, Any]]:
        rows: dict[str, dict[str, Any]] = {}
        for name, nans, infs in sorted(self._found):
            row = rows.setdefault(name, {"tensor": name, "nan": 0, "inf": 0})
            row["nan"] += nans
            row["inf"] += infs
        return [row for row in rows.values() if row["nan"] or row["inf"]]
