"""What the harness asks of every contender."""

import shutil
from abc import ABC, abstractmethod
from concurrent.futures import Future

import torch.distributed as dist

from benchmarks.states import State


class Contender(ABC):
    """Made on every rank, in a fresh process, while the optimizer has no state yet."""

    def __init__(self, state: State, folder: str) -> None:
        self.state, self.folder = state, folder
        self.rank, self.world = dist.get_rank(), dist.get_world_size()
        self.figures: dict[str, list[float]] = {}  # any that only the contender itself can take

    def start(self) -> None:  # noqa: B027
        """What a run does before it trains, when there is nothing to resume."""

    @abstractmethod
    def save(self, step: int) -> Future:
        """Return when training may go on. Once every rank's future is done, the checkpoint is durable."""

    @abstractmethod
    def resume(self, step: int) -> None: ...

    def allocates(self, step: int) -> int:
        """About how much new memory this save takes on each rank, page cache included; see `Memory.warm`."""
        return 0

    def tidy(self, step: int) -> None:
        """Leave only this step. Not timed."""
        if self.rank == 0:
            shutil.rmtree(self.path(step - 1), ignore_errors=True)

    def close(self) -> None:  # noqa: B027
        """Release threads and buffers."""

    def path(self, step: int) -> str:
        return f"{self.folder}/{step}"
