"""The master weights and the optimizer's state of each parameter, out of the state of DeepSpeed's own optimizers.

Those wrap the user's optimizer, and give it flat float32 buffers in place of the parameters.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from distckpt.errors import CheckpointError, CorruptCheckpointError
from distckpt.tensors.lazy import ComputedTensor, LazyTensor
from distckpt.weights.formats.deepspeed.partitions import Shapes, cut_as_one, cut_one_by_one
from distckpt.weights.formats.opaque import Opaque

State = Mapping[str, Any]


@dataclass(frozen=True)
class Unwrapped:
    masters: dict[str, LazyTensor]
    optimizer: Any  # a `state_dict` as torch's optimizers give it, Opaque if there can be none, or None


@dataclass(frozen=True)
class FlatBuffer:
    """What the wrapped optimizer takes for one parameter. Each list has an item for each rank."""

    masters: list[LazyTensor]
    states: list[State]
    paddings: list[int]  # which the moments have, and the masters may lack
    cut: Callable[[Sequence[LazyTensor]], dict[str, LazyTensor]]

    def state_by_name(self, names: Sequence[str], group: State) -> dict[str, dict[str, Any]]:
        if not self.states[0]:
            return {}
        # Some fused optimizers count their steps in the group.
        counted = {"step": group["step"]} if "step" in group else {}
        split = {key: self._split(key, value, names) for key, value in (counted | dict(self.states[0])).items()}
        return {name: {key: values[name] for key, values in split.items()} for name in names}

    def _split(self, key: str, first: Any, names: Sequence[str]) -> Mapping[str, Any]:
        if first is None or isinstance(first, int | float):
            return dict.fromkeys(names, first)
        if isinstance(first, LazyTensor) and (not first.shape or key == "step"):
            # A tensor for each, or they would be loaded as one, which every parameter's update would then advance.
            return {name: ComputedTensor(first.shape, first.dtype, first.read) for name in names}
        partitions = [state[key] for state in self.states]
        for partition, master, padding in zip(partitions, self.masters, self.paddings, strict=True):
            if getattr(partition, "shape", None) not in (master.shape, (master.shape[0] + padding,)):
                return dict.fromkeys(names, Opaque(f"state of a whole ZeRO partition ({key!r})"))
        return self.cut(partitions)


def from_zero(ranks: Sequence[State], shapes: Sequence[Shapes], label: str, *, is_zero3: bool) -> Unwrapped:
    """`ranks` has the state of each rank's ZeRO optimizer, and `shapes` the parameters in each flat buffer."""
    first = ranks[0]
    counts = first["partition_count"]
    if set(counts if isinstance(counts, list) else [counts]) != {len(ranks)} or is_zero3 != (
        "fp32_flat_groups" in first
    ):
        raise CorruptCheckpointError(f"{label} has the files of two different runs, under one tag.")
    masters_key = "fp32_flat_groups" if is_zero3 else "single_partition_of_fp32_groups"
    if is_zero3 and any(master.shape == (0,) for master in first[masters_key]):
        raise CheckpointError(f"DeepSpeed wrote {label} with its optimizer on NVMe, which distckpt does not read.")
    inners = [rank.get("optimizer_state_dict" if is_zero3 else "base_optimizer_state") for rank in ranks]
    gaps = first.get("param_alignment_paddings") or [None] * len(shapes)
    buffers = [
        FlatBuffer(
            masters=[rank[masters_key][index] for rank in ranks],
            states=[inner["state"].get(index, {}) if isinstance(inner, Mapping) else {} for inner in inners],
            paddings=[rank["group_paddings"][index] if "group_paddings" in rank else 0 for rank in ranks],
            cut=partial(cut_one_by_one, shapes=each)
            if is_zero3
            else partial(cut_as_one, shapes=each, gaps=gaps[index]),
        )
        for index, each in enumerate(shapes)
    ]
    steps = {_steps_taken(inner) for inner in inners if isinstance(inner, Mapping)}
    if len(steps) > 1:
        raise CorruptCheckpointError(
            f"The files in {label} are of different steps: DeepSpeed was stopped while it saved over an older tag."
        )
    return from_buffers(buffers, inners[0])


def _steps_taken(inner: State) -> Any:
    step = inner["state"].get(0, {}).get("step", inner["param_groups"][0].get("step"))
    return step.read().item() if isinstance(step, LazyTensor) else step


def from_buffers(buffers: Sequence[FlatBuffer], inner: Any) -> Unwrapped:
    """`inner` is the `state_dict` of the wrapped optimizer, in which the buffers go by their positions."""
    by_buffer = [buffer.cut(buffer.masters) for buffer in buffers]
    masters = {name: master for each in by_buffer for name, master in each.items()}
    if not isinstance(inner, Mapping):
        return Unwrapped(masters, inner and Opaque("the state of an `elastic_checkpoint`, with no learning rates"))
    state: dict[str, Any] = {}
    groups = []
    for group in inner["param_groups"]:
        for index in group["params"]:
            state |= buffers[index].state_by_name(list(by_buffer[index]), group)
        names = [name for index in group["params"] for name in by_buffer[index]]
        groups.append({key: value for key, value in group.items() if key != "param_names"} | {"params": names})
    return Unwrapped(masters, {"state": state, "param_groups": groups})
