"""Keep other jobs out of a run folder: for as long as a job saves there, and around each commit."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from distckpt.errors import CheckpointError, InvalidArgumentError
from distckpt.run.first_save import check_for_lost_manifests
from distckpt.run.lineage import Lineage
from distckpt.run.run import DIRECTORY, Run


def take_directory(run: Run, lineage: Lineage, nonce: str) -> ExitStack:
    """Collective. Refuse a directory that is someone else's, or else lock it. Closing the result unlocks it."""
    run = run.only(DIRECTORY)
    storage, catalog = run.storage, run.survey()
    if "" in catalog.names:
        raise InvalidArgumentError(f"{storage.url} is a step folder: save into a run folder, and load() from this one")
    lineage.check_directory(catalog, storage.url)
    if lineage.resumed_at is None:
        check_for_lost_manifests(catalog, storage.url)
    with ExitStack() as locks:

        def lock() -> None:
            try:
                if run.led_disks:
                    locks.callback(storage.lock(nonce, run.group.report_progress))
            except BlockingIOError as error:
                raise CheckpointError(f"another job is saving into {storage.url}: {error}") from error
            except OSError as error:
                raise CheckpointError(f"cannot write to {storage.url}: {error}") from error

        run.group.run_on_all("lock the directory", lambda: run.group.with_timeout(lock))
        return locks.pop_all()


@contextmanager
def commit_lock(run: Run) -> Iterator[None]:
    """Collective. Keeps other jobs from committing between a look at the folder and the writing of a manifest."""
    with ExitStack() as locks:

        def take() -> None:
            try:
                if run.led_disks:
                    locks.enter_context(run.storage.commit_lock(run.group.report_progress))
            except OSError as error:
                raise CheckpointError(f"cannot commit to {run.storage.url}: {error}") from error

        run.group.run_on_all("take the commit lock", take)
        yield
