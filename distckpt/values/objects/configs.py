"""OmegaConf's containers, which Hydra gives to a script and to its optimizers.

The contents are the values as they resolved at the save, but for those that may be credentials: of such a value, as of
`${oc.env:TOKEN}`, only the interpolation is saved. One that calls any other resolver, such as `${eval:...}`, is never
taken from a file, since reading the config would then run code of the file's choice.
"""

import copy
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

from distckpt.redaction import is_credential, redact_values
from distckpt.tensors.internals import lineage
from distckpt.values.objects.kind import Details, Kind

Path = tuple[Any, ...]
_MISSING = "???"
_VARIABLE = re.compile(r"oc\.env:[\s'\"]*(\w+)")
# An innermost interpolation that refers to a key, or reads an environment variable.
_HARMLESS = re.compile(r"""\$\{(?:[^${}:'"\\]*|oc\.env:(?:[^${}'"\\]|'[^${}'\\]*'|"[^${}"\\]*")*)\}""")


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
    withheld: list[Any] = []
    try:
        contents = _resolved(config, omega.to_container(config), (), interpolations, withheld)
    finally:
        omega.set_cache(config, cache)  # a save must not decide when a resolver is first called
    public = {
        name: {call: result for call, result in results.items() if not _shows_in(result, withheld)}
        for name, results in cache.items()
    }
    return contents, {
        "interpolations": interpolations,
        "cache": {name: results for name, results in public.items() if results},
        "struct": omega.is_struct(config),
        "readonly": omega.is_readonly(config),
    }


def _resolved(config: Any, raw: Any, path: Path, interpolations: dict[Path, str], withheld: list[Any]) -> Any:
    """`raw` is the config as plain containers. Each interpolation is noted, and replaced by its value.

    A value that may be a credential goes to `withheld` instead, and counts as missing.
    """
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
            if isinstance(item, str | dict | list) and _is_private(config, key, item):
                withheld.append(item)
                item = _MISSING
        elif type(item) in (dict, list, tuple) and library.OmegaConf.is_config(config[key]):
            item = _resolved(config[key], item, (*path, key), interpolations, withheld)
        items[key] = item
    return items if isinstance(raw, dict) else type(raw)(items.values())


def _is_private(config: Any, key: Any, value: Any) -> bool:
    """Whether a resolved value looks like a credential, or holds an environment variable that may be one."""
    if _texts_in(redact_values(value, str(key))) != _texts_in(value):
        return True
    whole = str(_library().OmegaConf.to_container(config._get_root()))
    for name in set(_VARIABLE.findall(whole)):
        text = os.environ.get(name, "")
        may_be_secret = is_credential(name, text) or (len(text) >= 8 and not os.path.isabs(text))
        if may_be_secret and _shows_in(text, value):
            return True
    return False


def _shows_in(part: Any, whole: Any) -> bool:
    return any(text in other for text in _texts_in(part) for other in _texts_in(whole))


def _texts_in(value: Any) -> list[str]:
    if isinstance(value, dict | list | tuple):
        return [text for key in _keys(value) for text in _texts_in(value[key])]
    return [value] if isinstance(value, str) else []


def _calls_resolver(text: str) -> bool:
    """Any but `oc.env`. What is in doubt counts as a call."""
    count = 1
    while count:
        text, count = _HARMLESS.subn("_", text)
    return "${" in text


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
            if key in present and (*path, key) in interpolations and _is_missing(saved):  # its value was not saved
                continue
            if type(here) is type(saved) and type(saved) in (dict, list):
                _assign(config[key], saved, (*path, key), interpolations)
            elif isinstance(raw, dict) and type(saved) in (dict, list) and here in (None, _MISSING):
                config.merge_with(library.OmegaConf.create({key: literal(saved)}, flags={"allow_objects": True}))
            else:
                config[key] = literal(saved)


def _restore_references(config: Any, details: Details) -> None:
    """Make a value follow its key or variable again, such as `${model.width}`, unless that now has another value."""
    library = _library()
    for (*parents, key), text in details.get("interpolations", {}).items():
        container = config
        for parent in parents:
            container = container[parent]
        if _calls_resolver(text) or not _is_mutable(container) or library.OmegaConf.is_interpolation(container, key):
            continue
        value = library.OmegaConf.to_container(container)[key]
        with _writable(container):
            saved = _MISSING if library.OmegaConf.is_missing(container, key) else container[key]
            container[key] = text
            try:
                same = _is_missing(saved) or container[key] == saved
            except library.errors.OmegaConfBaseException:
                same = False
            if not same:
                container[key] = value


def _is_missing(value: Any) -> bool:
    return isinstance(value, str) and value == _MISSING


def _writable(config: Any) -> Any:
    return _library().flag_override(config, ["readonly", "struct"], [False, False])


def _is_mutable(config: Any) -> bool:
    return isinstance(config, _library().DictConfig | _library().ListConfig)


_CONFIG = Kind(_split, _build, _is_mutable, _update)
