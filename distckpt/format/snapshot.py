"""A snapshot's files: those of a checkpoint, and a note that says when it may be resumed."""

import re
from dataclasses import dataclass

from distckpt.format.schema import parse, plain_float
from distckpt.format.seal import seal, unseal

SNAPSHOTS = ".distckpt-snapshots"  # in the run folder
NOTE = "snapshot.json"
MAX_NOTE_BYTES = 1 << 24
FOLDER_NAME = re.compile(r"snapshot-[0-9]{8,}-([0-9a-f]{8})")
_KIND = "distckpt-snapshot"


@dataclass(frozen=True)
class SnapshotNote:
    """Equal on all ranks. Snapshots and commits are named by their ids."""

    id: str  # that of the commit in its manifest
    step: int
    number: int  # rises with each snapshot, also across restarts
    token: str  # the snapshot counts only while the run folder has this
    last_commit: str | None
    lost: tuple[str, ...]  # newer commits than that, which the job could not read
    owed: str | None  # the save in flight, which writes from the snapshot of this id: perhaps this one
    retained: tuple[str, ...]  # older snapshots that other nodes have a copy of, or are being sent
    keepers: int  # how many hold its parts
    recorded: tuple[tuple[int, dict[str, float]], ...]  # by step, what `record` was given and no disk has yet
    rollback: int = 0  # as in its commit

    @property
    def folder(self) -> str:
        """Relative to the run folder."""
        return f"{SNAPSHOTS}/snapshot-{self.step:08d}-{self.id}"


def dump_note(note: SnapshotNote) -> bytes:
    recorded = [(step, {name: plain_float(value) for name, value in each.items()}) for step, each in note.recorded]
    return seal(_KIND, {**vars(note), "recorded": recorded})


def parse_note(raw: bytes) -> SnapshotNote:
    """Raises ValueError if the file is damaged."""
    note = parse(SnapshotNote, unseal(_KIND, raw))
    if not re.fullmatch("[0-9a-f]{8}", note.id):
        raise ValueError("its id is impossible")
    return note
