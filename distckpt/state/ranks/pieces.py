"""A rank may leave out a tensor of which it holds no piece, and which ranks do so changes with the cut.

So a rank takes the names of the pieces that it has now, whoever saved them, and none that only other ranks have now.
"""

from collections.abc import Collection, Iterator
from typing import Any

import torch

from distckpt.format.nodes import Node, contents_of, nodes_in, options_of, tag_of
from distckpt.state.kinds import classify
from distckpt.state.live import Live
from distckpt.tensors.holdings import lists_its_pieces
from distckpt.values.mentions import MAX_DEPTH
from distckpt.values.nodes import children_of, holds_objects, items_of, live_children, with_children


def paths_to_pieces(live: Live, entry: str) -> list[str]:
    """Those of the entry's pieces, and of the containers and stateful objects around them."""
    has_pieces: dict[int, bool] = {}

    def search(obj: Any, path: str, depth: int) -> Iterator[str]:
        if isinstance(obj, torch.Tensor):
            yield from [path] if lists_its_pieces(obj) else []
        elif depth < MAX_DEPTH and has_pieces.get(id(obj), True) and (items := live_children(_contents(live, obj))):
            has_pieces[id(obj)] = False
            found = [each for key, item in items.items() for each in search(item, f"{path}/{key}", depth + 1)]
            has_pieces[id(obj)] = bool(found)
            yield from [path, *found] if found else []

    return list(search(live.entries[entry], entry, 0))


def for_own_pieces(live: Live, obj: Any, own: Node, merged: Node, path: str, anywhere: Collection[str]) -> Node:
    """`own` is the tree that this rank would load, `merged` the union of all, and `anywhere` all ranks' paths."""
    if path not in anywhere and own == merged:
        return own
    if tag_of(own) == tag_of(merged) == "stateful":
        state = _contents(live, obj)
        return ["stateful", for_own_pieces(live, state, contents_of(own), contents_of(merged), path, anywhere)]
    present, saved, everyone = live_children(obj), children_of(own), children_of(merged)
    if isinstance(obj, dict) and items_of(own) is not None:
        saved = {key: node for key, node in saved.items() if key in present or f"{path}/{key}" not in anywhere}
        lacking = {key: node for key, node in everyone.items() if key in present and key not in saved}
        saved |= {key: node for key, node in lacking.items() if f"{path}/{key}" in anywhere or _was_sharded(node)}
    elif not saved:
        return own
    inside = {
        key: for_own_pieces(live, present[key], node, everyone.get(key, node), f"{path}/{key}", anywhere)
        for key, node in saved.items()
        if key in present
    }
    return with_children(own, saved | inside)


def _was_sharded(node: Node) -> bool:
    return not holds_objects(node) and any("dtensor" in options_of(each) for each in nodes_in(node))


def _contents(live: Live, obj: Any) -> Any:
    kind, subject = classify(obj)
    return live.state_if_any(subject) if kind == "stateful" else subject if kind in ("dict", "list") else None
