"""The ways in which an attempt ends: a `close` on all ranks, a `shutdown` on one, and the end of the script."""

import logging
import weakref
from contextlib import suppress
from dataclasses import dataclass

from distckpt.checkpointer import process, saving
from distckpt.checkpointer.core import Checkpointer, Phase
from distckpt.checkpointer.mirror import MirrorRequest
from distckpt.checkpointer.tracked import TrackedState
from distckpt.errors import CheckpointError, PeerError, Preempted
from distckpt.save.shards import Draft

log = logging.getLogger("distckpt")


@dataclass(frozen=True)
class _Arrival:
    """What a rank brings to the end."""

    unsaved_step: int | None
    is_failing: bool


def close(attempt: Checkpointer, state: TrackedState) -> None:
    """Wait, and release everything. Raises Preempted if a signal to stop has come since the last vote."""
    if attempt.is_closed:
        return
    stopped = _has_stopped(attempt)
    try:
        if attempt.phase is not Phase.BROKEN:
            _finish(attempt, state, _meet(attempt, state))
    finally:
        _release(attempt)
    if (signal_name := attempt.trigger.signals.take_unserved()) and not stopped:
        raise Preempted(signal_name, attempt.lineage.head.step if attempt.lineage.head else None)


def leave(attempt: Checkpointer, state: TrackedState, *, retry_mirror: bool = False) -> CheckpointError | None:
    """For a script that ends well without `close`. It is a `shutdown`, unless the ranks owe a save and all arrive."""
    state.stop_watching()
    # After a signal, the script's own handler may have ended it in the middle of a step.
    if attempt.is_closed or attempt.unsaved_step is None or attempt.trigger.signals.received:
        return shutdown(attempt, retry_mirror=retry_mirror)
    arrivals: list[_Arrival] = []
    try:
        with suppress(PeerError):  # a rank that has left in another way has an exit status of its own
            arrivals = _meet(attempt, state)
        if not arrivals:
            return shutdown(attempt)
        _finish(attempt, state, arrivals)
    except CheckpointError as error:
        return error
    finally:
        if not attempt.is_closed:
            _release(attempt)
            attempt.trigger.signals.hand_on_unserved()
    return None


def shutdown(attempt: Checkpointer, *, retry_mirror: bool = False) -> CheckpointError | None:
    """Like `close` where the other ranks may be anywhere, so it starts no collective. Returns any failure."""
    if attempt.is_closed:
        return None
    attempt.watchdog.close()
    try:
        with attempt.monitor.waiting():
            attempt.await_writer()
        if process.is_success(process.ending_exception()) and not attempt.divergences.unraised:
            _warn_of_unsaved_step(attempt, "the manager was not closed on every rank")
        try:
            recording = attempt.writer.record_alone(attempt.lineage, attempt.metrics.take_own())
            attempt.cluster.detector.result(recording, "writer", "the recording of metrics")
        finally:
            attempt.raise_failure()
        with attempt.monitor.waiting():
            _await_last_upload(attempt, retry=retry_mirror)
        if attempt.divergences.unraised:
            return attempt.divergences.unraised
    except CheckpointError as error:
        # A peer that was lost after the commit took no checkpoint with it.
        harmless = isinstance(error, PeerError) and _last_save_is_committed(attempt) and not attempt.mirror
        return None if harmless else error
    finally:
        _release(attempt)
        if attempt.stopped_at is None:
            attempt.trigger.signals.hand_on_unserved()
    return None


class Unattended:
    """Ends the attempt when the script ends, if nobody has by then. A failure makes the exit status 1."""

    def __init__(self, attempt: Checkpointer, state: TrackedState | None = None) -> None:
        self._attempt = attempt
        self._script = process.Script()
        self._state = weakref.ref(state) if state else lambda: None  # it may lead to the owner, who must be free to go
        self._inherited: TrackedState | None = None
        attempt.at_exit = self._finish
        process.finish_at_exit(attempt.at_exit)

    def owner_is_gone(self, state: TrackedState | None = None) -> None:
        """For a finalizer. Whether the function that held the owner has ended well shows only when the script ends."""
        if not (finish := self._attempt.at_exit):
            return
        if self._attempt.unsaved_step is not None and self._script.is_known:
            self._inherited = state
            process.finish_later(finish, meanwhile=self._stand_by)
        else:
            process.finish_in_background(finish)

    def _stand_by(self) -> None:
        self._attempt.watchdog.close()
        self._attempt.trigger.signals.restore()

    def _finish(self) -> None:
        attempt, state = self._attempt, self._inherited or self._state()
        attempt.monitor.script_has_ended()
        if state and self._script.has_finished:
            failure = leave(attempt, state, retry_mirror=True)
        else:
            failure = shutdown(attempt, retry_mirror=not process.is_ending_with_exception())
        self._inherited = None
        if failure:
            fail_at_exit(attempt, failure)


def fail_at_exit(attempt: Checkpointer, failure: CheckpointError) -> None:
    """For a failure that cannot be raised. Only a later save into the same directory makes up for it."""
    process.fail_at_exit(attempt.run.storage.url, failure)


def _has_stopped(attempt: Checkpointer) -> bool:
    return attempt.stopped_at is not None and attempt.stopped_at is attempt.last_save


def _meet(attempt: Checkpointer, state: TrackedState) -> list[_Arrival]:
    """The first collective of an end, whichever way each rank has come to it."""
    with attempt.call("close()"), attempt.monitor.waiting():
        attempt.await_writer(repairs=False)
        own = _Arrival(attempt.unsaved_step, state.last_step.is_failing())
        return attempt.group.all_gather("meet at the end", lambda: [own]).distinct(_Arrival)


def _finish(attempt: Checkpointer, state: TrackedState, arrivals: list[_Arrival]) -> None:
    stopped, is_failing = _has_stopped(attempt), any(each.is_failing for each in arrivals)
    with attempt.call("close()"), attempt.monitor.waiting():
        if len(arrivals) > 1 and not is_failing:
            _warn_of_unsaved_step(attempt, "the ranks' last calls of maybe_save were for different steps")
        elif not (is_failing or attempt.divergences.unraised) and attempt.phase is Phase.OPEN:
            _save_last_step(attempt, state)
        attempt.wait_for_disks(repairs=not stopped)
        if not stopped:  # a stop has waited for the mirror, and has reported any failure
            attempt.wait_for_mirror()
        saving.raise_divergence(attempt)
        is_saved = attempt.unsaved_step is None or attempt.is_head(attempt.unsaved_step)
        is_cut_short = is_failing or attempt.trigger.signals.would_have_ended_process
        attempt.staging.discard(are_needed=is_cut_short or not is_saved)


def _save_last_step(attempt: Checkpointer, state: TrackedState) -> None:
    """The failure of an earlier save must not cost this one, so it is raised afterwards."""
    step = attempt.unsaved_step
    if step is None or attempt.is_head(step):
        return
    if not attempt.recovery.has_trained and (refusal := _refusal_of_directory(attempt)):
        return _warn_of_unsaved_step(attempt, refusal)
    snapshot = _snapshot_of(attempt, step)
    if not snapshot and (began_at := attempt.trigger.accumulating_since(state.entries)) is not None:
        # A resume from before the accumulation repeats its micro-batches. One from inside it needs their gradients.
        if attempt.is_head(began_at):
            attempt.unsaved_step = None
            return
        snapshot = _snapshot_of(attempt, began_at)
    if not snapshot and attempt.group.on_any_rank("have the parameters changed", state.last_step.has_changed):
        return _warn_of_unsaved_step(attempt, "the parameters have changed since its maybe_save")
    earlier, attempt.failure = attempt.failure, None
    attempt.writer.job_is_stopping.set()
    try:
        if snapshot:
            saving.save_snapshot(attempt, snapshot, state.last_step.metrics if snapshot.commit.step == step else None)
        else:
            with process.ctrl_c_deferred():
                saving.start_save(attempt, state, step, state.last_step.metrics, pin=False)
    finally:
        attempt.writer.job_is_stopping.clear()
        attempt.failure = attempt.failure or earlier


def _refusal_of_directory(attempt: Checkpointer) -> str | None:
    """A script that has only resumed may be reading a folder that is read-only, or another job's."""
    try:
        attempt.take_directory()
    except PeerError:
        raise
    except CheckpointError as error:
        return str(error)
    return None


def _snapshot_of(attempt: Checkpointer, step: int) -> Draft | None:
    snapshot = attempt.staging.staged_snapshot(step)
    return None if attempt.group.on_any_rank("is its snapshot missing", lambda: snapshot is None) else snapshot


def _warn_of_unsaved_step(attempt: Checkpointer, reason: str) -> None:
    if (step := attempt.unsaved_step) is not None and not attempt.is_head(step) and attempt.cluster.rank == 0:
        log.warning("Step %d is not saved, since %s. Call save(step) right after the last step", step, reason)


def _await_last_upload(attempt: Checkpointer, *, retry: bool) -> None:
    if not attempt.mirror:
        return
    try:
        attempt.await_upload(attempt.mirror.last_round)
    except CheckpointError as error:
        if not retry or isinstance(error, PeerError):
            raise
        attempt.await_upload(attempt.mirror.request(MirrorRequest(attempt.lineage)))


def _last_save_is_committed(attempt: Checkpointer) -> bool:
    head = attempt.lineage.head
    return attempt.last_save is None or (head is not None and head.sequence == attempt.lineage.highest)


def _release(attempt: Checkpointer) -> None:
    attempt.phase = Phase.CLOSED
    if attempt.at_exit:
        process.cancel_at_exit(attempt.at_exit)
        attempt.at_exit = None
    attempt.watchdog.close()
    attempt.trigger.signals.restore()
    attempt.staging.close(attempt.lineage, process.ending_exception())
    attempt.cluster.close()
    attempt.writer.close()
    if attempt.mirror:
        attempt.mirror.close()
    if attempt.lock:
        attempt.lock.close()
    if attempt.last_save and _last_save_is_committed(attempt):
        process.clear_exit_failure(attempt.run.storage.url)
    attempt.monitor.close()
