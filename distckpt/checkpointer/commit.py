"""Turn shards that are on disk into a checkpoint: the last checks, and then the manifest."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from distckpt.errors import CheckpointError
from distckpt.format.manifest import Commit
from distckpt.run.catalog import Catalog
from distckpt.run.folder import MANIFEST, inside, step_folder
from distckpt.run.labels import set_aside_replaced_pins
from distckpt.run.lineage import Lineage
from distckpt.run.run import Run
from distckpt.save.write import Written, write_file


def commit_checkpoint(
    run: Run, written: Written, lineage: Lineage, unchanged: Collection[str], check_ranks: Callable[[], None]
) -> tuple[Commit, Catalog]:
    """Collective. Returns the commit, and the folders that were looked at just before it.

    Args:
        unchanged: Step folders that need no look for another job's commit.
        check_ranks: Raises if this rank's state is not to be trusted.
    """
    group, storage, name = run.group, run.storage, step_folder(written.commit.step)

    def check_own_part() -> None:
        check_ranks()
        written.own_files.check_present()

    with ExitStack() as stack:
        with written.own_files.removed_on_failure():
            stack.enter_context(commit_lock(run))
            catalog = run.survey_changes(unchanged)
            lineage.check_directory(catalog, storage.url, saving=written.commit.step)
            group.run_on_all("check the shards", check_own_part)
        commit = with_earlier_labels(written.commit, catalog, lineage)

        def write_manifest() -> None:
            if run.led_disks:
                set_aside_replaced_pins(run.folder, catalog, commit)
                write_file(storage, inside(name, MANIFEST), [written.manifest_for(commit)])
                run.folder.remember(name, commit, written.shard_sizes)

        group.run_on_all("write the manifest", write_manifest)
    return commit, catalog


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


def with_earlier_labels(commit: Commit, catalog: Catalog, lineage: Lineage) -> Commit:
    """The step that was last saved or resumed keeps its pin and its metrics when it is saved again.

    A job that comes back to a step in any other way has other weights by then, of which those labels say nothing.
    """
    head = lineage.head
    if not head or head.step != commit.step:
        return commit
    # The catalog has the later labels, unless the head came from the mirror.
    earlier = next((each for each in catalog.all_commits if each.id == head.id), head)
    return replace(commit, pinned=commit.pinned or earlier.pinned, metrics=earlier.metrics | commit.metrics)
