"""A job's keepers: which ranks share one, and the tokens that make their snapshots count."""

import logging
import os
import secrets
import time
from collections.abc import Collection, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle

from distckpt.background import spawn
from distckpt.comm.host import host_id
from distckpt.comm.ranks import Ranks, has, lowest, members
from distckpt.errors import UnreachableError
from distckpt.processes import ProcessId
from distckpt.run.run import DIRECTORY, Location, Run
from distckpt.snapshots.inventory import Token, remove_tokens, remove_written, tokens_in, withdraw, write_token
from distckpt.snapshots.keeper import client
from distckpt.snapshots.keeper.write import is_being_written
from distckpt.snapshots.layout import Node
from distckpt.snapshots.slots import KeeperLink, Slot
from distckpt.storage import LocalStorage

log = logging.getLogger("distckpt")
POLL_SECONDS = 0.05
RENEWAL_SECONDS = 5.0  # between two looks at a token on storage that is remote


@dataclass(frozen=True)
class KeeperShare:
    """What one keeper holds for one run folder. Equal on the ranks whose slots those are."""

    keeper: str
    folder: str
    host: str


@dataclass(frozen=True)
class _Whereabouts:
    host: str
    group: int


def link_to_keeper(run: Run, directory: Location, launcher: int | None) -> KeeperLink:
    storage = run.only(DIRECTORY).storage
    location = storage.url if isinstance(storage, LocalStorage) else os.fsdecode(directory)
    owner = ProcessId.of(launcher or os.getpid())
    return KeeperLink(owner, secrets.token_hex(8), storage, location, run.group.channel.detector.timeout)


class Keepers:
    """The keepers of one manager's ranks. It belongs to the caller's thread."""

    def __init__(self, run: Run, directory: Location, launcher: int | None) -> None:
        """Collective. `launcher` is the pid of the process that restarts this rank. No keeper is started yet."""
        self._run = run = run.only(DIRECTORY)
        group = run.group
        self.link = link = link_to_keeper(run, directory, launcher)
        self._token: Token | None = None
        self._renewal: Future[None] | None = None
        self._renewed = 0.0
        self._has_warned = False

        disk = next(place.disk for place in run.places if has(place.ranks, group.rank))
        own = [KeeperShare(link.name, link.folder, host_id()), _Whereabouts(host_id(), launcher or disk)]
        gathered = group.all_gather("name the keepers", lambda: own)
        self.shares: list[tuple[KeeperShare, Ranks]] = gathered.with_ranks(KeeperShare)
        self.nodes = [Node(each.host, each.group) for each in gathered.by_rank(_Whereabouts).values()]
        self._sharing = next(ranks for _, ranks in self.shares if has(ranks, group.rank))
        self.leads = lowest(self._sharing) == group.rank  # the ranks of its share

    def await_earlier_jobs(self) -> None:
        """Collective. Returns once the keepers of jobs that have ended have written what they held."""
        storage, group = self._run.storage, self._run.group

        def await_writes() -> None:
            try:
                tokens = tokens_in(storage) if self._run.leads_place else []
            except OSError as error:
                raise UnreachableError(f"cannot list {storage.url}: {error}") from error
            for token in tokens:
                with suppress(ConnectionError, PermissionError):  # it has ended, or is another host's or user's
                    client.request(token.keeper, None, "wait")
                while is_being_written(storage, token):
                    time.sleep(POLL_SECONDS)

        group.run_on_all("wait for keepers", lambda: group.with_timeout(await_writes))

    def inherit(self) -> list[Slot]:
        """Collective. This rank's part of the slots that earlier ranks have left with its keeper."""

        def fetch() -> list[tuple[int, Slot]]:
            found = self.link.fetch()
            self.link.finish_others()
            return found

        found = self._run.group.run_on_all("fetch the slots", fetch)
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
        self._stop_renewing()
        token = Token(value, self.link.name)

        def write_own() -> None:
            if self.leads and token not in tokens_in(storage):
                write_token(storage, token)

        def remove_others() -> None:
            if run.led_disks:
                remove_tokens(storage, [Token(value, share.keeper) for share, _ in self.shares])
                remove_written(storage, spared)

        run.group.run_on_all("write the tokens", lambda: run.group.with_timeout(write_own))
        run.group.run_on_all("drop earlier snapshots", lambda: run.group.with_timeout(remove_others))
        self._token = token if self.leads else None

    def renew_token(self) -> None:
        """For the snapshot's thread. Without its token, no snapshot of this job would count. Not collective."""
        if not self._run.storage.remote:
            self._renew()
        elif time.monotonic() > self._renewed + RENEWAL_SECONDS and (not self._renewal or self._renewal.done()):
            self._renewed, self._renewal = time.monotonic(), spawn(self._renew)  # the next step waits for this thread

    def withdraw(self) -> None:
        """Not collective. A token that cannot be removed does no harm, and the next job removes it."""
        self._stop_renewing()
        if self.leads:
            with suppress(OSError):
                withdraw(self._run.storage, self.link.name)

    def _renew(self) -> None:
        """Not if another job has taken the run over, or if the whole folder has been deleted."""
        storage, token = self._run.storage, self._token
        try:
            if token is None or token in (tokens := tokens_in(storage)):
                return
            if all(each.value == token.value for each in tokens) and storage.names():
                write_token(storage, token)
                log.warning("%s was removed while this job takes snapshots, and is back", storage.path(token.file))
        except OSError as error:
            if not self._has_warned:
                log.error("Snapshots may not be resumed, since their token cannot be looked after: %s", error)
            self._has_warned = True

    def _stop_renewing(self) -> None:
        self._token = None
        if self._renewal:
            wait([self._renewal], RENEWAL_SECONDS)


def _choose_heirs(earlier: Collection[int], ranks: Sequence[int]) -> dict[int, int]:
    """Which of `ranks` takes each earlier rank's slots: the same rank if it is there, or else first one with none."""
    gone = sorted(rank for rank in earlier if rank not in ranks)
    in_turn = cycle(sorted(ranks, key=lambda rank: rank in earlier))
    return {rank: rank for rank in earlier} | dict(zip(gone, in_turn, strict=False))
