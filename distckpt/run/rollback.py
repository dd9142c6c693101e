"""Roll a run back while no job is in it, by labels that the next job heeds."""

import secrets
import time
from contextlib import ExitStack

from distckpt.errors import CheckpointError, InvalidArgumentError
from distckpt.format.labels import Rollback
from distckpt.format.manifest import Commit
from distckpt.run.catalog import Catalog
from distckpt.run.labels import write_labels
from distckpt.run.run import Run

_LAST_SEQUENCE = 2**63 - 1


def rolled_back(catalog: Catalog, target: Commit) -> Catalog:
    """The catalog as it is once `target` is the checkpoint to resume.

    The target and each later commit carry the whole record, so it counts wherever one of them is found.
    """
    if "" in catalog.names:
        raise InvalidArgumentError("name the run folder, and give the step with --step")
    catalog.line()  # refuses a folder that mixes runs, or that holds a newer format
    if target.diverged:
        raise CheckpointError(f"step {target.step} has diverged: roll back to an earlier one")
    # The job's clock may be ahead of this one.
    latest = max(int(commit.created * 1e9) for commit in catalog.all_commits) + 10**6
    number = max(time.time_ns(), latest, catalog.highest_rollback + 1)
    rollback = Rollback(number, (*target.abandoned, (target.sequence + 1, _LAST_SEQUENCE)))
    labels = {
        commit.id: catalog.labels[commit.id].with_rollback(rollback, abandoned=commit.id != target.id)
        for commit in catalog.all_commits
        if commit.sequence >= target.sequence
    }
    return Catalog(catalog.listings, catalog.labels | labels)


def roll_back(run: Run, target: Commit) -> Catalog:
    """In every folder of a group of one. Nothing is deleted. Raises if a job holds the lock of one."""
    nonce = secrets.token_hex(8)
    with ExitStack() as locks:
        for storage in (folder.storage for folder in run.folders.values()):
            try:
                locks.callback(storage.lock(nonce))
            except BlockingIOError as error:
                raise CheckpointError(job_is_running(storage.url)) from error
        before = run.survey()
        if target.id not in before.folders:
            raise CheckpointError(f"step {target.step} was removed or replaced just now")
        catalog = rolled_back(before, target)
        for place, folder in run.folders.items():
            write_labels(folder, catalog.listings[place], catalog.labels)
    if run.survey().rollback != catalog.rollback:
        raise CheckpointError(
            f"the rollback was not recorded in {run.where}: a job is saving there, or its step folders are links"
        )
    return catalog


def job_is_running(where: str) -> str:
    return f"a job is saving into {where}: stop it first, as with `distckpt request stop`"
