"""The steps of a save and of a snapshot, in their order, and what follows when one has diverged."""

import logging
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial

from distckpt.checkpointer import process
from distckpt.checkpointer.core import Checkpointer, Phase, is_running
from distckpt.checkpointer.pending import Committed, PendingSave
from distckpt.checkpointer.proposal import agreed_commit, propose
from distckpt.checkpointer.tracked import TrackedState
from distckpt.checkpointer.writer import SaveTask
from distckpt.comm import Gathered
from distckpt.errors import (
    CheckpointError,
    InterruptedSaveError,
)
from distckpt.monitor.monitor import Monitor
from distckpt.run.scores import plain_metrics
from distckpt.save.shards import Draft
from distckpt.state.capture import CapturedState, capture
from distckpt.state.models.frozen import FrozenChange, changes_in, save_from_now_on

log = logging.getLogger("distckpt")


def save(
    attempt: Checkpointer,
    state: TrackedState,
    step: object,
    metrics: object = None,
    pin: bool = False,
    blocking: bool = False,
) -> PendingSave:
    with attempt.call("save()"):
        if attempt.phase is Phase.STATE_UNDEFINED:
            raise CheckpointError("the state is undefined after a load that failed, so it must not be saved")
        state.stop_watching()
        with process.ctrl_c_deferred():
            pending = start_save(attempt, state, step, metrics, pin)
        if blocking:
            with attempt.monitor.waiting():
                attempt.await_writer(repairs=False)
            attempt.writer.continue_repairs()
            attempt.raise_failure()
            raise_divergence(attempt)
    return pending


def wait(attempt: Checkpointer) -> None:
    with attempt.call("wait()"), attempt.monitor.waiting():
        attempt.wait_for_disks()
        attempt.wait_for_mirror()
        raise_divergence(attempt)


def start_save(attempt: Checkpointer, state: TrackedState, step: object, metrics: object, pin: bool) -> PendingSave:
    called, queued_work = time.perf_counter(), attempt.stager.queued_work()
    attempt.await_commit()
    if isinstance(attempt.failure, InterruptedSaveError):
        attempt.failure = None  # the user has had the KeyboardInterrupt, and this save makes up for that one
    attempt.raise_failure()
    raise_divergence(attempt)
    attempt.writer.save_is_waiting.set()
    try:
        attempt.staging.make_room(attempt.lineage, attempt.trained_seconds(), save_has_ended=True, for_save=True)
        raise_snapshots_divergence(attempt)
        captured, draft, proposals = _propose(attempt, state, step, metrics, pin, for_save=True)
        draft = attempt.staging.arrange_save(draft, captured.leaves)
    except BaseException:
        attempt.writer.save_is_waiting.clear()
        raise
    state.last_step.forget()
    pending, task = _begin_save(attempt, draft, proposals, called)
    attempt.staging.stage_save(
        captured, draft, attempt.lineage, task.recorded, partial(attempt.writer.start_save, task)
    )
    pending.stats.stall_seconds = max(0.0, time.perf_counter() - called - queued_work.seconds())
    attempt.trigger.restart_clock(pending.stats)
    attempt.monitor.stalled(pending.stats.stall_seconds)
    attempt.stager.on_wait = partial(_count_wait, pending, attempt.monitor)
    return pending


def _begin_save(
    attempt: Checkpointer, draft: Draft, proposals: Gathered, called: float
) -> tuple[PendingSave, SaveTask]:
    attempt.metrics.check(draft.commit.step, draft.commit.metrics)
    attempt.lineage, attempt.unsaved_step = attempt.lineage.attempted(draft.commit), None
    attempt.in_flight = outcome = Future[Committed]()
    attempt.last_save = pending = PendingSave(draft.commit.step, outcome, attempt.cluster.detector)
    if not attempt.options.snapshot_every:  # or its own slots would be freed too, if a rank died at that moment
        outcome.add_done_callback(partial(_after_commit, attempt.recovery.release_memory))
    return pending, SaveTask(draft, attempt.lineage, attempt.metrics.take(proposals), called, pending.stats, outcome)


def save_snapshot(attempt: Checkpointer, snapshot: Draft, metrics: object = None) -> None:
    """Commit a snapshot that is still in its slot, and wait for that. No other save may be in flight."""

    def messages() -> list[object]:
        return _proposal(attempt, snapshot.commit.step, metrics or snapshot.commit.metrics, False, snapshot.trees)

    called, proposals = time.perf_counter(), attempt.group.all_gather("propose", messages)
    commit = agreed_commit(proposals, attempt.lineage, attempt.cluster.world, attempt.options.ranked_by)
    attempt.writer.start_save(_begin_save(attempt, snapshot.as_save(commit), proposals, called)[1])
    attempt.await_writer(repairs=False)


def take_snapshot(attempt: Checkpointer, state: TrackedState, step: object, metrics: object) -> None:
    with attempt.call("maybe_save()"), process.ctrl_c_deferred():
        called, queued_work = time.perf_counter(), attempt.stager.queued_work()
        save_has_ended = not is_running(attempt.in_flight)
        if not attempt.staging.make_room(attempt.lineage, attempt.trained_seconds(), save_has_ended=save_has_ended):
            return
        if not attempt.staging.save_holds_slot:
            attempt.await_commit()
        raise_snapshots_divergence(attempt)
        state.stop_watching()
        captured, draft, proposals = _propose(attempt, state, step, metrics, pin=False, for_save=False)
        if attempt.staging.take_snapshot(captured, draft, attempt.lineage, attempt.metrics.share(proposals)):
            attempt.staging.count_stall(max(0.0, time.perf_counter() - called - queued_work.seconds()))


def _propose(
    attempt: Checkpointer, state: TrackedState, step: object, metrics: object, pin: bool, *, for_save: bool
) -> tuple[CapturedState, Draft, Gathered]:
    """Capture the state, and agree on the commit and on who stages what."""
    captured: list[CapturedState] = []

    def messages() -> list[object]:
        attempt.cluster.check_training_groups()
        cache, overlap = attempt.capture_cache, attempt.options.overlap
        captured.append(capture(state.entries, attempt.cluster.world, cache, quick=not for_save, overlap=overlap))
        if captured[0].lacks_gradients:
            _refuse_inside_accumulation(attempt)
        state.divergence.training_begins()
        proposal = _proposal(attempt, step, metrics, pin, captured[0].trees)
        return [*proposal, *changes_in(captured[0].trainables), *attempt.ownership.report(captured[0])]

    proposals = attempt.group.all_gather("propose", messages)
    if changes := proposals.distinct(FrozenChange):
        save_from_now_on(captured.pop().trainables, changes)
        proposals = attempt.group.all_gather("propose", messages)
    commit = agreed_commit(proposals, attempt.lineage, attempt.cluster.world, attempt.options.ranked_by)
    attempt.take_directory()
    attempt.ownership.update(captured[0], proposals)
    attempt.monitor.about_to_save(commit.step, attempt.lineage)
    attempt.recovery.training_has_begun()
    plan = attempt.ownership.plan
    scan = state.divergence.scan_for(plan, captured[0])
    draft = Draft(commit, captured[0].trees, attempt.ownership.frozen, plan, captured[0].script, scan, for_save)
    return captured[0], draft, proposals


def _refuse_inside_accumulation(attempt: Checkpointer) -> None:
    """A job's last chance to save goes ahead, since it would otherwise lose far more than a few micro-batches."""
    problem = "falls inside a gradient accumulation, and the gradients that the engine has summed cannot be saved"
    if not attempt.writer.job_is_stopping.is_set() and process.is_success(sys.exc_info()[1]):
        raise CheckpointError(f"This save {problem}. Save after the optimizer's step: maybe_save() waits for it")
    if attempt.cluster.rank == 0:
        log.warning("The last save %s. A resume goes on without them", problem)


def _proposal(attempt: Checkpointer, step: object, metrics: object, pin: bool, entries: Iterable[str]) -> list[object]:
    plain = plain_metrics({} if metrics is None else metrics)
    attempt.metrics.training_has_begun()
    if not attempt.writer.job_is_stopping.is_set():  # nothing may cost the last chance to save
        attempt.metrics.check_names(plain)
        if attempt.mirror:
            attempt.mirror.raise_refusal()
    proposal = propose(attempt.cluster.rank, step, plain, pin, entries, attempt.trained_seconds())
    return [*proposal, *attempt.metrics.messages()]


def raise_snapshots_divergence(attempt: Checkpointer) -> None:
    """Call it where all ranks have waited for the last snapshot's seal."""
    attempt.divergences.add_snapshots()
    raise_divergence(attempt)


def raise_divergence(attempt: Checkpointer) -> None:
    """A snapshot that has diverged is written first, to be looked into."""
    if not (error := attempt.divergences.unraised):
        return
    attempt.await_writer(repairs=False)
    if snapshot := attempt.divergences.unwritten_snapshot():
        save_snapshot(attempt, snapshot)
    attempt.divergences.unraised = attempt.unsaved_step = None
    attempt.failure = None  # it has been logged, and matters less
    raise error


def _count_wait(save: PendingSave, monitor: Monitor, seconds: float) -> None:
    """The next step has waited for this save's copy or checksums, which adds to its stall."""
    save.stats.stall_seconds += seconds
    monitor.stats.add(stall_seconds=seconds, total_stall_seconds=seconds)


def _after_commit(action: Callable[[], None], outcome: "Future[Committed]") -> None:
    if not outcome.exception() and not outcome.result().divergence:
        action()
