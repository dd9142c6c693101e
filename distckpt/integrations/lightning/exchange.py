"""Bring each rank's random state to rank 0, through the process group's store.

Lightning also saves from signal handlers and after exceptions, when the other ranks may be anywhere. A collective
would then pair up with one of training's, or wait for ever, and nothing would be written.
"""

import logging
import signal
import threading
import time
from contextlib import suppress
from types import FrameType
from typing import Any, cast

import lightning.pytorch as pl
import torch.distributed as dist

from distckpt.extend import store_of

log = logging.getLogger("distckpt")

# How long rank 0 waits for the others before it writes without them.
PATIENCE_SECONDS = 60.0
EMERGENCY_PATIENCE_SECONDS = 2.0


def send_to_rank_zero(trainer: pl.Trainer, channel: str, data: bytes, *, emergency: bool) -> dict[int, bytes]:
    """By rank: this rank's `data`, and on rank 0 that of every rank that is saving at the same point of training."""
    rank = trainer.global_rank
    arrived = {rank: data}
    if trainer.world_size == 1 or not dist.is_initialized():
        return arrived
    store = store_of(cast(dist.ProcessGroup, dist.group.WORLD))
    point = f"distckpt/{channel}/{_position(trainer)}"
    with suppress(dist.DistError):  # The store's host may have died, which is no reason to write nothing.
        if rank:
            store.set(f"{point}/{rank}", data)  # type: ignore[arg-type]
            return arrived
        deadline = time.monotonic() + (EMERGENCY_PATIENCE_SECONDS if emergency else PATIENCE_SECONDS)
        for other in range(1, trainer.world_size):
            key = f"{point}/{other}"
            while not (present := store.check([key])) and time.monotonic() < deadline:
                time.sleep(0.002)
            if present:
                arrived[other] = store.get(key)
                store.delete_key(key)
    if not rank and len(arrived) < trainer.world_size:
        log.warning(
            "%d of %d ranks are elsewhere, so the checkpoint of step %d lacks their random state: a resume from it "
            "will not be bit for bit",
            trainer.world_size - len(arrived),
            trainer.world_size,
            trainer.global_step,
        )
    return arrived


def _position(trainer: pl.Trainer) -> str:
    batches = trainer.fit_loop.epoch_loop.batch_progress.total
    return f"{trainer.current_epoch}-{trainer.global_step}-{batches.ready}-{batches.completed}"


class WatchedHandler:
    """Takes the place of a signal's handler, to tell whether a save comes from there."""

    def __init__(self, number: int) -> None:
        self.is_running = False
        self._number = number
        self._handler: Any = signal.getsignal(number)
        if callable(self._handler) and threading.current_thread() is threading.main_thread():
            signal.signal(number, self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.is_running = True
        try:
            self._handler(number, frame)
        finally:
            self.is_running = False

    def remove(self) -> None:
        installed: object = signal.getsignal(self._number)
        if installed is self:
            signal.signal(self._number, self._handler)
