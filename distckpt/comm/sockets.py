"""The options that every connection between ranks has."""

import os
import socket
import struct
import sys
import weakref

POLL_SECONDS = 0.2  # how often a blocked call looks up to see whether it should give up
NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)

# The kernel probes an idle connection this often, so that no firewall forgets it. The peer's kernel answers, even
# while the peer's process is busy or suspended.
KEEPALIVE_SECONDS = 5
# A host that has answered nothing for this long has lost its power or its network.
SILENCE_SECONDS = 45

# `tcpi_last_data_recv` and `tcpi_last_ack_recv` of Linux's `struct tcp_info`: milliseconds since each.
_LAST_HEARD = struct.Struct("52xII")

_tracked: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def track(link: socket.socket) -> socket.socket:
    """Have forked children close it. A DataLoader worker that kept it open would hide its parent's death."""
    _tracked.add(link)
    return link


def _close_in_child() -> None:
    for link in list(_tracked):
        link.close()


os.register_at_fork(after_in_child=_close_in_child)


def tune(link: socket.socket) -> socket.socket:
    # Blocking, with the kernel's own timeout: one system call moves a whole chunk, without the GIL.
    link.setblocking(True)
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        link.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 0, int(POLL_SECONDS * 1e6)))
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if sys.platform == "darwin":
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPALIVE, KEEPALIVE_SECONDS)
    else:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEPALIVE_SECONDS)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, KEEPALIVE_SECONDS)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, SILENCE_SECONDS // KEEPALIVE_SECONDS)
    return link


def local_address(link: socket.socket) -> str:
    address, _ = socket.getnameinfo(link.getsockname(), socket.NI_NUMERICHOST | socket.NI_NUMERICSERV)
    return address.removeprefix("::ffff:")  # how an IPv6 listener shows IPv4


def has_gone_silent(link: socket.socket) -> bool:
    """Whether the peer's host has stopped answering, on a connection whose peer reads all that it is sent.

    Keepalive alone does not tell: it pauses while sent bytes await their acknowledgement, for a quarter of an hour.
    """
    if sys.platform != "linux":
        return False
    milliseconds = _LAST_HEARD.unpack(link.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_HEARD.size))
    return bool(min(milliseconds) > 1000 * SILENCE_SECONDS)
