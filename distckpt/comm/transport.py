"""TCP connections between the ranks of one manager, each opened on first use."""

import logging
import socket
import threading
from dataclasses import dataclass

from distckpt.comm.handshake import Dial, Hello, Listener
from distckpt.comm.interfaces import Addresses, choose, local_interfaces
from distckpt.comm.sockets import POLL_SECONDS, local_address

log = logging.getLogger("distckpt")
STAR = "star"  # the channel of the connections to rank 0, which alone carry bytes both ways

# How long an address is tried before the next is tried beside it.
HEAD_START_SECONDS = 0.2
# The named interfaces get time for a lost packet or two, before bulk is sent over another network.
NAMED_HEAD_START_SECONDS = 4.0


@dataclass(frozen=True)
class Endpoint:
    """Where a rank listens."""

    addresses: Addresses
    port: int


class Links:
    """This rank's listener and connections. A connection carries one channel's bytes, from the rank that dialled.

    Any thread may use it, but only one at a time may ask for the outgoing connection of one channel and peer.
    """

    def __init__(self, rank: int, world: int) -> None:
        self.rank = rank
        self.world = world
        self.nonce = ""
        self.peers: list[Endpoint] = []  # by rank, once the ranks have met
        self.interfaces = local_interfaces()
        self.choice = choose(self.interfaces, world)
        self._listener = Listener(() if self.choice.listen_on_all else self.choice.addresses.all, world)
        self.port = self._listener.port
        self._arrival = threading.Condition()  # guards the connections and `_closed`
        self._incoming: dict[tuple[str, int], socket.socket] = {}  # by channel and peer
        self._outgoing: dict[tuple[str, int], socket.socket] = {}
        self._dials: dict[tuple[str, int], Dial] = {}
        self._worked: dict[Addresses, str] = {}  # by host
        self._closed = False

    def admit(self, nonce: str) -> None:
        """Start to accept the ranks that know `nonce`."""
        self.nonce = nonce
        self._listener.start(self._is_welcome, self._keep_incoming)

    def incoming(self, channel: str, peer: int) -> socket.socket | None:
        """The connection from `peer`, or None after a short wait."""
        with self._arrival:
            self._arrival.wait_for(lambda: (channel, peer) in self._incoming, POLL_SECONDS)
            return self._incoming.get((channel, peer))

    def outgoing(self, channel: str, peer: int) -> socket.socket | None:
        """The connection to `peer`, or None after a short wait. Raises ConnectionError if there can be none."""
        key = channel, peer
        if key not in self._outgoing:
            if key not in self._dials:
                self._dials[key] = self.dial(self.peers[peer], Hello(self.nonce, channel, self.rank, peer))
            if self.poll(self._dials[key], self.peers[peer]):
                del self._dials[key]
        return self._outgoing.get(key)

    def interface_to(self, channel: str, peer: int) -> str:
        """The name of the interface by which an open connection leaves, or else its address."""
        address = local_address(self._outgoing[channel, peer])
        return self.interfaces.get(address, address)

    def dial(self, endpoint: Endpoint, hello: Hello) -> Dial:
        offered = endpoint.addresses
        worked = self._worked.get(offered)
        # An address that this host has too, such as docker0's, leads to the peer only if the peer is on this host.
        elsewhere = not all(address in self.interfaces for address in offered.all)
        order = sorted(offered.all, key=lambda address: (address != worked, elsewhere and address in self.interfaces))
        plan = []
        for address, following in zip(order, [*order[1:], None], strict=True):
            is_last_named = address in offered.named and following not in offered.named
            plan.append((address, NAMED_HEAD_START_SECONDS if is_last_named else HEAD_START_SECONDS))
        return Dial(hello, endpoint.port, plan)

    def poll(self, dial: Dial, endpoint: Endpoint) -> socket.socket | None:
        """Drive `dial` for a short while, and keep its connection if it has one by then."""
        link = dial.poll()
        if link is None:
            return None
        offered = endpoint.addresses
        if offered.named and dial.address not in offered.named and offered not in self._worked:
            log.warning(
                "Rank %d cannot reach rank %d on the interface that the job names (%s), and uses %s instead",
                *(self.rank, dial.hello.receiver, ", ".join(offered.named), dial.address),
            )
        self._worked[offered] = dial.address
        self._keep(self._outgoing, (dial.hello.channel, dial.hello.receiver), link)
        return link

    def wait_for_all_ranks(self, seconds: float) -> None:
        """On rank 0: wait until every other rank has connected, or the time is up."""
        with self._arrival:
            self._arrival.wait_for(lambda: len(self._incoming) == self.world - 1, seconds)

    def star_links(self) -> dict[int, socket.socket]:
        with self._arrival:
            return {
                peer: link for (channel, peer), link in (self._incoming | self._outgoing).items() if channel == STAR
            }

    def close(self) -> None:
        self._listener.close()
        with self._arrival:
            self._closed = True
            for link in (*self._incoming.values(), *self._outgoing.values()):
                link.close()
        for dial in list(self._dials.values()):
            dial.close()

    def _is_welcome(self, hello: Hello) -> bool:
        # A second connection for one purpose is from a later manager's rank that has found this one in the store.
        is_new = (hello.channel, hello.sender) not in self._incoming
        return hello.nonce == self.nonce and hello.receiver == self.rank and is_new

    def _keep_incoming(self, hello: Hello, link: socket.socket) -> None:
        self._keep(self._incoming, (hello.channel, hello.sender), link)

    def _keep(self, links: dict[tuple[str, int], socket.socket], key: tuple[str, int], link: socket.socket) -> None:
        with self._arrival:
            if links.setdefault(key, link) is not link or self._closed:
                link.close()
            self._arrival.notify_all()
