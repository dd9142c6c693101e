"""Give every rank the same checkpoint of someone else's, though only some have its files.

Ranks that lack a file receive it into a temporary folder, once per host, and then read it like anyone else. So reading
involves no collectives: ranks may want different tensors, or want them much later.
"""

import os
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import xxhash

from distckpt.comm import Group
from distckpt.comm.host import host_id
from distckpt.comm.ranks import lowest
from distckpt.errors import CheckpointError, CheckpointNotFoundError, CorruptCheckpointError
from distckpt.run.run import Location, Run
from distckpt.run.select import Step
from distckpt.weights.fetch.downloads import reporting_to
from distckpt.weights.fetch.schemes import is_local, locate
from distckpt.weights.formats import training
from distckpt.weights.formats.blobs import BLOCK, Blob
from distckpt.weights.formats.files import SINGLE, Files
from distckpt.weights.source import Source, open_found

_ADVICE = "If each rank is meant to load a file of its own, pass collective=False."


@dataclass(frozen=True)
class _Asked:
    source: str


@dataclass(frozen=True)
class _SourceView:
    """What one rank finds at its source: files, of which it may lack some, or a distckpt run, or a problem."""

    files: dict[str, str] = field(default_factory=dict)  # name -> path
    run: str | None = None
    commits: list[str] = field(default_factory=list)  # the run's ids, if the ranks name different sources
    problem: str | None = None


@dataclass(frozen=True)
class _FileSample:
    """A file that a rank has."""

    name: str
    size: int
    digest: str


@dataclass(frozen=True)
class _Lack:
    host: str
    names: list[str]


@dataclass(frozen=True)
class _Received:
    paths: dict[str, str]  # by name


class _TemporaryFolder:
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


def open_everywhere(
    source: Location, group: Group, *, checksum: str | None = None, step: Step = None, whole_run: bool = False
) -> Source | str:
    """Collective. The opened files, or for a distckpt run where this rank is to look for it.

    A local source is looked at by every rank, and a URL by the lowest rank that names it.
    """
    asked = group.all_gather("source", lambda: [_Asked(str(source))]).by_rank(_Asked)
    sources = [message.source for message in asked.values()]
    fetcher = sources.index(str(source))

    def look() -> list[_SourceView]:
        if not is_local(source) and group.rank != fetcher:
            return [_SourceView()]
        with reporting_to(group.report_progress):
            return [_look(source, checksum, whole_run, with_commits=len(set(sources)) > 1)]

    views = group.all_gather("find the checkpoint", look).by_rank(_SourceView)
    main, own = _main_view(views, sources), views[group.rank]
    if main.run is not None:
        return own.run or (os.fspath(source) if is_local(source) else views[fetcher].run or main.run)

    files: Files = {}
    # A rank's random state may be on its own node alone, and no other rank needs it.
    private = training.generator_files(group.rank) if training.is_training_folder(main.files.__contains__) else []
    for name in (*main.files, *private):
        beside = os.path.join(os.path.expanduser(source), name) if is_local(source) else None
        paths = own.files.get(name), views[fetcher].files.get(name), beside
        if path := next((path for path in paths if path and os.access(path, os.R_OK) and os.path.isfile(path)), None):
            files[name] = Path(path).absolute()
    scratch = _TemporaryFolder()
    if group.world > 1:
        _complete(files, list(main.files), scratch, group)

    def open_here() -> Source:
        in_order = {name: Path(path) for name, path in main.files.items()} | files
        return replace(open_found(in_order, source, step, checksum), keep=scratch)

    return group.run_on_all("open the files", open_here)


def _look(source: Location, checksum: str | None, whole_run: bool, *, with_commits: bool) -> _SourceView:
    try:
        found = locate(source, checksum, whole_run=whole_run)
    except CheckpointNotFoundError as error:
        return _SourceView(problem=str(error))
    if not isinstance(found, str):
        return _SourceView(files={name: str(path) for name, path in found.items()})
    if checksum:
        raise CheckpointError(f"`checksum` is that of one file, and {source} is a checkpoint of several.")
    return _SourceView(run=found, commits=list(Run.open(found).survey().folders) if with_commits else [])


def _main_view(views: Mapping[int, _SourceView], sources: list[str]) -> _SourceView:
    """The lowest holder's, as the others may be behind on which checkpoint of a folder is the latest."""
    holders = [rank for rank, view in views.items() if view.files or view.run]
    if not holders:
        problems = " ".join(list(dict.fromkeys(view.problem for view in views.values() if view.problem))[:3])
        raise CheckpointNotFoundError(f"No rank has the checkpoint. {problems}" if len(views) > 1 else problems)
    first, main = holders[0], views[holders[0]]
    for rank in holders:
        view = views[rank]
        is_other_run = view.commits and main.commits and set(view.commits).isdisjoint(main.commits)
        if sources[rank] != sources[first] and (is_other_run or list(view.files) != list(main.files)):
            named = f"{sources[first]} on rank {first} and {sources[rank]} on rank {rank}"
            raise CheckpointError(f"{named} are different checkpoints. {_ADVICE}")
    return main


def _complete(files: Files, names: list[str], scratch: _TemporaryFolder, group: Group) -> None:
    """Collective. Add to `files` what this rank lacks. One rank of each host receives, and the others link to that."""
    senders = _senders(files, names, group)
    host = host_id()

    def lack() -> list[_Lack]:
        absent = [name for name in names if name not in files]
        return [_Lack(host, absent)] if absent else []

    def transfer(wanted: Mapping[int, list[str]]) -> list[_Received]:
        errors: list[Exception] = []
        for name, (root, size) in senders.items():
            ranks = [rank for rank, absent in wanted.items() if name in absent]
            if ranks and group.rank in (root, *ranks):
                errors += _pass_on(files, name, size, scratch, group, root, ranks)
        if errors:
            raise errors[0]
        return [_Received({name: str(files[name]) for name in wanted.get(group.rank, ())})]

    while lacking := group.all_gather("lacking files", lack).by_rank(_Lack):
        receivers = {lacking[rank].host: rank for rank in reversed(lacking)}
        wanted = {rank: lacking[rank].names for rank in receivers.values()}
        received = group.all_gather("pass files on", partial(transfer, wanted)).by_rank(_Received)
        if group.rank not in lacking:
            continue
        for name, path in received[receivers[host]].paths.items():
            with suppress(OSError):  # another container, with the same host name, gets it in the next round
                if name not in files:
                    os.link(path, scratch.place(name))
                    files[name] = scratch.place(name)


def _senders(files: Files, names: list[str], group: Group) -> dict[str, tuple[int, int]]:
    """Collective. For each file its lowest holder and its size, once all holders are known to have the same."""
    gathered = group.all_gather("sample files", lambda: [_sample(name, files[name]) for name in names if name in files])
    senders: dict[str, tuple[int, int]] = {}
    for sample, ranks in gathered.with_ranks(_FileSample):
        if sample.name in senders:
            label, first = "The file" if sample.name == SINGLE else sample.name, senders[sample.name][0]
            raise CheckpointError(f"{label} differs between rank {first} and rank {lowest(ranks)}. {_ADVICE}")
        senders[sample.name] = lowest(ranks), sample.size
    if absent := [name for name in names if name not in senders]:
        raise CorruptCheckpointError(f"{absent[0]} is part of the checkpoint, but no rank has it.")
    return {name: senders[name] for name in names}


def _pass_on(
    files: Files, name: str, size: int, scratch: _TemporaryFolder, group: Group, root: int, ranks: list[int]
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


def _sample(name: str, path: Path) -> _FileSample:
    """Tells one checkpoint from another without reading all of it. Finding damage is the checksums' job."""
    blob, digest = Blob.of_file(path), xxhash.xxh3_64()
    for offset in range(0, blob.size, max(blob.size // 16, 1 << 14)):
        digest.update(blob.part(offset, blob.size - offset).read(1 << 14))
    tail = min(blob.size, 1 << 20)  # where a zip file has the checksum of each tensor
    digest.update(blob.part(blob.size - tail, tail).read())
    return _FileSample(name, blob.size, digest.hexdigest())
