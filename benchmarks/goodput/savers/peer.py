"""What both peers leave to the user: knowing which checkpoint is whole, and deleting the others."""

import shutil
from abc import abstractmethod
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


class PeerSaver(AbstractContextManager):
    """A folder for each step, and a file that names the newest whole one. Rank 0 keeps both, in the background."""

    def __init__(
        self, folder: str, model: DistributedDataParallel, optimizer: torch.optim.AdamW, interval: int
    ) -> None:
        self.folder, self.model, self.optimizer, self.interval = Path(folder), model.module, optimizer, interval
        self.folder.mkdir(exist_ok=True)
        self._background = ThreadPoolExecutor(1)
        self._committed: Future | None = None

    @abstractmethod
    def save(self, path: Path) -> Future | None:
        """Returns a future if the write goes on in the background."""

    @abstractmethod
    def load(self, path: Path) -> None: ...

    def resume(self) -> int:
        latest = self.folder / "latest"
        step = int(latest.read_text()) if latest.exists() else 0
        if step:
            self.load(self.folder / f"step-{step}")
        return step

    def after_step(self, step: int) -> bool:
        if step % self.interval:
            return False
        if self._committed:
            self._committed.result()
        self._committed = self._background.submit(self._commit, step, self.save(self.folder / f"step-{step}"))
        return True

    def is_writing(self) -> bool:
        return self._committed is not None and not self._committed.done()

    def __exit__(self, *_: object) -> None:
        """After a crash there is nothing to wait for."""

    def _commit(self, step: int, written: Future | None) -> None:
        if written:
            written.result()
        if dist.get_rank() == 0:
            (self.folder / "next").write_text(str(step))
            (self.folder / "next").replace(self.folder / "latest")
            for path in self.folder.glob("step-*"):
                if int(path.name.removeprefix("step-")) < step:
                    shutil.rmtree(path)
