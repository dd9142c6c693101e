"""A model that is still on the meta device has no memory to load into."""

from typing import Any

import torch

from distckpt.errors import StateMismatchError
from distckpt.format.nodes import Node
from distckpt.state.kinds import adapter_of
from distckpt.state.models.constants import buffer_names
from distckpt.state.models.modules import ModuleView
from distckpt.tensors.holdings import is_on_meta
from distckpt.values.nodes import attributes_of, dense_name, tensors_in
from distckpt.wording import abridged

_GIVE_MEMORY = "build the model with real memory, or call to_empty()"


def advice(view: ModuleView) -> str:
    """How to give this model memory."""
    undone = []
    if buffers := buffer_names(view.modules):
        undone.append(f"initialise the non-persistent buffers, which no checkpoint holds ({abridged(buffers)})")
    first_names: dict[int, str] = {}
    ties = [(name, first_names.setdefault(id(parameter), name)) for name, parameter in view.parameters.items()]
    if tied := [f"{name} to {first}" for name, first in ties if name != first]:
        undone.append(f"tie the weights again ({abridged(tied)})")
    return f"{_GIVE_MEMORY} and then {' and '.join(undone)}" if undone else _GIVE_MEMORY


def problem_of(view: ModuleView, saved: dict[str, Node], path: str) -> str | None:
    """The mismatch, if saved tensors have no memory to go to."""
    names = [
        f"{path}/{name}"
        for name, value in view.state.items()
        if is_on_meta(value) and dense_name(saved.get(name))
        if not view.sizes_itself(name)
    ]
    return _on_meta(names, advice(view)) if names else None


def load_into(obj: Any, current: Any, saved: Any, path: str) -> None:
    """Call `load_state_dict` of an object whose state is `current`, and raise if it copied values into meta tensors.

    That cannot be known before, since it may assign them instead.
    """
    empty = {name for name, tensor in tensors_in(current, path) if is_on_meta(tensor)}
    given = (
        {name for name, tensor in tensors_in(saved, path) if name in empty and not is_on_meta(tensor)} if empty else ()
    )
    adapter, _ = adapter_of(obj)
    adapter.set_state(obj, saved)
    if not given:
        return
    if lost := [
        name for name, tensor in tensors_in(adapter.get_state(obj), path) if name in given and is_on_meta(tensor)
    ]:
        modules = [module for _, module in attributes_of(obj, torch.nn.Module)]
        raise StateMismatchError(_on_meta(lost, advice(ModuleView(modules[0])) if modules else _GIVE_MEMORY))


def _on_meta(names: list[str], remedy: str) -> str:
    return f"{abridged(names)} {'is' if len(names) == 1 else 'are'} on the meta device: {remedy}"
