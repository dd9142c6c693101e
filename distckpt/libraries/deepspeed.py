"""DeepSpeed, which is refused: it keeps the weights and the moments in flat buffers that `state_dict` does not show."""

import torch

from distckpt.libraries.base import Library


class DeepSpeed(Library):
    name = "deepspeed"
    classes = (
        "deepspeed.runtime.engine.DeepSpeedEngine",
        "deepspeed.runtime.base_optimizer.DeepSpeedOptimizer",  # of its ZeRO and mixed-precision optimizers
    )
    refusal = (
        "DeepSpeed is not supported: its engine keeps weights and moments where state_dict() does not show them. "
        "Use the engine's own save_checkpoint, or shard with torch.distributed.fsdp.fully_shard (FSDP2)"
    )


def is_partitioned(parameter: torch.Tensor | None) -> bool:
    """Whether ZeRO-3 has emptied the parameter. It keeps its class, and so does its module."""
    return hasattr(parameter, "ds_shape")
