"""Lay a checkpoint's trees over the live state, with the adapter of each object.

Nothing changes until the tensors are read and the returned steps are taken, so every mismatch is known first.
"""

import logging
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

from distckpt.format.nodes import Node, contents_of, tag_of
from distckpt.state.kinds import adapter_of, classify
from distckpt.state.live import Live
from distckpt.state.placement import like_present
from distckpt.state.plan import Finish, LoadPlan, Note, is_dense_tensor, nothing
from distckpt.state.wrappers import OptionalState
from distckpt.tensors.holdings import is_sharded
from distckpt.tensors.identity import storage_of
from distckpt.values.encode import CODECS
from distckpt.values.nodes import OBJECT_TAGS, holds_objects, tensors_in


class Binding:
    """One pass over the state, on the caller's thread, that fills in `plan`. Adapters call back into it for items."""

    def __init__(self, plan: LoadPlan, live: Live, rank: int) -> None:
        self.plan, self.live, self.rank = plan, live, rank
        self.mismatched: list[str] = []  # entries
        self._bound: dict[int, Node] = {}  # containers and arrays, by id
        self._sharded = {name: p for view in live.views for name, p in view.parameters.items() if is_sharded(p)}

    @cached_property
    def module_storages(self) -> set[object]:
        """The memory of the state's modules, into which only their own values may be read."""
        return {storage_of(tensor) for view in self.live.views for _, tensor in tensors_in(view.state, "")}

    def entries(self, trees: Mapping[str, Node], skip: Collection[str]) -> list[Finish]:
        """Bind all entries but those in `skip`. Returns their steps, in the order in which to take them."""
        plan, steps = self.plan, {}
        for name in skip:
            self._protect(name)
        # Whoever owns a tensor is to claim it before a dict that only refers to it.
        for name in sorted(self.live.entries, key=self.live.precedence):
            if name in skip:
                continue
            plan.entry, before = name, len(plan.problems)
            if name in trees:
                steps[name] = self.item(self.live.entries[name], trees[name], name)
            elif isinstance(self.live.entries[name], OptionalState):
                plan.warn(f"The checkpoint has no entry {name!r}, so that stays as it is")
            else:
                plan.problems.append(f"the entry {name!r} is not in the checkpoint, which has {list(trees)}")
            if len(plan.problems) > before:
                self.mismatched.append(name)
        return [steps[name] for name in self.live.entries if name in steps]

    def item(self, original: Any, node: Node, path: str, depth: int = 0) -> Finish:
        """The step that restores `original` and returns what is to stand in its place: itself, where it can."""
        adapter, obj = adapter_of(original)
        if tag_of(node) == "per_rank" and adapter.kind != "per_rank":
            return (
                self.item(original, contents_of(node), path, depth) if self.has_saved_ranks(path) else lambda: original
            )

        registered = depth > 0 and type(obj) in CODECS
        finish = self._bound_before(obj, node, depth) if id(obj) in self._bound else None
        if not finish and not registered:
            finish = adapter.bind(self, obj, node, path, depth)
        if finish:

            def restore() -> Any:
                finish()
                return original

            return restore
        if not depth or (adapter.kind in OBJECT_TAGS and tag_of(node) != "custom"):
            saved = tag_of(node) or type(node).__name__
            self.plan.problems.append(f"{path} is a {type(obj).__name__} here, but was saved from a {saved}")
        elif holds_objects(node):
            text = f"{path} is in the checkpoint but not in the state, and is left unread"
            self.plan.notes.append(Note(logging.INFO, text))
        else:
            return self.new_value(node, obj, path)
        return lambda: original

    def new_value(self, node: Node, current: Any, path: str, owner: object = None) -> Finish:
        """Build a saved value anew. Its tensors are sharded as those of `current` are, which it is to replace."""
        if type(node) is not list and type(node) is not dict:
            return lambda: node
        self.plan.fill_pieces(current, node)
        return self.plan.targets.value(node, like_present(current, path, owner, self._sharded))

    def takes(self, container: object, node: Node) -> bool:
        """Reserve a container for `node`, unless another has it: one that is held twice cannot take two values."""
        if id(container) in self._bound:
            return False
        self._bound[id(container)] = node
        return True

    def has_saved_ranks(self, path: str) -> bool:
        """Whether there are as many ranks as saved the `PerRank` value at `path`. If not, that is a problem."""
        targets = self.plan.targets
        if targets.rank is None:
            saved = targets.manifest.commit.world_size
            self.plan.problems.append(f"{path} is PerRank, so it needs the {saved} ranks that saved it")
        return targets.rank is not None

    @staticmethod
    def is_object(obj: Any) -> bool:
        return classify(obj)[0] in OBJECT_TAGS

    def _bound_before(self, container: object, node: Node, depth: int) -> Finish | None:
        """Nothing is left to do for a container that was also held twice when it was saved."""
        return nothing if not depth or self._bound[id(container)] == node else None

    def _protect(self, entry: str) -> None:
        """Keep a skipped entry's memory from being filled through another entry that shares it."""
        for _, kind, obj in self.live.objects.get(entry, ()):
            if kind == "optimizer":
                continue
            state = self.live.view(obj).state if kind == "module" else self.live.state_if_any(obj)
            for _, tensor in tensors_in(state, entry):
                if is_dense_tensor(tensor):
                    self.plan.targets.claim(tensor, "")
