"""DeepSpeed's own objects, which are refused as entries. `distckpt.integrations.deepspeed` makes entries of them."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch

from distckpt.libraries.base import Library

ADAMS = ("FusedAdam", "DeepSpeedCPUAdam")


class DeepSpeed(Library):
    name = "deepspeed"
    classes = (
        "deepspeed.runtime.engine.DeepSpeedEngine",
        "deepspeed.runtime.base_optimizer.DeepSpeedOptimizer",  # of its ZeRO and mixed-precision optimizers
    )
    refusal = (
        "DeepSpeed keeps weights and moments where state_dict() does not show them. Use state_of(engine) as the "
        "state, with `from distckpt.integrations.deepspeed import state_of`"
    )


def is_adam(optimizer: object) -> bool:
    cls = type(optimizer)
    return cls.__name__ in ADAMS and cls.__module__.startswith("deepspeed.")


def loads_without_casting(cls: type[torch.optim.Optimizer]) -> bool:
    """Its optimizers for offload override `load_state_dict` only to keep their moments in float32."""
    return getattr(cls.load_state_dict, "__module__", None) == "deepspeed.ops.cpu_optimizer"


def reapply_schedule(scheduler: Any, *, even_at_start: bool = False) -> None:
    """After a load. Its own schedulers save only their position, so the rate there follows from the script's config."""
    is_own = type(scheduler).__module__ == "deepspeed.runtime.lr_schedules"
    if is_own and (even_at_start or scheduler.last_batch_iteration >= 0):
        scheduler.step(scheduler.last_batch_iteration)


def has_masters_elsewhere(modules: Iterable[torch.nn.Module], parameters: Iterable[torch.Tensor]) -> bool:
    """Whether an engine has copies of the parameters, from which its next step would overwrite whatever is loaded.

    ZeRO-1 and 2 mark the parameters. Without ZeRO, an engine in 16 bits leaves only a hook on its module.
    """
    are_marked = any(hasattr(parameter, "_hp_mapping") for parameter in parameters)
    return are_marked or any(map(_is_stepped_by_copies, modules))


def _is_stepped_by_copies(module: torch.nn.Module) -> bool:
    for hook in module._forward_pre_hooks.values():
        if inspect.isfunction(hook) and hook.__module__ == "deepspeed.runtime.engine":
            engine = inspect.getclosurevars(hook).nonlocals.get("self")
            # A deep copy of the module has the same hook.
            if engine and engine.module is module and engine.basic_optimizer not in (None, engine.optimizer):
                return True
    return False


def is_partitioned(parameter: torch.Tensor | None) -> bool:
    """Whether ZeRO-3 has emptied the parameter. It keeps its class, and so does its module."""
    return hasattr(parameter, "ds_shape")
