"""The keeper: a process without torch that holds the slots of one launcher's ranks, so that they outlive the ranks.

Its owner is the launcher, or without one the script. Once the owner and the ranks have ended, it writes the snapshots
into their run folders and ends. It ends earlier when it has nothing left to hold. `client` is the other end.
"""

import os
import select
import signal
import socket
from contextlib import suppress
from dataclasses import dataclass, replace

from distckpt.errors import CheckpointError
from distckpt.format.slot import read_contents
from distckpt.processes import ProcessId
from distckpt.snapshots.keeper.client import check_same_user, keeper_name, receive, send
from distckpt.snapshots.keeper.write import write_slots

POLL_SECONDS = 0.1
REQUEST_SECONDS = 5.0  # for a rank that freezes in the middle of one
# Whatever stops the job sends these to all of its processes, and that is when the keeper is needed.
_IGNORED_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


@dataclass(frozen=True)
class _Kept:
    """A slot. `folder` is the identity of its run folder, and `location` is how to open that."""

    descriptor: int
    label: object  # for the next rank that takes it
    folder: str
    location: str
    holder: str  # one rank's manager
    process: ProcessId | None  # None once that manager has let go

    @property
    def in_use(self) -> bool:
        return self.process is not None and self.process.is_running()


class Keeper:
    """Serves one request at a time, on the only thread of its process. Each method but `serve` is a kind of request."""

    def __init__(self, listener: socket.socket, owner: ProcessId) -> None:
        self._listener = listener
        self._owner = owner
        self._name = keeper_name(owner)
        self._slots: dict[int, _Kept] = {}  # by inode
        self._readers: dict[str, ProcessId] = {}  # by folder: who has fetched its slots, and may yet take them over
        self._is_done = False
        self._link = listener  # of the request in hand
        self._received: list[int] = []

    def serve(self) -> None:
        poller = select.poll()  # unlike `select`, it takes a descriptor of any number
        poller.register(self._listener, select.POLLIN)
        while not self._is_done:
            if poller.poll(POLL_SECONDS * 1000):
                with self._listener.accept()[0] as self._link, suppress(OSError):  # the caller has died
                    self._answer()
            elif self._job_has_ended():
                self.finish()

    def hold(self, holder: str, process: list[int], folder: str, location: str, labels: list[object]) -> ProcessId:
        """The descriptors that came with the request are now all the slots of `holder`."""
        given = {os.fstat(descriptor).st_ino: descriptor for descriptor in self._received}
        self._drop([key for key, slot in self._slots.items() if key in given or slot.holder == holder])
        for (key, descriptor), label in zip(given.items(), labels, strict=True):
            self._slots[key] = _Kept(descriptor, label, folder, location, holder, ProcessId(*process))
        self._readers.pop(folder, None)
        self._is_done = not self._slots
        return ProcessId.of(os.getpid())

    def let_go(self, holder: str) -> None:
        for key, slot in self._slots.items():
            if slot.holder == holder:
                self._slots[key] = replace(slot, process=None)

    def fetch(self, folder: str, reader: list[int]) -> None:
        """Hand out the slots that earlier ranks have left, unless one of those ranks is still at work."""
        self._readers[folder] = ProcessId(*reader)
        slots = self._slots_of(folder)
        if not any(slot.in_use for slot in slots):
            for slot in slots:
                send(self._link, slot.label, [slot.descriptor])

    def finish_unwanted(self) -> None:
        """A job is about to take slots. Those of earlier attempts and managers with other folders must not pile up."""
        for folder in self._folders():
            reader = self._readers.get(folder)
            if not (reader and reader.is_running()) and not any(slot.in_use for slot in self._slots_of(folder)):
                self._finish_folder(folder)

    def free(self, folder: str) -> None:
        """Drop the slots that earlier ranks have left."""
        self._drop([key for key, slot in self._slots.items() if slot.folder == folder and not slot.in_use])
        self._is_done = not self._slots

    def write(self, folder: str) -> None:
        """Write the snapshots that earlier ranks have left now, and go on holding them."""
        with suppress(OSError, CheckpointError):
            self._write([slot for slot in self._slots_of(folder) if not slot.in_use])

    def wait(self) -> None:
        """For another job. It is answered at once if this one is still running, and else after the write."""
        if self._job_has_ended():
            self.finish()

    def finish(self) -> list[str]:
        """Write everything, and end. Returns what went wrong."""
        self._is_done = True
        return [failure for folder in sorted(self._folders()) if (failure := self._finish_folder(folder))]

    def _answer(self) -> None:
        self._link.settimeout(REQUEST_SECONDS)
        check_same_user(self._link)
        (kind, fields), self._received = receive(self._link)
        send(self._link, getattr(self, kind)(**fields))

    def _job_has_ended(self) -> bool:
        return not self._owner.is_running() and not any(slot.in_use for slot in self._slots.values())

    def _folders(self) -> set[str]:
        return {slot.folder for slot in self._slots.values()}

    def _slots_of(self, folder: str) -> list[_Kept]:
        return [slot for slot in self._slots.values() if slot.folder == folder]

    def _finish_folder(self, folder: str) -> str | None:
        slots = self._slots_of(folder)
        try:
            self._write(slots)
        except (OSError, CheckpointError) as error:
            return str(error)
        finally:
            self._drop([key for key, slot in self._slots.items() if slot.folder == folder])
        return None

    def _write(self, slots: list[_Kept]) -> None:
        if slots:
            contents = (read_contents(slot.descriptor) for slot in slots)
            write_slots(slots[0].location, self._name, [each for each in contents if each])

    def _drop(self, keys: list[int]) -> None:
        for key in keys:
            os.close(self._slots.pop(key).descriptor)


def main(listener: int, owner_started: int, owner_pid: int) -> None:
    for number in _IGNORED_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    Keeper(socket.socket(fileno=listener), ProcessId(owner_pid, owner_started)).serve()
    os._exit(0)  # whoever asks next must find the socket closed, not wait for the interpreter to shut down
