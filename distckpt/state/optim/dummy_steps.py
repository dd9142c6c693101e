"""Take back the optimizer step that a `state_dict()` takes.

DCP's `get_state_dict` steps an optimizer that has no state yet, with no gradient and a rate of 0. That leaves the
weights alone, but Adam counts the step, and its bias correction is off from then on.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook


@contextmanager
def dummy_steps_undone(*, keep_memory: bool) -> Iterator[None]:
    """With `keep_memory` the new state stays, for a load that is about to fill it, and only its count goes back."""
    groups_before: dict[torch.optim.Optimizer, list[dict[str, object]]] = {}
    thread = threading.get_ident()

    def before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if threading.get_ident() == thread and not getattr(optimizer, "state", True):
            groups_before.setdefault(optimizer, [dict(group) for group in optimizer.param_groups])

    hook = register_optimizer_step_pre_hook(before_step)
    try:
        yield
    finally:
        hook.remove()
        for optimizer, groups in groups_before.items():
            # A save of this state has the same tensors, and must not count the step either.
            for state in optimizer.state.values():
                if isinstance(state, dict) and isinstance(state.get("step"), torch.Tensor):
                    state["step"].zero_()
            if not keep_memory:
                optimizer.state.clear()
            for group, before in zip(optimizer.param_groups, groups, strict=False):
                group.update({name: value for name, value in before.items() if name != "lr"})  # that was 0 for the step
