"""What the binder is given, whoever wrote the checkpoint: trees, and a way to read the tensors that they name."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from distckpt.format.manifest import Manifest
from distckpt.format.nodes import Node
from distckpt.restore.fill import fill_live
from distckpt.restore.read import Shards
from distckpt.restore.trees import trees_for_state
from distckpt.run.stored import StoredCheckpoint
from distckpt.state.live import Live
from distckpt.state.targets import Targets

BeforeWriting = Callable[[Collection[str]], None]  # is given the names of the optional targets that are about to change


@dataclass(frozen=True)
class Offer:
    """What one checkpoint has for one rank's state."""

    title: str  # of the checkpoint, for messages
    manifest: Manifest
    trees: dict[str, Node]  # by entry
    fill: Callable[[Targets, BeforeWriting], None]  # collective
    problems: Mapping[str, str] = field(default_factory=dict)  # by entry: why no tree could be made for it


class Loadable(Protocol):
    def offer(self, live: Live, skip: Collection[str]) -> Offer:
        """Collective. Changes nothing in the state."""


class OwnCheckpoint:
    """A checkpoint that distckpt wrote. It belongs to the caller's thread."""

    def __init__(self, stored: StoredCheckpoint) -> None:
        self._shards = Shards(stored)

    def offer(self, live: Live, skip: Collection[str]) -> Offer:
        shards, commit = self._shards, self._shards.manifest.commit
        title = f"step {commit.step}, saved by {commit.world_size} rank(s),"
        return Offer(title, shards.manifest, trees_for_state(shards, live, skip), partial(fill_live, shards))
