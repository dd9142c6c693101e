"""The collectives of `resume`, `load` and `peek`, on the caller's thread."""

import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from distckpt.checkpointer.tracked import TrackedState
from distckpt.comm import Group
from distckpt.errors import CheckpointNotFoundError, InvalidArgumentError
from distckpt.format.manifest import Origin
from distckpt.redaction import public_url, redact
from distckpt.restore.grow import GrownCheckpoint
from distckpt.restore.lazy import peek_entry
from distckpt.restore.offer import OwnCheckpoint
from distckpt.run.run import Location, Run, is_checkpoint
from distckpt.run.select import Found, Ranking, Step, check_step, find
from distckpt.run.stored import StoredCheckpoint
from distckpt.storage import open_storage
from distckpt.weights import import_state, is_fetched
from distckpt.weights.importing.state_dicts import OtherRunsCheckpoint

log = logging.getLogger("distckpt")


@dataclass(frozen=True)
class _Wanted:
    step: Any


def resume(run: Run, state: TrackedState, step: object, skip: Iterable[str], ranked_by: Ranking | None) -> Found[None]:
    step, skipped = _agreed_step(run.group, step), entry_names(skip)
    if step == 0:
        found = Found[None](run.survey())
    else:
        load_one = partial(state.loader.load, run.group, skip=skipped, resuming=True)
        found = find(run, step, ranked_by, lambda stored: load_one(OwnCheckpoint(stored)))
    if not found.commit:
        state.loader.check(run.group, skipped)

    reached = found.commit.order if found.commit else ()
    newer = [commit.step for commit in found.catalog.commits if commit.order > reached]
    if step is not None and newer:
        back_to = found.commit.step if found.commit else 0
        log.warning("Going back to step %d, past the newer commits of steps %s", back_to, newer)
    return found


def load(
    group: Group,
    state: TrackedState,
    source: Location,
    step: object,
    skip: Iterable[str],
    rename: Mapping[str, str] | None,
    *,
    grow: bool = False,
) -> tuple[int, Origin | None]:
    """From another run, or from a checkpoint that something else wrote. Returns the step that it names, and the run."""
    step, skipped = _agreed_step(group, step), entry_names(skip)
    if group.on_any_rank("is it a run", lambda: not is_fetched(source) and is_checkpoint(source)):
        run = Run.discover(group, group.run_on_all("open the source", partial(open_storage, source)))

        def load_one(stored: StoredCheckpoint) -> None:
            saved = OtherRunsCheckpoint(stored, os.fspath(source))
            state.loader.load(group, GrownCheckpoint(saved) if grow else saved, skipped, resuming=False, rename=rename)

        found = find(run, step, None, load_one)
        if not found.commit:
            raise CheckpointNotFoundError(f"{source} has no committed checkpoint")
        commit, location = found.commit, redact(public_url(run.places[0].url))
        return commit.step, Origin(location, commit.run, commit.step)
    if step is not None:
        raise CheckpointNotFoundError(f"{source} is not a distckpt run, so it has no step {step!r} to choose")
    if grow:
        raise InvalidArgumentError(f"grow=True takes a distckpt run, which {source} is not: load and save it first")
    return import_state(state.loader, state.entries, source, skip=skipped, group=group, rename=rename), None


def peek(run: Run, entry: str, default: object, ranked_by: Ranking | None) -> Any:
    found = find(run, None, ranked_by, lambda stored: peek_entry(stored, entry, default))
    return found.result if found.commit else default


def _agreed_step(group: Group, step: object) -> Step:
    wanted = group.all_gather("agree on the step", lambda: [_Wanted(check_step(step))])
    if len(wanted.distinct(_Wanted)) > 1:
        steps = [each.step for each in wanted.by_rank(_Wanted).values()]
        raise InvalidArgumentError(f"every rank must ask for the same step, but they asked for {steps}")
    return check_step(step)


def entry_names(skip: Iterable[str]) -> list[str]:
    return [skip] if isinstance(skip, str) else list(skip)
