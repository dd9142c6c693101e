"""A reader written from docs/format.md alone. It imports nothing of distckpt, torch or NumPy."""

import json
import math

import xxhash
from safetensors import deserialize

BLOCK = 262144


def unseal(file, kind):
    raw = file.read_bytes()
    fields = json.loads(raw)
    assert fields["format"] == kind and fields["version"] in (1, 3)
    assert fields["checksum"] == xxhash.xxh3_64_hexdigest(raw.partition(b"\n")[2], fields["version"] - 1)
    return fields


def item_size(dtype):
    bits = "".join(filter(str.isdigit, dtype.partition("_")[0]))
    return max(int(bits or 8) // 8, 1)


def count_cells(grid):
    if isinstance(grid, dict):
        return grid.get("flat") or len(grid["boxes"])
    return math.prod(parts for _, parts in grid)


def positions(shape, grid, cell):
    """Where the elements of a cell, in row-major order, are in the whole tensor."""
    if "flat" in grid:
        return positions([math.prod(shape)], [[0, grid["flat"]]], cell)
    ranges, digits = [range(size) for size in shape], []
    if isinstance(grid, dict):
        ranges, grid = [range(at, at + size) for at, size in zip(*grid["boxes"][cell], strict=True)], []
    for _, parts in reversed(grid):
        cell, digit = divmod(cell, parts)
        digits.insert(0, digit)
    for (dim, parts), digit in zip(grid, digits, strict=True):
        chunk = -(-len(ranges[dim]) // parts)
        ranges[dim] = ranges[dim][digit * chunk : (digit + 1) * chunk]
    found = [0]
    for size, indices in zip(shape, ranges, strict=True):
        found = [position * size + index for position in found for index in indices]
    return found


class Reader:
    def __init__(self, folder):
        self.manifest = manifest = unseal(folder / "manifest.json", "distckpt")
        self.own, self._bytes = {}, {}
        for number, shard in enumerate(manifest["shards"]):
            raw = (folder / f"{manifest['commit']['id']}-{number:05d}.safetensors").read_bytes()
            header, data = raw[: shard["header_size"]], raw[shard["header_size"] :]
            assert (len(data), xxhash.xxh3_64_hexdigest(header)) == (shard["data_size"], shard["checksum"])
            sums = [xxhash.xxh3_64_hexdigest(data[at : at + BLOCK]) for at in range(0, len(data), BLOCK)]
            assert json.loads(header[8:])["__metadata__"]["xxh3"] == "".join(sums)
            tensors = dict(deserialize(raw))
            if shard["values_of"] is not None:
                self.own[shard["values_of"]] = json.loads(bytes(tensors["values"]["data"]))
            for run in shard["runs"]:
                self._place(data, *run)

    def _place(self, data, variant, first, start, last, stop, offset):
        for index in range(first, last + 1):
            _, dtype, shape, layout = self.manifest["tensors"][index]
            grid, size = self.manifest["layouts"][layout][0], item_size(dtype)
            version, cell = divmod(variant, count_cells(grid))
            elements = self._bytes.setdefault((index, version), {})
            wanted = slice(start if index == first else 0, stop if index == last else None)
            for position in positions(shape, grid, cell)[wanted]:
                elements[position], offset = data[offset : offset + size], offset + size

    def tensor(self, name, rank=None):
        """Its dtype, shape and bytes, as `rank` saved it or else as the lowest rank did."""
        choices = [
            (rank not in ranks, ranks[0], index, version)
            for index, record in enumerate(self.manifest["tensors"])
            if record[0] == name
            for version, ranks in enumerate(self.manifest["layouts"][record[3]][1])
        ]
        *_, index, version = min(choices)
        elements = self._bytes.get((index, version), {})
        return *self.manifest["tensors"][index][1:3], b"".join(elements[at] for at in range(len(elements)))

    def entry(self, name, rank=None):
        return self.value(self.own.get(rank, {}).get(name, self.manifest["entries"][name]), rank)

    def value(self, node, rank):
        """Enough tags for modules, optimizers and simple values."""
        if isinstance(node, dict):
            return {key: self.value(item, rank) for key, item in node.items()}
        if not isinstance(node, list):
            return node
        if node[0] == "tensor":
            return self.tensor(node[1], rank)
        fields = [self.value(field, rank) for field in node[1:]]
        if node[0] in ("module", "optimizer"):
            return fields[0]["state"]
        if node[0] in ("stateful", "per_rank"):
            return fields[0]
        return {"list": list, "tuple": tuple}[node[0]](fields)
