"""Host torchrun's stores on one address. torch would listen on all, and torchrun unpickles what it finds in a store."""

import ipaddress
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from errno import EADDRNOTAVAIL
from functools import partial
from typing import Any

from torch.distributed import DistNetworkError, TCPStore  # type: ignore[attr-defined]

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Stores:
    one_node: bool  # no other launcher can join the job

    def address(self, host: str) -> str:
        """Where the ranks are to look for a store that torchrun would have on `host`."""
        return LOOPBACK if self.one_node else host

    def open(
        self, host: str, port: int, world_size: int | None = None, is_master: bool = False, *more: Any, **options: Any
    ) -> TCPStore:
        """Takes the arguments of a TCPStore."""
        listener = self._listen(host, port) if is_master else None
        if listener is None:
            return TCPStore(host, port, world_size, is_master, *more, **options)
        with listener:
            host, port = listener.getsockname()[:2]
            serve: Callable[..., TCPStore] = partial(TCPStore, host, port, world_size, is_master, *more, **options)
            try:
                return serve(master_listen_fd=os.dup(listener.fileno()))
            except NotImplementedError:  # in torch 2.7, only the older server takes a socket
                return serve(master_listen_fd=os.dup(listener.fileno()), use_libuv=False)

    def _listen(self, host: str, port: int) -> socket.socket | None:
        """None if it is not certain on which address the other nodes will call."""
        address = LOOPBACK if self.one_node else _only_address(host)
        if address is None:
            return None
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        try:
            return socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            if error.errno == EADDRNOTAVAIL:  # such as a Kubernetes service's, which is forwarded to this host
                return None
            raise DistNetworkError(f"Cannot listen on {address}, port {port}: {error.strerror}") from error


def _only_address(host: str) -> str | None:
    """Debian maps a host's own name to loopback, and the first node is often told `localhost`: others use another."""
    with suppress(socket.gaierror, ValueError):
        (found,) = {ipaddress.ip_address(entry[4][0]) for entry in socket.getaddrinfo(host, None)}
        if not (found.is_loopback or found.is_unspecified or found.is_link_local):
            return str(found)
    return None
