"""The user's state from call to call. It is watched until the first save, to report early why that would fail."""

import errno
import logging
import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import cached_property, partial
from typing import Any
from weakref import WeakMethod, WeakSet

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from distckpt.background import spawn
from distckpt.checkpointer.divergence import DivergenceWatch
from distckpt.checkpointer.last_step import LastStep
from distckpt.errors import CheckpointError, UnsupportedValueError
from distckpt.restore.load import StateLoader
from distckpt.save.estimate import has_optimizer_state, staged_bytes
from distckpt.save.memory import Buffer
from distckpt.state.capture import check_optimizer_savable
from distckpt.state.optim import gradients
from distckpt.storage import Storage

log = logging.getLogger("distckpt")
TRIAL_SECONDS = 2.0
_LASTING = (errno.EROFS, errno.ENOTDIR, errno.ENOSYS, errno.EOPNOTSUPP)  # beside a refused permission
MAX_OPTIMIZERS = 8  # that are looked at after their first step; some programs have one for each parameter


class TrackedState:
    """The entries of one manager. It belongs to the caller's thread, and nothing here is collective.

    A program that only reads needs no staging memory and no right to write. So both are seen to at the first sign of
    training: a step of any optimizer, or a `maybe_save`. Until then a manager costs nothing.
    """

    def __init__(
        self,
        entries: Mapping[str, object],
        buffer: Buffer | None,
        storage: Storage | None,
        world: int,
        ranks_on_host: int,
    ) -> None:
        """`buffer` is the one to have ready, and `storage` the folder that this rank tries out, if any."""
        self.entries = entries
        self.loader = StateLoader(entries)
        self.divergence = DivergenceWatch(entries)
        self.last_step = LastStep(entries)
        self.certain_failure: CheckpointError | None = None  # of the first save, until it has been raised
        self._buffer = buffer
        self._untried_storage = storage
        self._world = world
        self._ranks_on_host = ranks_on_host
        self._pid = os.getpid()
        self._stepped: WeakSet[torch.optim.Optimizer] = WeakSet()
        self._watching = True
        self._reported: str | None = None
        self._trial: Future[None] | None = None
        gradients.backlog()  # it must see the steps from now on
        # One hook for all optimizers also sees those inside wrappers, and those that join the state later.
        self._hook = register_optimizer_step_post_hook(_weak_hook(self._after_step))
        self._pre_hook = register_optimizer_step_pre_hook(_weak_hook(self._before_step))

    @property
    def estimated_bytes(self) -> int:
        """Of the whole state, for as long as no save has measured it."""
        return self._estimate[0]

    @property
    def gpu(self) -> torch.device | None:
        return self._estimate[1]

    @cached_property
    def _estimate(self) -> tuple[int, torch.device | None]:
        return staged_bytes(self.entries, 1)

    def was_loaded(self) -> None:
        if self._watching and has_optimizer_state(self.entries):
            self._prepare_buffer()

    def training_has_begun(self) -> None:
        storage, self._untried_storage = self._untried_storage, None
        if storage:
            self._trial = spawn(partial(self._try_writing, storage))

    def raise_certain_failure(self) -> None:
        failure, self.certain_failure = self.certain_failure, None
        if failure:
            raise failure

    def stop_watching(self) -> None:
        """At the first save, or at the end. Not from another thread, which may be going through torch's hooks."""
        self._watching, self._untried_storage = False, None
        self._hook.remove()
        self._pre_hook.remove()
        if self._trial:
            wait([self._trial], TRIAL_SECONDS)  # so that its file is not left behind
            self._trial = None
        self.certain_failure = None

    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        if os.getpid() == self._pid:
            with suppress(CheckpointError):  # the save will raise it
                self.divergence.training_begins(before_first_step=True)

    def _after_step(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer in self._stepped or len(self._stepped) >= MAX_OPTIMIZERS or os.getpid() != self._pid:
            return
        self._stepped.add(optimizer)
        self.training_has_begun()
        try:
            check_optimizer_savable(self.entries, optimizer)
            self._prepare_buffer()
        except Exception as error:  # the save will raise it. Here it would come out of `optimizer.step()`.
            if str(error) != self._reported:  # one object may hold several optimizers
                log.error("The first save will fail: %s", error)
            self._reported = str(error)
            if isinstance(error, UnsupportedValueError):
                self.certain_failure = UnsupportedValueError(f"the first save would fail: {error}")

    def _prepare_buffer(self) -> None:
        if self._buffer:
            self._buffer.prepare(*staged_bytes(self.entries, self._world), self._ranks_on_host)

    def _try_writing(self, storage: Storage) -> None:
        """On a thread of its own."""
        name = f".distckpt-probe-{os.urandom(8).hex()}"
        try:
            storage.write(name, [b"probe"], durable=False)  # which takes a rename too
        except OSError as error:
            reason = f"cannot write to {storage.url}: {error}"
            is_certain = isinstance(error, PermissionError) or error.errno in _LASTING
            log.error("The first save %s fail: %s", "will" if is_certain else "may", reason)
            if is_certain and self._watching:
                self.certain_failure = CheckpointError(f"the first save would fail: {reason}")
        else:
            with suppress(OSError):
                storage.remove(name)


def _weak_hook(method: Callable[[torch.optim.Optimizer], None]) -> Callable[..., None]:
    """A hook that does not keep the user's state alive after its manager is gone."""
    reference = WeakMethod(method)

    def hook(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not torch.compiler.is_compiling() and (alive := reference()):
            alive(optimizer)

    return hook
