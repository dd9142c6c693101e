"""Every private name of FullyShardedDataParallel (FSDP1) that distckpt relies on. A test fails when one changes.

Each wrapper that has parameters of its own is a *unit*. It lays them end to end in one flat parameter, and each rank
keeps a stretch of that, its *shard*. With `use_orig_params`, the original parameters stay, as views of the shard.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from distckpt.errors import UnsupportedValueError

Attribute = tuple[nn.Module, str]  # a module, and the name of a parameter in it

WITHOUT_WRAPPER = (
    "FullyShardedDataParallel has flattened these parameters, and only its wrapper says where their parts belong. "
    "Pass the outermost FullyShardedDataParallel as the model, in the same state as its optimizer"
)
_HOOKS = ("_state_dict_pre_hooks", "_state_dict_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
_HOME_OF_HOOKS = "torch.distributed.fsdp._state_dict_utils"
_FLAT = "_flat_param"  # under this name the wrapped module holds it, without `use_orig_params`


class Member(NamedTuple):
    """An original parameter, of which this rank has `numel` elements from `start` on."""

    attributes: list[Attribute]  # several if it is tied
    shape: torch.Size
    stepped: nn.Parameter  # what an optimizer is given: the flat parameter, or with `use_orig_params` the original
    offset: int  # of those elements in `stepped`
    start: int
    numel: int
    is_ordinary: bool  # `stepped` is the whole parameter, in its shape
    extras: dict[str, Any]  # what a library keeps on the original, such as the scales of a quantized weight


def is_flattened(parameter: torch.Tensor | None) -> bool:
    """Whether this is a flat parameter, or an original one that has become a view of a shard."""
    return hasattr(parameter, "_fsdp_flattened")


def has_flattened_parameters(module: nn.Module) -> bool:
    """Of its own. Without `use_orig_params`, views of the flat parameter are left in their places."""
    views = vars(module).values() if vars(module).get("_fsdp_use_orig_params") is False else ()
    bases = (view._base for view in views if isinstance(view, torch.Tensor))
    return any(map(is_flattened, (*module._parameters.values(), *bases)))


class Unit:
    """One look at a wrapper's flat parameter. Nothing here is collective."""

    def __init__(self, wrapper: Any) -> None:
        self.module: nn.Module = wrapper.module
        self._handle = wrapper._handle
        self._flat = wrapper._handle.flat_param

    @staticmethod
    def all_of(wrappers: Iterable[Any]) -> list["Unit"]:
        return [Unit(wrapper) for wrapper in wrappers if wrapper._handle]

    def members(self) -> list[Member]:
        flat, originals = self._flat, self._originals()
        self._check_supported()
        if not originals and self._is_gathered():  # an exception has ended a pass through the model
            flat.data = flat._local_shard
        elif originals and originals[0].dtype != self._shard().dtype:
            # accelerate casts only the flat parameter to float32. FSDP has the others follow in its next forward pass.
            self.adopt_values()

        attributes = {(info.module, info.param_name): [(info.module, info.param_name)] for info in flat._param_infos}
        for info in flat._shared_param_infos:
            attributes[info.prim_module, info.prim_param_name].append((info.module, info.param_name))
        members = []
        for index, (info, part) in enumerate(zip(flat._param_infos, flat._shard_param_infos, strict=True)):
            members.append(
                Member(
                    attributes[info.module, info.param_name],
                    flat._shapes[index],
                    stepped=originals[index] if originals else flat,
                    offset=0 if originals else part.offset_in_shard or 0,
                    start=part.intra_param_start_idx or 0,
                    numel=part.numel_in_shard or 0,
                    is_ordinary=self._keeps_whole_originals(),
                    extras=vars(originals[index]) if originals else {},
                )
            )
        return members

    def adopt_values(self) -> None:
        """Make the next forward pass use the values that the members now have.

        The root, and any unit that does not reshard after a forward pass, would go on with what it last gathered.
        """
        flat, shard, originals = self._flat, self._shard().detach(), self._originals()
        if not originals and flat.data_ptr() != shard.data_ptr():  # CPU offload has made a pinned copy
            shard.copy_(flat.detach())
        for original, part in zip(originals, flat._shard_param_infos, strict=False):
            if part.in_shard and original.untyped_storage().data_ptr() != shard.untyped_storage().data_ptr():
                values = original.detach().as_strided((part.numel_in_shard,), (1,))
                shard.narrow(0, part.offset_in_shard, part.numel_in_shard).copy_(values)
        if originals:
            flat._params[:] = originals
        if hasattr(flat, "_local_shard"):  # it is set before the first forward pass
            self._handle.reshard(free_unsharded_flat_param=self._handle.uses_sharded_strategy)
            self._handle._prefetched = False
        elif originals:
            self._handle._use_sharded_views()

    def has_unreduced_gradients(self) -> bool:
        """Whether a backward pass under `no_sync` has left this rank's own gradients of the whole flat parameter."""
        gradient = self._flat.grad
        if gradient is None or gradient.shape == self._shard().shape:
            return False
        return any(each.grad is not None for each in self._originals() or [self._flat])

    def drop_gradients(self) -> None:
        for parameter in (self._flat, *self._originals()):
            parameter.grad = None
        vars(self._flat).pop("_saved_grad_shard", None)

    def _shard(self) -> torch.Tensor:
        shard: torch.Tensor = getattr(self._flat, "_local_shard", self._flat)
        return shard

    def _is_gathered(self) -> bool:
        flat, shard = self._flat, self._shard()
        return bool((flat.shape, flat.dtype, flat.device) != (shard.shape, shard.dtype, shard.device))

    def _keeps_whole_originals(self) -> bool:
        return self._flat._params is not None and not self._handle.uses_sharded_strategy

    def _originals(self) -> list[nn.Parameter]:
        """Empty without `use_orig_params`. A script may replace one, and a forward pass puts views in their places."""
        originals = []
        for original, info in zip(self._flat._params or (), self._flat._param_infos, strict=False):
            registered = info.module._parameters.get(info.param_name)
            originals.append(registered if isinstance(registered, nn.Parameter) else original)
        return originals

    def _check_supported(self) -> None:
        flat = self._flat
        if self._handle._training_state.name == "SUMMON_FULL_PARAMS":
            raise UnsupportedValueError("FSDP's shards are out of reach inside summon_full_params: leave that block")
        for name, extension, is_contiguous in zip(flat._fqns, flat._param_extensions, flat._contiguities, strict=True):
            if extension is not None:
                raise UnsupportedValueError(
                    f"{name} is cut by tensor parallelism and then flattened by FullyShardedDataParallel, which is not "
                    "supported. Use torch.distributed.fsdp.fully_shard (FSDP2)"
                )
            if not is_contiguous and not self._keeps_whole_originals():
                raise UnsupportedValueError(
                    f"{name} was not contiguous when FullyShardedDataParallel flattened it, so a shard is no range of "
                    "its elements. Make it contiguous before wrapping: model.to(memory_format=torch.contiguous_format)"
                )


@contextmanager
def unflattened(
    wrappers: Iterable[nn.Module], units: Iterable[Unit], parameters: Mapping[Attribute, nn.Parameter]
) -> Iterator[None]:
    """Meanwhile the modules have these parameters and no flat ones, and FSDP's hooks, which gather, do not run."""
    replacements: dict[Attribute, dict[Any, Any]] = {}
    for wrapper in wrappers:
        for name in _HOOKS:
            hooks = vars(wrapper)[name].items()
            replacements[wrapper, name] = OrderedDict((key, hook) for key, hook in hooks if not _is_fsdps(hook))
    for unit in units:
        own = unit.module._parameters.items()
        replacements[unit.module, "_parameters"] = {name: each for name, each in own if name != _FLAT}
    for (module, name), parameter in parameters.items():
        replacements.setdefault((module, "_parameters"), dict(module._parameters))[name] = parameter

    before = {(module, name): vars(module)[name] for module, name in replacements}
    try:
        for (module, name), value in replacements.items():
            vars(module)[name] = value
        yield
    finally:
        for (module, name), value in before.items():
            vars(module)[name] = value


def _is_fsdps(hook: object) -> bool:
    return getattr(getattr(hook, "hook", hook), "__module__", None) == _HOME_OF_HOOKS
