"""The faults, and what each one costs according to train.py's own output."""

import queue
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from benchmarks.drill.cluster import Cluster, Node, alive
from distckpt.launcher.server import PROCESS_NAME

PATIENCE = 240  # seconds for any one thing to happen
KINDS = ("wipe", "cut", "replace")


@dataclass(frozen=True)
class Start:
    reached: int  # the last step that was trained before this start
    durable: int  # the last step that had been reported as saved
    resumed: int
    seconds: float


@dataclass
class Progress:
    """Follows the lines of whichever node has rank 0."""

    cluster: Cluster
    step: int = 0
    durable: int = 0
    starts: list[Start] = field(default_factory=list)
    training_since: float | None = None  # when the latest start finished its first step

    def until(self, what: str, happened: Callable[[], object]) -> float:
        deadline = time.monotonic() + PATIENCE
        while not (self.cluster.lines.empty() and happened()):
            if time.monotonic() > deadline:
                raise TimeoutError(f"waited {PATIENCE} s for {what}; see {self.cluster.folder / 'nodes.log'}")
            try:
                self._read(*self.cluster.lines.get(timeout=0.05))
            except queue.Empty:
                continue
        return time.monotonic()

    def _read(self, when: float, line: str) -> None:
        if match := re.search(r"starting after step (\d+) \(resume took ([\d.]+) s", line):
            self.starts.append(Start(self.step, self.durable, int(match[1]), float(match[2])))
            self.step = self.durable = int(match[1])
            self.training_since = None
        elif match := re.search(r"(?:saved|stopped after) step (\d+):", line):
            self.durable = int(match[1])
        elif match := re.search(r"step (\d+): epoch", line):
            self.step = int(match[1])
            self.training_since = self.training_since or when

    def train(self, steps: int) -> None:
        """Let the job make one more checkpoint, and then go on for some steps."""
        self.until("a checkpoint", lambda: self.starts and self.durable > self.starts[-1].resumed)
        target = self.step + steps
        self.until(f"step {target}", lambda: self.step >= target)

    def stop(self) -> None:
        """Ask the job to save and stop, and see that every agent takes that for success."""
        requests = self.cluster.nodes[0].disk / ".distckpt-requests"
        requests.mkdir(exist_ok=True)
        (requests / "stop").touch()
        self.until("the job to stop", lambda: all(node.agent.poll() is not None for node in self.cluster.nodes))
        if any(statuses := [node.agent.returncode for node in self.cluster.nodes]):
            raise RuntimeError(f"the agents exited with {statuses}; see {self.cluster.folder / 'nodes.log'}")


def inject(progress: Progress, kind: str, victim: Node) -> dict:
    """Cause one fault, wait until the job trains again, and return what that cost."""
    cluster, earlier = progress.cluster, len(progress.starts)
    children = [child for node in cluster.nodes if node is not victim for child in node.agent.children()]
    survivors = [child for child in children if child.name() != PROCESS_NAME]  # the fork server stays
    began = time.monotonic()
    if kind == "wipe":
        cluster.destroy(victim)
        cluster.start(victim)
    elif kind == "cut":
        cluster.connect(victim, up=False)
    else:
        victim.agent.terminate()
    noticed = progress.until("the other ranks to exit", lambda: not any(map(alive, survivors)))
    if kind == "cut":
        cluster.connect(victim, up=True)
    elif kind == "replace":
        progress.until("the old node to leave", lambda: victim.agent.poll() is not None)
        cluster.destroy(victim)
        cluster.nodes.remove(victim)
        cluster.add()
    progress.until("training to go on", lambda: len(progress.starts) > earlier and progress.training_since)

    starts = progress.starts[earlier:]
    total, resume = progress.training_since - began, sum(start.seconds for start in starts)
    return {
        "kind": kind,
        "node": victim.name,
        "durable_step": starts[0].durable,
        "resumed_step": starts[-1].resumed,
        "steps_lost": starts[0].reached - starts[-1].resumed,
        "recover_seconds": round(total, 2),
        "notice_seconds": round(noticed - began, 2),
        "torchrun_seconds": round(total - (noticed - began) - resume, 2),
        "distckpt_seconds": round(resume, 3),
    }
