"""The keeper's write: from slots into the run folder, and how a job on another host waits for it."""

import errno
import fcntl
import mmap
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from distckpt.errors import CheckpointError
from distckpt.format.shard import chunks
from distckpt.format.slot import Contents
from distckpt.format.snapshot import NOTE, SnapshotNote
from distckpt.run.catalog import Catalog
from distckpt.run.folder import MANIFEST, inside
from distckpt.run.run import Run
from distckpt.snapshots.inventory import (
    Token,
    has_written,
    owed_save,
    remove_snapshot,
    report_failure,
    survey_written,
    tokens_in,
    withdraw,
)
from distckpt.storage import LocalStorage, Storage, open_storage


def write_slots(location: str, keeper: str, slots: Sequence[Contents]) -> None:
    """Write what a later job may need of these slots, if the run folder still has the keeper's token."""
    with _without_creating(location) as path:
        run = Run.open(path)
        tokens = [token for token in tokens_in(run.storage) if token.keeper == keeper]
        try:
            for token in tokens:
                with _locked(run.storage, token):
                    _write_line(run, token, [slot for slot in slots if slot.note.token == token.value])
        except (OSError, CheckpointError) as error:
            if any(token in tokens_in(run.storage) for token in tokens):
                report_failure(run.storage, keeper, str(error).replace(path, location))
            raise
        if not tokens:
            withdraw(run.storage, keeper)


def is_being_written(storage: Storage, token: Token) -> bool:
    """Whether the token's keeper is writing. Only a filesystem with locks can tell."""
    if not isinstance(storage, LocalStorage):
        return False
    try:
        with _opened(storage, token) as descriptor:
            fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno == errno.EAGAIN
    return False


def _write_line(run: Run, token: Token, slots: Sequence[Contents]) -> None:
    storage, checkpoints = run.storage, run.survey()
    for note in _worth_writing(slots, checkpoints):
        files = {name: slot for slot in slots if slot.note.id == note.id for name in slot.files}
        missing = files.keys() - storage.list(note.folder).keys()
        try:
            for name in sorted(missing, key=lambda name: (name == MANIFEST, name == NOTE, name)):
                if token not in tokens_in(storage):  # a later job has taken the run over, or the user has deleted it
                    return
                offset, size = files[name].files[name]
                memory = memoryview(mmap.mmap(files[name].descriptor, 0))
                storage.write(inside(note.folder, name), chunks(memory[offset : offset + size]))
        except OSError:
            if note.keepers == 1:  # no other has the rest, so this part would only fill the disk
                remove_snapshot(storage, note.folder)
            raise

    _, survey = survey_written(run, checkpoints)
    if resumable := survey.resumable():
        # Only older ones: other keepers may be writing their parts of a newer one.
        newest, spared = resumable[0], {resumable[0].owed, *survey.inventory.given_up}
        for older in survey.inventory.notes:
            if older.number < newest.number and older.id not in spared:
                remove_snapshot(storage, older.folder)
    elif not has_written(storage):
        withdraw(storage, token.keeper)


def _worth_writing(slots: Sequence[Contents], checkpoints: Catalog) -> list[SnapshotNote]:
    """The most needed first, in case the keeper is killed.

    A manifest in any slot shows that all ranks have their shards. A newer snapshot without one may have it on
    another keeper. The save that is owed, and what is retained against the loss of a node, come on top.
    """
    notes = sorted({slot.note.id: slot.note for slot in slots}.values(), key=lambda note: -note.number)
    committed = max((note.number for note in notes if note.id in checkpoints.folders), default=-1)
    notes = [note for note in notes if note.number > committed]
    sealed = {slot.note.id for slot in slots if MANIFEST in slot.files}
    wanted: list[str | None] = []
    for note in notes:
        if note.id in sealed or note.keepers > 1:
            wanted += [owed_save(note, checkpoints), note.id, *note.retained]
        if note.id in sealed:
            break
    return [note for key in dict.fromkeys(wanted) for note in notes if note.id == key]


@contextmanager
def _without_creating(location: str) -> Iterator[str]:
    """A path to the folder through its descriptor: if the user deletes the folder, writing does not bring it back."""
    if not isinstance(open_storage(location), LocalStorage) or not os.path.isdir(location):
        yield location
        return
    descriptor = os.open(location, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}"
    except OSError as error:
        raise OSError(f"cannot write into {location}: {error.strerror or error}") from error
    finally:
        os.close(descriptor)


@contextmanager
def _locked(storage: Storage, token: Token) -> Iterator[None]:
    if not isinstance(storage, LocalStorage):
        yield
        return
    with _opened(storage, token, os.O_RDWR) as descriptor:
        with suppress(OSError):  # a filesystem without locks
            fcntl.lockf(descriptor, fcntl.LOCK_EX)
        yield


@contextmanager
def _opened(storage: Storage, token: Token, flags: int = os.O_RDONLY) -> Iterator[int]:
    descriptor = os.open(storage.path(token.file), flags | os.O_NONBLOCK)  # a FIFO would wait for its other end
    try:
        yield descriptor
    finally:
        os.close(descriptor)
