"""accelerate: the entries for everything that an Accelerator has prepared. Its private lists are read only here."""

import logging
from collections.abc import Mapping
from typing import Any

from accelerate import Accelerator, DistributedType

from distckpt import InvalidArgumentError
from distckpt.integrations.loader_position import PreparedPosition

__all__ = ["state_of"]

log = logging.getLogger("distckpt")
_LISTS = {"model": "_models", "optimizer": "_optimizers", "scheduler": "_schedulers", "dataloader": "_dataloaders"}


def state_of(accelerator: Accelerator) -> dict[str, object]:
    """The entries for a CheckpointManager. Call it after the last `prepare`, and before the loop.

    They are named as `save_state` names its files: "model", "model_1", "optimizer", "scheduler", "dataloader",
    "scaler" and "custom_checkpoint_0". "accumulation" is the place within a gradient accumulation.
    """
    check_supported(accelerator)
    if absent := [name for name in (*_LISTS.values(), "_custom_objects") if not hasattr(accelerator, name)]:
        raise ImportError(f"distckpt needs Accelerator.{absent[0]}, which this version of accelerate lacks")
    state: dict[str, object] = {}
    for kind, attribute in _LISTS.items():
        for number, obj in enumerate(getattr(accelerator, attribute)):
            state[f"{kind}_{number}" if number else kind] = PreparedPosition.of(obj) if kind == "dataloader" else obj
    state |= {f"custom_checkpoint_{number}": obj for number, obj in enumerate(accelerator._custom_objects)}
    if not state:
        raise InvalidArgumentError("this Accelerator has prepared nothing yet: call state_of after accelerator.prepare")
    if accelerator.scaler is not None:
        state["scaler"] = accelerator.scaler
    return state | {"accumulation": _AccumulationState(accelerator)}


def check_supported(accelerator: Accelerator) -> None:
    """Refuse the engines that keep the state where distckpt cannot reach it."""
    kind = accelerator.distributed_type
    if kind == DistributedType.FSDP and not accelerator.is_fsdp2:
        raise InvalidArgumentError("distckpt cannot save FSDP1's flat parameters: use FSDP2, with `fsdp_version: 2`")
    if kind in (DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM, DistributedType.XLA):
        raise InvalidArgumentError(
            f"distckpt cannot save the state of {kind.value}: shard with FSDP2, or keep that engine's own checkpoints"
        )


class _AccumulationState:
    """The counter of `accelerator.accumulate`, and between two optimizer steps the gradients summed so far."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator

    def state_dict(self) -> dict[str, Any]:
        accelerator = self._accelerator
        is_open = accelerator.step % accelerator.gradient_accumulation_steps != 0
        # FSDP2 keeps gradients to itself until it reduces them.
        parameters = self._parameters() if is_open and not accelerator.is_fsdp2 else []
        return {"step": accelerator.step, "is_open": is_open, "gradients": [each.grad for each in parameters]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._accelerator.step = state["step"]
        parameters, gradients = self._parameters(), state["gradients"]
        if self._accelerator.is_fsdp2 or len(gradients) != len(parameters):
            gradients = [None] * len(parameters)
            if state["is_open"]:
                log.warning(
                    "The checkpoint is from within a gradient accumulation, whose gradients so far are lost. "
                    "Save only where accelerator.sync_gradients is true"
                )
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = None if gradient is None else gradient.to(parameter.device, copy=True)

    def _parameters(self) -> list[Any]:
        groups = (group for optimizer in self._accelerator._optimizers for group in optimizer.param_groups)
        return [parameter for group in groups for parameter in group["params"]]
