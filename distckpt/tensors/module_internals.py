"""Read all that `Module.state_dict` looks at, with no Python for each submodule. It uses `Module`'s private names."""

from collections.abc import Iterable
from itertools import chain, compress, repeat
from operator import attrgetter, contains, methodcaller
from typing import Any, NamedTuple
from weakref import ref

from torch import nn

from distckpt.tensors import internals

_METHODS = ("state_dict", "_save_to_state_dict", "named_modules")  # that torch calls on each submodule
_ROOT_METHODS = ("named_parameters", "_named_members")
_MOST_MODULES = 200_000  # more, and one of them probably contains itself
_FSDP2 = "torch.distributed.fsdp._fully_shard."
_ACTIVATION_HOOK = "ActivationWrapper._post_state_dict_hook"  # it takes the wrapper's name out of the keys


class ModuleContents(NamedTuple):
    modules: list[nn.Module]  # level by level from the root; a shared one for each of its names
    tensors: list[Any]  # their parameters, and then their buffers. Some may be None.
    by_class: dict[type, nn.Module]  # one of the modules for each class
    structure: object  # all else that decides the keys, their order and `_metadata`. It holds no module or tensor.


def contents_of(root: nn.Module) -> ModuleContents | None:
    """None if any code but torch's would take part in `state_dict`. Like that call, it makes FSDP2 reshard."""
    modules, level, structure = [], [root], list[object]()
    while level:
        modules += level
        if len(modules) > _MOST_MODULES:
            return None
        children = _flatten(level, "_modules", structure)
        structure.append(list(map(ref, map(type, children))))  # a parametrized module's class holds the module
        level = [child for child in children if child is not None]
    by_class = dict(zip(map(type, modules), modules, strict=True))
    before = set(_flatten(modules, "_state_dict_pre_hooks", []))
    after = _flatten(modules, "_state_dict_hooks", structure)
    if not _is_plain(modules, by_class) or not _are_torchs(before, after):
        return None
    for reshard in before:
        reshard(root, "", False)

    tensors = _flatten(modules, "_parameters", structure) + _flatten(modules, "_buffers", structure)
    hidden = list(map(attrgetter("_non_persistent_buffers_set"), modules))
    structure += ref(type(root)), list(map(type, tensors)), list(map(attrgetter("_version"), modules))
    structure += list(map(len, hidden)), list(map(frozenset, filter(None, hidden)))
    return ModuleContents(modules, tensors, by_class, structure)


def _flatten(modules: list[nn.Module], attribute: str, structure: list[object]) -> list[Any]:
    """The values of this dict of each module. Their keys, and how many each module has, are added to `structure`."""
    dicts = list(map(attrgetter(attribute), modules))
    lengths = list(map(len, dicts))
    filled = list(compress(dicts, lengths))
    structure += lengths, list(chain.from_iterable(map(methodcaller("keys"), filled)))
    return list(chain.from_iterable(map(methodcaller("values"), filled)))


def _is_plain(modules: list[nn.Module], classes: Iterable[type]) -> bool:
    attributes = list(map(vars, modules))
    return (
        all(_inherits(cls, (*_METHODS, "get_extra_state")) for cls in classes)
        and not any(any(map(contains, attributes, repeat(name))) for name in _METHODS)
        and _inherits(type(modules[0]), _ROOT_METHODS)
        and attributes[0].keys().isdisjoint(_ROOT_METHODS)
    )


def _inherits(cls: type, methods: Iterable[str]) -> bool:
    """By where each was defined, since a program may also patch `Module` itself."""
    return all(getattr(getattr(cls, name), "__globals__", None) is vars(nn.modules.module) for name in methods)


def _are_torchs(before: Iterable[object], after: Iterable[object]) -> bool:
    home = internals.ACTIVATION_WRAPPER.rpartition(".")[0]
    return all(str(getattr(hook, "__module__", "")).startswith(_FSDP2) for hook in before) and all(
        (getattr(hook, "__module__", ""), getattr(hook, "__qualname__", "")) == (home, _ACTIVATION_HOOK)
        for hook in after
    )
