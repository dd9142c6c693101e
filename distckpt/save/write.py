"""Make staged shards durable, with their copies, and commit them. Runs on the writer thread."""

import socket
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

from xxhash import xxh3_64_hexdigest

from distckpt.background import Workers
from distckpt.comm import Group
from distckpt.comm.ranks import lowest, members
from distckpt.errors import CheckpointError, PeerError
from distckpt.format.manifest import Commit, Manifest, Shard, dump_manifest
from distckpt.format.schema import Json, json_object, parse, to_json
from distckpt.format.shard import chunks, fill_header, values_file
from distckpt.format.trees import version_for
from distckpt.run.catalog import Catalog
from distckpt.run.copies import Copy, Original, exchange, plan_copies
from distckpt.run.disks import Disks
from distckpt.run.folder import MANIFEST, inside, shard_name, step_folder
from distckpt.save.plan import Plan, PlannedShard
from distckpt.save.stage import Staged
from distckpt.state.decode import tag_of
from distckpt.state.encode import Node
from distckpt.state.merge import merge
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


def unite_trees(group: Group, trees: dict[str, Node]) -> tuple[Json, tuple[str, ...], int]:
    """Collective. The trees for the manifest, the entries in which ranks differ, and the format version for them all.

    Equal trees do not travel.
    """
    texts: dict[str, Json] = {}

    def encode() -> list[Any]:
        texts.update((name, to_json(tree)) for name, tree in trees.items())
        return [[name, xxh3_64_hexdigest(text.encode()), version_for(text)] for name, text in texts.items()]

    digests = group.agree_on_parts(encode)
    version = max((needed for (_, _, needed), _ in digests), default=1)
    holders: dict[str, list[int]] = {}
    for (name, _, _), ranks in digests:
        holders.setdefault(name, []).append(ranks)
    travelling = [name for name, masks in holders.items() if masks != [group.everyone]]
    if not travelling:
        return json_object(texts), (), version

    def parts() -> Iterator[Any]:
        for name in travelling:
            tree = trees.get(name)
            if group.rank not in map(lowest, holders[name][: 1 if tag_of(tree) == "per_rank" else None]):
                continue
            # Field by field, since under ZeRO every rank has a different state but the same groups.
            fields = tree[1].items() if tree and tag_of(tree) == "optimizer" else None
            yield from ([name, ["optimizer", {key: node}]] for key, node in fields) if fields else [[name, tree]]

    united: dict[str, Node] = {}
    for (name, tree), _ in group.agree_on_parts(parts):
        united[name] = merge(united[name], tree) if name in united else tree
    own = tuple(name for name in travelling if len(holders[name]) > 1)
    return json_object({name: united[name] if name in united else texts[name] for name in holders}), own, version


class Writer:
    def __init__(self, group: Group, disks: Disks, copies: int) -> None:
        self.group, self.disks, self.copies = group, disks, copies
        self._threads = Workers("write", WRITE_THREADS)
        self._copy_plan: tuple[list[Original], list[Copy]] = [], []

    def close(self) -> None:
        self._threads.close()

    def write(self, draft: Draft, check: Callable[[Catalog], None]) -> Commit:
        """Collective. `check` sees the directory just before the commit, and may forbid it."""
        group, storage, folder = self.group, self.disks.folder.storage, step_folder(draft.commit.step)
        name = partial(shard_name, folder, draft.commit.id)
        entries, own_entries, version = unite_trees(group, draft.trees)
        files = [
            *draft.staged,
            *_own_values({entry: tree for entry, tree in draft.trees.items() if entry in own_entries}),
        ]
        sizes = group.gather([file.shard.size for file in files])
        first = [0, *accumulate(map(len, sizes))][group.rank]
        copies = self._plan_copies(sizes)
        try:
            records = group.agree(lambda: self._write_shards(dict(enumerate(files, first)), copies, name))
            check(self.disks.survey(group))
        except PeerError:
            raise
        except CheckpointError:
            arrived = [copy.number for copy in copies if copy.receiver == group.rank]
            with suppress(OSError):  # room for the next save
                for number in (*range(first, first + len(files)), *arrived):
                    storage.remove(name(number))
                storage.remove_folder(folder)
            group.gather(None)
            raise
        commit = replace(draft.commit, nbytes=sum(map(sum, sizes)), shard_count=sum(map(len, sizes)))

        def publish() -> None:
            if self.disks.leads_disk:
                shards = parse(tuple[Shard, ...], [record for each in records for record in each])
                manifest = Manifest(commit, {}, own_entries, draft.frozen, draft.plan.layouts, (), shards)
                raw = dump_manifest(manifest, version, entries=entries, tensors=draft.plan.tensors_json)
                _write_file(storage, inside(folder, MANIFEST), [raw])
                self.disks.folder.remember(folder, commit, [shard.size for shard in shards])

        group.agree(publish)
        return commit

    def _plan_copies(self, sizes: list[list[int]]) -> list[Copy]:
        if self.copies == 1:
            return []
        disk_of = {rank: place.disk for place in self.disks.places for rank in members(place.ranks)}
        files = [(rank, size) for rank, each in enumerate(sizes) for size in each]
        # Rounded, so that a few bytes more among a rank's own values need no new plan.
        originals = [
            Original(n, size | 0xFFFFF, rank, frozenset([disk_of[rank]])) for n, (rank, size) in enumerate(files)
        ]
        if originals != self._copy_plan[0]:
            self._copy_plan = originals, plan_copies(originals, self.disks.places, self.copies)
        return self._copy_plan[1]

    def _write_shards(self, files: dict[int, Staged], copies: list[Copy], name: Callable[[int], str]) -> list[Any]:
        """Returns or raises only when no thread uses the files' memory any more."""
        group, storage, host = self.group, self.disks.folder.storage, socket.gethostname()
        hashing = threading.Lock()
        sealed: dict[int, Future[Shard]] = {number: Future() for number in files}
        uses = {number: [None] * (1 + sum(copy.number == number for copy in copies)) for number in files}

        def parts(number: int) -> Iterator[memoryview]:
            file, header_size = files[number].file.result(), len(files[number].shard.header)
            for part in (file[:header_size], *chunks(file[header_size:])):
                yield part
                group.report_progress()

        def done_with(number: int) -> None:
            uses[number].pop()
            if not uses[number]:
                release([files[number]])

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
                _write_file(storage, name(number), parts(number))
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
        failures: list[BaseException | None] = []
        try:
            exchange(group, copies, lambda number: (sealed[number].result(), sending(number)), storage, name)
        except PeerError:
            raise
        except Exception as error:
            failures.append(error)
        for future in writes:
            group.channel.detector.finish(future, group.channel.name, group.channel.operation)
        for failure in filter(None, [*(future.exception() for future in writes), *failures]):
            raise failure
        return [vars(future.result()) for future in sealed.values()]


def release(files: Iterable[Staged]) -> None:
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


def _write_file(storage: Storage, name: str, blocks: Iterable[bytes | memoryview]) -> None:
    try:
        storage.write(name, blocks)
    except OSError as error:
        raise CheckpointError(f"cannot write {storage.path(name)}: {error}") from error
