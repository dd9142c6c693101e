"""The marks by which later attempts learn that this one crashed on the snapshot that it had resumed."""

import signal
import time
from contextlib import suppress

from distckpt.comm import Cluster
from distckpt.errors import PeerError
from distckpt.run.run import DIRECTORY, Run
from distckpt.snapshots.inventory import BEGAN, RAISED, Mark, marks_in
from distckpt.snapshots.recovery import Recovered

NEWS_SECONDS = 0.3  # for a rank whose collective has raised to learn that a peer had died
_HARMLESS_STATUSES = (None, 0, *(128 + number for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)))


class CrashMarks:
    """For the caller's thread. Nothing is collective, and a mark that cannot be written is done without.

    A rank that aborts runs no more code. So a mark is written at the resume, and removed when the step is complete.
    """

    def __init__(self, cluster: Cluster, run: Run, attempt: str) -> None:
        self._cluster = cluster
        self._run = run.only(DIRECTORY)
        self._attempt = attempt
        self._in_first_step: Recovered | None = None

    def resumed(self, snapshot: Recovered | None) -> None:
        self._remove_own()
        self._in_first_step = snapshot
        if snapshot and self._run.led_disks:
            self._write(Mark(snapshot.note.id, self._attempt, BEGAN))

    def reached(self, step: int) -> None:
        """A step that is complete shows that the attempts which died in it were only unlucky."""
        if (snapshot := self._in_first_step) and step > snapshot.note.step:
            self._in_first_step = None
            with suppress(OSError):
                for mark in marks_in(self._run.storage) if self._run.led_disks else ():
                    if (mark.snapshot, mark.kind) == (snapshot.note.id, BEGAN):
                        self._run.storage.remove(mark.file)

    def ended(self, newest: Recovered | None, error: BaseException | None, *, was_closed: bool) -> None:
        """`newest` is the snapshot that was resumed, unless another has followed it."""
        if isinstance(error, PeerError) or self._cluster.detector.failure:
            return
        if _is_crash(error):
            if newest:
                time.sleep(NEWS_SECONDS if self._cluster.world > 1 else 0)
                if not self._cluster.detector.failure:
                    self._write(Mark(newest.note.id, self._attempt, RAISED))
        # No exit hook learns the status of a `sys.exit`. It is taken for a crash if a launcher has restarted this job.
        elif error or was_closed or not (newest and newest.from_memory):
            self._remove_own()

    def _write(self, mark: Mark) -> None:
        with suppress(OSError):
            self._run.storage.write(mark.file, [b""], durable=False)

    def _remove_own(self) -> None:
        if (snapshot := self._in_first_step) and self._run.led_disks:
            with suppress(OSError):
                self._run.storage.remove(Mark(snapshot.note.id, self._attempt, BEGAN).file)


def _is_crash(error: BaseException | None) -> bool:
    if isinstance(error, SystemExit):
        return error.code not in _HARMLESS_STATUSES
    return isinstance(error, Exception)
