"""Give every rank the same checkpoint, though only some have its files.

Ranks that lack a file receive it into a temporary folder, once per host, and then read it like anyone else. So reading
involves no collectives: ranks may want different tensors, or want them much later.
"""

import os
import shutil
import socket
import tempfile
import weakref
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import IO

import xxhash

from distckpt.comm import Group
from distckpt.errors import CheckpointError, CheckpointNotFoundError, CorruptCheckpointError
from distckpt.run.catalog import Location, scan
from distckpt.run.folder import MANIFEST, inside, shard_name
from distckpt.storage import Storage, open_storage
from distckpt.weights.blobs import BLOCK, Blob
from distckpt.weights.downloads import cached, copy, redacted, reporting_to
from distckpt.weights.formats import SINGLE, Files
from distckpt.weights.schemes import is_local, locate
from distckpt.weights.source import Source, open_found, open_source

_ADVICE = "If each rank is meant to load a file of its own, pass collective=False."


@dataclass(frozen=True)
class _View:
    """What one rank makes of its source. It may lack some of `files`."""

    files: dict[str, str]
    step: int | None = None  # for a distckpt checkpoint
    problem: str | None = None  # why there is nothing


class _Scratch:
    """A temporary folder, which lasts as long as something may still read from it."""

    @cached_property
    def folder(self) -> Path:
        folder, owner = Path(tempfile.mkdtemp(prefix="distckpt-")), os.getpid()
        weakref.finalize(self, lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == owner else None)
        return folder

    def place(self, name: str) -> Path:
        path = self.folder / ("file" if name == SINGLE else name)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path


def open_everywhere(source: Location, checksum: str | None, group: Group) -> Source:
    """`open_source` as a collective: it succeeds on all ranks, or raises on all."""
    if group.world == 1:  # of a run in an object store it then reads only the tensors that it needs
        return group.together(lambda: open_source(source, checksum=checksum))
    sources = group.gather(str(source))
    fetcher = sources.index(str(source))

    def look() -> dict[str, object]:
        with reporting_to(group.report_progress):
            return vars(_look(source, checksum) if is_local(source) or group.rank == fetcher else _View({}))

    views = [_View(**view) for view in group.agree(look)]
    main = _main_view(views, sources)
    files: Files = {}
    for name in main.files:
        beside = os.path.join(os.path.expanduser(source), name) if is_local(source) else None
        paths = views[group.rank].files.get(name), views[fetcher].files.get(name), beside
        if path := next((path for path in paths if path and os.access(path, os.R_OK) and os.path.isfile(path)), None):
            files[name] = Path(path).absolute()
    scratch = _Scratch()
    _complete(files, list(main.files), scratch, group)

    def open_here() -> Source:
        whole = {name: files[name] for name in main.files}
        found = whole if main.step is None else _step_folder(whole, scratch)
        return replace(open_found(found, source, main.step, checksum), keep=scratch)

    return group.together(open_here)


def changing(group: Group, what: str, changes: Iterable[Callable[[], object]]) -> None:
    """Make changes that cannot be taken back, and say so if one fails."""
    try:
        group.together(lambda: [change() for change in changes])
    except CheckpointError as error:
        raise type(error)(f"{error}\n{what} is partly loaded. Do not use it before a load has succeeded.") from error


def _look(source: Location, checksum: str | None) -> _View:
    try:
        found = locate(source, checksum)
    except CheckpointNotFoundError as error:
        return _View({}, problem=str(error))
    if not isinstance(found, str):
        return _View({name: str(path) for name, path in found.items()})
    catalog = scan([storage := open_storage(found)])
    if not catalog.line():
        if catalog.problems:
            raise CorruptCheckpointError(catalog.problems[0])
        return _View({}, problem=f"{redacted(found)} holds no committed checkpoint.")
    commit = catalog.line()[0]
    folder = catalog.folders[commit.id]
    names = [inside(folder, MANIFEST), *(shard_name(folder, commit.id, number) for number in range(commit.shard_count))]
    if is_local(found):
        return _View({name: os.path.join(found, name) for name in names}, commit.step)

    def fetch(name: str) -> str:
        return str(cached(f"{found} {commit.id} {name}", "part", None, partial(_copy, storage, name)))

    return _View({name: fetch(name) for name in names}, commit.step)


def _copy(storage: Storage, name: str, file: IO[bytes]) -> None:
    def read(_: int) -> bytes:
        block = bytearray(min(BLOCK, reader.size - file.tell()))  # each read is a request, so they are large
        if block:
            reader.read_into(file.tell(), memoryview(block))
        return bytes(block)

    with closing(storage.open(name)) as reader:
        copy(read, file, reader.size, storage.path(name))


def _main_view(views: list[_View], sources: list[str]) -> _View:
    """The lowest holder's, as the others may be behind on which checkpoint of a folder is the latest."""
    holders = [rank for rank, view in enumerate(views) if view.files]
    if not holders:
        problems = " ".join(list(dict.fromkeys(view.problem for view in views if view.problem))[:3])
        raise CheckpointNotFoundError(f"No rank has the checkpoint. {problems}")
    first, main = holders[0], views[holders[0]]
    for rank in holders:
        if sources[rank] != sources[first] and list(views[rank].files) != list(main.files):
            named = f"{redacted(sources[first])} on rank {first} and {redacted(sources[rank])} on rank {rank}"
            raise CheckpointError(f"{named} are different checkpoints. {_ADVICE}")
    return main


def _complete(files: Files, names: list[str], scratch: _Scratch, group: Group) -> None:
    """Add to `files` what this rank lacks."""
    held = group.agree(lambda: {name: _sample(path) for name, path in files.items()})
    holders = {name: [rank for rank, samples in enumerate(held) if name in samples] for name in names}
    for name, ranks in holders.items():
        label = "The file" if name == SINGLE else name
        if not ranks:
            raise CorruptCheckpointError(f"{label} is part of the checkpoint, but no rank has it.")
        if others := [rank for rank in ranks if held[rank][name] != held[ranks[0]][name]]:
            raise CheckpointError(f"{label} differs between rank {ranks[0]} and rank {others[0]}. {_ADVICE}")
    hosts = group.gather(socket.gethostname())
    while any(lacking := group.gather([name for name in names if name not in files])):
        receivers = {hosts[rank]: rank for rank in reversed(range(group.world)) if lacking[rank]}

        def transfer(receivers: dict[str, int] = receivers, lacking: list[list[str]] = lacking) -> dict[str, str]:
            errors: list[Exception] = []
            for name in names:
                ranks, root = [rank for rank in receivers.values() if name in lacking[rank]], holders[name][0]
                if ranks and group.rank in (root, *ranks):
                    errors += _pass_on(files, name, held[root][name][0], scratch, group, root, ranks)
            if errors:
                raise errors[0]
            return {name: str(files[name]) for name in lacking[group.rank] if name in files}

        offers = group.agree(transfer)
        for name, path in offers[receivers[hosts[group.rank]]].items() if lacking[group.rank] else ():
            with suppress(OSError):  # another container, with the same host name, gets it in the next round
                if name not in files:
                    os.link(path, scratch.place(name))
                    files[name] = scratch.place(name)


def _pass_on(
    files: Files, name: str, size: int, scratch: _Scratch, group: Group, root: int, ranks: list[int]
) -> list[Exception]:
    """A rank whose disk fails still takes part to the end, so that the others are not left waiting."""
    errors: list[Exception] = []
    buffer = memoryview(bytearray(min(size, BLOCK)))
    for offset in range(0, size or 1, BLOCK):
        block = buffer[: size - offset]
        try:
            if group.rank == root and not errors:
                if not offset:
                    blob = Blob.of_file(files[name])
                blob.part(offset, len(block)).read_into(block)
        except (CheckpointError, OSError) as error:
            errors.append(error)
        group.broadcast(block, root, ranks)
        try:
            if group.rank != root and not errors:
                files[name] = scratch.place(name)
                with open(files[name], "ab") as target:
                    target.write(block)
        except OSError as error:
            errors.append(CheckpointError(f"Cannot keep a copy of the checkpoint: {error}. Point TMPDIR elsewhere."))
    return errors


def _sample(path: Path) -> tuple[int, str]:
    """Tells one checkpoint from another without reading all of it. Finding damage is the checksums' job."""
    blob, digest = Blob.of_file(path), xxhash.xxh3_64()
    for offset in range(0, blob.size, max(blob.size // 16, 1 << 14)):
        digest.update(blob.part(offset, blob.size - offset).read(1 << 14))
    tail = min(blob.size, 1 << 20)  # where a zip file has the checksum of each tensor
    digest.update(blob.part(blob.size - tail, tail).read())
    return blob.size, digest.hexdigest()


def _step_folder(files: Files, scratch: _Scratch) -> str:
    """One folder with all of a distckpt checkpoint's files."""
    if len({path.parent for path in files.values()}) == 1:
        return str(next(iter(files.values())).parent)
    for name, path in files.items():
        if not scratch.place(name).exists():
            scratch.place(name).symlink_to(path)
    return str(scratch.place(next(iter(files))).parent)
