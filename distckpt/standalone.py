"""One checkpoint at a path of the user's choice. It is a run folder with one commit, which each save replaces."""

import os
import secrets
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from distckpt.checkpointer import ending, loading, process, resuming, saving
from distckpt.checkpointer.core import Checkpointer
from distckpt.checkpointer.options import DEFAULT_TIMEOUT, Options
from distckpt.checkpointer.pending import PendingSave
from distckpt.checkpointer.tracked import TrackedState
from distckpt.comm import Cluster
from distckpt.errors import CheckpointError, InvalidArgumentError
from distckpt.monitor.stats import Stats
from distckpt.run.catalog import STANDALONE, Catalog
from distckpt.run.garbage import delete_checkpoint, delete_orphans
from distckpt.run.run import Location, Run
from distckpt.run.stored import StoredCheckpoint
from distckpt.save.memory import Buffer
from distckpt.state.live import check_entries
from distckpt.storage import LocalStorage, lock, open_storage

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Join = Callable[[], Cluster]  # connects the ranks that save together

# The last background save of each group, until the next call has raised its failure.
_unchecked: dict["ProcessGroup | None", PendingSave] = {}


def save_checkpoint(
    path: Location,
    state: Mapping[str, object],
    *,
    step: int = 0,
    blocking: bool = True,
    process_group: "ProcessGroup | None" = None,
) -> PendingSave:
    """Save `state` as the one checkpoint at `path`. The one that is there stays until the new one is durable.

    Every rank of `process_group` calls it. Without `blocking` it returns once the state is copied, and a failure is
    raised by the next `save_checkpoint` or `load_checkpoint`.
    """
    _await_earlier_saves(process_group)
    checkpointer, pending = start_save(partial(_join, process_group), path, state, step)
    if not blocking and not checkpointer.is_closed:
        _unchecked[process_group] = pending
        ending.Unattended(checkpointer).owner_is_gone()
    elif failure := ending.shutdown(checkpointer):
        raise failure
    return pending


def load_checkpoint(
    path: Location,
    state: Mapping[str, object],
    *,
    skip: Iterable[str] = (),
    rename: Mapping[str, str] | None = None,
    process_group: "ProcessGroup | None" = None,
) -> int:
    """Load `state` in place from anything that `CheckpointManager.load` takes, and return the step that it names.

    Every rank of `process_group` calls it.
    """
    _await_earlier_saves(process_group)
    with _join(process_group) as cluster, process.gc_paused():
        group = cluster.caller
        group.begin("load_checkpoint()")
        group.run_on_all("check the arguments", partial(_check_arguments, path, state))
        tracked = TrackedState(state, None, None, cluster.world, 1)
        tracked.stop_watching()
        return loading.load(group, tracked, path, None, skip, rename)[0]


def start_save(
    join: Join,
    path: Location,
    state: Mapping[str, object],
    step: int,
    *,
    buffer: Buffer | None = None,
    stats: Stats | None = None,
) -> tuple[Checkpointer, PendingSave]:
    """Collective. Returns once the state is copied; the caller is to shut the Checkpointer down."""
    cluster = join()
    try:
        cluster.caller.begin("save_checkpoint()")
        path = cluster.caller.run_on_all("check the arguments", partial(_checked_path, path, state))
        if cluster.caller.on_any_rank("is it a file", partial(_is_link_or_file, path)):
            with cluster:
                return _replace_file(cluster, join, Path(path), state, step, stats)
    except BaseException:
        cluster.close()
        raise
    entries = {**state, STANDALONE: state.get(STANDALONE, {})}
    checkpointer = Checkpointer(cluster, path, entries, Options(keep=1, stats=stats, record_attempts=False), buffer)
    try:
        resuming.continue_without_loading(checkpointer, _check_standalone)
        tracked = checkpointer.track(entries)
        tracked.divergence.turn_off()
        return checkpointer, saving.save(checkpointer, tracked, step)
    except BaseException:
        ending.shutdown(checkpointer)
        raise


def remove_checkpoint(path: Location) -> None:
    """By this process alone. Files that distckpt did not write stay, and with them the folder."""
    if _is_link_or_file(path):
        os.remove(path)
        return
    run = Run.open(path)
    catalog = run.survey()
    _check_standalone(run, catalog)
    failures = [failure for commit in catalog.all_commits for failure in delete_checkpoint(run, catalog, commit)]
    if failures := failures or delete_orphans(run, run.survey()):
        raise CheckpointError(f"cannot remove {failures[0]}")
    run.storage.remove(lock.NAME)
    run.storage.remove_folder("")


def full_path(path: Location) -> str:
    """One spelling for each place, which a later `chdir` does not change.

    As in a shell, "link" is the link itself, and "link/" the folder that it leads to.
    """
    storage = open_storage(path)
    if not isinstance(storage, LocalStorage):
        return os.fspath(path).rstrip("/")
    folder, name = (storage.url, "") if os.fsdecode(path).endswith("/") else os.path.split(storage.url)
    return os.path.normpath(os.path.join(os.path.realpath(folder), name))


def _check_arguments(path: Location, state: Mapping[str, object]) -> None:
    if isinstance(path, Mapping):
        raise InvalidArgumentError("the path comes first and the state second, unlike in torch.save and dcp.save")
    check_entries(state)


def _checked_path(path: Location, state: Mapping[str, object]) -> str:
    _check_arguments(path, state)
    return full_path(path)


def _join(process_group: "ProcessGroup | None") -> Cluster:
    return Cluster.join(process_group, DEFAULT_TIMEOUT.total_seconds())


def _await_earlier_saves(process_group: "ProcessGroup | None") -> None:
    process.await_background_finishes()
    if earlier := _unchecked.pop(process_group, None):
        earlier.result()


def _is_link_or_file(path: Location) -> bool:
    return os.path.islink(path) or os.path.isfile(path)


def _check_standalone(run: Run, catalog: Catalog) -> None:
    """Collective. A manager's history must not be replaced."""
    for commit in catalog.commits:
        if STANDALONE not in StoredCheckpoint.fetch(run, catalog, commit).manifest.entries:
            raise InvalidArgumentError(f"{run.where} holds the checkpoints of a CheckpointManager: choose another path")


def _replace_file(
    cluster: Cluster, join: Join, target: Path, state: Mapping[str, object], step: int, stats: Stats | None
) -> tuple[Checkpointer, PendingSave]:
    """Writing through a link would replace what it leads to, and a folder cannot be renamed over a file."""
    new = target.with_name(f".{target.name}.new")
    checkpointer, pending = start_save(join, new, state, step, stats=stats)
    if failure := ending.shutdown(checkpointer):
        raise failure
    group = cluster.caller
    run = Run.discover(group, open_storage(new), cluster.nonce)
    group.run_on_all("replace the file", lambda: _swap(new, target) if run.led_disks else None)
    return checkpointer, pending.moved_to(os.fspath(target.absolute()))


def _swap(new: Path, target: Path) -> None:
    """Between the renames the old one has a name that begins and ends alike, as Lightning's search for "last" needs."""
    old = target.with_name(f"{target.stem}.old-{secrets.token_hex(4)}{target.suffix}")
    with suppress(FileNotFoundError):  # it may be on another node's disk only
        os.rename(target, old)
    try:
        os.rename(new, target)
    except BaseException:
        if not os.path.lexists(target):
            os.rename(old, target)
        raise
    open_storage(target.parent).remove(old.name, durable=True)
