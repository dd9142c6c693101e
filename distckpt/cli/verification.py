"""The `verify` command: every copy of every file against its checksums."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, NamedTuple

from typer import Exit, Option

from distckpt.cli import display
from distckpt.cli.options import Folders, Json, Metric, Mode, Step
from distckpt.cli.view import View
from distckpt.errors import CheckpointError, CheckpointNotFoundError, CorruptCheckpointError
from distckpt.format.manifest import Commit, Manifest, Shard
from distckpt.format.shard import BLOCK, CHUNK, SUM, blocks_in, checksums, parse_header, read_header
from distckpt.run.folder import LABELS, MANIFEST, inside, shard_name
from distckpt.storage import Storage, aligned_buffer

_SPAN = 16 * CHUNK  # what one thread takes at a time, so that even a single shard keeps the disk's queue full
_THREADS = 4

Look = Callable[[int, memoryview], None]  # is shown each checked chunk, with its offset in the shard's data


class _Outcome(NamedTuple):
    damage: dict[str, str]  # what is wrong, by file
    non_finite: list[dict[str, Any]]
    nbytes: int


@dataclass(frozen=True)
class _Span:
    storage: Storage
    name: str
    shard: Shard
    start: int
    stop: int
    look: Look | None

    def problem(self) -> str | None:
        path = self.storage.path(self.name)
        try:
            with closing(self.storage.open(self.name)) as reader:
                sums = parse_header(read_header(reader, self.shard, path), self.shard, path)
                buffer = aligned_buffer(min(CHUNK, self.stop - self.start))
                for at in range(self.start, self.stop, CHUNK):
                    reader.read_into(self.shard.header_size + at, chunk := buffer[: self.stop - at])
                    if checksums(chunk) != sums[at // BLOCK * SUM : blocks_in(at + len(chunk)) * SUM]:
                        return f"{path} is damaged: bytes {at:,} to {at + len(chunk):,} fail their checksum"
                    if self.look:
                        self.look(at, chunk)
        except CorruptCheckpointError as error:
            return str(error)
        except (OSError, EOFError) as error:
            return f"{path} cannot be read: {error}"
        return None


def verify(
    folders: Folders,
    step: Step = None,
    metric: Metric = None,
    mode: Mode = None,
    finite: Annotated[bool, Option("--finite", help="Also report tensors that hold NaN or inf.")] = False,
    json: Json = False,
) -> None:
    """Check every checksum of every checkpoint, or of one. The status is 1 if anything is damaged."""
    view = View.of(folders)
    one = step is not None or metric or mode
    commits = [view.choose(step, metric, mode)] if one else view.catalog.commits
    names = {view.catalog.folders[commit.id] for commit in commits}
    damage = {
        storage.path(inside(name, MANIFEST)): folder.problem
        for storage, listing in zip(view.storages, view.catalog.listings, strict=True)
        for name, folder in listing.items()
        if folder.problem and (name in names or not one)
    }
    if not commits and not damage:
        raise CheckpointNotFoundError(f"{view.where} holds no distckpt checkpoint")
    results, non_finite = [], []
    for commit in commits:
        with display.progress(f"step {commit.step}") as report:
            found, tensors, nbytes = _check(view, commit, finite, report)
        status = "damaged" if found else "not finite" if tensors else "ok"
        if found and view.has_lost(commit):
            status, found = "removed meanwhile", {}
        damage |= found
        non_finite += tensors
        results.append({"step": commit.step, "status": status, "nbytes": nbytes})
    ok = not damage and not non_finite
    if json:
        damaged = [{"file": file, "problem": problem} for file, problem in damage.items()]
        display.emit(
            {"ok": ok, "checkpoints": results, "damaged": damaged, "non_finite": non_finite if finite else None}
        )
    else:
        _print(results, list(damage.values()), non_finite)
    raise Exit(0 if ok else 1)


def _print(results: list[dict[str, Any]], problems: list[str], non_finite: list[dict[str, Any]]) -> None:
    display.table([">step", ">read", "status"], [(r["step"], display.size(r["nbytes"]), r["status"]) for r in results])
    display.table([">step", "tensor", ">NaN", ">inf"], [list(tensor.values()) for tensor in non_finite])
    for problem in problems:
        display.say(problem)


def _check(view: View, commit: Commit, finite: bool, report: Callable[[int, int], None]) -> _Outcome:
    manifest, damage = _check_manifests(view, commit)
    if manifest is None:
        return _Outcome(damage, [], 0)
    census = None
    if finite:
        from distckpt.cli.finite import Census

        census = Census(manifest)
    spans: list[_Span] = []
    for number, shard in enumerate(manifest.shards):
        if not (copies := list(_spans(view, commit, number, shard, partial(census.look, number) if census else None))):
            path = shard_name(view.path(commit).rstrip("/"), commit.id, number)
            damage[path] = f"{path} is missing, unless a folder that was not named has it ({shard.host} wrote it)"
        spans += copies
    done, total, pool = 0, sum(span.stop - span.start for span in spans), ThreadPoolExecutor(_THREADS)
    try:
        for span, problem in zip(spans, pool.map(_Span.problem, spans), strict=True):
            if problem:
                damage.setdefault(span.storage.path(span.name), problem)
            report(done := done + span.stop - span.start, total)
    finally:
        pool.shutdown(cancel_futures=True)
    return _Outcome(damage, [{"step": commit.step, **row} for row in census.rows()] if census else [], total)


def _check_manifests(view: View, commit: Commit) -> tuple[Manifest | None, dict[str, str]]:
    folder, damage, manifest = view.catalog.folders[commit.id], {}, None
    for place in view.catalog.manifest_holders(commit):
        storage, labels = view.storages[place], view.catalog.listings[place][folder].labels
        try:
            manifest = view.manifest(commit, place)[1]
        except CheckpointError as error:
            damage[storage.path(inside(folder, MANIFEST))] = str(error)
        if labels and labels.revision == 0:  # what a scan puts in place of unreadable labels
            path = storage.path(inside(folder, LABELS))
            damage[path] = f"{path} is damaged: pin or unpin step {commit.step} to write it again"
    return manifest, damage


def _spans(view: View, commit: Commit, number: int, shard: Shard, look: Look | None) -> Iterator[_Span]:
    folder = view.catalog.folders[commit.id]
    for storage, listing in zip(view.storages, view.catalog.listings, strict=True):
        if folder in listing and number in listing[folder].shards.get(commit.id, ()):
            # Reading any span of a file of the wrong size reports that size.
            size = 1 if number in listing[folder].wrong_size else shard.data_size
            name = shard_name(folder, commit.id, number)
            for start in range(0, max(size, 1), _SPAN):
                yield _Span(storage, name, shard, start, min(start + _SPAN, size), look)
            look = None  # The other copies hold the same values.
