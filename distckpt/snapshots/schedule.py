"""When `maybe_save` takes a snapshot."""

import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from distckpt.policy.schedule import least_loss_interval
from distckpt.run.lineage import Lineage
from distckpt.state.flat import FlatModel
from distckpt.state.live import Live, flat_models_in, holders_in
from distckpt.state.optim.accumulation import Accumulation
from distckpt.tensors import internals

RECENT_SNAPSHOTS = 4


@dataclass(frozen=True)
class Pace:
    """What one rank has measured, for "auto"."""

    call_seconds: float  # the mean time from one call to the next, since the last snapshot
    cost_seconds: float | None
    trained_seconds: float


class SnapshotSchedule:
    """Says in which calls the ranks ask each other about a snapshot: the same on all. For the caller's thread."""

    def __init__(self, every: int | Literal["auto"]) -> None:
        self._every = every
        self._costs: list[float] = []
        self._gap = 1  # in calls, for "auto"
        self.restart(0)

    def restart(self, step: int) -> None:
        """The state of this step is safe."""
        self.step = step
        self._calls = 0
        self._since = time.monotonic()

    def count_call(self, step: int) -> bool:
        """A snapshot that is due stays so until one is taken."""
        self._calls += 1
        if isinstance(self._every, int):
            return step // self._every != self.step // self._every
        return self._calls >= self._gap

    def add_cost(self, seconds: float) -> None:
        self._costs = [*self._costs, seconds][-RECENT_SNAPSHOTS:]

    def add_to_last_cost(self, seconds: float) -> None:
        self._costs[-1] += seconds

    def pace(self, trained_seconds: float) -> list[Pace]:
        """This rank's messages for `adapt`."""
        if isinstance(self._every, int) or not self._calls:
            return []
        call_seconds = (time.monotonic() - self._since) / self._calls
        return [Pace(call_seconds, min(self._costs, default=None), trained_seconds)]

    def adapt(self, paces: Sequence[Pace], lineage: Lineage) -> None:
        """The gap at most doubles, so that a few quick calls do not put the next snapshot far away."""
        if costs := [pace.cost_seconds for pace in paces if pace.cost_seconds is not None]:
            seconds = least_loss_interval(max(costs), max(pace.trained_seconds for pace in paces), lineage.restarts)
            calls = seconds / max(1e-9, *(pace.call_seconds for pace in paces))
            self._gap = max(1, round(min(calls, 2 * self._gap)))


class StepWatch:
    """Tells the end of a training step from a call inside a gradient accumulation. For the caller's thread."""

    def __init__(self, before_step: Callable[[], None]) -> None:
        """`before_step` is called before each step of an optimizer."""
        self.step_has_ended = False  # between the last two calls
        self.may_miss_a_step = False  # a step may end with no call of `before_step`
        self._before_step: Callable[[], None] | None = before_step
        self._stepped = False
        self._accumulation = Accumulation()  # for where a step may go unseen
        self._needs_step: bool | None = None  # None until the state has been looked at
        self._scalers: list[Any] = []
        self._scales: list[float] = []
        self._flat_models: list[FlatModel] = []
        self._owner = os.getpid(), threading.get_ident()
        # One hook for all optimizers also sees those inside wrappers.
        self._hooks = [register_optimizer_step_post_hook(self._post_hook)]

    def look_at(self, state: Mapping[str, object]) -> None:
        """After a load, which changes the scales."""
        live = Live(state)
        # A step that is replayed in a CUDA graph runs no hook.
        groups = (group for _, optimizer in live.of_kind("optimizer") for group in optimizer.param_groups)
        self._needs_step = live.has_optimizer() and not any(group.get("capturable") for group in groups)
        self._scalers = [obj for _, obj in live.of_kind("stateful") if isinstance(obj, torch.amp.GradScaler)]
        self._scales = [scaler.get_scale() for scaler in self._scalers]
        self._flat_models = flat_models_in(state)
        self._stepped = False
        self._accumulation.restart()
        self.may_miss_a_step = not self._needs_step or any(scaler.is_enabled() for scaler in self._scalers)
        if self._needs_step and len(self._hooks) == 1:
            self._hooks.append(register_optimizer_step_pre_hook(torch.compiler.disable(self._pre_hook)))

    def count_call(self, state: Mapping[str, object]) -> None:
        """A step that a GradScaler has skipped has ended too, and has lowered its scale."""
        stepped = self._stepped
        if self._needs_step is None:
            self.look_at(state)
        before, self._scales = self._scales, [scaler.get_scale() for scaler in self._scalers]
        self._stepped = False
        self._accumulation.count_call(state)
        needs_none = not self._needs_step and not self._accumulation.is_open(state)
        has_begun_next = any(model.is_accumulating() for model in self._flat_models)
        self.step_has_ended = (stepped or needs_none or self._scales != before) and not has_begun_next

    def close(self) -> None:
        """Any thread may call it. Another than the caller's leaves the hooks, which that one may be going through."""
        self._before_step, self._scalers, self._flat_models = None, [], []
        for hook in self._hooks if self._owner == (os.getpid(), threading.get_ident()) else ():
            hook.remove()

    def _pre_hook(self, *_: object) -> None:
        if (before_step := self._before_step) and os.getpid() == self._owner[0]:
            before_step()

    def _post_hook(self, *_: object) -> None:
        self._stepped = True


def signs_of_training(state: Mapping[str, object]) -> list[int]:
    """Numbers that change with a forward pass on this thread, and with any change of the weights in place."""
    optimizers = [obj for _, kind, obj in holders_in(state) if kind == "optimizer"]
    tensors = [each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]]
    tensors += [obj for obj in state.values() if isinstance(obj, torch.Tensor)]
    return [internals.autograd_nodes_made(), *map(internals.version_of, tensors)]
