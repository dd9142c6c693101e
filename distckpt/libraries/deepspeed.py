"""DeepSpeed's own objects, which are refused as entries. `distckpt.integrations.deepspeed` makes entries of them."""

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


def reapply_schedule(scheduler: Any) -> None:
    """After a load. Its own schedulers save only their position, so the rate there follows from the script's config."""
    if type(scheduler).__module__ == "deepspeed.runtime.lr_schedules" and scheduler.last_batch_iteration >= 0:
        scheduler.step(scheduler.last_batch_iteration)


def has_masters_elsewhere(parameters: Iterable[torch.Tensor]) -> bool:
    """Whether ZeRO-1 or 2 has copies of them, from which its next step would overwrite whatever is loaded."""
    return any(hasattr(parameter, "_hp_mapping") for parameter in parameters)


def is_partitioned(parameter: torch.Tensor | None) -> bool:
    """Whether ZeRO-3 has emptied the parameter. It keeps its class, and so does its module."""
    return hasattr(parameter, "ds_shape")
