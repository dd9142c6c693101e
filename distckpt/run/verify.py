"""Check every copy of every file of a checkpoint, and repair what is damaged. For a group of one."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

from distckpt.background import Workers
from distckpt.errors import CheckpointError, CorruptCheckpointError
from distckpt.format.manifest import Commit, Shard
from distckpt.format.shard import BLOCK, CHUNK, SUM, blocks_in, checksums, parse_header, read_header
from distckpt.run.catalog import Catalog
from distckpt.run.folder import LABELS, MANIFEST, inside, is_damage, shard_name
from distckpt.run.labels import write_labels
from distckpt.run.replicate import Goal, needs_replication, replicate
from distckpt.run.run import DIRECTORY, Run
from distckpt.run.stored import StoredCheckpoint, parse_manifest_of, read_manifest
from distckpt.storage import Storage, aligned_buffer

_SPAN = 16 * CHUNK  # what one thread takes at a time, so that even a single shard keeps the disk's queue full
_THREADS = 4
_STOP_SECONDS = 2.0

Inspect = Callable[[int, int, memoryview], None]  # is shown each checked chunk once: its shard, its offset, its bytes


@dataclass
class Findings:
    problems: dict[str, str] = field(default_factory=dict)  # what is wrong, by the path of the file
    damaged: set[tuple[int, int]] = field(default_factory=set)  # (shard, place)
    nbytes: int = 0  # that were read


@dataclass(frozen=True)
class _Span:
    """A stretch of one copy of one shard."""

    number: int
    place: int
    start: int
    stop: int
    inspect: Inspect | None


def verify(
    run: Run,
    catalog: Catalog,
    commit: Commit,
    inspector: Callable[[StoredCheckpoint], Inspect] | None = None,
    report: Callable[[int, int], None] = lambda done, total: None,
) -> Findings:
    findings = Findings(_check_small_files(run, catalog, commit))
    try:
        stored = StoredCheckpoint.fetch(run, catalog, commit)
    except CorruptCheckpointError as failure:
        findings.problems = findings.problems or {run.info(catalog, commit).path: str(failure)}
        return findings
    present = catalog.holders(commit, any_size=True)
    for number, shard in enumerate(stored.manifest.shards):
        if not present[number]:
            path = shard_name(run.info(catalog, commit).path, commit.id, number)
            findings.problems[path] = (
                f"{path} is missing, unless a folder that was not named has it ({shard.host} wrote it)"
            )
    spans = list(_spans(stored, present, inspector(stored) if inspector else None))
    total = sum(span.stop - span.start for span in spans)
    for span, error in zip(spans, _check_all(stored, spans), strict=True):
        storage = run.folders[span.place].storage
        path = storage.path(stored.shard_name(span.number))
        if error:
            said = isinstance(error, CorruptCheckpointError)
            findings.problems.setdefault(path, str(error) if said else f"{path} cannot be read: {error}")
            if is_damage(error, storage.remote):
                findings.damaged.add((span.number, span.place))
        findings.nbytes += span.stop - span.start
        report(findings.nbytes, total)
    return findings


def repair(run: Run, catalog: Catalog, commit: Commit, findings: Findings) -> bool:
    """Write damaged and missing files anew from good copies, in the folders that hold the checkpoint.

    Each shard gets as many copies as the best-kept one has, and at least two. Returns whether anything was written.
    """
    name = catalog.folders[commit.id]
    found = {place: listing[name] for place, listing in enumerate(catalog.listings) if name in listing}
    disks = [place for place, folder in found.items() if folder.holds(commit) or commit.id in folder.shards]
    for place in disks:
        write_labels(run.folders[place], {name: found[place]}, catalog.labels)
    goal = Goal(DIRECTORY, max([2, *map(len, catalog.holders(commit, any_size=True))]), disks)
    if not needs_replication(run, catalog, commit, goal, findings.damaged):
        return any(folder.labels and folder.labels.is_damaged for folder in found.values())
    replicate(StoredCheckpoint.fetch(run, catalog, commit), goal, findings.damaged)
    return True


def unreadable_manifests(run: Run, catalog: Catalog) -> dict[str, str]:
    """What is wrong, by path, in the step folders that no readable manifest accounts for."""
    return {
        run.folders[place].storage.path(inside(name, MANIFEST)): problem
        for name in catalog.uncommitted
        for place, listing in enumerate(catalog.listings)
        if name in listing and (problem := listing[name].problem)
    }


def _check_small_files(run: Run, catalog: Catalog, commit: Commit) -> dict[str, str]:
    name, problems = catalog.folders[commit.id], {}
    for place, listing in enumerate(catalog.listings):
        if not (found := listing.get(name)):
            continue
        folder = run.folders[place]
        manifest, labels = folder.storage.path(inside(name, MANIFEST)), folder.storage.path(inside(name, LABELS))
        if found.problem:
            problems[manifest] = found.problem
        elif found.holds(commit):
            try:
                parse_manifest_of(commit, read_manifest(folder, name), folder.storage.path(name))
            except CheckpointError as error:
                problems[manifest] = str(error)
        if found.labels and found.labels.is_damaged:
            problems[labels] = f"{labels} is damaged: pin or unpin step {commit.step} to write it again"
    return problems


def _spans(stored: StoredCheckpoint, present: list[list[int]], inspect: Inspect | None) -> Iterator[_Span]:
    for number, (shard, places) in enumerate(zip(stored.manifest.shards, present, strict=True)):
        for place in places:
            # Reading any span of a file of the wrong size reports that size.
            size = shard.data_size if place in stored.holders[number] else 1
            for start in range(0, max(size, 1), _SPAN):
                # The other copies hold the same values.
                yield _Span(number, place, start, min(start + _SPAN, size), inspect if place == places[0] else None)


def _check_all(stored: StoredCheckpoint, spans: list[_Span]) -> Iterator[Exception | None]:
    """What is wrong with each span, in order. The threads stop early if the caller does."""
    threads = Workers("verify", _THREADS)
    stopped = False

    def check(span: _Span) -> Exception | None:
        storage, shard = stored.run.folders[span.place].storage, stored.manifest.shards[span.number]
        try:
            if not stopped:
                _check_span(storage, stored.shard_name(span.number), shard, span)
        except (CorruptCheckpointError, OSError, EOFError) as error:
            return error
        return None

    try:
        for job in [threads.submit(partial(check, span)) for span in spans]:
            yield job.result()
    finally:
        stopped = True
        threads.close()
        threads.join(_STOP_SECONDS)


def _check_span(storage: Storage, name: str, shard: Shard, span: _Span) -> None:
    path = storage.path(name)
    with closing(storage.open(name)) as reader:
        sums = parse_header(read_header(reader, shard, path), shard, path)
        buffer = aligned_buffer(min(CHUNK, span.stop - span.start))
        for at in range(span.start, span.stop, CHUNK):
            chunk = buffer[: span.stop - at]
            reader.read_into(shard.header_size + at, chunk)
            if checksums(chunk) != sums[at // BLOCK * SUM : blocks_in(at + len(chunk)) * SUM]:
                raise CorruptCheckpointError(
                    f"{path} is damaged: bytes {at:,} to {at + len(chunk):,} fail their checksum"
                )
            if span.inspect:
                span.inspect(span.number, at, chunk)
