"""Try each operation that a save needs, one by one, so that a failure is known by its name."""

import errno
import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial

from distckpt.check.findings import FAILED, OK, WARNING, Finding, failure, gather
from distckpt.check.scratch import Scratch
from distckpt.comm.ranks import lowest
from distckpt.run.run import Run
from distckpt.storage import ALIGNMENT, aligned_buffer
from distckpt.storage.buckets import PART_BYTES, BucketStorage
from distckpt.storage.direct import UNSUPPORTED, DiskFile
from distckpt.storage.local import LocalStorage

Trial = Callable[[Scratch], Finding]

_CONTENTS = b"distckpt check"
_ONE_JOB = "make sure that only one job at a time saves there."
WRONG_BYTES = Finding("read", FAILED, "a file came back with other bytes than were written", "Do not use this storage.")


def try_operations(run: Run, scratch: Scratch) -> list[Finding]:
    """Collective. One rank on each host tries them, up to the first that fails."""

    def own() -> list[Finding]:
        return run.group.wait(scratch.start(lambda: list(_until_failure(scratch)))) if run.leads_place else []

    return gather(run.group, "try the operations", own)


def _until_failure(scratch: Scratch) -> Iterator[Finding]:
    trials: dict[str, Trial] = {"write": _write}
    if isinstance(scratch.storage, LocalStorage):
        # Storage's own `write` renames, so here a failure of the two is told apart.
        trials = {"write": _create, "fsync": _fsync, "rename": _rename, "direct I/O": _direct_io}
    trials |= {"read": _read, "delete": _delete}  # before anything large, which could not be removed otherwise
    if isinstance(scratch.storage, BucketStorage):
        trials["write in parts"] = _write_in_parts
    if not isinstance(scratch.storage, LocalStorage):
        trials["conditional write"] = _write_conditionally
    for name, trial in trials.items():
        try:
            finding = trial(scratch)
        except OSError as error:
            finding = failure(name, error)
        yield finding
        if finding.status == FAILED:
            return


def _path(scratch: Scratch, file: str) -> str:
    return scratch.storage.path(scratch.name(file))


def _create(scratch: Scratch) -> Finding:
    os.makedirs(scratch.storage.path(scratch.folder))
    with closing(DiskFile(_path(scratch, "new"), os.O_WRONLY | os.O_CREAT, direct=False)) as file:
        file.write_from(0, memoryview(_CONTENTS))
    return Finding("write", OK, "works")


def _fsync(scratch: Scratch) -> Finding:
    for kind, path in (("files", _path(scratch, "new")), ("folders", scratch.storage.path(scratch.folder))):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise
            text = f"the filesystem cannot sync {kind}, so a power loss may take the newest checkpoint"
            return Finding("fsync", WARNING, text, "Keep at least two checkpoints, or add a mirror.")
        finally:
            os.close(descriptor)
    return Finding("fsync", OK, "works")


def _rename(scratch: Scratch) -> Finding:
    try:
        os.replace(_path(scratch, "new"), _path(scratch, "file"))
        scratch.storage.write(scratch.name("file"), [_CONTENTS])  # which renames onto a file that exists
    except OSError as error:
        if error.errno not in (*UNSUPPORTED, errno.EPERM, errno.EXDEV):
            raise
        remedy = "If this is a mounted bucket, give its URL instead, such as s3://bucket/run."
        return failure("rename", error, remedy)
    return Finding("rename", OK, "works")


def _direct_io(scratch: Scratch) -> Finding:
    with closing(DiskFile(_path(scratch, "direct"), os.O_WRONLY | os.O_CREAT, direct=True)) as file:
        file.write_from(0, aligned_buffer(ALIGNMENT))
        if file.is_direct:
            return Finding("direct I/O", OK, "works")
    text = "refused, so a save costs more CPU and evicts the page cache. The read speed below may be the cache's"
    return Finding("direct I/O", WARNING, text, "Prefer a filesystem that has it, such as ext4 or XFS.")


def _write(scratch: Scratch) -> Finding:
    scratch.storage.write(scratch.name("file"), [_CONTENTS])
    return Finding("write", OK, "works")


def _read(scratch: Scratch) -> Finding:
    same = scratch.storage.read(scratch.name("file"), ALIGNMENT) == _CONTENTS
    return Finding("read", OK, "works") if same else WRONG_BYTES


def _delete(scratch: Scratch) -> Finding:
    scratch.empty()
    return Finding("delete", OK, "works")


def _write_in_parts(scratch: Scratch) -> Finding:
    scratch.storage.write(scratch.name("parts"), [bytes(PART_BYTES + 1)])
    return Finding("write in parts", OK, "works")


def _write_conditionally(scratch: Scratch) -> Finding:
    if isinstance(scratch.storage, BucketStorage):
        try:
            scratch.storage.create(scratch.name("once"), _CONTENTS)
            scratch.storage.create(scratch.name("once"), _CONTENTS)
        except FileExistsError:
            return Finding("conditional write", OK, "works")
        except OSError as error:
            if error.errno != errno.ENOTSUP:
                raise
    text = "the store has none, so two jobs that commit at the same moment can both succeed"
    return Finding("conditional write", WARNING, text, _ONE_JOB.capitalize())


def try_locks(run: Run, scratch: Scratch) -> list[Finding]:
    """Collective. The first rank of each disk locks a file of its own, and the disk's other hosts must be refused."""
    group = run.group
    (place,) = (run.places[index] for index in run.folders)
    path = scratch.storage.path(f"{scratch.folder_of(lowest(run.places[place.disk].ranks))}/lock")

    def lock(held: ExitStack) -> None:
        fcntl.lockf(held.enter_context(open(path, "ab")), fcntl.LOCK_EX | fcntl.LOCK_NB)  # noqa: SIM115

    def hold(held: ExitStack) -> list[Finding]:
        try:
            lock(held)
        except OSError as error:
            if error.errno not in (*UNSUPPORTED, errno.ENOLCK):
                return [failure("lock", error)]
            text = "the filesystem has no locks, so a second job is refused only once it sees the first one's commit"
            return [Finding("lock", WARNING, text, f"Mount it with locks (`flock` for Lustre), or {_ONE_JOB}")]
        return [Finding("lock", OK, "works")]

    def contend() -> list[Finding]:
        with ExitStack() as held, suppress(OSError):
            lock(held)
            text = "a lock of one host does not hold on another, so a second job may not be refused at its start"
            remedy = f"Mount it without `nolock`, `local_lock` or `localflock`, or {_ONE_JOB}"
            return [Finding("lock", WARNING, text, remedy)]
        return []

    def on(chosen: bool, trial: Callable[[], list[Finding]]) -> list[Finding]:
        tries = chosen and isinstance(scratch.storage, LocalStorage)
        return gather(group, "try the locks", lambda: group.wait(scratch.start(trial)) if tries else [])

    with ExitStack() as held:
        found = on(bool(run.led_disks), partial(hold, held))
        if any(finding.status != OK for finding in found):
            return found
        return on(run.leads_place and not run.led_disks, contend) or found
