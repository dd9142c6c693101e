"""`rename=`: entries that have another name in the checkpoint that is being loaded."""

from collections.abc import Collection, Mapping

from distckpt.errors import InvalidArgumentError
from distckpt.state.generators import RNG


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


def under_saved_names(
    state: Mapping[str, object], skip: Collection[str], rename: Mapping[str, str]
) -> list[tuple[dict[str, object], list[str]]]:
    """The state under the checkpoint's names, and what to skip of that.

    There is one such pair unless several entries take the same saved one, as a model and its average may: then each
    further one is loaded in a pass of its own. Every pass has the whole state, since an optimizer's parameters get
    their names from modules that may be skipped.
    """
    left = [name for name in state if name not in skip]
    passes = []
    while True:
        takers = {rename.get(name, name): name for name in reversed(left)}
        keys = {name: saved for saved, name in takers.items()}
        others = {name: f"{name} (here)" if name in takers else name for name in state if name not in keys}
        renamed = {keys.get(name) or others[name]: obj for name, obj in state.items()}
        passes.append(
            (renamed, [*others.values(), *(name for name in skip if name not in renamed and name not in state)])
        )
        left = [name for name in left if name not in keys]
        if not left:
            return passes
