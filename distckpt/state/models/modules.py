"""A module's state under names that are free of wrappers, and the way back into the module."""

from collections import OrderedDict
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import Any

from torch import nn

from distckpt.errors import UnsupportedValueError
from distckpt.libraries import libraries_of, refuse_unsupported
from distckpt.libraries.base import Library
from distckpt.libraries.descriptions import Described, describe_models, with_descriptions
from distckpt.state.wrappers import unwrap, wrapped_attribute
from distckpt.tensors import internals
from distckpt.tensors.holdings import lists_its_pieces


class ModuleView:
    """One look at a module. A *path* is a submodule's name followed by a dot, or "" for the root."""

    NAMES = ("metadata", "_keys", "_clean_of_real", "_clean_of_key")  # the attributes that its structure alone decides
    attached: dict[str, Any] | None = None  # `state` with its tensors not yet detached, if that is quicker to have

    def __init__(self, module: nn.Module) -> None:
        self.module: nn.Module = unwrap(module, modules=False)
        self.modules: dict[str, nn.Module] = {}  # by clean path; inside any wrappers
        self.ddp: dict[str, Any] = {}  # the DDP wrappers, by clean path
        self._clean_of_real: dict[str, str] = {}  # paths as `named_modules` has them
        self._clean_of_key: dict[str, str] = {}  # paths as the keys of `state_dict` have them
        self._walk(self.module, "", "", "")
        self.check_supported()

        raw = self._state_dict()
        self._keys = dict(zip(_renamed(raw, self._clean_of_key), raw, strict=True))
        if len(self._keys) < len(raw):
            raise UnsupportedValueError(f"a wrapper in {type(module).__name__} has a name that it also wraps")
        self.state: dict[str, Any] = dict(zip(self._keys, raw.values(), strict=True))
        self.metadata: dict[str, Any] = {
            self._clean_of_real.get(real := name and f"{name}.", real)[:-1]: details
            for name, details in getattr(raw, "_metadata", {}).items()
        }

    def check_supported(self) -> None:
        refuse_unsupported(self.modules.values(), next(self.module.parameters(), None))

    @cached_property
    def libraries(self) -> tuple[Library, ...]:
        """Those that know any of its modules."""
        return libraries_of(self.modules.values())

    @cached_property
    def parameters(self) -> dict[str, nn.Parameter]:
        """By clean name, tied ones under each of theirs. Taken after `state_dict`, which makes FSDP2 reshard."""
        return self._named_parameters()

    @cached_property
    def scales(self) -> dict[str, str]:
        """The names in `state` that only say how a weight is quantized, each with the name of that weight."""
        return {name: weight for library in self.libraries for name, weight in library.scales(self).items()}

    def described_metadata(self) -> Mapping[str, Any]:
        """`metadata`, with what `export` must know about the models of other libraries."""
        return with_descriptions(self.metadata, self._models) if self.libraries else self.metadata

    def always_saved(self) -> set[str]:
        """The parameters that their library saves even if they are frozen, under all their names."""
        names = {
            path + name for path, each in self._models.items() for name in each.library.always_saved(each.description)
        }
        wanted = {id(self.parameters[name]) for name in names if name in self.parameters}
        return {name for name, parameter in self.parameters.items() if id(parameter) in wanted} if wanted else set()

    def running_state(self) -> dict[str, Any]:
        """What other libraries' modules accumulate and leave out of `state`, such as a metric's sums."""
        return {name: value for library in self.libraries for name, value in library.running_state(self).items()}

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
        if not name.startswith(self._own_loaders):
            return False
        owner = self._owner_of(name)
        return owner is None or not any(library.is_quantized(owner) for library in self.libraries)

    def sizes_itself(self, name: str) -> bool:
        """Whether the module decides this value's shape on loading, as lazy layers and observers do."""
        if lists_its_pieces(self.state.get(name)):
            return False
        if name in self.scales:
            return any(library.varies_in_size(name) for library in self.libraries)
        if (
            isinstance(self.state.get(name), nn.UninitializedParameter | nn.UninitializedBuffer)
            or name.rpartition(".")[2] == "_extra_state"
        ):
            return True
        return name not in self.parameters and self.names_itself(name)

    def awaits_buffer(self, name: str) -> bool:
        """Whether this is a buffer that the module declares as None. `load` creates it."""
        owner = self._owner_of(name)
        return owner is not None and internals.awaits_buffer(owner, name.rpartition(".")[2])

    def load(self, state: Mapping[str, Any], metadata: Mapping[str, Any] | None) -> tuple[list[str], list[str]]:
        """Load through the module's own `load_state_dict`. Returns the missing names and the unexpected ones."""
        scales = {name: state[name] for name in self.scales if name in state}
        state = {name: value for name, value in state.items() if name not in scales}
        for name in state.keys() - self.state.keys():
            if self.awaits_buffer(name):
                owner = self.modules[name[: name.rfind(".") + 1]]
                near = next(owner.parameters(), next(iter(self.parameters.values()), state[name]))
                setattr(owner, name.rpartition(".")[2], state[name].to(near.device, copy=True))
        guesses = _renamed(state, {clean: key for key, clean in self._clean_of_key.items()})
        raw: Any = OrderedDict(
            (self._keys.get(name, key), state[name]) for name, key in zip(state, guesses, strict=True)
        )
        if metadata:
            known = {real[:-1]: clean[:-1] for real, clean in self._clean_of_real.items() if clean[:-1] in metadata}
            raw._metadata = {real: dict(metadata[clean]) for real, clean in known.items()}
        missing, unexpected = self._load_state_dict(raw) or ((), ())
        for library in self.libraries:
            library.load_scales(self, scales)
        paths = self._clean_of_key | self._clean_of_real
        return _renamed(missing, paths), _renamed(unexpected, paths)

    def _state_dict(self) -> dict[str, Any]:
        return self.module.state_dict()

    def _load_state_dict(self, state: dict[str, Any]) -> Any:
        return self.module.load_state_dict(state, strict=False)

    def _named_parameters(self) -> dict[str, nn.Parameter]:
        named = dict(self.module.named_parameters(remove_duplicate=False))
        return dict(zip(_renamed(named, self._clean_of_real), named.values(), strict=True))

    def _owner_of(self, name: str) -> nn.Module | None:
        return self.modules.get(name[: name.rfind(".") + 1])

    @cached_property
    def _models(self) -> dict[str, Described]:
        return describe_models(self, self.libraries) if self.libraries else {}

    @cached_property
    def _own_loaders(self) -> tuple[str, ...]:
        return tuple(path for path, module in self.modules.items() if internals.loads_its_own_way(module))

    def _walk(self, module: nn.Module, real: str, key: str, clean: str) -> None:
        lineage = internals.lineage(type(module))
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
