"""distckpt, used as its README says."""

from benchmarks.contenders.base import Contender
from benchmarks.states import State
from distckpt import CheckpointManager, Trainable


class Distckpt(Contender):
    def __init__(self, state: State, folder: str, *, overlap: bool = False, copies: int = 1) -> None:
        super().__init__(state, folder)
        frozen = any(not parameter.requires_grad for parameter in state.model.parameters())
        self.manager = CheckpointManager(
            f"{folder}/rank-{self.rank}" if copies > 1 else folder,
            {"model": Trainable(state.model) if frozen else state.model, "optimizer": state.optimizer},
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
