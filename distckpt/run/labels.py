"""Change what is said of committed checkpoints: pins, metrics, and which ones a rollback passed over."""

import logging
from collections.abc import Mapping
from contextlib import suppress

from distckpt.errors import CheckpointError, CheckpointNotFoundError
from distckpt.format.labels import Labels
from distckpt.format.manifest import Commit
from distckpt.run.catalog import Catalog, abandons
from distckpt.run.folder import LABELS, MANIFEST, RunFolder, StepFolder, inside, shard_name
from distckpt.run.run import Run

Metrics = dict[str, float]
MetricsByStep = Mapping[int, Metrics]
PINNED_PREFIX = "pinned-"


def relabeled(catalog: Catalog, run_id: str, head: Commit | None, metrics: MetricsByStep) -> Catalog:
    """The catalog with these metrics added, and with the commits that `head` was rolled back over marked so."""
    changed = {}
    for commit in catalog.commits:
        old = catalog.labels[commit.id]
        abandoned = abandons(head, commit) if head else old.abandoned
        if commit.run == run_id and (commit.step in metrics or abandoned != old.abandoned):
            changed[commit.id] = old.with_metrics(metrics.get(commit.step, {}), abandoned=abandoned)
    return Catalog(catalog.listings, changed) if changed else catalog


def write_labels(folder: RunFolder, listing: Mapping[str, StepFolder], labels: Mapping[str, Labels]) -> None:
    """Bring the labels files of the listed folders up to `labels`, which is by checkpoint id. Not collective."""
    for name, found in listing.items():
        wanted = labels.get(found.commit.id) if found.commit else None
        if wanted and wanted.needs_file and not found.linked and not _says(found.labels, wanted):
            folder.update_labels(name, wanted)


def sync_labels(run: Run, catalog: Catalog) -> None:
    """Collective. Bring the labels on every disk up to the catalog's."""

    def write() -> None:
        for disk in run.led_disks:
            write_labels(run.folders[disk], catalog.listings[disk], catalog.labels)

    run.group.run_on_all("write labels", write)


def _says(file: Labels | None, wanted: Labels) -> bool:
    """Compared as text, since a metric may be NaN. When a file was written makes no difference to what it says."""

    def content(labels: Labels) -> str:
        return repr((labels.id, labels.pinned, labels.pin_revision, sorted(labels.metrics.items()), labels.abandoned))

    return file is not None and not file.is_damaged and content(file) == content(wanted)


def set_pin(run: Run, catalog: Catalog, commit: Commit, pinned: bool) -> None:
    """Pin or unpin a checkpoint in every folder of a group of one, beside any running job."""
    name, labels = catalog.folders[commit.id], catalog.labels[commit.id].with_pin(pinned)
    holders = [place for place in catalog.manifest_holders(commit) if not catalog.listings[place][name].linked]
    if not holders:
        raise CheckpointError(f"{run.info(catalog, commit).path} is a link, and nothing is changed through one")
    for place in holders:
        write_labels(run.folders[place], {name: catalog.listings[place][name]}, {commit.id: labels})
    if commit.id not in run.survey_folders([name]).folders:
        raise CheckpointNotFoundError(f"step {commit.step} was removed or replaced just now, by the running job")


def set_aside_if_pinned(folder: RunFolder, catalog: Catalog, old: Commit, new: Commit) -> None:
    """Call before `new` takes the place of `old`, a commit of the same step. Not collective.

    Saving a step again carries its pin over. But a job that comes back to a step, as after a rollback, has other
    weights, so the pinned ones get a run folder of their own. Files that this disk lacks are on others, which do
    the same.
    """
    if not old.pinned or (new.pinned and new.parent == old.id):
        return
    storage, name = folder.storage, catalog.folders[old.id]
    found = folder.look(name)
    if not found.holds(old) and old.id not in found.shards:
        return
    target = f"{PINNED_PREFIX}{old.id}/{name}"
    for number in range(old.shard_count):
        with suppress(FileNotFoundError):
            storage.duplicate(shard_name(name, old.id, number), shard_name(target, old.id, number))
    if found.holds(old):
        if found.labels and found.labels.id == old.id:
            storage.duplicate(inside(name, LABELS), inside(target, LABELS))
        storage.duplicate(inside(name, MANIFEST), inside(target, MANIFEST))
        logging.getLogger("distckpt").warning(
            "Step %d is being saved anew. Its pinned checkpoint is kept in %s", old.step, storage.path(target)
        )


def set_aside_replaced_pins(folder: RunFolder, catalog: Catalog, new: Commit) -> None:
    """Call before the manifest of `new` is written to a folder. Not collective."""
    for old in catalog.all_commits:
        if old.step == new.step and old.id != new.id:
            set_aside_if_pinned(folder, catalog, old, new)


def set_aside_folders(run: Run) -> list[str]:
    """The run folders that hold pinned checkpoints whose steps were saved anew."""
    return [
        folder.storage.path(name)
        for folder in run.folders.values()
        for name in sorted(folder.storage.names())
        if name.startswith(PINNED_PREFIX)
    ]
