"""The keeper's write: from slots into the run folder, and how a job on another host waits for it."""

import errno
import fcntl
import mmap
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from distckpt.format.shard import chunks
from distckpt.format.slot import Contents
from distckpt.format.snapshot import NOTE, Note
from distckpt.run.catalog import Catalog
from distckpt.run.folder import MANIFEST, inside
from distckpt.run.run import Run
from distckpt.run.snapshots import Token, owed_save, remove_snapshot, survey_written, tokens_in, withdraw, written_steps
from distckpt.storage import LocalStorage, Storage, open_storage


def write_slots(location: str, keeper: str, slots: Sequence[Contents]) -> None:
    """Write what a later job may need of these slots, if the run folder still has the keeper's token."""
    with _without_creating(location) as location:
        run = Run.open(location)
        for token in tokens_in(run.storage):
            if token.keeper == keeper:
                with _locked(run.storage, token):
                    _write_line(run, token, [slot for slot in slots if slot.note.token == token.value])


def is_being_written(storage: Storage, token: Token) -> bool:
    """Whether the token's keeper is writing. Only a filesystem with locks can tell."""
    if not isinstance(storage, LocalStorage):
        return False
    try:
        with open(storage.path(token.file), "rb") as file:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno == errno.EAGAIN
    return False


def _write_line(run: Run, token: Token, slots: Sequence[Contents]) -> None:
    storage, checkpoints = run.storage, run.survey()
    for note in _worth_writing(slots, checkpoints):
        files = {name: slot for slot in slots if slot.note.id == note.id for name in slot.files}
        for name in sorted(files, key=lambda name: (name == MANIFEST, name == NOTE, name)):
            if token not in tokens_in(storage):  # a later job has taken the run over, or the user has deleted it
                return
            offset, size = files[name].files[name]
            memory = memoryview(mmap.mmap(files[name].descriptor, 0))
            storage.write(inside(note.folder, name), chunks(memory[offset : offset + size]))

    _, survey = survey_written(run, checkpoints)
    if resumable := survey.resumable():
        # Only older ones: other keepers may be writing their parts of a newer one.
        newest, spared = resumable[0], {resumable[0].owed, *survey.inventory.given_up}
        for older in survey.inventory.notes:
            if older.number < newest.number and older.id not in spared:
                remove_snapshot(storage, older.folder)
    elif not written_steps(storage):
        withdraw(storage, token.keeper)


def _worth_writing(slots: Sequence[Contents], checkpoints: Catalog) -> list[Note]:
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
    with open(storage.path(token.file), "r+b") as file:
        with suppress(OSError):  # a filesystem without locks
            fcntl.lockf(file, fcntl.LOCK_EX)
        yield
