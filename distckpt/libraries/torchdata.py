"""torchdata's StatefulDataLoader."""

from distckpt.format.nodes import Node
from distckpt.libraries.base import Library
from distckpt.values.nodes import children_of

POSITION_KEYS = ("_num_yielded", "_snapshot")  # of its state dict, without workers and with them


class TorchData(Library):
    name = "torchdata"
    classes = ("torchdata.stateful_dataloader.stateful_dataloader.StatefulDataLoader",)

    def counts_own_batches(self, tree: Node) -> bool:
        saved = children_of(tree)
        return any(key in saved for key in POSITION_KEYS) or any(map(self.counts_own_batches, saved.values()))
