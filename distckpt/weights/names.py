"""Change the names of a state dict. Each renaming is a pure function that gives, for every new name, the old one."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from distckpt.errors import CheckpointError, StateMismatchError
from distckpt.state.wrappers import registered_attributes

Origins = dict[str, str]
Rules = Mapping[str, str] | Sequence[tuple[str | re.Pattern[str], str | Callable[[re.Match[str]], str]]]

# No model has children of these names. "module" may be a wrapper's or a real child.
_SURE_WRAPPERS = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})


def _wrappers() -> set[str]:
    """All that wrappers may add to a name."""
    return {"module", *_SURE_WRAPPERS, *registered_attributes()}


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def unwrapped(names: Collection[str], wanted: Collection[str] = ()) -> Origins:
    """Without the wrappers' parts that can be told from the names alone, stopping if they are the `wanted` ones."""
    origins = {_without(name, _SURE_WRAPPERS): name for name in names}
    while origins and all(name.startswith("module.") and name not in wanted for name in origins):
        origins = {name.removeprefix("module."): old for name, old in origins.items()}
    return origins if len(origins) == len(names) else {name: name for name in names}


def aligned(names: Collection[str], wanted: Collection[str]) -> Origins:
    """A name that differs from one wanted name, and from only one, by wrappers' parts alone becomes that name."""
    have: dict[str, list[str]] = defaultdict(list)
    want: dict[str, list[str]] = defaultdict(list)
    wrappers = _wrappers()
    for groups, mine, others in (have, names, wanted), (want, wanted, names):
        for name in mine:
            if name not in others:
                groups[_without(name, wrappers)].append(name)
    moved = {old[0]: want[bare][0] for bare, old in have.items() if len(old) == len(want[bare]) == 1}
    return {moved.get(name, name): name for name in names}


def under(names: Collection[str], prefix: str) -> Origins:
    """The names of one sub-module, relative to it."""
    parts = [re.escape(part) + r"\." for part in prefix.rstrip(".").split(".")]
    for gap in "", rf"(?:(?:{'|'.join(map(re.escape, _wrappers()))})\.)*?":
        pattern = re.compile("".join(gap + part for part in parts))
        if found := [(name[match.end() :], name) for name in names if (match := pattern.match(name))]:
            return _distinct(found, f"prefix={prefix!r}")
    starts = sorted({name.partition(".")[0] for name in unwrapped(names)})
    raise StateMismatchError(f"No name in the file starts with the prefix {prefix!r}. They start with {starts[:20]}.")


def renamed(names: Collection[str], rules: Rules) -> Origins:
    new = list(names)
    for rule in rules.items() if isinstance(rules, Mapping) else rules:
        try:
            pattern, replacement = () if isinstance(rule, str) else rule
            new = [re.sub(pattern, replacement, name) for name in new]
        except (re.error, TypeError, ValueError, IndexError) as error:
            raise CheckpointError(
                f"`rename` is a list of (regular expression, replacement) pairs, and {rule!r} is not one: {error}"
            ) from error
    return _distinct(zip(new, names, strict=True), "`rename`")


def by_suffix(names: Collection[str], wanted: Collection[str]) -> Origins:
    """Each wanted name takes the longest of `names` that it ends with."""
    takers = defaultdict(list)
    for name in wanted:
        if match := next((tail for tail in _tails(name) if tail in names), None):
            takers[match].append(name)
    for name, rivals in takers.items():
        if len(rivals) > 1 and name not in rivals:
            raise StateMismatchError(
                f"The file's {name!r} fits several names of the model: {', '.join(rivals[:5])}. "
                "Load into the sub-module itself, or use `rename`."
            )
    return {name if name in wanted or name not in takers else takers[name][0]: name for name in names}


def traced(before: Mapping[str, Any], after: Mapping[str, Any]) -> Origins:
    """What a user's function did, told by the identity of the values, else by their names or their order."""
    by_identity = {id(value): name for name, value in before.items()}
    by_order = dict(zip(after, before, strict=True)) if len(after) == len(before) else {}
    origins = {}
    for new, value in after.items():
        options = [old for old in (new, by_order.get(new), by_identity.get(id(value))) if old and old in before]
        if options:
            origins[new] = next((old for old in options if before[old] is value), options[0])
    return origins


def moved_metadata(metadata: Mapping[str, Any], origins: Origins) -> dict[str, Any]:
    """Each module's record follows its tensors, and its ancestors' records as far up as the names agree."""
    best: dict[str, tuple[int, Any]] = {}
    wrappers = _wrappers()
    for new_name, old_name in origins.items():
        new, old = new_name.split(".")[:-1], old_name.split(".")[:-1]
        for distance in range(len(new) + 1):
            module = ".".join(new)
            if ".".join(old) in metadata and distance < best.get(module, (distance + 1,))[0]:
                best[module] = distance, metadata[".".join(old)]
            if not new or not old:
                break
            child = new.pop()
            while len(old) > 1 and old[-1] != child and old[-1] in wrappers:
                old.pop()
            if old.pop() != child and len(old) != len(new):
                break
    still = metadata if all(new == old for new, old in origins.items()) else {}
    return {**still, **{module: record for module, (_, record) in best.items()}}


def advice(names: Collection[str], wanted: Collection[str]) -> str:
    """How names that all missed might be made to fit."""
    for longer, shorter, text in (
        (names, wanted, "Try prefix={!r}."),
        (wanted, names, "Load into the model's sub-module {!r}, or pass transform=match_suffixes(model)."),
    ):
        heads = Counter(name[: -len(tail) - 1] for name in longer for tail in _tails(name)[1:] if tail in shorter)
        if heads:
            return text.format(heads.most_common(1)[0][0])
    return f"The file has {list(names)[:3]} and so on, the model {list(wanted)[:3]}. Try `entry` or `rename`."


def _tails(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]


def _without(name: str, wrappers: Collection[str]) -> str:
    *parents, last = name.split(".")
    return ".".join([*(part for part in parents if part not in wrappers), last])


def _distinct(pairs: Iterable[tuple[str, str]], cause: str) -> Origins:
    origins: Origins = {}
    for new, old in pairs:
        if origins.setdefault(new, old) != old:
            raise StateMismatchError(f"With {cause}, {origins[new]!r} and {old!r} collide: both become {new!r}.")
    return origins
