"""At which of this host's addresses the other ranks should look for it, the best first.

No rule picks the right address on every cluster: a host's name may stand for loopback, and every host may have the
same docker0. So a rank offers all of its addresses, and whoever dials finds out which of them work.
"""

import ipaddress
import logging
import os
import socket
from contextlib import suppress
from dataclasses import dataclass

import psutil

log = logging.getLogger("distckpt")
NCCL, GLOO = "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"
_INFINIBAND = "ib"
# These seldom lead to another host.
_LOCAL_BRIDGES = ("docker", "br-", "virbr", "veth", "cni", "podman", "lxc", "lxd", "kube-")


@dataclass(frozen=True)
class Addresses:
    """What a rank offers. The `others` are for ranks that cannot reach one that the job has `named`."""

    named: tuple[str, ...]
    others: tuple[str, ...]

    @property
    def all(self) -> tuple[str, ...]:
        return self.named + self.others


@dataclass(frozen=True)
class Choice:
    addresses: Addresses
    listen_on_all: bool  # otherwise only on `addresses`
    reason: str  # for the log


def local_interfaces() -> dict[str, str]:
    """Each address of this host, with the name of its interface."""
    return {
        entry.address: name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    }


def nccl_matches(pattern: str, interface: str) -> bool:
    """NCCL's syntax: prefixes with commas between them. A leading ^ excludes them, and = makes them whole names."""
    excludes = pattern.startswith("^")
    pattern = pattern.removeprefix("^")
    whole_names = pattern.startswith("=")
    # NCCL allows a port after a name, and ignores it here.
    names = [name.partition(":")[0] for name in pattern.removeprefix("=").split(",") if name]
    listed = interface in names if whole_names else interface.startswith(tuple(names))
    return listed != excludes


def choose(interfaces: dict[str, str], world: int) -> Choice:
    ordered = sorted(interfaces, key=lambda address: _unlikeliness(address, interfaces[address]))
    gloo_names = os.environ.get(GLOO, "").split(",")
    for_gloo = [address for address in ordered if interfaces[address] in gloo_names]
    if _job_has_one_node(world) and all(map(is_loopback, for_gloo)):
        return Choice(Addresses((), ("127.0.0.1",)), False, "the job has one node")

    for_nccl = []
    if pattern := os.environ.get(NCCL):
        for_nccl = [address for address in ordered if nccl_matches(pattern, interfaces[address])]
        # A pattern that only excludes, like ^docker0,lo, names the management network too.
        for_nccl.sort(key=lambda address: (address not in for_gloo, not interfaces[address].startswith(_INFINIBAND)))
    for variable, found in ((NCCL, for_nccl), (GLOO, for_gloo)):
        if os.environ.get(variable) and not found:
            log.warning(
                "Ignoring %s=%s: this host has no such interface with an address", variable, os.environ[variable]
            )

    # NCCL's interface comes first, because that is the one that a cluster sets aside for bulk.
    variable = NCCL if for_nccl else GLOO
    named = _without_needless_link_local(for_nccl or for_gloo)
    others = _without_needless_link_local(for_gloo or ordered)
    addresses = Addresses(tuple(named), tuple(address for address in others if address not in named))
    reason = f"{variable} is {os.environ[variable]}" if named else f"set {NCCL} or {GLOO} to choose"
    return Choice(addresses, not for_gloo, reason)


def preferring(addresses: Addresses, interfaces: dict[str, str], likely: list[str]) -> Addresses:
    """`addresses`, with the `likely` ones ahead of all others but InfiniBand's, which NCCL too tries first."""

    def place(address: str) -> tuple[bool, int]:
        is_likely = address in likely and not is_loopback(address)
        is_infiniband = interfaces.get(address, "").startswith(_INFINIBAND)
        return not is_infiniband, likely.index(address) if is_likely else len(likely)

    return Addresses(addresses.named, tuple(sorted(addresses.others, key=place)))


def likely_addresses() -> list[str]:
    """This host's address on the way to the rendezvous, and the one that its name stands for."""
    found = []
    for name in filter(None, (os.environ.get("MASTER_ADDR"), socket.gethostname())):
        with suppress(OSError, UnicodeError):  # the name does not resolve, or has no route
            family, _, _, _, target = socket.getaddrinfo(name, 9, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, socket.SOCK_DGRAM) as route:
                route.connect(target)  # sends nothing
                found.append(route.getsockname()[0])
    return found


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _job_has_one_node(world: int) -> bool:
    on_this_node = os.environ.get("LOCAL_WORLD_SIZE", "")
    return on_this_node.isdecimal() and on_this_node == os.environ.get("WORLD_SIZE") and world <= int(on_this_node)


def _unlikeliness(address: str, interface: str) -> tuple[bool | int, ...]:
    parsed = ipaddress.ip_address(address)
    return parsed.is_loopback, interface.startswith(_LOCAL_BRIDGES), parsed.is_link_local, parsed.version


def _without_needless_link_local(addresses: list[str]) -> list[str]:
    """Every interface has such an IPv6 address, and a host of containers has hundreds. Few have nothing better."""
    scoped = [address for address in addresses if "%" in address]
    routable = [address for address in addresses if address not in scoped]
    return addresses if all(map(is_loopback, routable)) else routable
