"""One walk over a state, which encodes each object with its adapter."""

from collections.abc import Mapping
from typing import Any

from distckpt.format.nodes import Node
from distckpt.state.kinds import adapter_of
from distckpt.state.live import Live
from distckpt.state.models import frozen
from distckpt.state.wrappers import Trainable
from distckpt.values.encode import CODECS, Encoder
from distckpt.values.mentions import MAX_DEPTH, too_deep
from distckpt.values.nodes import OBJECT_TAGS
from distckpt.values.tables import TableCache, detached


class Walk(Encoder):
    """Encodes each object of one state with its adapter.

    A dry run only looks for what a save would refuse. It passes over the many ordinary tensors of modules and
    optimizers, so its trees for those are not the ones that are saved.
    """

    def __init__(
        self, live: Live, *, dry_run: bool = False, tables: TableCache | None = None, quick: bool = False
    ) -> None:
        super().__init__()
        self.live = live
        self.dry_run = dry_run
        self.quick = quick
        self.frozen: list[frozen.Share] = []
        self.trainables: dict[str, Trainable] = {}
        self._tables = tables
        if tables:
            tables.begin_walk()

    def table(self, values: Mapping[str, Any], path: str, *, detach: bool = False) -> Node:
        """The state of a module or an optimizer, which is mostly the same many tensors at each save."""
        if self._tables:
            return self._tables.encode(self, values, path, detach=detach)
        return self.items(detached(values) if detach else values, path, 0, self.value)

    def item(self, obj: Any, path: str, depth: int) -> Node:
        adapter, obj = adapter_of(obj)
        if depth and type(obj) in CODECS:
            return self.value(obj, path, depth)
        is_inner = self.in_state_dict and adapter.kind in OBJECT_TAGS
        if is_inner and depth >= MAX_DEPTH:
            raise too_deep(path)
        node: Node = adapter.encode(self, obj, path, depth)
        return ["inner", node] if is_inner else node

    def state_dict(self, state: Any, path: str, depth: int) -> Node:
        """What a stateful object returned. Objects in it, as a warm-up holds the next scheduler, are marked "inner"."""
        before, self.in_state_dict = self.in_state_dict, True
        node = self.item(state, path, depth + 1)
        self.in_state_dict = before
        return node
