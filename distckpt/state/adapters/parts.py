"""A list of the parts of one model, such as pipeline chunks, or of their optimizers.

Where no two parts have a name in common, each takes its names from whichever saved part has them, so the model can be
cut anew. An ensemble repeats its names, and goes by position.
"""

from collections.abc import Collection, Sequence
from functools import reduce
from typing import Any

from distckpt.format.nodes import Node, fields_of, module_fields, optimizer_fields, tag_of
from distckpt.state.adapters.bind_module import bind_module, frozen_keys
from distckpt.state.adapters.bind_optimizer import bind_optimizer
from distckpt.state.binding import Binding
from distckpt.state.plan import Finish
from distckpt.values.merge import merge, names_in_part


def bind_parts(binding: Binding, parts: Sequence[Any], node: Node, path: str) -> Finish | None:
    """None unless both sides are disjoint parts. A lone module or optimizer counts as a list of one."""
    saved = fields_of(node) if tag_of(node) == "list" else [node]
    tag = tag_of(saved[0]) if saved else None
    if not parts or tag not in ("module", "optimizer") or any(tag_of(each) != tag for each in saved):
        return None
    views = [binding.live.view_as(tag, part) for part in parts]
    if None in views:
        return None

    frozen: list[dict[str, str]] = []
    if tag == "module":
        origins = [f"{path}/{index}" for index in range(len(saved))] if tag_of(node) == "list" else [path]
        frozen = [frozen_keys(binding.plan, origin) for origin in origins]
        live_names = [view.state.keys() for view in views]
        saved_names = [{*names_in_part(each), *left_out} for each, left_out in zip(saved, frozen, strict=True)]
    else:
        live_names = [view.parameters.keys() for view in views]
        saved_names = [set(names_in_part(each)) for each in saved]
        if any(name.startswith("#") for names in (*live_names, *saved_names) for name in names):
            return None
    if not _disjoint(live_names) or not _disjoint(saved_names):
        return None

    steps, leftovers = [], []
    for index, (part, view, names) in enumerate(zip(parts, views, live_names, strict=True)):
        # The saved part that it most resembles decides what has no name, such as an optimizer's class.
        overlaps = [(-len(theirs & names), number != index, number) for number, theirs in enumerate(saved_names)]
        by_resemblance = [saved[number] for _, _, number in sorted(overlaps)]
        united = reduce(merge, by_resemblance)
        where = f"{path}/{index}" if isinstance(parts, list) else path
        required = path == binding.plan.entry
        if module := module_fields(united):
            elsewhere = {name for other in live_names for name in other} - set(names)
            module = {**module, "state": {k: v for k, v in module["state"].items() if k not in elsewhere}}
            keys = {name: key for each in frozen for name, key in each.items()}
            steps.append(bind_module(binding.plan, part, view, module, where, keys, required=required))
        elif (optimizer := optimizer_fields(united)) and (closest := optimizer_fields(by_resemblance[0])):
            optimizer = {**optimizer, "other_state": closest["other_state"], "extra": closest.get("extra", {})}
            steps.append(bind_optimizer(binding, view, optimizer, where, required=required))
        leftovers.append(set(binding.plan.unclaimed.pop(where)))
    binding.plan.unclaimed[path] = sorted(set.intersection(*leftovers))

    def finish() -> None:
        for step in steps:
            step()

    return finish


def _disjoint(names: Sequence[Collection[str]]) -> bool:
    return sum(map(len, names)) == len({name for each in names for name in each})
