"""The Snapshotter: one manager's snapshots, from the one that it resumes to its end."""

import logging
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from distckpt.checkpointer import process
from distckpt.checkpointer.commit import with_earlier_labels
from distckpt.checkpointer.directory import Opened
from distckpt.checkpointer.snapshots.keepers import Keepers
from distckpt.checkpointer.snapshots.layout import choose_backers
from distckpt.checkpointer.snapshots.notes import Notes
from distckpt.checkpointer.snapshots.protocol import Progress, Retained
from distckpt.checkpointer.snapshots.recovery import Recovered, Recovery
from distckpt.checkpointer.snapshots.rotation import Rotation
from distckpt.checkpointer.snapshots.schedule import Pace, SnapshotSchedule, StepWatch
from distckpt.checkpointer.snapshots.slots import Slots
from distckpt.checkpointer.tracked import TrackedState
from distckpt.comm import Cluster
from distckpt.errors import CheckpointError, PeerError
from distckpt.monitor.stats import Stats
from distckpt.restore.load import peek_entry
from distckpt.restore.read import Shards
from distckpt.run.catalog import Catalog
from distckpt.run.labels import MetricsByStep
from distckpt.run.lineage import Lineage, new_run_id
from distckpt.run.snapshots import Raised
from distckpt.save.plan import Plan, PlannedShard
from distckpt.save.stage import Stager
from distckpt.save.write import Draft
from distckpt.state.capture import CapturedState
from distckpt.state.encode import Leaf

log = logging.getLogger("distckpt")
NEWS_SECONDS = 0.3  # for a rank whose collective has raised to learn that a peer had died


class Snapshotter:
    """What a Checkpointer with `snapshot_every` calls. It belongs to the caller's thread.

    For each snapshot, and for each save, which is a snapshot too: `make_room`, `arrange`, `take`. The first two are
    collective, as are `resume`, `peek` and `discard`.
    """

    def __init__(self, cluster: Cluster, opened: Opened, keepers: Keepers, stager: Stager, stats: Stats) -> None:
        options = opened.options
        assert options.snapshot_every
        self._cluster = cluster
        self._group = cluster.caller
        self._storage = opened.run.storage
        self._stats = stats
        self._overlap = options.overlap
        self._attempt = new_run_id(cluster.nonce)
        self._script: process.Script | None = process.Script()
        self._keepers = keepers
        self._recovery = Recovery(opened.run, keepers, opened.copies, self._attempt)
        self._slots = Slots(keepers.link, cluster.rank)
        backers = choose_backers(keepers.nodes, options.copies or 2)
        self._rotation = Rotation(cluster, self._slots, stager, backers, opened.ranks_on_host)
        self._schedule = SnapshotSchedule(options.snapshot_every)
        self._watch = StepWatch(self._rotation.await_seal)
        self._notes = Notes(self._attempt, len(keepers.shares), Catalog([]))
        self._resumed: Recovered | None = None
        self._is_on = True  # until memory is short, or the ranks have closed
        self._has_trained = False  # the snapshots that there are belong to this job, which is running
        self._has_token = False
        self._steps: dict[str, int] = {}  # of the retained snapshots that this attempt has taken, by id

    # Resuming

    def resume(self, state: TrackedState, skip: Collection[str]) -> Recovered | None:
        """Load the snapshot that follows the last checkpoint, if there is one."""
        if self._has_trained:
            return None
        load = partial(state.loader.load, skip=skip, resuming=True)
        return self._recovery.find(lambda stored: load(Shards(stored)), resuming=True)

    def peek(self, entry: str, default: object) -> Recovered | None:
        if self._has_trained:
            return None
        return self._recovery.find(lambda stored: peek_entry(Shards(stored), entry, default), resuming=False)

    def restart(self, step: int, checkpoints: Catalog, resumed: Recovered | None) -> None:
        """After any resume. What this job has taken until now is dropped."""
        self._slots.clear()
        token = new_run_id(self._cluster.nonce + self._notes.token)
        self._notes = Notes(token, len(self._keepers.shares), checkpoints, resumed.note if resumed else None)
        self._rotation.retained = Retained(newest=resumed.note.id, copied=resumed.copied) if resumed else Retained()
        self._resumed, self._has_token = resumed, False
        self._schedule.restart(step)

    def was_loaded(self, state: Mapping[str, object]) -> None:
        self._watch.look_at(state)

    # Taking one

    def count_call(self, state: Mapping[str, object], step: int) -> bool:
        """Call it in every `maybe_save`. Says whether one is due, alike on all ranks."""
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
        if len(gathered.by_rank(Progress)) < self._group.world:
            return False
        self._schedule.adapt(gathered.distinct(Pace), lineage)
        return self._rotation.advance(gathered.distinct(Progress))

    @property
    def save_holds_slot(self) -> bool:
        return self._rotation.retained.owed is not None

    def arrange(self, plan: Plan, leaves: Sequence[Leaf]) -> list[PlannedShard] | None:
        """This rank's shards. None, with one warning, if the ranks cannot have their slots."""
        if not self._is_on:
            return None
        try:
            if not self._has_trained:
                self._has_trained = True
                self._slots.adopt(self._keepers.inherit(), self._rotation.retained.ids)
            self._rotation.arrange(plan, leaves)
            if not self._has_token:
                self._keepers.take_over(self._notes.token, self._rotation.retained.ids | self._recovery.given_up)
                self._has_token = True
        except PeerError:
            raise
        except CheckpointError as error:
            if self._group.rank == 0:
                log.warning("No snapshots are taken, and checkpoints go on without them: %s", error)
            self._free()
            return None
        return [held.shard for held in self._rotation.layout.own]

    def take(
        self,
        captured: CapturedState,
        draft: Draft,
        lineage: Lineage,
        recorded: MetricsByStep,
        start_save: Callable[[], object] | None = None,
    ) -> None:
        """`recorded` is what `record` was given and no disk has. A save then writes from the same slot."""
        commit, rotation = draft.commit, self._rotation
        if start_save:  # its manifest may be what commits the save
            draft = replace(draft, commit=with_earlier_labels(commit, Catalog([]), lineage))
        rotation.take(captured, draft, partial(self._notes.next, commit, lineage, recorded=recorded), start_save)
        # Mostly the next `optimizer.step()` waits for the seal. But that step may be skipped, and a job that resumed
        # an earlier snapshot of this very step would not save it again.
        if (self._watch.may_miss_a_step and not self._overlap) or (start_save and commit.step == self._schedule.step):
            rotation.await_seal()
        self._schedule.restart(commit.step)
        self._steps = {key: step for key, step in self._steps.items() if key in rotation.retained.ids}
        self._steps[commit.id] = commit.step
        self._stats.set(snapshot_step=commit.step)

    def count_stall(self, seconds: float) -> None:
        self._schedule.add_cost(seconds)
        self._stats.set(snapshot_seconds=seconds)
        self._stats.add(snapshots=1, total_snapshot_seconds=seconds)

    def report_lag(self, step: int, lineage: Lineage) -> None:
        """The most steps that the loss of a node would now cost."""
        layout, retained = self._rotation.layout, self._rotation.retained
        if layout.backers:
            copied = self._steps.get((retained.copied if layout.lagging else retained.newest) or "", 0)
            safe = max(copied if self._is_on else 0, lineage.head.step if lineage.head else 0)
            self._stats.set(snapshot_lag=max(step - safe, 0))

    def wait(self) -> None:
        self._rotation.await_all()

    # Ending

    def discard(self, *, is_failing: bool) -> None:
        """At `close`: free everything, unless a rank is failing. A snapshot that nothing has followed stays."""
        if self._group.on_any_rank("is an exception on its way", lambda: is_failing):
            self._script = None
        elif self._has_trained:
            self._group.run_on_all("free the snapshots", self._free)
        elif (resumed := self._resumed) and resumed.note.owed != resumed.note.id and self._group.rank == 0:
            step = resumed.note.step
            log.warning("Step %d is only in a snapshot, which stays. `save(%d)` would make it a checkpoint", step, step)

    def close(self, lineage: Lineage, error: BaseException | None, *, is_broken: bool) -> None:
        """The keeper goes on holding what `discard` has not freed, unless that turns out to be of no use."""
        self._watch.close()
        self._rotation.close()
        if not self._is_on:
            return
        if isinstance(error, Exception) and not isinstance(error, PeerError):
            self._mark_if_raised_at_once()
        if lineage.head and lineage.head.id == next(reversed(self._steps), None) and self._has_token:
            self._free()  # the newest snapshot has become a checkpoint
        elif self._has_trained:
            self._slots.close(free=False)
            if isinstance(error, SystemExit) and not error.code:
                self._script_has_finished()
            elif self._script and not error and not is_broken:
                self._script.when_finished(self._script_has_finished)

    def _script_has_finished(self) -> None:
        """A launcher may still restart the ranks, if another one fails."""
        if self._keepers.has_launcher:
            self._keepers.link.let_go(finished=True)
        else:
            self._free()

    def _free(self) -> None:
        self._is_on = False
        self._keepers.withdraw()
        self._slots.close(free=True)

    def _mark_if_raised_at_once(self) -> None:
        """The snapshot that was resumed may be the cause, unless a peer has died."""
        resumed, rotation = self._resumed, self._rotation
        has_newer = rotation.retained.taken and rotation.is_sealed
        if not resumed or rotation.retained.newest != resumed.note.id or has_newer:
            return
        time.sleep(NEWS_SECONDS if self._cluster.world > 1 else 0)
        if not self._cluster.detector.failure:
            with suppress(OSError):
                self._storage.write(Raised(resumed.note.id, self._attempt).file, [b""])
