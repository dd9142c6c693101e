"""A module's state under names that are free of wrappers, and the way back into the module."""

from collections import OrderedDict
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import Any

from torch import nn

from distckpt.errors import UnsupportedValueError
from distckpt.state import internals, quantized
from distckpt.state.wrappers import unwrap, wrapped_attribute


class ModuleView:
    """One look at a module. A *path* is a submodule's name followed by a dot, or "" for the root."""

    def __init__(self, module: nn.Module) -> None:
        self.module: nn.Module = unwrap(module, modules=False)
        self.modules: dict[str, nn.Module] = {}  # by clean path; inside any wrappers
        self.ddp: dict[str, Any] = {}  # the DDP wrappers, by clean path
        self._clean_of_real: dict[str, str] = {}  # paths as `named_modules` has them
        self._clean_of_key: dict[str, str] = {}  # paths as the keys of `state_dict` have them
        self._walk(self.module, "", "", "")
        if internals.is_fsdp1_parameter(next(self.module.parameters(), None)):  # given without its wrapper
            raise UnsupportedValueError(internals.FSDP1_REFUSAL)

        raw = self.module.state_dict()
        self._keys = dict(zip(_renamed(raw, self._clean_of_key), raw, strict=True))
        if len(self._keys) < len(raw):
            raise UnsupportedValueError(f"a wrapper in {type(module).__name__} has a name that it also wraps")
        self.state: dict[str, Any] = dict(zip(self._keys, raw.values(), strict=True))
        self.metadata: dict[str, Any] = {
            self._clean_of_real.get(real := name and f"{name}.", real)[:-1]: details
            for name, details in getattr(raw, "_metadata", {}).items()
        }

    @cached_property
    def parameters(self) -> dict[str, nn.Parameter]:
        """By clean name, tied ones under each of theirs. Taken after `state_dict`, which makes FSDP2 reshard."""
        named = dict(self.module.named_parameters(remove_duplicate=False))
        return dict(zip(_renamed(named, self._clean_of_real), named.values(), strict=True))

    @cached_property
    def scales(self) -> dict[str, str]:
        """The names in `state` that only say how a weight is quantized, each with the name of that weight."""
        return quantized.scales_in(self.modules, self.state)

    def can_leave_out(self, name: str) -> bool:
        """Whether `Trainable` may keep just a fingerprint of this value."""
        return name in self.parameters or name in self.scales

    def migrating(self, metadata: Mapping[str, Any]) -> tuple[str, ...]:
        """The paths of modules that were saved at another version, and that have code to convert their state."""
        return tuple(
            path
            for path in self._own_loaders
            if isinstance(saved := metadata.get(path[:-1]), dict)
            and saved.get("version") != self.metadata.get(path[:-1], {}).get("version")
        )

    def names_itself(self, name: str) -> bool:
        """Whether a module may, on loading, supply this name or take it in although it lacks it."""
        return name.startswith(self._own_loaders) and not quantized.is_quantized_layer(self._owner_of(name))

    def sizes_itself(self, name: str) -> bool:
        """Whether the module decides this value's shape on loading, as lazy layers and observers do."""
        if name in self.scales:
            return quantized.is_packed(name)
        if (
            isinstance(self.state.get(name), nn.UninitializedParameter | nn.UninitializedBuffer)
            or name.rpartition(".")[2] == "_extra_state"
        ):
            return True
        return name not in self.parameters and self.names_itself(name)

    def load(self, state: Mapping[str, Any], metadata: Mapping[str, Any] | None) -> tuple[list[str], list[str]]:
        """Load through the module's own `load_state_dict`. Returns the missing names and the unexpected ones."""
        scales = {name: state[name] for name in self.scales if name in state}
        state = {name: value for name, value in state.items() if name not in scales}
        guesses = _renamed(state, {clean: key for key, clean in self._clean_of_key.items()})
        raw: Any = OrderedDict(
            (self._keys.get(name, key), state[name]) for name, key in zip(state, guesses, strict=True)
        )
        if metadata:
            known = {real[:-1]: clean[:-1] for real, clean in self._clean_of_real.items() if clean[:-1] in metadata}
            raw._metadata = {real: dict(metadata[clean]) for real, clean in known.items()}
        missing, unexpected = self.module.load_state_dict(raw, strict=False) or ((), ())
        quantized.load_scales(self.modules, self.state, self.scales, scales)
        paths = self._clean_of_key | self._clean_of_real
        return _renamed(missing, paths), _renamed(unexpected, paths)

    def _owner_of(self, name: str) -> nn.Module | None:
        return self.modules.get(name[: name.rfind(".") + 1])

    @cached_property
    def _own_loaders(self) -> tuple[str, ...]:
        return tuple(path for path, module in self.modules.items() if internals.loads_its_own_way(module))

    def _walk(self, module: nn.Module, real: str, key: str, clean: str) -> None:
        lineage = internals.lineage(type(module))
        if internals.FSDP1 in lineage:
            raise UnsupportedValueError(internals.FSDP1_REFUSAL)
        if internals.DDP in lineage:
            self.ddp[clean] = module
        self.modules[clean], self._clean_of_real[real], self._clean_of_key[key] = module, clean, clean
        inner = wrapped_attribute(module)
        for name, child in internals.children_of(module):
            # An activation wrapper takes its own name out of the keys, but not out of `_metadata`.
            hidden = name == inner and internals.ACTIVATION_WRAPPER in lineage
            self._walk(
                child,
                f"{real}{name}.",
                key if hidden else f"{key}{name}.",
                clean if name == inner else f"{clean}{name}.",
            )


def _renamed(names: Any, paths: Mapping[str, str]) -> list[str]:
    """Each name with its longest known path replaced."""
    return list(_rename_all(tuple(names), tuple(paths), tuple(paths.values())))


@lru_cache(maxsize=32)  # each save asks for the same again
def _rename_all(names: tuple[str, ...], old_paths: tuple[str, ...], new_paths: tuple[str, ...]) -> list[str]:
    paths = dict(zip(old_paths, new_paths, strict=True))
    result = []
    for name in names:
        cut = name.rfind(".") + 1
        while name[:cut] not in paths:
            cut = name.rfind(".", 0, cut - 1) + 1
        result.append(paths[name[:cut]] + name[cut:])
    return result
