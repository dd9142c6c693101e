"""Hosts of the test's own: namespaces with a name, an /etc/hosts and interfaces, wired to switches with no way out."""

import ctypes
import os
import shlex
import subprocess
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import pytest

from tests.support.ranks import run_ranks

TOOLS = Path(__file__).parents[2] / ".tools" / "cluster"  # filled by scripts/setup-cluster
_PROGRAMS = [*(TOOLS / folder for folder in ("usr/bin", "usr/sbin", "bin", "sbin")), "/usr/sbin", "/sbin"]
_LIBRARIES = [*TOOLS.glob("usr/lib/*-linux-*"), *TOOLS.glob("lib/*-linux-*"), *TOOLS.glob("usr/lib/*/slurm-wlm")]
ENVIRONMENT = {
    "PATH": os.pathsep.join([*map(str, _PROGRAMS), os.environ["PATH"]]),
    "LD_LIBRARY_PATH": os.pathsep.join(map(str, _LIBRARIES)),
}
_KINDS = {"user": "user", "net": "net", "uts": "uts", "mount": "mnt"}  # as options, and in /proc
_FIREWALL = """
table inet forgetful {
    chain input {
        type filter hook input priority 0
        ct state invalid drop
    }
}"""


@cache
def _refusal(*unshare):
    command = [*unshare, "--net", "--uts", "--mount", "sh", "-ec"]
    script = "ip link add type bridge; ip link add type veth; hostname probe; mount --bind /dev/null /etc/hosts"
    try:
        result = subprocess.run([*command, script], env=ENVIRONMENT, capture_output=True, text=True)
    except FileNotFoundError as error:
        return str(error)
    return result.stderr.strip() if result.returncode else None


@dataclass(frozen=True)
class Host:
    """A set of namespaces, which a sleeping process keeps. Ranks are given it too, and may change it."""

    pid: int

    def command(self, *words):
        """What runs `words` on the host."""
        owner = os.readlink(f"/proc/{self.pid}/ns/user")
        kinds = [kind for kind in _KINDS if kind != "user" or owner != os.readlink("/proc/self/ns/user")]
        return ["nsenter", f"--target={self.pid}", "--preserve-credentials", *(f"--{kind}" for kind in kinds), *words]

    def run(self, script):
        result = subprocess.run(self.command("sh", "-ec", script), env=ENVIRONMENT, capture_output=True, text=True)
        assert result.returncode == 0, f"{script}\n{result.stderr}"
        return result.stdout

    def enter(self):
        """Move this process, which must have one thread, to the host."""
        folder, libc = os.getcwd(), ctypes.CDLL(None, use_errno=True)
        for name in _KINDS.values():
            with open(f"/proc/{self.pid}/ns/{name}") as namespace:
                if libc.setns(namespace.fileno(), 0):
                    raise OSError(ctypes.get_errno(), f"cannot enter the {name} namespace")
        os.chdir(folder)

    def forget_idle_connections(self, seconds):
        """Put a firewall before the host that drops the packets of a connection that has been idle for so long."""
        settings = "/proc/sys/net/netfilter/nf_conntrack_tcp"
        script = (
            f"echo '{_FIREWALL}' | nft -f -; echo 0 > {settings}_loose; echo {seconds} > {settings}_timeout_established"
        )
        result = subprocess.run(self.command("sh", "-ec", script), env=ENVIRONMENT, capture_output=True, text=True)
        if result.returncode:
            pytest.skip(f"needs nftables (scripts/setup-cluster) and connection tracking: {result.stderr}")


class Network:
    """A context manager. It skips the test where this machine does not allow namespaces.

    The namespaces belong to a user namespace, which takes no privilege, unless the test needs the `real_root`.
    """

    def __init__(self, folder, *, real_root=False):
        self._unshare = ["unshare"] if real_root else ["unshare", "--map-root-user"]
        self._folder = folder
        self._keepers = []
        self._switches = set()
        self.hosts = []

    def __enter__(self):
        if reason := _refusal(*self._unshare):
            pytest.skip(f"needs network namespaces, by {' '.join(self._unshare)}: {reason}")
        self.switch = self._start(self._unshare)
        return self

    def __exit__(self, *_):
        for keeper in self._keepers:
            keeper.communicate()

    def add_host(self, name, **interfaces):
        """A stock Debian host. Each interface is given an address, and is wired to the others of its name.

        docker0 is a bridge that leads nowhere. An empty address leaves an interface with its link-local one.
        """
        host = self._start(self.switch.command("unshare"))
        number = len(self.hosts)
        self.hosts.append(host)
        hosts_file = self._folder / f"hosts-{number}"
        hosts_file.write_text(f"127.0.0.1 localhost\n127.0.1.1 {name}\n")
        outside = []
        inside = [f"hostname {name}", f"mount --bind {shlex.quote(str(hosts_file))} /etc/hosts", "ip link set lo up"]
        for interface, address in interfaces.items():
            if interface == "docker0":
                inside.append("ip link add docker0 type bridge")
            else:
                if interface not in self._switches:
                    self._switches.add(interface)
                    outside.append(f"ip link add {interface}-switch up type bridge mcast_snooping 0")
                outside.append(f"ip link add {interface}-{number} type veth peer name {interface} netns {host.pid}")
                outside.append(f"ip link set {interface}-{number} master {interface}-switch up")
            inside.append(f"ip link set {interface} addrgenmode none up")
            inside.append(f"ip address add fe80::{number + 1}/64 dev {interface} nodad")
            if address:
                inside.append(f"ip address add {address} dev {interface} {'nodad' if ':' in address else ''}")
        self.switch.run("\n".join(outside))
        host.run("\n".join(inside))
        return host

    def _start(self, unshare):
        command = [*unshare, "--net", "--uts", "--mount", "sh", "-c", "echo && exec cat"]
        keeper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=ENVIRONMENT)
        self._keepers.append(keeper)
        assert keeper.stdout.readline(), "the namespaces were not made"
        return Host(keeper.pid)


def run_on_hosts(hosts, function, *args):
    """`run_ranks` with rank r on `hosts[r]`. The process group has a store and no connections, as NCCL's at first."""
    return run_ranks(len(hosts), function, *args, prepare=partial(_move_to, hosts), backend="fake")


def _move_to(hosts, rank):
    import torch.testing._internal.distributed.fake_pg  # noqa: F401 (registers the back end)

    hosts[rank].enter()
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "LOCAL_WORLD_SIZE"):
        os.environ.pop(name, None)
    os.environ["MASTER_ADDR"] = os.uname().nodename if hosts[rank] == hosts[0] else ""
