"""Several nodes on one machine: each a launcher with a folder of its own and, where allowed, its own network."""

import itertools
import os
import queue
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from distckpt.launcher.forking import set_subreaper
from distckpt.launcher.server import PROCESS_NAME

LAUNCH = Path(__file__).resolve().parents[2] / "launch"
ENVIRONMENT = {
    **os.environ,
    "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin", "/sbin"]),
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}
# The cluster's switch lives in a namespace too, so nothing touches the machine's own network or outlives the drill.
ISOLATE = ["unshare", "--user", "--map-root-user", "--net"]
SUBNET = "192.0.2"
NODE_VARIABLE = "DRILL_NODE"  # marks a node's processes, since its keeper is no descendant of its launcher
# torchrun gives a silent node up after 4 s instead of 15.
RENDEZVOUS = "is_host=0,keep_alive_interval=1,keep_alive_max_attempt=4,last_call_timeout=5"
_NODE_NUMBERS = itertools.count(1)  # a link's name stays taken for a while after its node has gone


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


def signal_all(processes: list[psutil.Process], action: str) -> None:
    """Apply kill, suspend or resume."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            getattr(process, action)()


def kill_all(find: Callable[[], list[psutil.Process]]) -> None:
    """As a power cut would: all are stopped first, so that none sees another end and acts on it."""
    while processes := list(filter(alive, find())):
        signal_all(processes, "suspend")
        signal_all(processes, "kill")
        while any(map(alive, processes)):
            time.sleep(0.01)


def descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


@dataclass
class Node:
    name: str
    address: str
    disk: Path
    enter: list[str]  # the prefix that runs a command on this node
    agent: psutil.Popen | None = None

    def ranks(self) -> list[psutil.Process]:
        return [child for child in self.agent.children() if child.name() != PROCESS_NAME]

    def processes(self) -> list[psutil.Process]:
        found = []
        for process in descendants():
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # either means that it is ending
                if process.environ().get(NODE_VARIABLE) == self.name:
                    found.append(process)
        return found


class Cluster:
    """With `namespaces`, the caller must itself be running under ISOLATE. It owns all of the caller's children."""

    def __init__(self, folder: Path, nnodes: str, arguments: list[str], namespaces: bool) -> None:
        self.folder, self.nnodes, self.arguments, self.namespaces = folder, nnodes, arguments, namespaces
        self.lines: queue.Queue[tuple[float, str]] = queue.Queue()  # what the nodes print, and when
        self.nodes: list[Node] = []
        self._processes: list[psutil.Popen] = []  # held, since some end when their pipes are closed

    def __enter__(self) -> "Cluster":
        set_subreaper(True)  # so that keepers stay among this process's descendants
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
        kill_all(descendants)
        psutil.wait_procs(descendants())
        set_subreaper(False)
        if self.namespaces:
            run("ip", "link", "delete", "switch")

    def add(self) -> Node:
        """Bring up a new machine with an empty disk, and start its agent."""
        number = next(_NODE_NUMBERS)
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
        environment = ENVIRONMENT | {NODE_VARIABLE: node.name}
        if self.namespaces:
            environment["GLOO_SOCKET_IFNAME"] = "eth0"
        node.agent = self._spawn(command, env=environment, stderr=subprocess.STDOUT)
        threading.Thread(target=self._listen, args=(node.name, node.agent), daemon=True).start()

    def destroy(self, node: Node) -> None:
        """Kill whatever runs on the node, so that its snapshots are lost, and wipe its disk."""
        kill_all(node.processes)
        with suppress(FileNotFoundError):
            shutil.rmtree(node.disk)

    def erase(self, node: Node) -> None:
        """Like `destroy`, but the launcher and its fork server, which hold no state, live on."""
        spared = [node.agent, *(child for child in node.agent.children() if child.name() == PROCESS_NAME)]
        node.agent.suspend()
        kill_all(lambda: [process for process in node.processes() if process not in spared])
        with suppress(FileNotFoundError):
            shutil.rmtree(node.disk)
        node.agent.resume()

    def connect(self, node: Node, up: bool) -> None:
        """Plug the node in or out. On loopback, freezing it looks the same to the others."""
        if self.namespaces:
            run("ip", "link", "set", node.name, *(["master", "switch"] if up else ["nomaster"]))
        else:
            signal_all(node.processes(), "resume" if up else "suspend")

    def _spawn(self, command: list, env: dict[str, str] = ENVIRONMENT, stderr: int | None = None) -> psutil.Popen:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr}
        # In a session of its own, a node does not take Ctrl-C for a preemption.
        process = psutil.Popen(command, env=env, text=True, errors="replace", start_new_session=True, **pipes)
        self._processes.append(process)
        return process

    def _listen(self, name: str, agent: psutil.Popen) -> None:
        with open(self.folder / "nodes.log", "a", buffering=1) as log:
            for line in agent.stdout:
                self.lines.put((time.monotonic(), line))
                log.write(f"{time.strftime('%X')} {name}: {line}")
