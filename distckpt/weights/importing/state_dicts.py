"""Entries of our own checkpoints that were saved as `obj.state_dict()`, and are now loaded into `obj` itself.

That is how `torch.save` is used. They become trees by the rules for such a file, and keep their stored tensors.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, cast

from distckpt.errors import StateMismatchError
from distckpt.format.nodes import Node, nodes_in, options_of, tensor_name
from distckpt.restore.lazy import SavedTensor
from distckpt.restore.offer import Offer, OwnCheckpoint
from distckpt.run.stored import StoredCheckpoint
from distckpt.state.kinds import classify
from distckpt.state.live import Live
from distckpt.tensors.lazy import LazyTensor
from distckpt.values.nodes import holds_objects, items_of, live_children
from distckpt.weights.importing.encoder import FileEncoder
from distckpt.weights.importing.trees import TreeMaker
from distckpt.weights.runs import RunSource
from distckpt.weights.source import Source


class OtherRunsCheckpoint:
    """A `Loadable` for `load`, on the caller's thread. What cannot be converted is left for the binder to refuse."""

    def __init__(self, stored: StoredCheckpoint, location: str) -> None:
        self._stored, self._location = stored, location
        self._own = OwnCheckpoint(stored)

    def offer(self, live: Live, skip: Collection[str]) -> Offer:
        offer, group = self._own.offer(live, skip), self._stored.run.group
        dicts = {
            name: tree
            for name, tree in offer.trees.items()
            if name in live.entries and name not in skip and _is_state_dict_of(live.entries[name], tree)
        }
        if not group.on_any_rank("are there state dicts", lambda: bool(dicts)):
            return offer
        values = RunSource(self._stored, self._location).lazy(dicts)
        return group.run_on_all("make trees", lambda: _converted(offer, live, values))


class _StoredTensorEncoder(FileEncoder):
    def lazy(self, tensor: LazyTensor, path: str, options: dict[str, Node]) -> Node:
        if not isinstance(tensor, SavedTensor):
            return super().lazy(tensor, path, options)
        return ["tensor", tensor_name(tensor.node), {**cast("dict[str, Node]", options_of(tensor.node)), **options}]


def _is_state_dict_of(obj: Any, tree: Node) -> bool:
    kind, _ = classify(obj)
    if kind not in ("module", "optimizer", "stateful") or items_of(tree) is None or holds_objects(tree):
        return False
    # The tree of a module or an optimizer is made from lazy values, in which an instance has lost its class.
    return kind == "stateful" or not any(node[0] in ("object", "custom") for node in nodes_in(tree))


def _converted(offer: Offer, live: Live, values: Mapping[str, Any]) -> Offer:
    trees, problems = dict(offer.trees), {}
    for name, value in values.items():
        kind, obj = classify(live.entries[name])
        if kind == "stateful":
            names = live_children(live.state_if_any(obj)).keys()
            if not names or names & value.keys():
                trees[name] = ["stateful", trees[name]]
            continue
        encoder = _StoredTensorEncoder(offer.title)
        try:
            tree = TreeMaker(live, Source(offer.title, "distckpt", values), encoder).entry(obj, value, name)
        except StateMismatchError as error:
            problems[name] = str(error)
        else:
            if not encoder.tensors():  # which the checkpoint's manifest would not have
                trees[name] = tree
    return replace(offer, trees=trees, problems=problems)
