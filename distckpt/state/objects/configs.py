"""OmegaConf's containers, which Hydra gives to a script and to its optimizers.

The contents are the values as they resolved at the save. An interpolation that calls a resolver, such as `${eval:...}`,
is never taken from a file, since reading the config would then run code of the file's choice.
"""

import copy
import re
import sys
from collections.abc import Iterator
from typing import Any

from distckpt.state.internals import lineage
from distckpt.state.objects.kind import Details, Kind

Path = tuple[Any, ...]
_MISSING = "???"


def kind_of(cls: type) -> Kind | None:
    return _CONFIG if "omegaconf.basecontainer.BaseContainer" in lineage(cls) else None


def literal(value: Any) -> Any:
    """The value with its texts escaped, so that OmegaConf sees no interpolation in them."""
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    return type(value)(map(literal, value)) if type(value) in (list, tuple) else value


def split_raw(root: Any, path: Path, flags: dict[str, Any]) -> tuple[Any, Details]:
    """The contents and details of the part at `path` of a config whose interpolations are not resolved yet.

    One that calls a resolver counts as missing.
    """
    omega, interpolations = _library().OmegaConf, dict[Path, str]()

    def disarmed(item: Any, at: Path) -> Any:
        if type(item) in (dict, list, tuple):
            items = {key: disarmed(item[key], (*at, key)) for key in _keys(item)}
            return items if type(item) is dict else type(item)(items.values())
        if not isinstance(item, str) or "${" not in item or ":" not in item:
            return item
        if at[: len(path)] == path:
            interpolations[at[len(path) :]] = item
        return _MISSING

    _check_container(root)
    config = omega.create(disarmed(root, ()), flags={"allow_objects": True})
    for key in path:
        config = config[key]
    contents, details = _split(config)
    details["interpolations"] |= interpolations
    return contents, details | {"struct": flags.get("struct"), "readonly": flags.get("readonly")}


def _library() -> Any:
    """It is loaded, since one of its classes is."""
    return sys.modules["omegaconf"]


def _keys(container: Any) -> Iterator[Any]:
    return iter(container.keys() if isinstance(container, dict | _library().DictConfig) else range(len(container)))


def _split(config: Any) -> tuple[Any, Details]:
    omega = _library().OmegaConf
    cache, interpolations = copy.deepcopy(omega.get_cache(config)), dict[Path, str]()
    try:
        contents = _resolved(config, omega.to_container(config), (), interpolations)
    finally:
        omega.set_cache(config, cache)  # a save must not decide when a resolver is first called
    return contents, {
        "interpolations": interpolations,
        "cache": {name: dict(results) for name, results in cache.items() if results},
        "struct": omega.is_struct(config),
        "readonly": omega.is_readonly(config),
    }


def _resolved(config: Any, raw: Any, path: Path, interpolations: dict[Path, str]) -> Any:
    """`raw` is the config as plain containers. Each interpolation is noted, and replaced by its value."""
    library, items = _library(), {}
    for key in _keys(raw):
        item = raw[key]
        if library.OmegaConf.is_interpolation(config, key):
            interpolations[(*path, key)] = item
            try:
                item = config[key]
                if library.OmegaConf.is_config(item):
                    item = library.OmegaConf.to_container(item, resolve=True)
            except library.errors.OmegaConfBaseException:
                item = _MISSING  # reading it fails now, and will fail after a load
        elif type(item) in (dict, list, tuple) and library.OmegaConf.is_config(config[key]):
            item = _resolved(config[key], item, (*path, key), interpolations)
        items[key] = item
    return items if isinstance(raw, dict) else type(raw)(items.values())


def _check_container(contents: Any) -> None:
    if type(contents) not in (dict, list, tuple):  # OmegaConf would parse a text as YAML
        raise TypeError(f"a config cannot hold just a {type(contents).__name__}")


def _build(_: type, contents: Any, details: Details) -> Any:
    omega = _library().OmegaConf
    _check_container(contents)
    config = omega.create(literal(contents), flags={"allow_objects": True})
    _restore_references(config, details)
    omega.set_struct(config, details.get("struct"))
    omega.set_readonly(config, details.get("readonly"))
    return config


def _update(config: Any, contents: Any, details: Details) -> None:
    omega = _library().OmegaConf
    _assign(config, contents, (), details.get("interpolations", {}))
    omega.set_cache(config, omega.get_cache(config) | details.get("cache", {}))
    _restore_references(config, details)


def _assign(config: Any, contents: Any, path: Path, interpolations: dict[Path, str]) -> None:
    """Containers inside stay the same objects, and an interpolation that the program still has stays too."""
    library = _library()
    raw = library.OmegaConf.to_container(config)
    with _writable(config):
        # Unlike an assignment, a merge turns a dict into the dataclass that a structured config declares for it.
        if isinstance(raw, list) and len(raw) != len(contents):
            config.merge_with(library.OmegaConf.create(literal(contents), flags={"allow_objects": True}))
            return
        present = set(_keys(raw))
        for key in _keys(contents):
            here, saved = raw[key] if key in present else None, contents[key]
            if isinstance(here, str) and here == interpolations.get((*path, key)):
                continue
            if type(here) is type(saved) and type(saved) in (dict, list):
                _assign(config[key], saved, (*path, key), interpolations)
            elif isinstance(raw, dict) and type(saved) in (dict, list) and here in (None, _MISSING):
                config.merge_with(library.OmegaConf.create({key: literal(saved)}, flags={"allow_objects": True}))
            else:
                config[key] = literal(saved)


def _restore_references(config: Any, details: Details) -> None:
    """Make a value follow the key that it referred to, such as `${model.width}`, if that key was saved with it."""
    library = _library()
    for (*parents, key), text in details.get("interpolations", {}).items():
        container = config
        for parent in parents:
            container = container[parent]
        calls_resolver = ":" in text
        if calls_resolver or not _is_mutable(container) or library.OmegaConf.is_interpolation(container, key):
            continue
        value = library.OmegaConf.to_container(container)[key]
        with _writable(container):
            saved = _MISSING if library.OmegaConf.is_missing(container, key) else container[key]
            container[key] = text
            try:
                same = container[key] == saved
            except library.errors.OmegaConfBaseException:
                same = saved == _MISSING
            if not same:
                container[key] = value


def _writable(config: Any) -> Any:
    return _library().flag_override(config, ["readonly", "struct"], [False, False])


def _is_mutable(config: Any) -> bool:
    return isinstance(config, _library().DictConfig | _library().ListConfig)


_CONFIG = Kind(_split, _build, _is_mutable, _update)
