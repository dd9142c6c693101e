"""distckpt, used as its README says."""

from benchmarks.contenders.base import Contender
from benchmarks.states import State
from distckpt import CheckpointManager, Trainable


class Distckpt(Contender):
    def __init__(self, state: State, folder: str, *, overlap: bool = False, copies: int = 1) -> None:
        super().__init__(state, folder)
        entries = {"model": Trainable(state.model) if state.frozen() else state.model, "optimizer": state.optimizer}
        self.manager = CheckpointManager(
            f"{folder}/rank-{self.rank}" if copies > 1 else folder,
            entries | {"order": state.order} if state.order else entries,
            keep=1,
            overlap=overlap,
            copies=copies,
        )

    def start(self):
        self.manager.resume()

    def save(self, step):
        return self.manager.save(step)

    def resume(self, step):
        self.manager.resume()

    def tidy(self, step):
        self.manager.wait()

    def close(self):
        self.manager.close()
