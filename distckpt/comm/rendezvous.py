"""How the ranks find each other.

Rank 0 leaves its addresses and a fresh nonce in the process group's store. Every other rank connects to it and says
where it listens, and gets the same of all ranks. The training group itself carries nothing, so its back end, its later
destruction and an earlier attempt's keys do not matter.
"""

import logging
import resource
import secrets
import socket
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from distckpt.comm.handshake import MAX_SILENT_CONNECTIONS, Hello
from distckpt.comm.interfaces import GLOO, NCCL, Addresses, likely_addresses, preferring
from distckpt.comm.messages import decode, encode, frame, read_frame
from distckpt.comm.ranks import describe, mask_of
from distckpt.comm.sockets import NO_SIGNAL, POLL_SECONDS, local_address
from distckpt.comm.transport import STAR, Endpoint, Links
from distckpt.errors import PeerError

if TYPE_CHECKING:
    from torch.distributed.distributed_c10d import Store

T = TypeVar("T")
log = logging.getLogger("distckpt")
_GRACE_SECONDS = 5.0  # beyond the timeout, for a rank that has connected to speak
_ADVICE = (
    "Every rank of the group must make the call: is it under `if rank == 0`? If all do, allow TCP between the hosts, "
    f"or name an interface that has it in {NCCL} or {GLOO}."
)


@dataclass(frozen=True)
class Invitation:
    """What rank 0 leaves in the store."""

    endpoint: Endpoint
    nonce: str


@dataclass(frozen=True)
class Roster:
    """Rank 0's answer to each rank's Endpoint. The ranks of one host share an entry in `hosts`."""

    failure: str | None
    hosts: list[Addresses]
    ranks: list[tuple[int, int]]  # an index into `hosts`, and a port

    @staticmethod
    def of(endpoints: list[Endpoint]) -> "Roster":
        hosts: dict[Addresses, int] = {}
        ranks = [(hosts.setdefault(endpoint.addresses, len(hosts)), endpoint.port) for endpoint in endpoints]
        return Roster(None, list(hosts), ranks)


def meet(rank: int, world: int, store: "Store", key: str, timeout: float) -> Links:
    """Collective. Raises PeerError unless all ranks arrive within the timeout."""
    _allow_open_files(5 * world + MAX_SILENT_CONNECTIONS + 256)
    links = None
    try:
        links = Links(rank, world)
        roster = _lead(links, store, key, timeout) if rank == 0 else _follow(links, store, key, timeout)
        if roster.failure:
            raise PeerError(roster.failure)
        links.peers = [Endpoint(roster.hosts[host], port) for host, port in roster.ranks]
        _log_choice(links)
    except BaseException as error:
        if links:
            links.close()
        if isinstance(error, OSError | RuntimeError):  # the store raises RuntimeError
            raise PeerError(f"rank {rank} could not meet the other ranks: {error}") from error
        raise
    return links


def _lead(links: Links, store: "Store", key: str, timeout: float) -> Roster:
    addresses = links.choice.addresses
    if links.choice.listen_on_all:
        addresses = preferring(addresses, links.interfaces, likely_addresses())
    own = Endpoint(addresses, links.port)
    links.admit(secrets.token_hex(16))
    store.set(key, encode(Invitation(own, links.nonce)).decode())
    deadline = time.monotonic() + timeout + _GRACE_SECONDS
    links.wait_for_all_ranks(timeout)
    others = dict(sorted(links.star_links().items()))
    if absent := mask_of(rank for rank in range(1, links.world) if rank not in others):
        where = f"port {own.port} at {', '.join(addresses.all)}"
        roster = Roster(
            f"{describe(absent)} did not arrive in time, or cannot reach rank 0 ({where}). {_ADVICE}", [], []
        )
    else:
        roster = Roster.of([own, *(_receive(link, rank, Endpoint, deadline) for rank, link in others.items())])
    message = encode(roster)
    for rank, link in others.items():
        _send(link, rank, message, deadline)
    return roster


def _follow(links: Links, store: "Store", key: str, timeout: float) -> Roster:
    link, nonce = _reach_rank_0(links, store, key, time.monotonic() + timeout)
    links.admit(nonce)
    deadline = time.monotonic() + timeout + _GRACE_SECONDS
    addresses = preferring(links.choice.addresses, links.interfaces, [local_address(link)])
    _send(link, 0, encode(Endpoint(addresses, links.port)), deadline)
    return _receive(link, 0, Roster, deadline)


def _reach_rank_0(links: Links, store: "Store", key: str, deadline: float) -> tuple[socket.socket, str]:
    """The store may hold an earlier attempt's invitation, whose host may be gone, so it is read again and again."""
    pause, tried = 0.002, ""
    while time.monotonic() < deadline:
        if invitation := _read_invitation(store, key):
            hello = Hello(invitation.nonce, STAR, links.rank, 0)
            with closing(links.dial(invitation.endpoint, hello)) as dial, suppress(ConnectionError):
                read_at = time.monotonic()
                while time.monotonic() < deadline:
                    if link := links.poll(dial, invitation.endpoint):
                        return link, invitation.nonce
                    if time.monotonic() > read_at + POLL_SECONDS:
                        if _read_invitation(store, key) != invitation:
                            break
                        read_at = time.monotonic()
            tried = f" ({dial.describe()})"
        pause = min(1.5 * pause, POLL_SECONDS)
        time.sleep(pause)
    raise PeerError(f"rank 0 did not arrive in time, or cannot be reached{tried}. {_ADVICE}")


def _read_invitation(store: "Store", key: str) -> Invitation | None:
    if not store.check([key]):
        return None
    try:
        return decode(store.get(key), [Invitation])
    except ValueError:
        return None  # left by an attempt that ran another version of distckpt


def _send(link: socket.socket, peer: int, message: bytes, deadline: float) -> None:
    unsent = memoryview(frame(message))
    while unsent:
        try:
            unsent = unsent[link.send(unsent, NO_SIGNAL) :]
        except BlockingIOError:
            _check_deadline(peer, deadline)
        except ConnectionError:
            raise _died(peer) from None


def _receive(link: socket.socket, peer: int, kind: type[T], deadline: float) -> T:
    def receive_into(buffer: memoryview) -> int:
        while True:
            try:
                return link.recv_into(buffer)
            except BlockingIOError:
                _check_deadline(peer, deadline)

    try:
        return decode(read_frame(receive_into), [kind])
    except (EOFError, ConnectionError):
        raise _died(peer) from None


def _check_deadline(peer: int, deadline: float) -> None:
    if time.monotonic() > deadline:
        raise PeerError(f"rank {peer} froze while the ranks were connecting") from None


def _died(peer: int) -> PeerError:
    return PeerError(f"rank {peer} died while the ranks were connecting")


def _allow_open_files(needed: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < needed:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed if hard < 0 else min(needed, hard), hard))


def _log_choice(links: Links) -> None:
    addresses = sorted(set(map(local_address, links.star_links().values())))
    used = ", ".join(f"{links.interfaces.get(address, 'an interface')} ({address})" for address in addresses)
    level = logging.INFO if links.rank == 0 else logging.DEBUG
    log.log(level, "Rank %d talks to the other ranks over %s; %s", links.rank, used, links.choice.reason)
