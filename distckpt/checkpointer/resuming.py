"""The steps of `resume`, `load` and `peek`, in their order."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from distckpt.checkpointer import loading, process, saving
from distckpt.checkpointer.core import Checkpointer, Phase
from distckpt.checkpointer.tracked import TrackedState
from distckpt.data import ResumableLoader
from distckpt.errors import (
    CheckpointError,
    DivergedError,
)
from distckpt.format.manifest import Commit
from distckpt.redaction import redact
from distckpt.run.catalog import Catalog, CheckpointInfo
from distckpt.run.lineage import new_run_id
from distckpt.run.locks import take_directory
from distckpt.run.run import Location, Run
from distckpt.snapshots.recovery import Recovered
from distckpt.state.optim.parameters import all_objects, optimized_in
from distckpt.values.generators import RNG

log = logging.getLogger("distckpt")


def resume(attempt: Checkpointer, state: TrackedState, step: object, skip: Iterable[str]) -> CheckpointInfo | None:
    skip = loading.entry_names(skip)
    info: CheckpointInfo | None
    with attempt.call("resume()"), _loading(attempt, state):
        if attempt.rollbacks.is_made_already(step, attempt.recovery.newest_commit):
            step = None
        if step is None and attempt.divergences.were_any and not attempt.lineage.head:
            _save_sound_snapshot(attempt, state)
        snapshot = attempt.recovery.resume(state.entries, state.loader, skip) if step is None else None
        if snapshot:
            found, info = snapshot.checkpoints, snapshot.info
            _continue_snapshot(attempt, snapshot)
        else:
            found = loading.resume(attempt.run, state, step, skip, attempt.options.ranked_by)
            info = attempt.run.info(found.catalog, found.commit) if found.commit else None
            attempt.lineage = attempt.lineage.resumed(found.catalog, found.commit, found.lost)
            attempt.monitor.found(found, attempt.lineage, wanted_newest=step is None)
        attempt.staging.restart(info.step if info else 0, found.catalog, snapshot)
        latest = snapshot.commit if snapshot else next(reversed(found.catalog.all_commits), None)
        _note_resume(attempt, state, snapshot.commit if snapshot else found.commit, latest, skip)
        is_by_step = step is not None and found.commit is not None and found.commit != latest
        if not snapshot and (is_by_step or found.catalog.rollback or attempt.lock):
            _tell_loaders_of_rollback(state)
        attempt.began = time.monotonic()
        attempt.trigger.was_resumed(info.step if info else 0)
        attempt.writer.start_repairs(found.catalog, attempt.lineage, found.damaged)
        if attempt.mirror:
            attempt.mirror.restart(attempt.lineage, found.damaged, has_new_labels=found.catalog.rollback is not None)
        if snapshot and not skip:
            _owe_last_step(attempt, state, snapshot.commit)
    return info


def load(
    attempt: Checkpointer,
    state: TrackedState,
    source: Location,
    step: object,
    skip: Iterable[str],
    rename: Mapping[str, str] | None,
    *,
    grow: bool = False,
) -> int:
    with attempt.call("load()"), _loading(attempt, state):
        loaded, origin = loading.load(attempt.group, state, source, step, skip, rename, grow=grow)
        if origin and origin.run != attempt.lineage.run:
            attempt.lineage = replace(attempt.lineage, origin=origin)
        attempt.group.run_on_all("look at the parameters", partial(state.divergence.was_resumed, loaded=True))
        attempt.monitor.resumed(loaded, redact(source), "other", attempt.lineage)
    return loaded


def peek(attempt: Checkpointer, entry: str, default: object) -> Any:
    with attempt.call(f"peek({entry!r})"):
        _await_saves(attempt)
        if snapshot := attempt.recovery.peek(entry, default):
            return snapshot.result
        return loading.peek(attempt.run, entry, default, attempt.options.ranked_by)


def continue_without_loading(attempt: Checkpointer, check: Callable[[Run, Catalog], None]) -> None:
    """Have the next save follow the directory's newest commit, unless the collective `check` raises."""
    with attempt.call("resume()"):
        catalog = attempt.run.survey()
        check(attempt.run, catalog)
        attempt.lineage = attempt.lineage.resumed(catalog, catalog.all_commits[-1] if catalog.all_commits else None)
        head = attempt.lineage.head
        attempt.lineage = replace(attempt.lineage, skipped=frozenset(head.entries if head else ()))
        attempt.staging.restart(head.step if head else 0, catalog, None)


@contextmanager
def _loading(attempt: Checkpointer, state: TrackedState) -> Iterator[None]:
    attempt.stager.buffer.stop_preparing()
    _await_saves(attempt)
    try:
        with attempt.monitor.loading():
            yield
    except CheckpointError as error:
        if state.loader.undefined:
            error.args = (f"{error}\nThe state was partly overwritten and is undefined: saving it is refused",)
        raise
    finally:
        attempt.phase = Phase.STATE_UNDEFINED if state.loader.undefined else Phase.OPEN
    attempt.cluster.forget_destroyed_training_groups()
    attempt.trigger.forget_decision()
    attempt.divergences.clear()
    state.was_loaded()
    attempt.staging.was_loaded(state.entries)


def _await_saves(attempt: Checkpointer) -> None:
    """When `manager = CheckpointManager(...)` runs again, the earlier one is dropped only after this one is made."""
    process.await_background_finishes()
    attempt.wait_for_disks(repairs=False)


def _note_resume(
    attempt: Checkpointer, state: TrackedState, resumed: Commit | None, latest: Commit | None, skip: list[str]
) -> None:
    """`latest` is the snapshot that was resumed, or else the run's newest commit."""
    job = attempt.rollbacks.after_resume(attempt.lineage.job, latest)
    attempt.lineage = replace(attempt.lineage, skipped=frozenset(skip), job=job)
    attempt.unsaved_step = None
    if latest and latest.ranked_by and not attempt.options.ranked_by:
        attempt.metrics.ranking_metric = latest.ranked_by[0]
    state.last_step.forget()
    is_finite = resumed is not None and resumed.nonfinite == 0 and set(skip) <= {RNG}
    look = partial(state.divergence.was_resumed, loaded=resumed is not None, known_finite=is_finite)
    attempt.group.run_on_all("look at the parameters", look)


def _owe_last_step(attempt: Checkpointer, state: TrackedState, snapshot: Commit) -> None:
    """If that was the job's last step, its loop is empty now, and `close` must save it. An evaluator's must not."""
    options, entries = attempt.options, state.entries
    if options.snapshot_every and options.has_schedule:
        saved = set(snapshot.entries) - {RNG}
        trains = attempt.group.on_any_rank("does it train", lambda: bool(optimized_in(entries)))
        if trains and not attempt.group.on_any_rank("does it lack an entry", lambda: not saved <= entries.keys()):
            state.last_step.note(snapshot.metrics)
            attempt.unsaved_step = snapshot.step


def _tell_loaders_of_rollback(state: TrackedState) -> None:
    for _, _, obj in all_objects(state.entries):
        if isinstance(obj, ResumableLoader):
            obj.was_rolled_back()


def _save_sound_snapshot(attempt: Checkpointer, state: TrackedState) -> None:
    """A job in mid-run goes back to a checkpoint. One that has diverged before its first needs one to be made."""
    if snapshot := attempt.staging.sound_snapshot():
        saving.save_snapshot(attempt, snapshot)
        attempt.raise_failure()
    elif attempt.group.on_any_rank("has the state diverged", state.divergence.has_diverged):
        raise DivergedError(
            "the state has diverged, and there is no sound checkpoint to go back to: restart the job, or "
            "initialise the model again before resume()"
        )


def _continue_snapshot(attempt: Checkpointer, snapshot: Recovered) -> None:
    found = snapshot.checkpoints
    attempt.lineage = attempt.lineage.resumed(found.catalog, found.commit, found.lost).past_snapshot(snapshot.commit)
    if snapshot.has_finished_save:
        with take_directory(attempt.run, attempt.lineage, new_run_id(attempt.cluster.nonce)):
            attempt.writer.collect_garbage(attempt.lineage.as_if_saved(), dict(snapshot.note.recorded))
            attempt.await_writer()
    else:
        attempt.metrics.inherit(dict(snapshot.note.recorded))
    attempt.monitor.found_snapshot(snapshot.commit.step, found, attempt.lineage)
