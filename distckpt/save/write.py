"""Make staged shards durable, with their copies. Runs on the writer thread."""

import socket
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from distckpt.background import Workers
from distckpt.comm.ranks import members
from distckpt.errors import CheckpointError, PeerError
from distckpt.format.manifest import Commit, Manifest, Shard, dump_manifest
from distckpt.format.schema import parse
from distckpt.format.shard import chunks, fill_header, values_file
from distckpt.format.trees import Node
from distckpt.progress import Meter
from distckpt.run.copies import Copy, Original, exchange, plan_copies
from distckpt.run.folder import shard_name, step_folder
from distckpt.run.run import Run
from distckpt.save.plan import Plan, PlannedShard
from distckpt.save.stage import Staged
from distckpt.save.trees import UnitedTrees, unite_trees
from distckpt.storage import Storage

WRITE_THREADS = 3


@dataclass(frozen=True)
class Draft:
    """A checkpoint that is yet to be written. Its commit lacks the sizes."""

    commit: Commit
    trees: dict[str, Node]
    frozen: dict[str, str]
    plan: Plan
    staged: Sequence[Staged]

    def release(self) -> None:
        """Its staging memory may be used again."""
        _release(self.staged)


@dataclass(frozen=True)
class OwnFiles:
    """The shards that this rank writes for one save, copies of other ranks' included."""

    run: Run
    folder: str
    sizes: dict[str, int]  # by name

    def check_present(self) -> None:
        """Each rank looks at its own, so that none depends on seeing another's write."""
        storage = self.run.storage
        for name, size in self.sizes.items():
            try:
                with closing(storage.open(name, cached=True)) as reader:
                    found = reader.size
            except FileNotFoundError:
                raise CheckpointError(f"{storage.path(name)} vanished before the commit") from None
            if found != size:
                raise CheckpointError(f"{storage.path(name)} has {found:,} bytes, and {size:,} were written")

    @contextmanager
    def removed_on_failure(self) -> Iterator[None]:
        """Around collectives that come before the manifest: a save that fails makes room for the next."""
        try:
            yield
        except PeerError:
            raise
        except CheckpointError:
            with suppress(OSError):
                for name in self.sizes:
                    self.run.storage.remove(name)
                self.run.storage.remove_folder(self.folder)
            self.run.group.barrier("remove the shards of a failed save")
            raise


@dataclass(frozen=True)
class Written:
    """A checkpoint whose shards are all on disk, and which lacks only its manifest."""

    commit: Commit
    draft: Draft
    trees: UnitedTrees
    own_files: OwnFiles
    shard_sizes: list[int]
    records: list[Any]  # of all shards, as plain data: only the ranks that write a manifest need to parse them

    def manifest_for(self, commit: Commit) -> bytes:
        plan, shards = self.draft.plan, parse(tuple[Shard, ...], self.records)
        manifest = Manifest(commit, {}, self.trees.own_entries, self.draft.frozen, plan.layouts, (), shards)
        return dump_manifest(manifest, self.trees.format_version, entries=self.trees.entries, tensors=plan.tensors_json)


@dataclass(frozen=True)
class _Sizes:
    sizes: list[int]


@dataclass(frozen=True)
class _Records:
    shards: Any  # each a Shard


class ShardWriter:
    """Writes the shards of each save to a run's directory. It belongs to the writer thread; `write` is collective."""

    def __init__(self, run: Run, copies: int, meter: Meter) -> None:
        self._run = run
        self._meter = meter
        self._copies = copies
        self._threads = Workers("write", WRITE_THREADS)
        self._copy_plan: tuple[list[Original], list[Copy]] = [], []

    def close(self) -> None:
        self._threads.close()

    def write(self, draft: Draft) -> Written:
        group, folder = self._run.group, step_folder(draft.commit.step)
        name = partial(shard_name, folder, draft.commit.id)
        trees = unite_trees(group, draft.trees)
        own_trees = {entry: tree for entry, tree in draft.trees.items() if entry in trees.own_entries}
        staged = [*draft.staged, *_own_values(own_trees)]

        gathered = group.all_gather("number the shards", lambda: [_Sizes([file.shard.size for file in staged])])
        by_rank = [each.sizes for each in gathered.by_rank(_Sizes).values()]
        sizes = [size for each in by_rank for size in each]
        files = dict(enumerate(staged, start=sum(map(len, by_rank[: group.rank]))))
        copies = self._plan_copies(by_rank)
        own = [*files, *(copy.number for copy in copies if copy.receiver == group.rank)]
        own_files = OwnFiles(self._run, folder, {name(number): sizes[number] for number in own})

        sent = [*files, *(copy.number for copy in copies if copy.number in files)]
        measuring = self._meter.measuring(f"Saving step {draft.commit.step}", sum(sizes[number] for number in sent))
        with own_files.removed_on_failure(), measuring:
            gathered = group.all_gather("write the shards", lambda: [_Records(self._write_shards(files, copies, name))])
        records = [record for each in gathered.by_rank(_Records).values() for record in each.shards]
        commit = replace(draft.commit, nbytes=sum(sizes), shard_count=len(sizes))
        return Written(commit, draft, trees, own_files, sizes, records)

    def _plan_copies(self, sizes: list[list[int]]) -> list[Copy]:
        if self._copies == 1:
            return []
        places = [self._run.places[index] for index in self._run.place_numbers]
        disk_of = {rank: place.disk for place in places for rank in members(place.ranks)}
        files = [(rank, size) for rank, each in enumerate(sizes) for size in each]
        # Rounded, so that a few bytes more among a rank's own values need no new plan.
        originals = [
            Original(n, size | 0xFFFFF, rank, frozenset([disk_of[rank]])) for n, (rank, size) in enumerate(files)
        ]
        if originals != self._copy_plan[0]:
            self._copy_plan = originals, plan_copies(originals, places, self._copies, self._run.disks)
        return self._copy_plan[1]

    def _write_shards(self, files: dict[int, Staged], copies: list[Copy], name: Callable[[int], str]) -> list[Shard]:
        """Returns or raises only when no thread uses the files' memory any more."""
        group, storage, host = self._run.group, self._run.storage, socket.gethostname()
        hashing = threading.Lock()
        sealed: dict[int, Future[Shard]] = {number: Future() for number in files}
        uses = {number: [None] * (1 + sum(copy.number == number for copy in copies)) for number in files}

        def parts(number: int) -> Iterator[memoryview]:
            file, header_size = files[number].file.result(), len(files[number].shard.header)
            for part in (file[:header_size], *chunks(file[header_size:])):
                yield part
                group.report_progress()
                self._meter.add(len(part))

        def done_with(number: int) -> None:
            uses[number].pop()
            if not uses[number]:
                _release([files[number]])

        def write(number: int) -> None:
            shard = files[number].shard
            try:
                file = files[number].file.result()
                with hashing:  # one at a time, so that the disk has the first shard sooner
                    checksum = fill_header(file, len(shard.header))
                values_of = None if shard.runs else group.rank
                sealed[number].set_result(
                    Shard(host, len(shard.header), shard.data_size, checksum, shard.runs, values_of)
                )
                write_file(storage, name(number), parts(number))
            except Exception as error:
                if not sealed[number].done():
                    sealed[number].set_exception(error)
                raise
            finally:
                done_with(number)

        def sending(number: int) -> Iterator[memoryview]:
            try:
                yield from parts(number)
            finally:
                done_with(number)

        writes = [self._threads.submit(partial(write, number)) for number in files]
        storages = {self._run.places[place].disk: each.storage for place, each in self._run.folders.items()}
        copying = exchange(group, copies, lambda number: (sealed[number].result(), sending(number)), storages, name)
        for future in writes:
            group.channel.detector.finish(future, group.channel.name, group.channel.operation)
        for failure in filter(None, [*(future.exception() for future in writes), *(error for _, error in copying)]):
            raise failure
        return [future.result() for future in sealed.values()]


def _release(files: Iterable[Staged]) -> None:
    for file in files:
        with suppress(InvalidStateError):
            file.released.set_result(None)


def _own_values(trees: dict[str, Node]) -> list[Staged]:
    if not trees:
        return []
    file, header_size = values_file(trees)
    staged = Staged(PlannedShard([], (), bytes(file[:header_size]), len(file) - header_size))
    staged.file.set_result(file)
    return [staged]


def write_file(storage: Storage, name: str, blocks: Iterable[bytes | memoryview]) -> None:
    try:
        storage.write(name, blocks)
    except OSError as error:
        raise CheckpointError(f"cannot write {storage.path(name)}: {error}") from error
