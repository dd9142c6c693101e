"""Tell the shards of a first save that was cut short from those of checkpoints that have lost their manifests.

Both are shards in a run with no manifest. So a save that may be the first marks its step folder before it writes any.
"""

from distckpt.errors import CheckpointError, CorruptCheckpointError
from distckpt.format.manifest import Commit
from distckpt.run.catalog import Catalog
from distckpt.run.folder import first_save_mark, inside, step_folder
from distckpt.run.run import Run
from distckpt.wording import abridged


def mark_first_save(run: Run, commit: Commit) -> None:
    """Collective. The mark goes once the manifest is written, or else with the shards."""
    name = inside(step_folder(commit.step), first_save_mark(commit.id))

    def write() -> None:
        for storage in (run.folders[disk].storage for disk in run.led_disks):
            try:
                storage.write(name, [b""])
            except OSError as error:
                raise CheckpointError(f"cannot write {storage.path(name)}: {error}") from error

    run.group.run_on_all("mark the first save", write)


def check_for_lost_manifests(catalog: Catalog, where: str) -> None:
    """Starting from step 0 would hide the loss, and the first commit would delete the shards."""
    if catalog.all_commits:
        return
    folders = [(name, folder) for listing in catalog.listings for name, folder in listing.items()]
    marks = {file for _, folder in folders for file in folder.temporary}
    bereft = {name for name, folder in folders for key in folder.shards if first_save_mark(key) not in marks}
    if bereft:
        raise CorruptCheckpointError(
            f"{where} has the shards of {abridged(sorted(bereft))}, but no manifest.json. Bring the manifests back, or "
            "start afresh with resume(step=0), which deletes the shards"
        )
