"""One rank's part in taking snapshots: its slots in turn, and the threads that seal them and send them on."""

import logging
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

from distckpt.background import Workers
from distckpt.comm import Cluster, Group
from distckpt.errors import CheckpointError, DivergedError, PeerError
from distckpt.format.snapshot import SnapshotNote
from distckpt.save import memory
from distckpt.save.copies import Destination, Move, plan_moves
from distckpt.save.hosts import find_shortages
from distckpt.save.plan import Plan
from distckpt.save.shards import Draft
from distckpt.save.stage import Staged, Stager
from distckpt.snapshots.layout import SnapshotLayout, extents, lay_out, slot_bytes
from distckpt.snapshots.protocol import Retained, SealProgress, slots_needed
from distckpt.snapshots.seal import SealTask, seal, send_behind
from distckpt.snapshots.slots import OWN, RECEIVED, Slot, Slots, Wanted
from distckpt.state.capture import CapturedState
from distckpt.values.encode import Leaf

log = logging.getLogger("distckpt")
_NO_LAYOUT = SnapshotLayout(Plan((), (), []), [], [], [], [], [], [])


class Rotation:
    """Follows `protocol` with real slots. It belongs to the caller's thread, and only `arrange` is collective.

    For each snapshot: `progress`, a gather, `advance`, `arrange`, and `take`.
    """

    def __init__(
        self,
        cluster: Cluster,
        slots: Slots,
        stager: Stager,
        backers: Sequence[Sequence[int]],
        ranks_on_host: int,
        before_seal: Callable[[], None],
    ) -> None:
        """`before_seal` is called on the snapshot's thread."""
        self._before_seal = before_seal
        self.retained = Retained()
        self.layout = _NO_LAYOUT
        self._cluster = cluster
        self._slots = slots
        self._stager = stager
        self._backers = backers
        self._ranks_on_host = ranks_on_host
        self._moves: list[list[Move]] = []
        self._destinations: WeakKeyDictionary[Slot, Destination] = WeakKeyDictionary()
        self._has_slots = False  # all ranks' slots are ready for `layout`
        self._sealer, self._sender = Workers("snapshot"), Workers("transit")
        self._seal_group = Group(cluster.writer.channel.sibling("snapshot"))
        self._send_group = Group(cluster.writer.channel.sibling("transit"))
        self._reported: Future[object] | None = None  # the seal whose PeerError has been raised
        self._may_grow = True  # by one slot, while this save lasts
        self._logged: set[str] = set()

    @property
    def is_sealed(self) -> bool:
        """The snapshot that was taken last."""
        return _has_succeeded(self._sealer.last)

    @property
    def divergence(self) -> DivergedError | None:
        """Of the snapshot that was taken last, once it has been hashed."""
        error = self._sealer.last.exception() if self._sealer.last.done() else None
        return error if isinstance(error, DivergedError) else None

    def await_seal(self) -> None:
        """Raises PeerError, once, if a lost peer has kept it from being sealed: one more step would cost two."""
        if (sealing := self._sealer.last) is not self._reported:
            try:
                self._cluster.detector.finish(sealing, "snapshot", "the sealing of a snapshot")
                if isinstance(error := sealing.exception(), PeerError):
                    raise error
            except PeerError:
                self._reported = sealing
                raise

    def before_step(self) -> None:
        with nullcontext() if self._sealer.last.done() else self._stager.counted_wait():
            self.await_seal()

    def await_all(self) -> None:
        """A lost peer is left for the next collective to raise."""
        with suppress(PeerError):
            self.await_seal()
            self._cluster.detector.finish(self._sender.last, "transit", "the copying of a snapshot to other nodes")

    def progress(self, save_has_ended: bool) -> SealProgress:
        self.await_seal()
        self._stager.wait_for_copy()
        self._log_failures()
        self._slots.replace_dead_keeper()
        sealed = self.is_sealed
        has_room = save_has_ended or self._find_room(self.retained.at_most(sealed))
        return SealProgress(sealed, save_has_ended, _has_succeeded(self._sender.last), has_room)

    def advance(self, reports: Collection[SealProgress]) -> bool:
        """Says whether every rank has a slot for another snapshot."""
        self.retained = self.retained.after(reports)
        return self.retained.allows_another(reports)

    def arrange(self, plan: Plan, leaves: Sequence[Leaf], *, wait: bool) -> bool:
        """Collective. Says whether all ranks have slots for this plan yet, or raises CheckpointError on all."""
        if plan is not self.layout.plan:
            self._reserve(plan, leaves)
        if not self._has_slots:
            group = self._cluster.caller
            self._has_slots = not group.on_any_rank("prepare the slots", lambda: not self._slots.are_ready(wait=wait))
        return self._has_slots

    def _reserve(self, plan: Plan, leaves: Sequence[Leaf]) -> None:
        group = self._cluster.caller
        self.await_all()
        self.layout, self._has_slots = _NO_LAYOUT, False
        self._destinations.clear()
        layout = lay_out(plan, group.rank, self._backers)
        layout = replace(layout, lagging=group.on_any_rank("do copies lag", lambda: layout.sends_much))
        if not layout.lagging:
            self.retained = replace(self.retained, copied=None, in_transit=None)
        wanted, retained = _wanted_slots(layout), self.retained.ids
        if shortages := find_shortages(group, self._slots.lacking_bytes(wanted, retained)):
            raise CheckpointError(f"they need {shortages[0]}")
        device = next((leaf.local.device for leaf in leaves if leaf.local.is_cuda), None)
        group.run_on_all("reserve the slots", lambda: self._slots.reserve(wanted, retained, device))
        self.layout, self._moves = layout, plan_moves(plan, (held.shard for held in layout.staged), leaves)

    def take(
        self,
        captured: CapturedState,
        draft: Draft,
        make_note: Callable[[Retained], SnapshotNote],
        start_save: Callable[[], object] | None,
    ) -> None:
        """Stage into a free slot, and seal it in the background. The draft's shards are those of `layout.own`."""
        layout, before = self.layout, self.retained
        slot, for_received = (self._slots.free_slot(purpose, before.ids) for purpose in (OWN, RECEIVED))
        assert slot
        self.retained = before.taking(draft.commit.id, for_save=start_save is not None, lagging=layout.lagging)
        self._may_grow |= start_save is not None
        replicas = [Staged(held.shard) for held in layout.replicas]
        task = SealTask(draft, replicas, make_note(self.retained), layout, slot)

        def start() -> None:
            sealing = self._sealer.submit(partial(seal, self._seal_group, task, self._check))
            if self.retained.in_transit == draft.commit.id:
                assert for_received
                self._sender.submit(partial(send_behind, self._send_group, task, sealing, for_received))
            if start_save:
                start_save()

        slot.begin(draft.commit.id)
        # The replicas go first: if a copy fails, the last shard does, and a save from this slot must learn of that.
        if slot not in self._destinations:
            regions, own = slot.regions(extents(layout.staged)), len(layout.own)
            self._destinations[slot] = Destination(self._moves[own:] + self._moves[:own], regions[own:] + regions[:own])
        self._stager.stage(captured, [*replicas, *draft.staged], start, self._destinations[slot])

    def close(self) -> None:
        self._sealer.close()
        self._sender.close()
        self._destinations.clear()

    def _check(self) -> None:
        self._before_seal()
        self._cluster.check_training_groups()

    def _find_room(self, retained: Collection[str]) -> bool:
        """While a save holds one slot, one more is used if the host has the memory for all its ranks to do so."""
        if self._slots.free_slot(OWN, retained):
            return True
        if self._slots.is_adding:
            return self._slots.add_one()
        may_grow, self._may_grow = self._may_grow, False
        needed = slot_bytes(self.layout.staged) * self._ranks_on_host
        return may_grow and memory.fits(needed, memory.available_memory()) and self._slots.add_one()

    def _log_failures(self) -> None:
        """A snapshot is never owed, so training goes on. Each cause is logged once."""
        for future in (self._sealer.last, self._sender.last):
            error = future.exception() if future.done() else None
            if error and not isinstance(error, PeerError | DivergedError) and str(error) not in self._logged:
                self._logged.add(str(error))
                log.error("A snapshot failed, so a crash would go back to an earlier step: %s", error)


def _wanted_slots(layout: SnapshotLayout) -> Wanted:
    wanted = {OWN: (slots_needed(layout.lagging), slot_bytes(layout.staged))}
    if layout.lagging:
        wanted[RECEIVED] = (2, slot_bytes(layout.to_receive))  # the last that has arrived, and the one in transit
    return wanted


def _has_succeeded(future: "Future[object]") -> bool:
    return future.done() and future.exception() is None
