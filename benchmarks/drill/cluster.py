"""Several nodes on one machine: each a torchrun agent with a folder of its own and, where allowed, its own network."""

import itertools
import os
import queue
import shutil
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

LAUNCH = Path(__file__).resolve().parents[2] / "launch"
ENVIRONMENT = {
    **os.environ,
    "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin", "/sbin"]),
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}
# The cluster's switch lives in a namespace too, so nothing touches the machine's own network or outlives the drill.
ISOLATE = ["unshare", "--user", "--map-root-user", "--net"]
SUBNET = "192.0.2"
# torchrun gives a silent node up after 4 s instead of 15.
RENDEZVOUS = "is_host=0,keep_alive_interval=1,keep_alive_max_attempt=4,last_call_timeout=5"


def run(*command: object) -> None:
    subprocess.run([str(word) for word in command], env=ENVIRONMENT, check=True, capture_output=True)


def namespaces_allowed() -> bool:
    try:
        run(*ISOLATE, "sh", "-c", "ip link add type bridge && ip link add type veth && unshare --uts hostname probe")
    except (OSError, subprocess.CalledProcessError):
        return False
    return True


def alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def family(process: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        return [process, *process.children(recursive=True)]
    return []


def signal_all(process: psutil.Process, action: str) -> None:
    """Apply kill, suspend or resume to a process and all of its descendants."""
    for member in family(process):
        with suppress(psutil.NoSuchProcess):
            getattr(member, action)()


@dataclass
class Node:
    name: str
    address: str
    disk: Path
    enter: list[str]  # the prefix that runs a command on this node
    agent: psutil.Popen | None = None


class Cluster:
    """With `namespaces`, the caller must itself be running under ISOLATE."""

    def __init__(self, folder: Path, nnodes: str, arguments: list[str], namespaces: bool) -> None:
        self.folder, self.nnodes, self.arguments, self.namespaces = folder, nnodes, arguments, namespaces
        self.lines: queue.Queue[tuple[float, str]] = queue.Queue()  # what the nodes print, and when
        self.nodes: list[Node] = []
        self._processes: list[psutil.Popen] = []
        self._numbers = itertools.count(1)

    def __enter__(self) -> "Cluster":
        if self.namespaces:
            run("ip", "link", "set", "lo", "up")
            run("ip", "link", "add", "switch", "address", "02:00:00:00:00:01", "up", "type", "bridge")
            run("ip", "address", "add", f"{SUBNET}.254/24", "dev", "switch")
        address = f"{SUBNET}.254" if self.namespaces else "127.0.0.1"
        self._endpoint = (
            self._spawn([sys.executable, LAUNCH / "rendezvous.py", address, "--port=0"]).stdout.readline().strip()
        )
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            signal_all(process, "kill")
            process.wait()

    def add(self) -> Node:
        """Bring up a new machine with an empty disk, and start its agent."""
        number = next(self._numbers)
        node = Node(f"node{number}", "127.0.0.1", self.folder / f"node{number}", [])
        if self.namespaces:
            holder = self._spawn(["unshare", "--net", "--uts", "sh", "-c", "echo && exec cat"])
            holder.stdout.readline()
            node.address, node.enter = f"{SUBNET}.{number}", ["nsenter", f"--target={holder.pid}", "--net", "--uts"]
            run("ip", "link", "add", node.name, "type", "veth", "peer", "name", "eth0", "netns", holder.pid)
            run("ip", "link", "set", node.name, "master", "switch", "up")
            run(*node.enter, "hostname", node.name)
            run(*node.enter, "ip", "address", "add", f"{node.address}/24", "dev", "eth0")
            run(*node.enter, "ip", "link", "set", "eth0", "up")
            run(*node.enter, "ip", "link", "set", "lo", "up")
        self.nodes.append(node)
        self.start(node)
        return node

    def start(self, node: Node) -> None:
        command = [*node.enter, LAUNCH / "elastic.sh", self._endpoint, "drill", self.nnodes, "--nproc-per-node=1"]
        command += [f"--local-addr={node.address}", f"--rdzv-conf={RENDEZVOUS}", "--max-restarts=10000"]
        command += [
            f"--log-dir={self.folder / 'torchrun'}",
            LAUNCH / "train.py",
            f"--folder={node.disk}",
            *self.arguments,
        ]
        environment = {**ENVIRONMENT, "GLOO_SOCKET_IFNAME": "eth0"} if self.namespaces else ENVIRONMENT
        node.agent = self._spawn(command, env=environment, stderr=subprocess.STDOUT)
        threading.Thread(target=self._listen, args=(node.name, node.agent), daemon=True).start()

    def destroy(self, node: Node) -> None:
        """Kill whatever runs on the node, and wipe its disk."""
        members = family(node.agent)
        signal_all(node.agent, "kill")
        while any(map(alive, members)):
            time.sleep(0.02)
        with suppress(FileNotFoundError):
            shutil.rmtree(node.disk)

    def connect(self, node: Node, up: bool) -> None:
        """Plug the node in or out. On loopback, freezing it looks the same to the others."""
        if self.namespaces:
            run("ip", "link", "set", node.name, *(["master", "switch"] if up else ["nomaster"]))
        else:
            signal_all(node.agent, "resume" if up else "suspend")

    def _spawn(self, command: list, env: dict[str, str] = ENVIRONMENT, stderr: int | None = None) -> psutil.Popen:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr}
        self._processes.append(psutil.Popen(command, env=env, text=True, errors="replace", **pipes))
        return self._processes[-1]

    def _listen(self, name: str, agent: psutil.Popen) -> None:
        with open(self.folder / "nodes.log", "a", buffering=1) as log:
            for line in agent.stdout:
                self.lines.put((time.monotonic(), line))
                log.write(f"{time.strftime('%X')} {name}: {line}")
