"""Which snapshots the ranks retain, and so which slot the next one may overwrite. Pure functions.

Before each snapshot, every rank waits for its own seal of the one before, and then all exchange a `SealProgress`. So no
rank overwrites a slot until every rank has sealed a newer snapshot.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class SealProgress:
    """How far one rank has got with the work on earlier snapshots."""

    sealed: bool  # the one taken last
    save_has_ended: bool
    transit_has_ended: bool
    has_room: bool  # a slot is free even if nothing else has ended


@dataclass(frozen=True)
class Retained:
    """The ids of the snapshots that no rank may overwrite. Equal on all ranks."""

    newest: str | None = None  # that all ranks are known to have sealed
    taken: str | None = None  # after that one
    owed: str | None = None  # a save writes from it
    copied: str | None = None  # the newest that other nodes have all of, if they lag
    in_transit: str | None = None

    @property
    def ids(self) -> set[str]:
        return {each for each in vars(self).values() if each}

    def after(self, reports: Collection[SealProgress]) -> "Retained":
        """What is still needed once all ranks have reported."""
        if all(each.sealed for each in reports):
            result = replace(self, newest=self.taken or self.newest, taken=None)
        else:
            result = replace(self, taken=None, in_transit=None if self.in_transit == self.taken else self.in_transit)
        if any(each.save_has_ended for each in reports):  # it ends on no rank before all have written their shards
            result = replace(result, owed=None)
        if result.in_transit and all(each.transit_has_ended for each in reports):
            result = replace(result, copied=result.in_transit, in_transit=None)
        return result

    def at_most(self, sealed: bool) -> set[str]:
        """What `after` may still need, for a rank that asks itself whether it has room."""
        return self.after([SealProgress(sealed, False, False, False)]).ids

    def allows_another(self, reports: Collection[SealProgress]) -> bool:
        """Call it on the result of `after`. Every rank has a slot for each purpose but a save's."""
        return self.owed is None or all(each.has_room for each in reports)

    def taking(self, snapshot: str, *, for_save: bool, lagging: bool) -> "Retained":
        # One that owes the save of another snapshot is of no use without that one.
        may_send = lagging and (for_save or self.owed is None)
        return replace(
            self,
            taken=snapshot,
            owed=snapshot if for_save else self.owed,
            copied=self.copied if lagging else None,
            in_transit=self.in_transit or (snapshot if may_send else None),
        )


def slots_needed(lagging: bool) -> int:
    """The newest snapshot and the next; and if other nodes lag, the one that they have and the one in transit."""
    return 4 if lagging else 2
