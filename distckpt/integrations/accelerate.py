"""accelerate: the entries for everything that an Accelerator has prepared. Its private lists are read only here."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from accelerate import Accelerator, DistributedType
from accelerate.utils.deepspeed import DeepSpeedOptimizerWrapper, DeepSpeedSchedulerWrapper

from distckpt import InvalidArgumentError
from distckpt.integrations.loader_position import PreparedPosition

__all__ = ["state_of"]

log = logging.getLogger("distckpt")
_LISTS = ("_models", "_optimizers", "_schedulers", "_dataloaders", "_custom_objects")


def state_of(accelerator: Accelerator) -> dict[str, object]:
    """The entries for a CheckpointManager. Call it after the last `prepare`, and before the loop.

    They are named as `save_state` names its files: "model", "model_1", "optimizer", "scheduler", "dataloader",
    "scaler" and "custom_checkpoint_0". "accumulation" is the place within a gradient accumulation, and "engine" has
    DeepSpeed's counters.
    """
    check_supported(accelerator)
    if absent := [name for name in _LISTS if not hasattr(accelerator, name)]:
        raise ImportError(f"distckpt needs Accelerator.{absent[0]}, which this version of accelerate lacks")
    state: dict[str, object] = {}
    counts = Counter[str]()
    for kind, obj in _prepared(accelerator):
        state[f"{kind}_{counts[kind]}" if counts[kind] else kind] = obj
        counts[kind] += 1
    state |= {f"custom_checkpoint_{number}": obj for number, obj in enumerate(accelerator._custom_objects)}
    if not state:
        raise InvalidArgumentError("this Accelerator has prepared nothing yet: call state_of after accelerator.prepare")
    if accelerator.scaler is not None:
        state["scaler"] = accelerator.scaler
    return state | {"accumulation": _AccumulationState(accelerator)}


def check_supported(accelerator: Accelerator) -> None:
    """Refuse the engines that keep the state where distckpt cannot reach it."""
    kind = accelerator.distributed_type
    if kind in (DistributedType.MEGATRON_LM, DistributedType.XLA):
        raise InvalidArgumentError(
            f"distckpt cannot save the state of {kind.value}: shard with FSDP2, or keep that engine's own checkpoints"
        )
    parallelism = accelerator.parallelism_config
    if kind == DistributedType.DEEPSPEED and parallelism and parallelism.sp_enabled:
        raise InvalidArgumentError(
            "distckpt cannot save the place in the data under DeepSpeed's sequence parallelism (sp_size), whose loader "
            "holds batches back: keep DeepSpeed's own checkpoints"
        )


def entries_of_model(model: object) -> dict[str, object]:
    """The entry "model" for a prepared model. A DeepSpeed engine also has its optimizer, scheduler and counters."""
    if not any(cls.__name__ == "DeepSpeedEngine" for cls in type(model).__mro__):
        return {"model": model}
    from distckpt.integrations import deepspeed

    return deepspeed.state_of(model)


def _prepared(accelerator: Accelerator) -> Iterator[tuple[str, object]]:
    """Each entry with its kind. What accelerate only wraps for an engine comes with that engine."""
    for model in accelerator._models:
        yield from entries_of_model(model).items()
    for kind, objects in ("optimizer", accelerator._optimizers), ("scheduler", accelerator._schedulers):
        for obj in objects:
            if not isinstance(obj, DeepSpeedOptimizerWrapper | DeepSpeedSchedulerWrapper):
                yield kind, obj
    for loader in accelerator._dataloaders:
        yield "dataloader", PreparedPosition.of(loader)


class _AccumulationState:
    """The counter of `accelerator.accumulate`, and between two optimizer steps the gradients summed so far."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        # The gradients of a sharded model are saved with its optimizer, where they can be reached at all.
        self._is_sharded = accelerator.distributed_type in (DistributedType.FSDP, DistributedType.DEEPSPEED)

    def state_dict(self) -> dict[str, Any]:
        accelerator = self._accelerator
        is_open = accelerator.step % accelerator.gradient_accumulation_steps != 0
        parameters = self._parameters() if is_open and not self._is_sharded else []
        return {"step": accelerator.step, "is_open": is_open, "gradients": [each.grad for each in parameters]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._accelerator.step = state["step"]
        parameters, gradients = self._parameters(), state["gradients"]
        if not self._is_sharded:
            fitting = gradients if len(gradients) == len(parameters) else [None] * len(parameters)
            for parameter, gradient in zip(parameters, fitting, strict=True):
                parameter.grad = None if gradient is None else gradient.to(parameter.device, copy=True)
        if state["is_open"] and all(parameter.grad is None for parameter in parameters):
            log.warning(
                "The checkpoint is from within a gradient accumulation, whose gradients so far are lost. "
                "Save only where accelerator.sync_gradients is true"
            )

    def _parameters(self) -> list[Any]:
        groups = (group for optimizer in self._accelerator._optimizers for group in optimizer.param_groups)
        return [parameter for group in groups for parameter in group["params"]]
