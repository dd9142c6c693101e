"""Values that a state mentions more than once.

A tree spells out every mention. A list that holds another twice, which holds another twice, and so on, is small in
memory and has no end as a tree. So each value is encoded once, and what its further mentions add is counted.
"""

from typing import Any

from distckpt.errors import UnsupportedValueError
from distckpt.format.nodes import Node, is_flat
from distckpt.format.trees import MAX_NESTING

MAX_DEPTH = 64
MAX_REPEATED = 100_000_000  # values; about as many as a manifest can hold


def too_deep(path: str) -> UnsupportedValueError:
    return UnsupportedValueError(f"{path:.200} contains itself, or is nested more than {MAX_DEPTH} deep")


class Mentions:
    """The nodes of the values that one walk over the state has encoded so far."""

    def __init__(self) -> None:
        self._nodes: dict[int, Node] = {}  # by the id of the value
        self._alive: list[Any] = []  # the values, so that no id is used again
        self._extents: dict[int, tuple[int, int]] = {}  # by the id of the node
        self._repeated = 0

    def remember(self, value: object, node: Node) -> None:
        self._nodes[id(value)] = node
        self._alive.append(value)

    def recall(self, value: object, path: str, depth: int) -> Node:
        """The node of a value that was met before, or else None."""
        node = self._nodes.get(id(value))
        if node is None:
            return None
        size, nesting = self._extent(node)
        if 3 * depth + nesting > MAX_NESTING // 2:  # leaves room for the levels above a module or an optimizer
            raise too_deep(path)
        self._repeated += size
        if self._repeated > MAX_REPEATED:
            raise UnsupportedValueError(
                f"{path:.200} is mentioned so often that the state spells out as more than {MAX_REPEATED:,} values: "
                "keep it once, and refer to it by an index"
            )
        return node

    def _extent(self, node: Node) -> tuple[int, int]:
        """How many values the node spells out as, and how deeply they are nested."""
        if not isinstance(node, list | dict):
            return 1, 0
        if id(node) not in self._extents:
            parts = node if isinstance(node, list) else node.values()
            extents = [(len(parts), 0)] if is_flat(parts) else [self._extent(part) for part in parts]
            self._extents[id(node)] = sum(size for size, _ in extents), 1 + max(nesting for _, nesting in extents)
        return self._extents[id(node)]
