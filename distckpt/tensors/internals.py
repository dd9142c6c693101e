"""Every private name of torch that distckpt relies on. The tests of this file fail when torch changes one.

Classes are known by their qualified names, so that nothing slow is imported to look for what the user never loaded.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import repeat
from operator import attrgetter
from types import MethodType
from typing import Any

import torch
from torch import nn

from distckpt.classes import CachedByClass

DDP = "torch.nn.parallel.distributed.DistributedDataParallel"
FSDP1 = "torch.distributed.fsdp.fully_sharded_data_parallel.FullyShardedDataParallel"
ZERO = "torch.distributed.optim.zero_redundancy_optimizer.ZeroRedundancyOptimizer"
SHARDED_TENSOR = "torch.distributed._shard.sharded_tensor.api.ShardedTensor"
ACTIVATION_WRAPPER = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper.ActivationWrapper"
WRAPPERS = {
    DDP: "module",
    FSDP1: "_fsdp_wrapped_module",
    "torch.nn.parallel.data_parallel.DataParallel": "module",
    "torch._dynamo.eval_frame.OptimizedModule": "_orig_mod",
    ACTIVATION_WRAPPER: "_checkpoint_wrapped_module",
    "accelerate.optimizer.AcceleratedOptimizer": "optimizer",
}


@CachedByClass
def lineage(cls: type) -> tuple[str, ...]:
    """The qualified names of a class and its bases, nearest first."""
    return tuple(f"{base.__module__}.{base.__qualname__}" for base in cls.__mro__)


@cache
def _is_dtensor_type(cls: type) -> bool:
    return any(name.startswith("torch.distributed.") and name.endswith(".DTensor") for name in lineage(cls))


is_dtensor_type: Callable[[type], bool] = _is_dtensor_type


# Of a DTensor. They run no Python, since a save calls them for thousands of tensors.
local_of: Callable[[Any], torch.Tensor] = attrgetter("_local_tensor")  # what `to_local` gives, without autograd
form_of: Callable[[Any], object] = attrgetter("_spec.mesh", "_spec.placements", "_spec.tensor_meta.shape")


def are_parameters(dtensors: Iterable[torch.Tensor]) -> list[bool]:
    """As `isinstance(dtensor, nn.Parameter)` says."""
    return list(map(getattr, dtensors, repeat("_is_param"), repeat(False)))


def split_factor(placement: object) -> int:
    """Into how many parts later mesh dimensions cut the tensor before this placement does; 1 for a plain Shard."""
    return int(getattr(placement, "split_factor", 1))


def sharded_dim(placement: Any) -> int | None:
    return int(placement.dim) if type(placement).__name__ in ("Shard", "_StridedShard") else None


def placement(dim: int | None, factor: int) -> Any:
    """The placement that has this `sharded_dim` and `split_factor`."""
    from torch.distributed.tensor.placement_types import Replicate, Shard, _StridedShard

    if dim is None:
        return Replicate()
    return Shard(dim) if factor == 1 else _StridedShard(dim, split_factor=factor)


def autograd_nodes_made() -> int:
    """By this thread. It grows with each operation that autograd records."""
    return int(torch._C._autograd._get_sequence_nr())


def version_of(tensor: torch.Tensor) -> int:
    """Grows with each change in place that autograd sees."""
    return 0 if tensor.is_inference() else int(tensor._version)


def versions_of(tensors: Sequence[torch.Tensor]) -> list[int]:
    try:
        return list(map(attrgetter("_version"), tensors))
    except RuntimeError:  # an inference tensor has none
        return list(map(version_of, tensors))


def updates_of(scaler: torch.amp.GradScaler) -> int:
    """Grows with each `update`. Unlike `get_scale`, it does not wait for the device."""
    scale = getattr(scaler, "_scale", None)
    return 0 if scale is None else version_of(scale)


def children_of(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Unlike `named_children`, gives a shared child under each of its names, as `state_dict` does."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def non_persistent_buffers(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    """The module's own buffers that `state_dict` leaves out."""
    if not module._non_persistent_buffers_set:
        return []
    buffers = ((name, module._buffers.get(name)) for name in sorted(module._non_persistent_buffers_set))
    return [(name, buffer) for name, buffer in buffers if buffer is not None]


def loads_its_own_way(module: nn.Module) -> bool:
    """Whether the module has code that may rename or resize what it is given to load."""
    hooks = (getattr(hook, "hook", hook) for hook in module._load_state_dict_pre_hooks.values())
    code = (type(module)._load_from_state_dict, type(module).load_state_dict, *hooks)
    plain = ("torch.nn.modules.", "torch.distributed.", "torch._dynamo.")
    return not all(str(getattr(function, "__module__", "")).startswith(plain) for function in code)


def has_loader(module: nn.Module) -> bool:
    """Whether any code, torch's own included, looks at the module's state before it is copied in."""
    inherits = type(module)._load_from_state_dict is nn.Module._load_from_state_dict
    return not inherits or bool(module._load_state_dict_pre_hooks)


def run_loader(module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
    """The part of `load_state_dict` that concerns this module and not its children."""
    module._load_from_state_dict(state, prefix, metadata, True, [], [], [])


def awaits_buffer(module: nn.Module, name: str) -> bool:
    """Whether `name` is a persistent buffer that the module declares as None."""
    return name in module._buffers and module._buffers[name] is None and name not in module._non_persistent_buffers_set


def shadow_of(module: nn.Module, hollow: Callable[[Any], Any], shadows: dict[int, nn.Module]) -> nn.Module:
    """A copy with `hollow(tensor)` for each tensor. `deepcopy` would copy all that it holds, and FSDP2 forbids it."""
    shadow = shadows[id(module)] = object.__new__(type(module))
    own, boxes = vars(shadow), (dict, OrderedDict, list, set)
    own.update({key: copy.copy(value) if type(value) in boxes else value for key, value in vars(module).items()})
    # FSDP1 leaves views of the live weights as plain attributes.
    own.update({key: hollow(value) for key, value in vars(module).items() if isinstance(value, torch.Tensor)})
    own["_parameters"] = {k: v if v is None else nn.Parameter(hollow(v), False) for k, v in module._parameters.items()}
    own["_buffers"] = {name: hollow(value) for name, value in module._buffers.items()}
    children = {name: shadow_of(child, hollow, shadows) for name, child in children_of(module)}
    own["_modules"] = dict(module._modules.items()) | children
    own["set_extra_state"] = lambda state: None
    for key, wrapped in module._load_state_dict_pre_hooks.items():
        hook = getattr(wrapped, "hook", wrapped)
        if isinstance(hook, MethodType) and id(hook.__self__) in shadows:
            hook = MethodType(hook.__func__, shadows[id(hook.__self__)])
        bound = getattr(wrapped, "with_module", False)
        own["_load_state_dict_pre_hooks"][key] = MethodType(hook, shadow) if bound else hook
    return shadow


def has_state_dict_hooks(optimizer: object) -> bool:
    names = [
        f"_optimizer_{call}_{when}_hooks" for call in ("state_dict", "load_state_dict") for when in ("pre", "post")
    ]
    return any(getattr(optimizer, name, None) for name in names)


def arrival_order(ddp: Any) -> list[int]:
    """The indices of DDP's parameters, as their gradients arrived in the last backward pass. Empty before the first."""
    times = ddp.reducer.get_backward_stats() if hasattr(ddp, "reducer") else []
    return sorted(range(len(times)), key=times.__getitem__) if any(times) else []


def rebuilt_order(ddp: Any) -> list[int]:
    """Those indices as DDP's rebuilt buckets hold them. Empty until it has logged them, which is in its third step."""
    logged = ddp._get_ddp_logging_data() if getattr(ddp, "logger", None) else {}
    return [int(index) for index in logged.get("rebuilt_per_bucket_param_indices", "").replace(",", " ").split()]


def can_rebuild_buckets(ddp: Any, order: list[int]) -> bool:
    """A hook of the user's would take the reduction for a step, and a sparse gradient cannot be absent."""
    if not hasattr(ddp, "reducer") or sorted(order) != list(range(len(ddp.reducer.get_backward_stats()))):
        return False
    stateless = "torch.distributed.algorithms.ddp_comm_hooks.default_hooks"
    if any(getattr(hook, "__module__", None) != stateless for hook, _ in ddp._comm_hooks):
        return False
    return not any(each.sparse for each in ddp.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag))


def rebuild_buckets(ddp: Any, order: list[int]) -> None:
    """Collective. Take DDP through a reduction of zeros that arrive in this order. No hook of a parameter runs."""

    def report_ready(_: torch.Tensor) -> None:
        for index in order:
            ddp.reducer._autograd_hook(index)

    gradients = [(parameter, parameter.grad) for parameter in ddp.parameters()]
    try:
        for parameter, _ in gradients:
            parameter.grad = None
        ddp.reducer.prepare_for_forward()
        ddp.reducer.prepare_for_backward([])
        with torch.inference_mode(False), torch.enable_grad():
            # The reducer finishes in a callback, which torch accepts only during a backward pass.
            anchor: Any = torch.zeros((), device=gradients[0][0].device, requires_grad=True)
            anchor.register_hook(report_ready)
            anchor.backward()
            for parameter, _ in gradients:
                parameter.grad = None
            ddp._has_rebuilt_buckets = ddp.reducer._rebuild_buckets()
    finally:
        for parameter, gradient in gradients:
            parameter.grad = gradient


SCHEDULER_RATES = ("base_lrs", "_last_lr")  # the attributes of an `LRScheduler` that copy its optimizer's rates


def refresh_last_lr(scheduler: Any) -> None:
    """Make `get_last_lr` give the rates that the optimizer has now."""
    if hasattr(scheduler, "_last_lr") and hasattr(scheduler, "optimizer"):
        rates = (group["lr"] for group in scheduler.optimizer.param_groups)
        scheduler._last_lr = [rate.clone() if isinstance(rate, torch.Tensor) else rate for rate in rates]


def autograd_count() -> int:
    """Grows whenever autograd records an operation on this thread."""
    return int(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined]


def reduced_parameters(ddp: Any) -> list[torch.Tensor]:
    """Those whose gradients DDP averages: the ones that required a gradient when it was built."""
    return [parameter for bucket in ddp.reducer._get_zeros_like_grad_buckets() for parameter in bucket.parameters()]


def steps_inside_ddp(zero: Any) -> bool:
    return bool(zero._overlap_with_ddp)


def sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The indices and values of a sparse tensor, coalesced or not."""
    if tensor.layout is torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def quantized(integers: torch.Tensor, dtype: torch.dtype, shape: torch.Size, *parameters: Any) -> torch.Tensor:
    """From its integers and (scale, zero point), or (scales, zero points, axis)."""
    if len(parameters) == 2:
        result = torch._empty_affine_quantized(shape, scale=parameters[0], zero_point=parameters[1], dtype=dtype)
    else:
        scales, zero_points, axis = parameters
        result = torch._empty_per_channel_affine_quantized(
            shape, scales=scales, zero_points=zero_points, axis=axis, dtype=dtype
        )
    # The only way in for the 2- and 4-bit types, which pack several elements into a byte.
    torch.empty(0, dtype=integers.dtype).set_(result.untyped_storage()).copy_(integers.reshape(-1))
    return result


NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl  # for a subclass that has only `__torch_dispatch__`


def empty_wrapper(cls: Any, shape: Any, dtype: torch.dtype, device: torch.device | None = None) -> Any:
    """An instance of a tensor subclass that has no memory and no attributes. Its constructor does not run."""
    return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def has_started_workers(loader: Any) -> bool:
    """For a DataLoader with persistent workers."""
    return loader._iterator is not None
