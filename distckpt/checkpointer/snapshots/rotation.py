"""One rank's part in taking snapshots: its slots in turn, and the threads that seal them and send them on."""

import logging
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial

from distckpt.background import Workers
from distckpt.checkpointer.snapshots.layout import Layout, extents, lay_out, slot_bytes
from distckpt.checkpointer.snapshots.protocol import Progress, Retained
from distckpt.checkpointer.snapshots.room import check_hosts, wanted_slots
from distckpt.checkpointer.snapshots.seal import SealTask, seal, send_behind
from distckpt.checkpointer.snapshots.slots import OWN, RECEIVED, Slots
from distckpt.comm import Cluster, Group
from distckpt.errors import PeerError
from distckpt.format.snapshot import Note
from distckpt.save import memory
from distckpt.save.plan import Plan
from distckpt.save.stage import Destination, Move, Staged, Stager, plan_moves
from distckpt.save.write import Draft
from distckpt.state.capture import CapturedState
from distckpt.state.encode import Leaf

log = logging.getLogger("distckpt")


class Rotation:
    """Follows `protocol` with real slots. It belongs to the caller's thread, and only `arrange` is collective.

    For each snapshot: `progress`, a gather, `advance`, `arrange`, and `take`.
    """

    def __init__(
        self, cluster: Cluster, slots: Slots, stager: Stager, backers: Sequence[Sequence[int]], ranks_on_host: int
    ) -> None:
        self.retained = Retained()
        self.layout = Layout(Plan((), (), []), [], [], [], [], [], [])
        self._cluster = cluster
        self._slots = slots
        self._stager = stager
        self._backers = backers
        self._ranks_on_host = ranks_on_host
        self._moves: list[list[Move]] = []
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

    def await_all(self) -> None:
        """A lost peer is left for the next collective to raise."""
        with suppress(PeerError):
            self.await_seal()
            self._cluster.detector.finish(self._sender.last, "transit", "the copying of a snapshot to other nodes")

    def progress(self, save_has_ended: bool) -> Progress:
        self.await_seal()
        self._stager.wait_for_copy()
        self._log_failures()
        self._slots.replace_dead_keeper()
        sealed = self.is_sealed
        has_room = save_has_ended or self._find_room(self.retained.at_most(sealed))
        return Progress(sealed, save_has_ended, _has_succeeded(self._sender.last), has_room)

    def advance(self, reports: Collection[Progress]) -> bool:
        """Says whether every rank has a slot for another snapshot."""
        self.retained = self.retained.after(reports)
        return self.retained.allows_another(reports)

    def arrange(self, plan: Plan, leaves: Sequence[Leaf]) -> None:
        """Collective. Have slots for this plan on every rank, or raise CheckpointError on all."""
        if plan is self.layout.plan:
            return
        group = self._cluster.caller
        self.await_all()
        layout = lay_out(plan, group.rank, self._backers)
        layout = replace(layout, lagging=group.on_any_rank("do copies lag", lambda: layout.sends_much))
        if not layout.lagging:
            self.retained = replace(self.retained, copied=None, in_transit=None)
        wanted, retained = wanted_slots(layout), self.retained.ids
        check_hosts(group, self._slots.lacking_bytes(wanted, retained))
        device = next((leaf.local.device for leaf in leaves if leaf.local.is_cuda), None)
        group.run_on_all("reserve the slots", lambda: self._slots.reserve(wanted, retained, device))
        self.layout, self._moves = layout, plan_moves(plan, (held.shard for held in layout.staged), leaves)

    def take(
        self,
        captured: CapturedState,
        draft: Draft,
        make_note: Callable[[Retained], Note],
        start_save: Callable[[], object] | None,
    ) -> None:
        """Stage into a free slot, and seal it in the background. The draft's shards are those of `layout.own`."""
        layout, before = self.layout, self.retained
        slot, for_received = (self._slots.free_slot(purpose, before.ids) for purpose in (OWN, RECEIVED))
        assert slot
        self.retained = before.taking(draft.commit.id, for_save=start_save is not None, lagging=layout.lagging)
        self._may_grow |= start_save is not None
        staged = [*draft.staged, *(Staged(held.shard) for held in layout.replicas)]
        task = SealTask(replace(draft, staged=staged), make_note(self.retained), layout, slot)

        def start() -> None:
            sealing = self._sealer.submit(partial(seal, self._seal_group, task, self._cluster.check_training_groups))
            if self.retained.in_transit == draft.commit.id:
                assert for_received
                self._sender.submit(partial(send_behind, self._send_group, task, sealing, for_received))
            if start_save:
                start_save()

        regions = slot.begin(draft.commit.id, extents(layout.staged))
        self._stager.stage(captured, staged, start, Destination(self._moves, regions))

    def close(self) -> None:
        self._sealer.close()
        self._sender.close()

    def _find_room(self, retained: Collection[str]) -> bool:
        """While a save holds one slot, one more is used if the host has the memory for all its ranks to do so."""
        if self._slots.free_slot(OWN, retained):
            return True
        may_grow, self._may_grow = self._may_grow, False
        needed = slot_bytes(self.layout.staged) * self._ranks_on_host
        return may_grow and memory.fits(needed, memory.available_memory()) and self._slots.add_one()

    def _log_failures(self) -> None:
        """A snapshot is never owed, so training goes on. Each cause is logged once."""
        for future in (self._sealer.last, self._sender.last):
            error = future.exception() if future.done() else None
            if error and not isinstance(error, PeerError) and str(error) not in self._logged:
                self._logged.add(str(error))
                log.error("A snapshot failed, so a crash would go back to an earlier step: %s", error)


def _has_succeeded(future: "Future[object]") -> bool:
    return future.done() and future.exception() is None
