"""The Snapshotter: one manager's snapshots, from the one that it resumes to its end."""

import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from distckpt.comm import Cluster
from distckpt.errors import CheckpointError, DivergedError, PeerError
from distckpt.monitor.stats import Stats
from distckpt.run.catalog import Catalog
from distckpt.run.labels import MetricsByStep, with_earlier_labels
from distckpt.run.lineage import Lineage, new_run_id
from distckpt.run.run import Run
from distckpt.save.shards import Draft
from distckpt.save.stage import Staged, Stager
from distckpt.snapshots.crashes import CrashMarks
from distckpt.snapshots.layout import choose_backers
from distckpt.snapshots.notes import Notes
from distckpt.snapshots.protocol import Retained, SealProgress
from distckpt.snapshots.recovery import Recovered, Recovery
from distckpt.snapshots.rotation import Rotation
from distckpt.snapshots.schedule import Pace, SnapshotSchedule, StepWatch
from distckpt.snapshots.slots import Slots
from distckpt.snapshots.staging import Staging
from distckpt.state.capture import CapturedState
from distckpt.values.encode import Leaf

log = logging.getLogger("distckpt")


@dataclass(frozen=True)
class SnapshotOptions:
    every: int | Literal["auto"]
    nodes: int  # that hold each shard of a snapshot
    overlap: bool
    ranks_on_host: int


class Snapshotter(Staging):
    """Stages in slots, so that each save is a snapshot too. If memory is too short for that, it uses the buffer.

    It belongs to the caller's thread. Making one is collective.
    """

    def __init__(
        self, cluster: Cluster, run: Run, options: SnapshotOptions, recovery: Recovery, stager: Stager, stats: Stats
    ) -> None:
        super().__init__(stager)
        self._cluster = cluster
        self._group = cluster.caller
        self._stats = stats
        self._options = options
        self._recovery = recovery
        self._keepers = keepers = recovery.keepers
        self._slots = Slots(keepers.link, cluster.rank)
        backers = choose_backers(keepers.nodes, options.nodes)
        self._rotation = Rotation(cluster, self._slots, stager, backers, options.ranks_on_host, keepers.renew_token)
        self._schedule = SnapshotSchedule(options.every)
        self._watch = StepWatch(self._rotation.before_step)
        self._notes = Notes(recovery.attempt, len(keepers.shares), Catalog([]))
        self._marks = CrashMarks(cluster, run, recovery.attempt)
        self._resumed: Recovered | None = None
        self._is_on = True  # until memory is short, or the ranks have closed
        self._has_slots = False  # the snapshots that there are belong to this job
        self._has_token = False
        self._was_closed = False
        self._awaits_maybe_save = True  # until the first call, or the warning that none comes
        self._steps: dict[str, int] = {}  # of the retained snapshots that this attempt has taken, by id
        self._drafts: dict[str, Draft] = {}  # likewise, since the last resume. They hold the slots' memory.

    @property
    def buffer(self) -> None:
        return None

    @property
    def divergence(self) -> DivergedError | None:
        return self._rotation.divergence if self._drafts else None

    def staged_snapshot(self, step: int) -> Draft | None:
        draft = next(reversed(self._drafts.values()), None)
        return draft if draft and draft.commit.step == step and (self._rotation.is_sealed or self.divergence) else None

    def sound_snapshot(self) -> Draft | None:
        return self._drafts.get(self._rotation.retained.newest or "")

    # Resuming

    def restart(self, step: int, checkpoints: Catalog, resumed: Recovered | None) -> None:
        """What this job has taken until now is dropped."""
        self._drafts.clear()
        self._slots.clear()
        token = new_run_id(self._cluster.nonce + self._notes.token)
        self._notes = Notes(token, len(self._keepers.shares), checkpoints, resumed.note if resumed else None)
        self._rotation.retained = Retained(newest=resumed.note.id, copied=resumed.copied) if resumed else Retained()
        self._resumed, self._has_token = resumed, False
        self._marks.resumed(resumed)
        self._schedule.restart(step)

    def was_loaded(self, state: Mapping[str, object]) -> None:
        self._watch.look_at(state)

    # Taking one

    def count_call(self, state: Mapping[str, object], step: int) -> bool:
        self._awaits_maybe_save = False
        self._marks.reached(step)
        if not self._is_on:
            return False
        self._watch.count_call(state)
        return self._schedule.count_call(step)

    def make_room(
        self, lineage: Lineage, trained_seconds: float, *, save_has_ended: bool, for_save: bool = False
    ) -> bool:
        """Says whether one can be taken now: not inside a step, nor while a save holds the only other slot."""
        if not self._is_on:
            return False

        def report() -> list[object]:
            if not for_save and not self._watch.step_has_ended:
                return []
            return [self._rotation.progress(save_has_ended), *self._schedule.pace(trained_seconds)]

        gathered = self._group.all_gather("make room for a snapshot", report)
        if len(gathered.by_rank(SealProgress)) < self._group.world:
            return False
        self._schedule.adapt(gathered.distinct(Pace), lineage)
        return self._rotation.advance(gathered.distinct(SealProgress))

    @property
    def save_holds_slot(self) -> bool:
        return self._rotation.retained.owed is not None

    def arrange_save(self, draft: Draft, leaves: Sequence[Leaf]) -> Draft:
        self._marks.reached(draft.commit.step)
        self._warn_if_only_saves(draft.commit.step)
        return self._arrange(draft, leaves) or super().arrange_save(draft, leaves)

    def stage_save(
        self,
        captured: CapturedState,
        draft: Draft,
        lineage: Lineage,
        recorded: MetricsByStep,
        start_save: Callable[[], object],
    ) -> None:
        stage = self._take if draft.from_snapshot else super().stage_save
        stage(captured, draft, lineage, recorded, start_save)

    def take_snapshot(self, captured: CapturedState, draft: Draft, lineage: Lineage, recorded: MetricsByStep) -> bool:
        if arranged := self._arrange(draft, captured.leaves):
            self._take(captured, arranged, lineage, recorded, None)
        return arranged is not None

    def _arrange(self, draft: Draft, leaves: Sequence[Leaf]) -> Draft | None:
        """None if the ranks cannot have their slots, or not yet. Only a save waits for them."""
        if not self._is_on:
            return None
        self._drafts = {key: each for key, each in self._drafts.items() if key in self._rotation.retained.ids}
        try:
            if not self._has_slots:
                self._has_slots = True
                self._slots.adopt(self._keepers.inherit(), self._rotation.retained.ids)
            is_ready = self._rotation.arrange(draft.plan, leaves, wait=draft.for_save)
            if not self._has_token:
                self._keepers.take_over(self._notes.token, self._rotation.retained.ids | self._recovery.given_up)
                self._has_token = True
        except PeerError:
            raise
        except CheckpointError as error:
            # No slot may be freed while a save writes from it. Once that has ended, fewer slots are needed, too.
            if not self.save_holds_slot:
                if self._group.rank == 0:
                    log.warning("No snapshots are taken, and checkpoints go on without them: %s", error)
                self._free()
            return None
        staged = [Staged(held.shard) for held in self._rotation.layout.own]
        return replace(draft, staged=staged, from_snapshot=Future()) if is_ready else None

    def _warn_if_only_saves(self, step: int) -> None:
        every = 1 if self._options.every == "auto" else self._options.every
        if self._awaits_maybe_save and step - self._schedule.step > every:
            self._awaits_maybe_save = False
            if self._group.rank == 0:
                log.warning(
                    "snapshot_every has taken no snapshot before step %d, since only maybe_save takes them: call "
                    "manager.maybe_save(step) after every step",
                    step,
                )

    def _take(
        self,
        captured: CapturedState,
        draft: Draft,
        lineage: Lineage,
        recorded: MetricsByStep,
        start_save: Callable[[], object] | None,
    ) -> None:
        commit, rotation = draft.commit, self._rotation
        if start_save:  # its manifest may be what commits the save
            draft = replace(draft, commit=with_earlier_labels(commit, Catalog([]), lineage))
        rotation.take(captured, draft, partial(self._notes.next, commit, lineage, recorded=recorded), start_save)
        self._drafts[commit.id] = draft
        # Mostly the next `optimizer.step()` waits for the seal. But that step may be skipped, and a job that resumed
        # an earlier snapshot of this very step would not save it again.
        if (self._watch.may_miss_a_step and not self._options.overlap) or (
            start_save and commit.step == self._schedule.step
        ):
            rotation.await_seal()
        self._schedule.restart(commit.step)
        self._steps = {key: step for key, step in self._steps.items() if key in rotation.retained.ids}
        self._steps[commit.id] = commit.step
        self._stats.set(snapshot_step=commit.step)

    def count_stall(self, seconds: float) -> None:
        self._schedule.add_cost(seconds)
        self._stats.set(snapshot_seconds=seconds)
        self._stats.add(snapshots=1, total_snapshot_seconds=seconds)
        self._stager.on_wait = self._count_wait

    def _count_wait(self, seconds: float) -> None:
        self._schedule.add_to_last_cost(seconds)
        self._stats.add(snapshot_seconds=seconds, total_snapshot_seconds=seconds)

    def report_lag(self, step: int, lineage: Lineage) -> None:
        layout, retained = self._rotation.layout, self._rotation.retained
        if layout.backers:
            copied = self._steps.get((retained.copied if layout.lagging else retained.newest) or "", 0)
            safe = max(copied if self._is_on else 0, lineage.head.step if lineage.head else 0)
            self._stats.set(snapshot_lag=max(step - safe, 0))

    def wait(self) -> None:
        self._rotation.await_all()

    # Ending

    def discard(self, *, are_needed: bool) -> None:
        """A snapshot that nothing has followed stays."""
        if self._group.on_any_rank("are the snapshots needed", lambda: are_needed):
            return
        self._was_closed = True
        if self._has_slots:
            self._group.run_on_all("free the snapshots", self._free)
        elif (resumed := self._resumed) and resumed.note.owed != resumed.note.id and self._group.rank == 0:
            step = resumed.note.step
            log.warning("Step %d is only in a snapshot, which stays. `save(%d)` would make it a checkpoint", step, step)

    def close(self, lineage: Lineage, error: BaseException | None) -> None:
        """The keeper goes on holding what `discard` has not freed, unless that turns out to be of no use."""
        super().close(lineage, error)
        self._drafts.clear()
        self._watch.close()
        self._rotation.close()
        self._marks.ended(None if self._has_newer() else self._resumed, error, was_closed=self._was_closed)
        if not self._is_on:
            return
        if lineage.head and lineage.head.id == next(reversed(self._steps), None) and self._has_token:
            self._free()  # the newest snapshot has become a checkpoint
        elif self._has_slots:
            self._slots.close(free=False)

    def _free(self) -> None:
        self._is_on = False
        self._drafts.clear()
        self._keepers.withdraw()
        self._slots.close(free=True)

    def _has_newer(self) -> bool:
        """A snapshot has been sealed since the resume."""
        retained = self._rotation.retained
        resumed = self._resumed.note.id if self._resumed else None
        return retained.newest != resumed or bool(retained.taken and self._rotation.is_sealed)
