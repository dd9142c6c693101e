"""A job's keepers: which ranks share one, and the tokens that make their snapshots count."""

import os
import secrets
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle

from distckpt.checkpointer import process
from distckpt.checkpointer.snapshots.layout import Node
from distckpt.checkpointer.snapshots.slots import KeeperLink, Slot
from distckpt.comm.host import host_id
from distckpt.comm.ranks import Ranks, has, lowest, members
from distckpt.errors import UnreachableError
from distckpt.launcher import keeping
from distckpt.launcher.keeping import ProcessId
from distckpt.run.run import DIRECTORY, Location, Run
from distckpt.run.slots import is_being_written
from distckpt.run.snapshots import Token, remove_tokens, remove_written, tokens_in, withdraw
from distckpt.storage import LocalStorage

POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Share:
    """What one keeper holds for one run folder. Equal on the ranks whose slots those are."""

    keeper: str
    folder: str
    host: str


@dataclass(frozen=True)
class _Whereabouts:
    host: str
    group: int


class Keepers:
    """The keepers of one manager's ranks. It belongs to the caller's thread."""

    def __init__(self, run: Run, directory: Location) -> None:
        """Collective. No keeper is started yet."""
        self._run = run = run.only(DIRECTORY)
        group, storage, launcher = run.group, run.storage, process.launcher()
        self.has_launcher = launcher is not None
        owner = ProcessId.of(launcher.pid if launcher else os.getpid())
        location = storage.url if isinstance(storage, LocalStorage) else os.fsdecode(directory)
        self.link = link = KeeperLink(owner, secrets.token_hex(8), storage, location, group.channel.detector.timeout)

        disk = next(place.disk for place in run.places if has(place.ranks, group.rank))
        own = [Share(link.name, link.folder, host_id()), _Whereabouts(host_id(), launcher.pid if launcher else disk)]
        gathered = group.all_gather("name the keepers", lambda: own)
        self.shares: list[tuple[Share, Ranks]] = gathered.with_ranks(Share)
        self.nodes = [Node(each.host, each.group) for each in gathered.by_rank(_Whereabouts).values()]
        self._sharing = next(ranks for _, ranks in self.shares if has(ranks, group.rank))
        self.leads = lowest(self._sharing) == group.rank  # the ranks of its share

    def await_earlier_jobs(self) -> None:
        """Collective. Returns once the keepers of jobs that have ended have written what they held."""
        storage, group = self._run.storage, self._run.group

        def wait() -> None:
            try:
                tokens = tokens_in(storage) if self._run.leads_place else []
            except OSError as error:
                raise UnreachableError(f"cannot list {storage.url}: {error}") from error
            for token in tokens:
                with suppress(ConnectionError, PermissionError):  # it has ended, or is another host's or user's
                    keeping.request(token.keeper, None, "wait")
                while is_being_written(storage, token):
                    time.sleep(POLL_SECONDS)

        group.run_on_all("wait for keepers", lambda: group.with_timeout(wait))

    def inherit(self) -> list[Slot]:
        """Collective. This rank's part of the slots that earlier ranks have left with its keeper."""
        found = self._run.group.run_on_all("fetch the slots", self.link.fetch)
        heirs = _choose_heirs({rank for rank, _ in found}, members(self._sharing))
        own = []
        for rank, slot in found:
            if heirs[rank] == self._run.group.rank:
                own.append(slot)
            else:
                slot.close(free=False)
        return own

    def take_over(self, value: str, spared: Collection[str]) -> None:
        """Collective. Only snapshots with this token count from here on. Of those on disk, `spared` stay."""
        run, storage = self._run, self._run.storage

        def write_token() -> None:
            token = Token(value, self.link.name)
            if self.leads and token not in tokens_in(storage):
                storage.write(token.file, [b""])

        def remove_others() -> None:
            if run.led_disks:
                remove_tokens(storage, [Token(value, share.keeper) for share, _ in self.shares])
                remove_written(storage, spared)

        run.group.run_on_all("write the tokens", lambda: run.group.with_timeout(write_token))
        run.group.run_on_all("drop earlier snapshots", lambda: run.group.with_timeout(remove_others))

    def withdraw(self) -> None:
        """Not collective. A token that cannot be removed does no harm, and the next job removes it."""
        if self.leads:
            with suppress(OSError):
                withdraw(self._run.storage, self.link.name)


def _choose_heirs(earlier: Collection[int], ranks: Sequence[int]) -> dict[int, int]:
    """Which of `ranks` takes each earlier rank's slots: the same rank if it is there, or else first one with none."""
    gone = sorted(rank for rank in earlier if rank not in ranks)
    in_turn = cycle(sorted(ranks, key=lambda rank: rank in earlier))
    return {rank: rank for rank in earlier} | dict(zip(gone, in_turn, strict=False))
