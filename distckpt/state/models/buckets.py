"""The order of DDP's buckets, which decides in which order three or more ranks add their gradients.

DDP begins with one bucket, and after its first step sorts the parameters into buckets as their gradients arrived. A
resumed job would take its first step with the first layout again, and differ in the last bits from then on.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch.utils.weak import WeakIdKeyDictionary

from distckpt.format.nodes import Node, fields_of
from distckpt.tensors import internals
from distckpt.values.nodes import items_of

_final_orders: Any = WeakIdKeyDictionary()  # by DDP module


@dataclass(frozen=True)
class BucketGroup:
    """A DDP module whose buckets a rank is ready to rebuild. That is collective, so all of its ranks must be."""

    path: str
    lowest_rank: int
    size: int


@dataclass(frozen=True)
class Rebuild:
    group: BucketGroup
    ddp: Any
    order: list[int]

    def run(self) -> None:
        """Collective on DDP's own process group."""
        internals.rebuild_buckets(self.ddp, self.order)
        _final_orders[self.ddp] = self.order


def bucket_orders(modules: Mapping[str, Any]) -> dict[str, Node]:
    """For the DDP modules, by path, that have taken a step."""
    orders: dict[str, Node] = {}
    for path, ddp in modules.items():
        if ddp not in _final_orders and _order_counts(ddp) and (final := internals.rebuilt_order(ddp)):
            _final_orders[ddp] = final
        if order := _final_orders.get(ddp) or (_order_counts(ddp) and internals.arrival_order(ddp)):
            orders[path] = ["list", *order]
    return orders


def rebuilds(modules: Mapping[str, Any], saved: Node, path: str) -> Iterator[Rebuild]:
    """For the DDP modules that are still to take their first step. Any other has found the order by itself."""
    for prefix, node in (items_of(saved) or {}).items():
        ddp, order = modules.get(prefix), [index for index in fields_of(node) if type(index) is int]
        if ddp is None or not _order_counts(ddp) or internals.arrival_order(ddp):
            continue
        if internals.can_rebuild_buckets(ddp, order):
            ranks = dist.get_process_group_ranks(ddp.process_group)
            yield Rebuild(BucketGroup(f"{path}/{prefix}", min(ranks), len(ranks)), ddp, order)


def rebuild_all(own: Iterable[Rebuild], ready: Iterable[tuple[BucketGroup, int]]) -> None:
    """`ready` says how many ranks have offered each group. Its order is the same on all ranks."""
    by_group = {rebuild.group: rebuild for rebuild in own}
    for group, count in ready:
        if count == group.size and group in by_group:
            by_group[group].run()


def _order_counts(ddp: Any) -> bool:
    """A sum of two numbers has no order, and a DDP that looks for unused parameters keeps its first buckets."""
    return ddp.process_group.size() > 2 and not ddp.find_unused_parameters and not ddp.static_graph
