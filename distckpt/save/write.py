"""Make staged shards durable, with their copies. Runs on the writer thread."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from distckpt.background import Workers
from distckpt.comm.ranks import members
from distckpt.errors import CheckpointError, PeerError
from distckpt.format.manifest import Commit
from distckpt.format.shard import chunks
from distckpt.progress import Meter
from distckpt.run.copies import Copy, Original, exchange, plan_copies
from distckpt.run.folder import shard_name, step_folder
from distckpt.run.run import Run
from distckpt.save.shards import Draft, HashedShards, NumberedShards, number_shards, release
from distckpt.storage import Storage

WRITE_THREADS = 3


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

    shards: HashedShards
    own_files: OwnFiles

    @property
    def commit(self) -> Commit:
        return self.shards.commit

    @property
    def shard_sizes(self) -> list[int]:
        return self.shards.numbered.all_sizes

    def manifest_for(self, commit: Commit) -> bytes:
        return self.shards.manifest_for(commit)


class ShardWriter:
    """Writes the shards of each save to a run's directory. For the writer thread; all but `close` is collective."""

    def __init__(self, run: Run, copies: int, meter: Meter) -> None:
        self._run = run
        self._meter = meter
        self._copies = copies
        self._threads = Workers("write", WRITE_THREADS)
        self._hasher = Workers("hash")
        self._copy_plan: tuple[list[Original], list[Copy]] = [], []

    def close(self) -> None:
        self._threads.close()
        self._hasher.close()

    def number(self, draft: Draft) -> NumberedShards:
        """The shards are then being hashed, here or by the snapshot that the draft is staged in."""
        if draft.from_snapshot:
            return draft.from_snapshot.result()
        numbered = number_shards(self._run.group, draft)
        self._hasher.submit(numbered.hash_all)
        return numbered

    def write(self, numbered: NumberedShards) -> Written:
        group, commit, files, sizes = self._run.group, numbered.draft.commit, numbered.own, numbered.all_sizes
        folder = step_folder(commit.step)
        name = partial(shard_name, folder, commit.id)
        copies = self._plan_copies(numbered.sizes)
        own = [*files, *(copy.number for copy in copies if copy.receiver == group.rank)]
        own_files = OwnFiles(self._run, folder, {name(number): sizes[number] for number in own})

        sent = [*files, *(copy.number for copy in copies if copy.number in files)]
        measuring = self._meter.measuring(f"Saving step {commit.step}", sum(sizes[number] for number in sent))
        with own_files.removed_on_failure(), measuring:
            shards = numbered.gather(group, "write the shards", partial(self._write_shards, numbered, copies, name))
        return Written(shards, own_files)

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

    def _write_shards(self, numbered: NumberedShards, copies: list[Copy], name: Callable[[int], str]) -> None:
        """Returns or raises only when no thread uses the files' memory any more."""
        group, storage, files, hashed = self._run.group, self._run.storage, numbered.own, numbered.hashed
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
                release([files[number]])

        def write(number: int) -> None:
            try:
                hashed[number].result()
                write_file(storage, name(number), parts(number))
            finally:
                done_with(number)

        def sending(number: int) -> Iterator[memoryview]:
            try:
                yield from parts(number)
            finally:
                done_with(number)

        writes = [self._threads.submit(partial(write, number)) for number in files]
        storages = {self._run.places[place].disk: each.storage for place, each in self._run.folders.items()}
        copying = exchange(group, copies, lambda number: (hashed[number].result(), sending(number)), storages, name)
        for future in writes:
            group.channel.detector.finish(future, group.channel.name, group.channel.operation)
        for failure in filter(None, [*(future.exception() for future in writes), *(error for _, error in copying)]):
            raise failure


def write_file(storage: Storage, name: str, blocks: Iterable[bytes | memoryview]) -> None:
    try:
        storage.write(name, blocks)
    except OSError as error:
        raise CheckpointError(f"cannot write {storage.path(name)}: {error}") from error
