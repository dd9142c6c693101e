"""All that distckpt knows of DeepSpeed's private names. They are those of the versions 0.19.9 to 0.20.

DeepSpeed wraps a torch optimizer in one of its own classes, and gives it *master* weights to step, usually in float32.
The module computes with *working* weights, which are made from those after each step.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
from deepspeed.runtime.pipe.engine import PipelineEngine
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import INITIAL_MICRO_STEP_ID, DeepSpeedZeroOptimizer
from torch import nn

from distckpt import UnsupportedValueError
from distckpt.extend import Slice

Engine: Any = DeepSpeedEngine
COUNTERS = ("global_steps", "global_samples", "skipped_steps", "micro_steps")
LOSS_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")  # the others are the script's settings

Masters = Mapping[nn.Parameter, Slice | torch.Tensor]


class WeightStore:
    """Where an engine keeps its weights and gradients. This one is for float32 without ZeRO, which wraps nothing."""

    def __init__(self, engine: Any) -> None:
        self.engine, self.wrapper = engine, engine.optimizer
        self._masters = dict(self._find_masters())

    @property
    def optimizer(self) -> Any:
        """The torch optimizer, or None."""
        return self.wrapper if isinstance(self.wrapper, torch.optim.Optimizer) else None

    def masters(self) -> Masters:
        """For the parameters that do not hold their own values."""
        return self._masters

    def refresh_weights(self) -> None:
        """Collective. Make the working weights from the masters."""

    def has_gradients(self) -> bool:
        """Whether there has been a backward pass since the last step."""
        stepped = self._masters or (self.engine.module.parameters() if self.optimizer else ())
        return any(parameter.grad is not None for parameter in stepped)

    def drop_gradients(self) -> None:
        self.engine.zero_grad()

    def _find_masters(self) -> Iterator[tuple[nn.Parameter, Slice | torch.Tensor]]:
        return iter(())


class _Wrapped(WeightStore):
    @property
    def optimizer(self) -> Any:
        return self.wrapper.optimizer

    def drop_gradients(self) -> None:
        self.wrapper.zero_grad()


class _Copies(_Wrapped):
    """16 bits without ZeRO: each rank has a master for each parameter. The module's own load copies it."""

    def _find_masters(self) -> Iterator[tuple[nn.Parameter, torch.Tensor]]:
        for working, masters in zip(self.wrapper.fp16_groups, self.wrapper.fp32_groups, strict=True):
            yield from zip(working, masters, strict=True)


class _Fused(_Wrapped):
    """The same with FusedAdam: each rank has one flat master for each group."""

    def refresh_weights(self) -> None:
        for working, master in zip(self.wrapper.fp16_groups_flat, self.wrapper.fp32_groups_flat, strict=True):
            working.detach().copy_(master.detach())

    def _find_masters(self) -> Iterator[tuple[nn.Parameter, Slice]]:
        fused = self.wrapper
        for group in zip(fused.fp16_groups, fused.fp16_groups_flat, fused.fp32_groups_flat, strict=True):
            yield from _slices_of_group(*group, rank=0)


class _Stage1(_Wrapped):
    """ZeRO-1 in bfloat16 with gradients in float32. It cuts as the next does."""

    def refresh_weights(self) -> None:
        self.wrapper.update_lp_params()

    def has_gradients(self) -> bool:
        return any(map(any, self.wrapper.fp32_groups_has_gradients))

    def _find_masters(self) -> Iterator[tuple[nn.Parameter, Slice]]:
        zero = self.wrapper
        groups = zip(zero.bf16_groups, zero.bf16_groups_flat, zero.fp32_groups_flat_partition, strict=True)
        for group, ranks in zip(groups, zero.real_dp_process_group, strict=True):
            yield from _slices_of_group(*group, rank=dist.get_rank(ranks))


class _Stage2(_Wrapped):
    """ZeRO-1 and 2: a group's parameters lie end to end, and each rank has the master of an even stretch."""

    def refresh_weights(self) -> None:
        self.wrapper.update_lp_params()

    def has_gradients(self) -> bool:
        return bool(self.wrapper.micro_step_id != INITIAL_MICRO_STEP_ID)

    def drop_gradients(self) -> None:
        """As a step does that has overflowed."""
        zero = self.wrapper
        if not self.has_gradients():
            return
        zero.micro_step_id = INITIAL_MICRO_STEP_ID
        zero.zero_grad()
        zero._release_preflattened_grad_buffers()
        zero.averaged_gradients.update(dict.fromkeys(zero.averaged_gradients))
        zero.all_grad_tensors.update(dict.fromkeys(zero.all_grad_tensors))
        if zero.cpu_offload:
            zero.reset_cpu_buffers()
            for name, value in vars(zero).items():
                if name.startswith("_offload_") and name.endswith("_param_ids"):
                    value.clear()

    def _find_masters(self) -> Iterator[tuple[nn.Parameter, Slice]]:
        zero = self.wrapper
        groups = zip(zero.bit16_groups, zero.bit16_groups_flat, zero.single_partition_of_fp32_groups, strict=True)
        for group, ranks in zip(groups, zero.real_dp_process_group, strict=True):
            yield from _slices_of_group(*group, rank=dist.get_rank(ranks))


class _Partitioned(WeightStore):
    """ZeRO-3 without an optimizer: each parameter is cut evenly, and this rank's part is its `ds_tensor`."""

    def masters(self) -> Masters:
        """A `ds_tensor` may be replaced."""
        partitioned = (each for each in self.engine.module.parameters() if hasattr(each, "ds_tensor"))
        frozen = (each for each in partitioned if each not in self._masters)
        return {each: _slice_of_partitioned(each, each.ds_tensor, 0, None) for each in frozen} | self._masters

    def refresh_weights(self) -> None:
        """Drop the gathered copies."""
        self.wrapper.partition_all_parameters()
        self._drop_secondary_copies()

    def _drop_secondary_copies(self) -> None:
        for parameter in self.engine.module.parameters():
            parameter.ds_secondary_tensor = None


class _Stage3(_Wrapped, _Partitioned):
    """The masters of a rank's parts lie end to end, in buffers of about `sub_group_size` elements."""

    def refresh_weights(self) -> None:
        zero = self.wrapper
        zero.checkpoint_event_prologue()
        for working, master in zip(zero.fp16_partitioned_groups_flat, zero.fp32_partitioned_groups_flat, strict=True):
            working.detach().copy_(master.detach())
        self._drop_secondary_copies()
        zero.checkpoint_event_epilogue()

    def has_gradients(self) -> bool:
        """A backward pass is counted only when the next forward pass begins."""
        return bool(self.wrapper.micro_step_id or self.wrapper._epilogue_ran_this_backward)

    def _find_masters(self) -> Iterator[tuple[nn.Parameter, Slice]]:
        zero = self.wrapper
        for index, (members, master) in enumerate(
            zip(zero.fp16_groups, zero.fp32_partitioned_groups_flat, strict=True)
        ):
            group, offset = self.optimizer.param_groups[zero.sub_group_to_group_id[index]], 0
            for parameter in members:
                yield parameter, _slice_of_partitioned(parameter, master, offset, group)
                offset += parameter.partition_numel()


# By the exact class, since a subclass such as ZenFlow's has state of its own.
STORES: dict[type, type[WeightStore]] = {
    FP16_UnfusedOptimizer: _Copies,
    FP16_Optimizer: _Fused,
    BF16_Optimizer: _Stage1,
    DeepSpeedZeroOptimizer: _Stage2,
    DeepSpeedZeRoOffload: _Partitioned,
    DeepSpeedZeroOptimizer_Stage3: _Stage3,
}


def weight_store(engine: Any) -> WeightStore:
    if engine.basic_optimizer is None and not engine.zero_optimization():  # in bf16 it has a wrapper around nothing
        return WeightStore(engine)
    return STORES.get(type(engine.optimizer), WeightStore)(engine)


def _slices_of_group(
    members: Sequence[nn.Parameter], working: torch.Tensor, master: torch.Tensor, *, rank: int
) -> Iterator[tuple[nn.Parameter, Slice]]:
    """`members` are views of `working`, and `master` is its stretch number `rank`.

    The offsets come from addresses, since DeepSpeed's own tables are wrong under `round_robin_gradients`.
    """
    low, high = rank * master.numel(), (rank + 1) * master.numel()
    for parameter in members:
        if parameter.untyped_storage().data_ptr() != working.untyped_storage().data_ptr():
            raise UnsupportedValueError("a parameter's .data has been replaced: call state_of(engine) before that")
        first = int(parameter.storage_offset() - working.storage_offset())
        start, stop = max(first, low), min(first + parameter.numel(), high)
        place = (start - low, start - first, stop - start) if start < stop else (0, 0, 0)
        yield parameter, Slice(tuple(parameter.shape), master, *place)


def _slice_of_partitioned(parameter: Any, flat: torch.Tensor, offset: int, group: dict[str, Any] | None) -> Slice:
    """The last ranks' parts end in padding."""
    size = parameter.partition_numel()
    start = min(size * dist.get_rank(parameter.ds_process_group), parameter.ds_numel)
    count = min(size, parameter.ds_numel - start)
    return Slice(tuple(parameter.ds_shape), flat, offset, start, count, parameter.requires_grad, group)


def unsupported_feature(engine: Any) -> str | None:
    """One with which the engine has state that a `WeightStore` does not find."""
    zero, wrapper = engine._config.zero_config, engine.optimizer
    offloads = [each for each in (zero.offload_optimizer, zero.offload_param) if each]
    is_known = wrapper is None or type(wrapper) in STORES or isinstance(wrapper, torch.optim.Optimizer)
    groups = engine.basic_optimizer.param_groups if engine.basic_optimizer else []
    is_split = engine.mp_world_size > 1 and not hasattr(engine.mpu, "initialize_sequence_parallel")
    features = {
        "pipeline engine": isinstance(engine, PipelineEngine),
        "MoE": engine.has_moe_layers,
        "NVMe offload": any(each.device == "nvme" for each in offloads),
        "partial offload (offload_optimizer.ratio)": getattr(wrapper, "backup_optimizer", None) is not None,
        "tensor parallelism": is_split or engine.autotp_size() > 1,
        "zero_quantized_nontrainable_weights": zero.zero_quantized_nontrainable_weights,
        "Muon": any(group.get("use_muon") for group in groups),
        "curriculum learning": engine.curriculum_learning_enabled(),
        "DeepCompile": engine.is_deepcompile_enabled(),
        "random-LTD": engine.random_ltd_enabled(),
        type(wrapper).__name__: not is_known,
    }
    return next((name for name, is_used in features.items() if is_used), None)


def has_offloaded_states(engine: Any) -> bool:
    """Between `offload_states` and `reload_states`."""
    return bool(getattr(engine.optimizer, "offloaded_states", None))


def dynamic_loss_scale(engine: Any) -> dict[str, Any]:
    """Empty if the scale is fixed."""
    scaler = _dynamic_scaler(engine)
    return {name: getattr(scaler, name) for name in LOSS_SCALE if hasattr(scaler, name)}


def set_dynamic_loss_scale(engine: Any, saved: Mapping[str, Any]) -> None:
    for name in saved.keys() & dynamic_loss_scale(engine).keys():
        setattr(_dynamic_scaler(engine), name, saved[name])


def _dynamic_scaler(engine: Any) -> Any:
    wrapper = engine.optimizer
    if isinstance(wrapper, FP16_Optimizer | FP16_UnfusedOptimizer):
        return wrapper.loss_scale_config if wrapper.loss_scale_config.dynamic_loss_scale else None
    return wrapper.loss_scaler if getattr(wrapper, "dynamic_loss_scale", False) else None


def autocast_scaler(engine: Any) -> Any:
    """The `GradScaler` of `torch_autocast` in float16, or None."""
    return engine.torch_autocast_z0_gradscaler or getattr(engine.optimizer, "torch_autocast_gradscaler", None)
