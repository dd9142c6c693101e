"""Tell whether the loop is between two micro-batches, where a save would lose the gradients that it has summed."""

from collections.abc import Mapping
from functools import cache

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from distckpt.state.live import flat_models_in, objects_in
from distckpt.state.optim.reach import reach
from distckpt.tensors import internals
from distckpt.tensors.holdings import is_sharded

# A step that is replayed in a CUDA graph is not seen. So after this many calls without one, none is waited for.
PATIENCE = 128


class _Steps:
    """Those of all optimizers of the process. One hook for all also sees the optimizers inside wrappers."""

    def __init__(self) -> None:
        self._has_stepped = False
        self._stamp = 0
        register_optimizer_step_post_hook(self._after_step)

    def stamp(self) -> int:
        """A number that is another after each step."""
        self._stamp += self._has_stepped
        self._has_stepped = False
        return self._stamp

    def _after_step(self, *_: object) -> None:
        self._has_stepped = True  # a count would have `torch.compile` compile each step anew


_steps = cache(_Steps)


class Accumulation:
    """Follows the calls of `maybe_save`, on the caller's thread. It reads no tensor, so it never waits for a device.

    An accumulation is open if no optimizer has stepped since the call before, autograd has been at work since the first
    call after the last step, and there are gradients. So a loop that steps before each call never has one, whatever
    gradients it leaves behind.
    """

    def __init__(self) -> None:
        self.longest = 0  # the most calls that one accumulation has had
        self._scale_updates = 0
        self.restart()

    def restart(self) -> None:
        """After a load."""
        self._calls, self._has_computed = 0, False
        self._stamp, self._autograd_count = _steps().stamp(), internals.autograd_count()

    def count_call(self, state: Mapping[str, object]) -> bool:
        """Says whether a step has ended since the call before. One that a GradScaler has skipped has, too."""
        scalers = (each for each in state.values() if isinstance(each, torch.amp.GradScaler))
        before, self._scale_updates = self._scale_updates, sum(map(internals.updates_of, scalers))
        if _steps().stamp() == self._stamp and self._scale_updates == before:
            self._calls += 1
            self._has_computed = internals.autograd_count() != self._autograd_count
            return False
        if self._has_computed:
            self.longest = max(self.longest, self._calls)
        self.restart()
        return True

    def is_longer_than_any(self) -> bool:
        """Than any accumulation before it. The weights may then be changing by steps that are not seen."""
        return self._calls > self.longest

    def is_open(self, state: Mapping[str, object]) -> bool:
        """At the last call."""
        if answers := [answer for model in flat_models_in(state) if (answer := model.is_accumulating()) is not None]:
            return any(answers)
        if not self._has_computed or self._calls > max(PATIENCE, 2 * self.longest):
            return False
        optimizers = (
            obj for _, _, obj in reach(objects_in(state)).optimizers if isinstance(obj, torch.optim.Optimizer)
        )
        parameters = (each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"])
        # FSDP2 keeps the gradients to itself until it reduces them.
        return any(each.grad is not None or is_sharded(each) for each in parameters)
