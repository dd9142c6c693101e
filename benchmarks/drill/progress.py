"""How far the job has got, according to train.py's own output."""

import queue
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from benchmarks.drill.cluster import Cluster

PATIENCE = 240  # seconds for any one thing to happen


@dataclass(frozen=True)
class Start:
    reached: int  # the last step that was completed before this start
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

    def train(self, steps: int) -> None:
        """Wait until the latest start has completed this many steps."""
        self.until(f"{steps} steps", lambda: self.starts and self.step >= self.starts[-1].resumed + steps)

    def stop(self) -> None:
        """Ask the job to save and stop, and see that every launcher takes that for success."""
        requests = self.cluster.nodes[0].disk / ".distckpt-requests"
        requests.mkdir(exist_ok=True)
        (requests / "stop").touch()
        self.until("the job to stop", lambda: all(node.agent.poll() is not None for node in self.cluster.nodes))
        if any(statuses := [node.agent.returncode for node in self.cluster.nodes]):
            raise RuntimeError(f"the launchers exited with {statuses}; see {self.cluster.folder / 'nodes.log'}")
        self.until("the keepers to end", lambda: not any(node.processes() for node in self.cluster.nodes))

    def _read(self, when: float, line: str) -> None:
        if match := re.search(r"starting after step (\d+) \(resume took ([\d.]+) s", line):
            self.starts.append(Start(self.step, self.durable, int(match[1]), float(match[2])))
            self.step, self.training_since = int(match[1]), None
        elif match := re.search(r"(?:saved|stopped after) step (\d+):", line):
            self.durable = int(match[1])
        elif match := re.search(r"step (\d+): epoch", line):
            self.step = int(match[1])
            self.training_since = self.training_since or when
