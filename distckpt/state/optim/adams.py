"""torch's Adam and DeepSpeed's take each other's state. DeepSpeed picks one of its own by itself, as for offload."""

from collections.abc import Iterable
from typing import Any

import torch

from distckpt.format.nodes import Node
from distckpt.libraries import deepspeed
from distckpt.values.nodes import items_of

_TORCH = ("Adam", "AdamW")


def can_take(optimizer: object, saved_class: str, saved_states: Iterable[Node]) -> bool:
    """Apex has a FusedAdam too, which counts its steps elsewhere."""
    if not all("step" in (items_of(node) or ()) for node in saved_states):
        return False
    if deepspeed.is_adam(optimizer):
        return saved_class in (*_TORCH, *deepspeed.ADAMS)
    return _is_torchs(optimizer) and saved_class in deepspeed.ADAMS


def needs_dtype_of_parameter(optimizer: object) -> bool:
    """For its moments. DeepSpeed's Adam for offload may keep them in float32 beside master weights in 16 bits."""
    if deepspeed.is_adam(optimizer):
        return not getattr(optimizer, "fp32_optimizer_states", False)
    return _is_torchs(optimizer)


def convert_counts(optimizer: Any) -> None:
    """After a load. DeepSpeed's count their steps in an int, and torch's in a tensor."""
    if deepspeed.is_adam(optimizer):
        for state in filter(None, optimizer.state.values()):
            state["step"] = int(state["step"])
    elif _is_torchs(optimizer):
        on_device = any(group.get("fused") or group.get("capturable") for group in optimizer.param_groups)
        states = optimizer.state.items()
        counted = {key: state for key, state in states if type(state) is dict and type(state.get("step")) is int}
        # FusedAdam counts only in the state of each group's last parameter, and leaves the others at 0.
        highest = max((state["step"] for state in counted.values()), default=0)
        for parameter, state in counted.items():
            count = float(state["step"] or highest)
            state["step"] = torch.tensor(count, device=parameter.device if on_device else "cpu")


def _is_torchs(optimizer: object) -> bool:
    return type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
