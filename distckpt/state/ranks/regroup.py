"""Give each stateful object the names that it has now, whichever rank saved them.

Pipeline stages that wrap their layers in such objects may be cut anew between two runs. A rank then gains the names
that it has and did not save, and gives up those that it lacks and another rank has gained. It keeps any other saved
name that it lacks, since much state does not exist before its first use. On another number of ranks, the same goes
for the blocks of an optimizer that spreads each parameter's state over the ranks.
"""

from collections.abc import Collection
from typing import Any

from distckpt.format.nodes import Node, contents_of, optimizer_fields, optimizer_node, tag_of
from distckpt.state.kinds import classify
from distckpt.state.live import Live
from distckpt.state.optim.optimizers import OptimizerView
from distckpt.values.nodes import children_of, items_of, live_children, with_children


class Regrouping:
    """One pass over a rank's trees. A first pass finds `gained`; a second is given what all ranks gained as `moved`."""

    def __init__(self, live: Live, moved: Collection[str] = ()) -> None:
        self._live = live
        self._moved = moved
        self.gained: list[str] = []  # paths
        self.by_position: list[str] = []  # the paths of optimizers' states that cannot follow their layers

    def tree(self, obj: Any, own: Node | None, merged: Node, path: str) -> Node:
        """`own` is what this rank saved, or None. `merged` is the union of what all ranks saved."""
        kind, obj = classify(obj)
        base = merged if own is None else own
        if own is None and (fields := optimizer_fields(merged)) and (view := self._live.view_as("optimizer", obj)):
            return optimizer_node({**fields, "state": self._blocks(view, fields["state"], path)})
        if kind == "stateful" and tag_of(base) == tag_of(merged) == "stateful":
            state = self._live.state_if_any(obj)
            return [
                "stateful",
                self._state(state, None if own is None else contents_of(own), contents_of(merged), path),
            ]
        saved, everyone, live = dict(children_of(base)), children_of(merged), live_children(obj)
        if kind not in ("dict", "list") or not saved:
            return base
        for key in live:
            if key in saved and key in everyone:
                saved[key] = self.tree(live[key], None if own is None else saved[key], everyone[key], f"{path}/{key}")
            elif kind == "dict" and tag_of(everyone.get(key)) == "stateful":
                saved[key] = self.tree(live[key], None, everyone[key], f"{path}/{key}")
        return with_children(base, saved)

    def _blocks(self, view: OptimizerView, saved: dict[str, Node], path: str) -> dict[str, Node]:
        """An optimizer that makes its state in its first step cannot say which blocks are its own, and gets all."""
        result = dict(saved)
        for name, (_, parameter) in view.parameters.items():
            present = view.state_of(parameter)
            if items_of(saved.get(name)) and (present or self._moved):
                kept = children_of(self._state(present or {}, None, saved[name], f"{path}/{name}"))
                in_live_order = {key: kept[key] for key in live_children(present) if key in kept} | kept
                result[name] = with_children(saved[name], in_live_order)
                if present is None and not kept:
                    del result[name]
        return result

    def _state(self, current: Any, own: Node | None, merged: Node, path: str) -> Node:
        base = merged if own is None else own
        live, saved, everyone = live_children(current), children_of(base), children_of(merged)
        by_name = items_of(base) is not None and isinstance(current, dict)
        if not by_name and not saved:
            return base
        if "param_groups" in saved and tag_of(saved.get("state")) == "dict":
            self.by_position.append(path)
            return base
        result = {}
        for key, node in saved.items():
            where = f"{path}/{key}"
            if key in live and key in everyone:
                result[key] = self._state(live[key], None if own is None else node, everyone[key], where)
                if own is None and by_name:
                    self.gained.append(where)
            elif key in live or not by_name or where not in self._moved:
                result[key] = node
        for key in (key for key in live if by_name and key not in saved and key in everyone):
            result[key] = self._state(live[key], None, everyone[key], f"{path}/{key}")
            self.gained.append(f"{path}/{key}")
        # The union also has the `_metadata` of the layers that were gained.
        return with_children(merged if tag_of(merged) == tag_of(base) == "OrderedDict" else base, result)
