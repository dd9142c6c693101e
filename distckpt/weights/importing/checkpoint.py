"""Someone else's training checkpoint, offered to the binder as if distckpt had written it."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from distckpt.comm import Group
from distckpt.errors import StateMismatchError
from distckpt.format.nodes import Node
from distckpt.restore.offer import BeforeWriting, Offer
from distckpt.state.kinds import classify
from distckpt.state.live import Live
from distckpt.state.targets import Targets
from distckpt.values.generators import RNG
from distckpt.weights import entries
from distckpt.weights.formats.blobs import parsing
from distckpt.weights.importing.generators import global_generators_tree
from distckpt.weights.importing.layouts import FileLayout
from distckpt.weights.importing.manifest import FileManifest, run_reads
from distckpt.weights.importing.trees import TreeMaker
from distckpt.weights.source import Source


class ForeignCheckpoint:
    """A `Loadable`, for the caller's thread. Each rank reads the file by itself, and only `offer` is collective."""

    def __init__(self, group: Group, source: Source, rename: Mapping[str, str]) -> None:
        self._group, self._source, self._rename = group, source, rename
        with parsing(source.label):
            self._layout = FileLayout(source.tree)
            self.step = self._layout.step()
            self.doubt = self._layout.doubt_about(self.step)  # for a warning

    def offer(self, live: Live, skip: Collection[str]) -> Offer:
        return self._group.run_on_all("make trees", partial(self._offer, live, skip))

    def _offer(self, live: Live, skip: Collection[str]) -> Offer:
        maker = TreeMaker(live, self._source)
        trees: dict[str, Node] = {}
        problems = {}
        wanted = [name for name in live.entries if name not in skip and name != RNG]
        # A scheduler may need the rates that the file has for its optimizer.
        for name in sorted(wanted, key=lambda name: isinstance(live.entries[name], LRScheduler)):
            # Entries that `rename` gives the same value must not end up with the same memory.
            maker.encoder.scope = name if name in self._rename else ""
            try:
                trees[name] = maker.entry(live.entries[name], self._value_of(name, live), name)
            except StateMismatchError as error:
                problems[name] = str(error)
        if RNG not in skip:
            saved = self._layout.random_state(self._group.rank, live.objects.keys())
            trees[RNG] = global_generators_tree(maker.encoder, live.entries[RNG], saved, live.device)
        manifest = FileManifest.of(trees, maker.encoder.tensors(), self.step, self._group.world)
        return Offer(self._source.label, manifest, trees, partial(self._fill, manifest), problems)

    def _fill(self, manifest: FileManifest, targets: Targets, before_writing: BeforeWriting) -> None:
        before_writing(targets.optional.values())
        self._group.run_on_all("read tensors", lambda: run_reads(manifest.reads(targets)))

    def _value_of(self, name: str, live: Live) -> Any:
        """The file's value for an entry. The only model or optimizer may have any of its usual names there."""
        layout, (kind, obj) = self._layout, classify(live.entries[name])
        there = list(layout.scopes[0])[:20]
        if name in self._rename:
            if found := layout.at(self._rename[name]):
                return found[0]
            raise StateMismatchError(f"the file has no {self._rename[name]!r}, only {there}")
        others = {other: item for other, item in live.entries.items() if other not in self._rename}
        is_only = [classify(item)[0] for item in others.values()].count(kind) == 1
        role = {"module": "model", "optimizer": "optimizer"}.get(kind) if is_only else None
        found = layout.find(name, role, taken={*others, *self._rename.values()})
        if not found and kind == "dict":
            found = layout.loose(obj)
        if not found and (role == "model" or (kind == "module" and name in entries.MODEL_KEYS)):
            found = layout.weights_at_top_level()
        if not found and kind == "stateful" and name in entries.MODEL_KEYS:  # a wrapper of models, as in torchtitan
            found = layout.loose(live.state_of(obj))
        if found:
            return found[0]
        if kind == "stateful" and live.state_if_any(obj) == {}:  # DCP stores nothing for an empty dict
            return {}
        raise StateMismatchError(f"the file has no such entry, only {there}. For another name, use `rename`")
