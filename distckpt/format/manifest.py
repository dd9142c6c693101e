"""The manifest: what a checkpoint holds, and which shard holds each part of it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

from distckpt.errors import CheckpointError, CorruptCheckpointError
from distckpt.format.dtypes import ITEM_SIZES as ITEM_SIZES
from distckpt.format.geometry import AnyGrid, Boxes, Shape, cell_box, cell_count
from distckpt.format.nodes import Node
from distckpt.format.schema import Json, parse, plain_float
from distckpt.format.script import ScriptRecord
from distckpt.format.seal import parse_json, seal, unseal
from distckpt.format.tiling import find_flaw
from distckpt.format.trees import check_trees

MAX_MANIFEST_BYTES = 1 << 30
MAX_DIMENSIONS = 64


class TensorRecord(NamedTuple):
    name: str  # several records share a name when ranks gave it different shapes
    dtype: str
    shape: Shape
    layout: int


class Layout(NamedTuple):
    """How tensors are stored. Each cell of each version is one *variant*, numbered version * cells + cell."""

    grid: AnyGrid
    versions: tuple[tuple[int, ...], ...]  # the ranks that held each version; one version unless they differed


class ElementRun(NamedTuple):
    """One variant of consecutive tensors, from element `start` of the first to element `stop` of the last."""

    variant: int
    first: int
    start: int
    last: int
    stop: int
    offset: int  # in the shard's data


class Segment(NamedTuple):
    """Consecutive elements of one variant of one tensor."""

    tensor: int
    variant: int
    start: int
    stop: int
    offset: int  # in the shard's data


@dataclass(frozen=True)
class Shard:
    host: str
    header_size: int
    data_size: int
    checksum: str  # of the header, which holds the data's
    runs: tuple[ElementRun, ...]
    values_of: int | None  # a shard with no runs holds this rank's own trees, as JSON

    @property
    def size(self) -> int:
        return self.header_size + self.data_size


@dataclass(frozen=True)
class Job:
    """A job that has rolled its run back, with what names it from one restart to the next."""

    launchers: tuple[str, ...]  # a digest for the launcher's process on each node
    slurm_id: str | None
    requeues: int
    rollbacks: tuple[str, ...]  # what it gave `resume` as the step: a number, or "best"


@dataclass(frozen=True)
class Origin:
    """The checkpoint of another run that a run was forked from."""

    location: str  # without credentials
    run: str
    step: int


@dataclass(frozen=True)
class Commit:
    """The small part of a manifest: enough to choose among checkpoints."""

    id: str
    run: str
    parent: str | None
    sequence: int
    abandoned: tuple[tuple[int, int], ...]  # inclusive ranges of sequences that this line was rolled back over
    step: int
    created: float
    world_size: int
    nbytes: int
    shard_count: int
    metrics: dict[str, float]
    pinned: bool
    ranked_by: tuple[str, str] | None  # the metric and mode of the run's Keep
    restarts: int
    trained_seconds: float
    entries: tuple[str, ...] = ()  # their names
    given_up: tuple[str, ...] = ()  # entries of earlier commits that a `skip` has named, and that this one lacks
    nonfinite: int | None = None  # how many of its objects' tensors hold a NaN or an infinity; None if unknown
    diverged: bool = False  # one of them is a parameter that was finite when training began
    job: Job | None = None
    origin: Origin | None = None
    rollback: int = 0  # the number of the last `distckpt rollback` that its job knew of
    written_by: str | None = None  # distckpt's version

    @property
    def order(self) -> tuple[int, float, str]:
        return self.sequence, self.created, self.id

    def lacks(self, earlier: "Commit") -> set[str]:
        """The entries of an earlier commit that are lost with it."""
        return set(earlier.entries).difference(self.entries, self.given_up)

    def plain(self) -> dict[str, Any]:
        return {**vars(self), "metrics": {name: plain_float(value) for name, value in self.metrics.items()}}


@dataclass(frozen=True)
class Manifest:
    commit: Commit
    entries: dict[str, Node]  # each entry's tree; where ranks differed, the union in which the lowest rank wins
    own_entries: tuple[str, ...]  # entries of which every rank's own tree is in a shard
    frozen: dict[str, str]  # fingerprints of the parameters that Trainable left out
    layouts: tuple[Layout, ...]
    tensors: tuple[TensorRecord, ...]
    shards: tuple[Shard, ...]
    script: tuple[ScriptRecord, ...] | None = None  # of all ranks; earlier releases have none

    def find(self, name: str, rank: int | None) -> tuple[int, int]:
        """The record and version of a tensor as `rank` saved it, or else as the lowest rank did."""
        records = self.records_by_name.get(name)
        if not records:
            raise CorruptCheckpointError(f"the manifest of step {self.commit.step} lacks the tensor {name!r}")
        if len(records) == 1 and len(self.layouts[self.tensors[records[0]].layout].versions) == 1:
            return records[0], 0
        if len(records) > 1:
            records.sort(key=lambda record: self.layouts[self.tensors[record].layout].versions[0])
        for record in records if rank is not None else ():
            version = self._versions[self.tensors[record].layout].get(rank)
            if version is not None:
                return record, version
        return records[0], 0

    def differs(self, name: str) -> bool:
        """Whether ranks saved different values under this name."""
        records = self.records_by_name[name]
        return len(records) > 1 or len(self.layouts[self.tensors[records[0]].layout].versions) > 1

    def is_ambiguous(self, name: str, rank: int | None) -> bool:
        """Whether ranks saved different values under this name, none of which is this rank's."""
        return self.differs(name) and (rank is None or rank not in self.holders(name))

    def holders(self, name: str) -> set[int | None]:
        """The ranks that had a tensor of this name."""
        return {
            rank
            for record in self.records_by_name.get(name, ())
            for rank in self._versions[self.tensors[record].layout]
        }

    def held_together(self, name: str, other: str) -> bool:
        """Whether any rank had both tensors, and so would have stored them once had they been tied."""
        return bool(self.holders(name) & self.holders(other))

    def locate(self, tensor: int, variant: int, count: int) -> list[tuple[int, Segment]]:
        """The shards and segments that hold a variant of `count` elements, in order."""
        if runs := self._unopened.pop((self.tensors[tensor].layout, variant), None):
            if any(run.last > following.first for (_, run), (_, following) in pairwise(runs)):
                name = self.tensors[tensor].name
                raise CorruptCheckpointError(f"the manifest stores {name!r} or its neighbours twice")
            for number, run in runs:
                for segment in self._segments_of(run, self.shards[number]):
                    self._located.setdefault((segment.tensor, variant), []).append((number, segment))
        found = self._located.get((tensor, variant), [])
        reached = 0
        for _, segment in found:
            reached = segment.stop if segment.start == reached else -1
        if reached != count:
            raise CorruptCheckpointError(f"the manifest does not say where all of {self.tensors[tensor].name!r} is")
        return found

    def _segments_of(self, run: ElementRun, shard: Shard) -> Iterator[Segment]:
        offset, layout = run.offset, self.tensors[run.first].layout
        grid = self.layouts[layout].grid
        cell = run.variant % cell_count(grid)
        for index in range(run.first, run.last + 1):
            tensor = self.tensors[index]
            start = run.start if index == run.first else 0
            if tensor.layout != layout:
                raise CorruptCheckpointError(f"the manifest mixes layouts at {tensor.name!r}")
            stop = run.stop if index == run.last else prod(cell_box(tensor.shape, grid, cell).sizes)
            size = ITEM_SIZES[tensor.dtype]
            if start < stop:
                if offset % size or offset + (stop - start) * size > shard.data_size:
                    raise CorruptCheckpointError(f"the manifest puts {tensor.name!r} outside its shard")
                yield Segment(index, run.variant, start, stop, offset)
                offset += (stop - start) * size

    @cached_property
    def records_by_name(self) -> dict[str, list[int]]:
        records: dict[str, list[int]] = {}
        for index, tensor in enumerate(self.tensors):
            records.setdefault(tensor.name, []).append(index)
        return records

    @cached_property
    def _versions(self) -> list[dict[int | None, int]]:
        return [{rank: v for v, ranks in enumerate(layout.versions) for rank in ranks} for layout in self.layouts]

    @cached_property
    def _unopened(self) -> dict[tuple[int, int], list[tuple[int, ElementRun]]]:
        """Runs by layout and variant. Each is spelled out as segments only when needed: there are tensors x ranks."""
        runs: dict[tuple[int, int], list[tuple[int, ElementRun]]] = {}
        for run, number in sorted((run, number) for number, shard in enumerate(self.shards) for run in shard.runs):
            runs.setdefault((self.tensors[run.first].layout, run.variant), []).append((number, run))
        return runs

    @cached_property
    def _located(self) -> dict[tuple[int, int], list[tuple[int, Segment]]]:
        return {}


def dump_manifest(manifest: Manifest, version: int = 1, **encoded: Json) -> bytes:
    """`version` must hold every rank's trees. `encoded` takes the place of the fields whose text is at hand."""
    fields = {name: getattr(manifest, name) for name in Manifest.__dataclass_fields__}
    if not all(isinstance(layout.grid, tuple) for layout in manifest.layouts):
        version = max(version, 3)
    raw = seal("distckpt", {**fields, **encoded, "commit": manifest.commit.plain()}, version)
    if len(raw) > MAX_MANIFEST_BYTES:
        raise CheckpointError(f"the state's plain values take {len(raw):,} bytes: keep large data in tensors or arrays")
    return raw


def parse_commit(raw: bytes) -> tuple[Commit, list[int]]:
    """A manifest's commit and the sizes of its shards, without the cost of checking its tensors."""
    fields = unseal("distckpt", raw, without=("entries", "tensors"))
    commit = parse(Commit, fields.get("commit"))
    if "entries" not in fields["commit"]:  # earlier releases have their names only beside their trees
        commit = replace(commit, entries=tuple(parse(dict[str, Any], unseal("distckpt", raw).get("entries"))))
    sizes = [shard.size for shard in parse(tuple[Shard, ...], fields.get("shards"))]
    times = commit.created, commit.trained_seconds
    if not re.fullmatch("[0-9a-f]{8}", commit.id) or not all(0 <= time < 2**36 for time in times):
        raise ValueError("its id or its time is impossible")
    if commit.ranked_by and commit.ranked_by[1] not in ("min", "max"):
        raise ValueError("it is ranked by neither 'min' nor 'max'")
    if commit.shard_count != len(sizes):
        raise ValueError("it miscounts its shards")
    return commit, sizes


def parse_manifest(raw: bytes) -> Manifest:
    """Raises ValueError unless its trees are well formed and everything that it describes fits in its shards."""
    manifest = parse(Manifest, unseal("distckpt", raw))
    for grid, versions in manifest.layouts:
        if isinstance(grid, Boxes):
            if len(versions) != 1 or not grid.boxes or not all(all(box.sizes) for box in grid.boxes):
                raise ValueError("a list of boxes is empty, or has an empty box, or has not one version")
        elif isinstance(grid, tuple) and len(grid) > MAX_DIMENSIONS:
            raise ValueError("a layout has too many cuts")
        elif not 0 < cell_count(grid) * len(versions) <= manifest.commit.world_size:
            raise ValueError("a layout has no variants, or more than there were ranks")
    needed, tiled = 0, set()
    for name, dtype, shape, layout in manifest.tensors:
        if dtype not in ITEM_SIZES or len(shape) > MAX_DIMENSIONS or layout >= len(manifest.layouts):
            raise ValueError(f"the tensor {name!r} has an impossible dtype, shape or layout")
        grid, versions = manifest.layouts[layout]
        if isinstance(grid, Boxes):
            if (shape, layout) not in tiled and find_flaw(shape, grid.boxes):
                raise ValueError(f"the boxes of the tensor {name!r} do not make it up")
            tiled.add((shape, layout))
        elif isinstance(grid, tuple) and grid and max(grid)[0] >= len(shape):
            raise ValueError(f"the tensor {name!r} is cut along a dimension that it lacks")
        needed += prod(shape) * ITEM_SIZES[dtype] * len(versions)
    if needed != sum(shard.data_size for shard in manifest.shards if shard.runs):
        raise ValueError("its tensors and its shards differ in size")
    if not all(run.first <= run.last < len(manifest.tensors) for shard in manifest.shards for run in shard.runs):
        raise ValueError("a shard holds a tensor that is not listed")
    check_trees(manifest.entries.values(), manifest.records_by_name)
    if not manifest.entries.keys() >= set(manifest.own_entries):
        raise ValueError("it says that ranks differed in an entry that it lacks")
    return manifest


def parse_own_trees(text: bytes | bytearray, manifest: Manifest) -> dict[str, Node]:
    """One rank's trees by entry, from the shard of its values. Raises ValueError unless they are well formed."""
    trees = parse_json(text)
    if type(trees) is not dict or not trees.keys() <= manifest.entries.keys():
        raise ValueError("they are not trees of the manifest's entries")
    check_trees(trees.values(), manifest.records_by_name)
    return trees
