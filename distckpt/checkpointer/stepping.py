"""What `maybe_save` does after each step: decide, and then save, take a snapshot, stop, or raise what is known."""

import logging
import time
from contextlib import suppress
from functools import partial
from typing import NoReturn

from distckpt.checkpointer import saving
from distckpt.checkpointer.core import Checkpointer, Phase
from distckpt.checkpointer.pending import PendingSave
from distckpt.checkpointer.tracked import TrackedState
from distckpt.errors import (
    CheckpointError,
    InvalidArgumentError,
    Preempted,
    UnreachableError,
)
from distckpt.launcher.messages import report_deadline
from distckpt.policy import RankStatus, SaveDecision
from distckpt.run.select import step_number

log = logging.getLogger("distckpt")


def should_save(attempt: Checkpointer, state: TrackedState, step: object) -> bool:
    return _decide(attempt, state, step).save


def maybe_save(attempt: Checkpointer, state: TrackedState, step: object, metrics: object) -> PendingSave | None:
    attempt.watchdog.set_training(True, state.gpu)
    decision = _decide(attempt, state, step)
    attempt.trigger.forget_decision()
    attempt.recovery.training_has_begun()
    snapshot_is_due = attempt.staging.count_call(state.entries, step_number(step))
    if not decision.save:
        if snapshot_is_due and attempt.phase is Phase.OPEN:
            saving.take_snapshot(attempt, state, step, metrics)
        if attempt.options.has_schedule:
            _note_unsaved_step(attempt, state, step, metrics)
        attempt.staging.report_lag(step_number(step), attempt.lineage)
        return None
    if decision.stop:
        attempt.writer.job_is_stopping.set()
    if decision.stop == "deadline":
        report_deadline(time.time())  # the stop comes early enough for the save
    try:
        pending = saving.save(attempt, state, step, metrics, blocking=decision.stop is not None)
        attempt.trigger.clear_requests()
        if decision.stop:
            _stop(attempt, decision.stop, pending)
    finally:
        attempt.writer.job_is_stopping.clear()
    return pending


def _note_unsaved_step(attempt: Checkpointer, state: TrackedState, step: object, metrics: object) -> None:
    state.last_step.note(metrics)
    attempt.unsaved_step = step_number(step)
    try:
        attempt.metrics.check_names(metrics if isinstance(metrics, dict) else ())
    except InvalidArgumentError as error:  # only this rank may have metrics, so a vote raises it
        state.certain_failure = error


def _check_first_save(attempt: Checkpointer) -> None:
    """At the first `maybe_save`, so that a folder that is not this job's is not found out half an hour later."""
    with suppress(UnreachableError):  # it may be back by then
        attempt.take_directory()
    if attempt.mirror and attempt.lineage.resumed_at is None:
        attempt.mirror.check_soon(attempt.lineage)
    attempt.has_checked_first_save = True


def _decide(attempt: Checkpointer, state: TrackedState, step: object) -> SaveDecision:
    with attempt.call("maybe_save()"):
        if attempt.options.has_schedule and not attempt.has_checked_first_save:
            _check_first_save(attempt)
        state.training_has_begun()
        state.divergence.training_begins()
        status = partial(_background_status, attempt, state)
        decision = attempt.trigger.decide(step, state.entries, status, has_failed=_has_failed(attempt, state))
        if decision.stop:  # an earlier failure has been logged, and must not cost the last chance to save
            attempt.await_commit()
            attempt.failure = None
        elif decision.report_failure:
            attempt.trigger.forget_decision()
            attempt.await_commit()
            attempt.raise_failure()
            attempt.staging.wait()
            saving.raise_snapshots_divergence(attempt)
            attempt.group.run_on_all("raise what is certain", partial(_raise_certain_failure, attempt, state))
    attempt.monitor.reached(step_number(step))
    return decision


def _has_failed(attempt: Checkpointer, state: TrackedState) -> bool:
    """Whether this rank knows of something that no call has raised yet. It is asked at every step."""
    in_flight = attempt.in_flight
    return bool(
        attempt.failure
        or attempt.divergences.has_news
        or (in_flight and in_flight.done() and (in_flight.exception() or in_flight.result().divergence))
        or (state.certain_failure and attempt.options.has_schedule)
        or (attempt.mirror and attempt.mirror.refusal)
    )


def _raise_certain_failure(attempt: Checkpointer, state: TrackedState) -> None:
    if attempt.options.has_schedule:
        state.raise_certain_failure()
    if attempt.mirror:
        attempt.mirror.raise_refusal()


def _background_status(attempt: Checkpointer, state: TrackedState) -> RankStatus:
    in_flight, mirror = attempt.in_flight, attempt.mirror
    return RankStatus(
        busy=bool(in_flight and not in_flight.done()),
        failed=_has_failed(attempt, state),
        mirrored=mirror is not None,
        upload_seconds=mirror.upload_seconds if mirror else None,
        uploading=bool(mirror and not mirror.last_round.done()),
        nbytes=state.estimated_bytes,
        restarts=attempt.lineage.restarts,
        trained_seconds=attempt.trained_seconds(),
    )


def _stop(attempt: Checkpointer, reason: str, pending: PendingSave) -> NoReturn:
    """The step is durable, so no failure from here on may hide from the scheduler why the job ends."""
    attempt.monitor.emit("preempted", pending.step, reason=reason)
    attempt.trigger.signals.take_unserved()
    attempt.stopped_at = pending
    try:
        saving.wait(attempt)
    except CheckpointError as error:
        level = logging.ERROR if attempt.cluster.rank == 0 else logging.DEBUG
        log.log(level, "Step %d is in %s, but %s", pending.step, attempt.run.storage.url, error)
        if attempt.mirror:
            attempt.mirror.clear_error()
    attempt.watchdog.set_training(False)
    raise Preempted(reason, pending.step)
