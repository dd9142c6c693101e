"""Change what is said of committed checkpoints: pins, metrics, and which ones a rollback passed over."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from distckpt.errors import CheckpointError, CheckpointNotFoundError
from distckpt.format.labels import Labels
from distckpt.format.manifest import Commit
from distckpt.run.catalog import Catalog, abandons
from distckpt.run.folder import LABELS, MANIFEST, RunFolder, StepFolder, inside, shard_name, step_folder
from distckpt.run.lineage import Lineage
from distckpt.run.run import Run
from distckpt.run.spared import with_margin

Metrics = dict[str, float]
MetricsByStep = Mapping[int, Metrics]
PINNED_PREFIX = "pinned-"


def merged(*sources: MetricsByStep) -> dict[int, Metrics]:
    """Where they differ, the last counts."""
    result: dict[int, Metrics] = {}
    for source in sources:
        for step, metrics in source.items():
            result[step] = result.get(step, {}) | metrics
    return result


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


def relabeled(catalog: Catalog, run_id: str, head: Commit | None, metrics: MetricsByStep) -> Catalog:
    """The catalog with these metrics added, and with the commits that `head` was rolled back over marked so."""
    changed = {}
    for commit in catalog.commits:
        old = catalog.labels[commit.id]
        abandoned = abandons(head, commit) if head else old.abandoned
        if commit.run == run_id and (commit.step in metrics or abandoned != old.abandoned):
            changed[commit.id] = old.with_metrics(metrics.get(commit.step, {}), abandoned=abandoned)
    return Catalog(catalog.listings, changed) if changed else catalog


def with_lag(
    catalog: Catalog, run_id: str, recorded: MetricsByStep, unlisted: frozenset[str], reached: int | None = None
) -> Catalog:
    """The catalog in which the newest commit says how late this run's scores come, for retention.

    It is in the labels, since the scores may come from another process than the saves.

    Args:
        unlisted: The run's step folders that the catalog has passed over.
        reached: The step that had been saved when these metrics were recorded. By default, the newest commit's.
    """
    ours = [commit for commit in catalog.commits if commit.run == run_id]
    if not ours or not (ranked_by := (newest := ours[-1]).ranked_by):
        return catalog
    lag = known = max(catalog.labels[commit.id].lag for commit in ours)
    for step in (step for step, metrics in recorded.items() if ranked_by[0] in metrics):
        late = (newest.step if reached is None else reached) - step
        scored = catalog.latest.get((run_id, step))
        if late <= with_margin(known) or not scored or _is_recent(scored, ours, unlisted):
            lag = max(lag, late)
    labels = catalog.labels[newest.id]
    return (
        catalog if lag == labels.lag else Catalog(catalog.listings, catalog.labels | {newest.id: labels.with_lag(lag)})
    )


def _is_recent(commit: Commit, listed: list[Commit], unlisted: frozenset[str]) -> bool:
    """Whether most saves since are still there. The score of an old milestone says nothing of what must wait."""
    folders = unlisted.union(step_folder(each.step) for each in listed)
    own = step_folder(commit.step)
    return 2 * sum(name > own for name in folders) > listed[-1].sequence - commit.sequence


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
        return repr(replace(labels, revision=0, metrics=dict(sorted(labels.metrics.items()))))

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
    the same. So does a checkpoint that the job resumed, and now saves again without one of its entries.
    """
    is_saved_again = new.parent == old.id
    loses_pin = old.pinned and not (new.pinned and is_saved_again)
    if not loses_pin and not (is_saved_again and new.lacks(old)):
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
            "Step %d is being saved anew. Its %s is kept in %s",
            old.step,
            "pinned checkpoint" if loses_pin else f"checkpoint with {sorted(new.lacks(old))}",
            storage.path(target),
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
