"""TCP connections between the ranks of one manager, each opened on first use and admitted by a nonce."""

import os
import socket
import struct
import threading
import time
import weakref
from contextlib import suppress

import psutil

from distckpt.errors import CheckpointError

POLL_SECONDS = 0.2  # how often a blocked call looks up to see whether it should give up
HANDSHAKE_SECONDS = 5.0
NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)
_HELLO = struct.Struct("<32s8sI")  # nonce, channel, rank

_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def _close_in_child() -> None:
    # A DataLoader worker that kept these open would hide its parent's death from the other ranks.
    for link in list(_sockets):
        link.close()


os.register_at_fork(after_in_child=_close_in_child)


def _tuned(link: socket.socket) -> socket.socket:
    """Blocking, with the kernel's own timeout: one system call moves a whole chunk, without the GIL."""
    link.setblocking(True)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        link.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 0, int(POLL_SECONDS * 1e6)))
    return link


def _interfaces() -> list[tuple[str, str]]:
    found = [
        (address.family != socket.AF_INET, name, address.address)
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if address.family in (socket.AF_INET, socket.AF_INET6) and "%" not in address.address
    ]
    return [(name, address) for _, name, address in sorted(found)]


def listening_address() -> str:
    """The interface that the job named for gloo; else loopback if the job has one node; else "", all of them."""
    if name := os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]:
        for interface, address in _interfaces():
            if interface == name:
                return address
        raise CheckpointError(f"GLOO_SOCKET_IFNAME names {name!r}, but this host has no such interface with an address")
    return "127.0.0.1" if os.environ.get("LOCAL_WORLD_SIZE", "") == os.environ.get("WORLD_SIZE") else ""


def is_loopback(address: str) -> bool:
    return address.startswith("127.") or address == "::1"


def own_addresses() -> list[str]:
    """Where other hosts may reach this one, the likeliest first: the way to the rendezvous, then the host's name."""
    addresses = [address for _, address in _interfaces()]
    for name in (socket.gethostname(), os.environ.get("MASTER_ADDR")):
        with suppress(OSError):
            family, _, _, _, peer = socket.getaddrinfo(name, 9, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, socket.SOCK_DGRAM) as route:
                route.connect(peer)  # sends nothing
                addresses.insert(0, route.getsockname()[0])
    return sorted(dict.fromkeys(addresses), key=is_loopback)


class Links:
    """This rank's listener and connections. A connection carries one channel's bytes, from the rank that dialled."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.nonce = ""
        self.address = listening_address()
        self.peers: list[tuple[str, int]] = []
        self.incoming: dict[tuple[str, int], socket.socket] = {}
        self.outgoing: dict[tuple[str, int], socket.socket] = {}
        self.arrival = threading.Condition()
        both = not self.address and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both or ":" in self.address else socket.AF_INET
        self._listener = socket.create_server((self.address, 0), family=family, backlog=4096, dualstack_ipv6=both)
        self._listener.settimeout(HANDSHAKE_SECONDS)
        self.port: int = self._listener.getsockname()[1]
        _sockets.add(self._listener)

    def admit(self, nonce: str) -> None:
        """Start to accept the ranks that know `nonce`."""
        self.nonce = nonce
        threading.Thread(target=self._accept, name="distckpt-accept", daemon=True).start()

    def dial(self, address: tuple[str, int], nonce: str, channel: str) -> socket.socket:
        link = socket.create_connection(address, HANDSHAKE_SECONDS)
        _sockets.add(link)
        try:
            link.sendall(_HELLO.pack(nonce.encode(), channel.encode(), self.rank))
            if channel == "watch" and link.recv(1) != b"+":
                raise ConnectionRefusedError("an earlier attempt's address")
        except OSError:
            link.close()
            raise
        return _tuned(link)

    def watch_links(self) -> dict[int, socket.socket]:
        with self.arrival:
            return {peer: link for (name, peer), link in (self.incoming | self.outgoing).items() if name == "watch"}

    def close(self) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes the thread in accept
        with self.arrival:
            for link in (self._listener, *self.incoming.values(), *self.outgoing.values()):
                link.close()

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            try:
                link, _ = self._listener.accept()
            except OSError:
                time.sleep(0.01)  # closing, or out of descriptors: neither is helped by spinning
                continue
            _sockets.add(link)
            with suppress(OSError, struct.error):
                if self._greet(link):
                    continue
            link.close()

    def _greet(self, link: socket.socket) -> bool:
        link.settimeout(HANDSHAKE_SECONDS)
        nonce, name, rank = _HELLO.unpack(link.recv(_HELLO.size))
        key = name.rstrip(b"\0").decode(errors="replace"), rank
        with self.arrival:
            if nonce != self.nonce.encode() or key in self.incoming or self._listener.fileno() < 0:
                return False
            if key[0] == "watch":
                link.sendall(b"+")
            self.incoming[key] = _tuned(link)
            self.arrival.notify_all()
        return True
