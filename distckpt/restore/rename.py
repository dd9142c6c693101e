"""`rename=`: entries that have another name in the checkpoint that is being loaded."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import NamedTuple

from distckpt.comm import Group
from distckpt.errors import InvalidArgumentError
from distckpt.values.generators import RNG


class Pass(NamedTuple):
    """The state under the checkpoint's names, and which of those to leave as they are."""

    state: Mapping[str, object]
    skip: Collection[str]
    own_names: Mapping[str, str] = {}  # what the user calls the entries of `state`, by the checkpoint's names


def check_rename(state: Mapping[str, object], rename: object) -> None:
    if not isinstance(rename, Mapping) or not all(isinstance(saved, str) and saved for saved in rename.values()):
        raise InvalidArgumentError(
            f"rename maps an entry to its name in the source, as in {{'ema': 'model'}}, and cannot be {rename!r:.100}"
        )
    if unknown := [name for name in rename if name not in state]:
        raise InvalidArgumentError(
            f"the keys of rename are entries of the state, which has no {unknown}: {list(state)}"
        )
    if RNG in rename.values():
        raise InvalidArgumentError(f"{RNG!r} holds the global generators, and cannot be loaded into an entry")


def passes(group: Group, state: Mapping[str, object], skip: Collection[str], rename: Mapping[str, str]) -> list[Pass]:
    """Collective. The loads that give each entry the saved one that it asks for. All ranks get as many.

    One is enough unless several entries take the same saved one, as a model and its average may. Every pass has the
    whole state, since an optimizer's parameters get their names from modules that may be skipped.
    """
    group.run_on_all("check rename", partial(check_rename, state, rename))
    left = [name for name in state if name not in skip]
    not_entries = [name for name in skip if name not in state]
    found = []
    while True:
        takers = {rename.get(name, name): name for name in reversed(left)}
        keys = {name: saved for saved, name in takers.items()}
        others = {name: f"{name} (here)" if name in takers else name for name in state if name not in keys}
        renamed = {keys.get(name) or others[name]: obj for name, obj in state.items()}
        skipped = [*others.values(), *(name for name in not_entries if name not in renamed)]
        found.append(Pass(renamed, skipped, takers))
        left = [name for name in left if name not in keys]
        if not group.on_any_rank("entries left", partial(bool, left)):
            return found
