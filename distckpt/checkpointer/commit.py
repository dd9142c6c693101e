"""Turn shards that are on disk into a checkpoint: the last checks, and then the manifest."""

from collections.abc import Callable, Collection
from contextlib import ExitStack

from distckpt.format.manifest import Commit
from distckpt.run.catalog import Catalog
from distckpt.run.folder import MANIFEST, inside, step_folder
from distckpt.run.labels import set_aside_replaced_pins, with_earlier_labels
from distckpt.run.lineage import Lineage
from distckpt.run.locks import commit_lock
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
            _check_displaces_nothing_sound(written, catalog)
            group.run_on_all("check the shards", check_own_part)
        commit = with_earlier_labels(written.commit, catalog, lineage)

        def write_manifest() -> None:
            if run.led_disks:
                set_aside_replaced_pins(run.folder, catalog, commit)
                write_file(storage, inside(name, MANIFEST), [written.manifest_for(commit)])
                run.folder.remember(name, commit, written.shard_sizes)
                if lineage.is_first_save:
                    run.folder.remove_first_save_mark(name, commit.id)

        group.run_on_all("write the manifest", write_manifest)
    return commit, catalog


def _check_displaces_nothing_sound(written: Written, catalog: Catalog) -> None:
    """A step has one folder, so the commit would replace what is there."""
    sound_steps = {commit.step for commit in catalog.commits if not commit.diverged}
    if written.shards.divergence and written.commit.step in sound_steps:
        raise written.shards.divergence
