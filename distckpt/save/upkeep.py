"""What the writer thread does between saves: labels, retention, leftovers and repairs."""

import logging

from distckpt.comm import Group
from distckpt.errors import CheckpointError, PeerError
from distckpt.format.manifest import Commit
from distckpt.policy import Keep
from distckpt.policy.line import Line
from distckpt.policy.retention import unwanted
from distckpt.restore.heal import Damage, heal
from distckpt.run.catalog import Catalog
from distckpt.run.disks import Disks
from distckpt.save.scores import Scores, merged
from distckpt.save.tidy import Holds, relabel, tidy

log = logging.getLogger("distckpt")


class Upkeep:
    def __init__(self, group: Group, disks: Disks, keep: Keep | None, line: Line, holds: Holds | None) -> None:
        self.unrecorded: Scores = {}  # from all ranks, and not yet on disk
        self._group, self._disks, self._keep, self._line, self._holds = group, disks, keep, line, holds

    def tidy(self, scores: Scores, *, failed: bool = False) -> CheckpointError | None:
        """Collective. `failed` follows a save that did. An error is returned: it loses nothing, and can be retried."""
        self._group.begin("the removal of old checkpoints")
        self.unrecorded = merged(self.unrecorded, scores)
        url = self._disks.folder.storage.url
        try:
            catalog = self._disks.survey(self._group)
            if failed or self._line.has_saved:
                self._line.check(catalog, url)
            self._tidy(catalog, failed)
        except PeerError:
            raise
        except CheckpointError as error:
            log.log(logging.DEBUG if failed else logging.WARNING, "Could not tidy %s: %s", url, error)
            return error
        self._forget_scores(catalog)
        return None

    def _tidy(self, catalog: Catalog, failed: bool) -> None:
        group, line = self._group, self._line
        # Only a commit of this job shows that a rollback is meant. A job that only reads removes nothing.
        head = line.head if line.has_saved else None
        labels = relabel(catalog, line.run, head, self.unrecorded)
        doomed = unwanted(catalog, labels, self._keep, line) if head and not failed else set()
        spared = {head.id} if head else set()  # even if a listing is late to show its manifest
        if self._holds:
            spared.update(*group.gather(sorted(self._holds.doom(doomed))))
        if failed:
            # What a killed save left may be why the disk is full. Beside a manifest, the rename that replaced the
            # one before may not be durable yet.
            committed = set(catalog.folders.values())
            spared.update(*(seen[name].shards for seen in catalog.listings for name in committed & seen.keys()))
        leftovers = failed or head is not None
        tidy(group, self._disks, catalog, labels, doomed - spared, leftovers=leftovers, spared=spared)

    def record_alone(self, scores: Scores) -> None:
        """Labels on any one disk count, so a rank's last scores need no other rank."""
        self.unrecorded = merged(self.unrecorded, scores)
        if not self.unrecorded:
            return
        try:
            catalog = Catalog([self._disks.folder.scan()])
            labels = relabel(catalog, self._line.run, None, self.unrecorded)
            for commit in catalog.commits:
                if commit.step in self.unrecorded and commit.id in labels:
                    self._disks.folder.write_labels(catalog.folders[commit.id], labels[commit.id])
        except OSError as error:
            raise CheckpointError(f"cannot record the metrics of steps {sorted(self.unrecorded)}: {error}") from error
        self._forget_scores(catalog)

    def _forget_scores(self, catalog: Catalog) -> None:
        for step in self.unrecorded.keys() - {each.step for each in catalog.commits if each.run == self._line.run}:
            log.warning("Step %d has no checkpoint (it may have been pruned), so its metrics were not recorded", step)
        self.unrecorded = {}

    def repair(self, catalog: Catalog, resumed: Commit, damaged: Damage, copies: int) -> None:
        """Collective. The resumed checkpoint comes first, then the run's others that are to stay, newest first."""
        local = Catalog(catalog.listings[: len(self._disks.places)])  # without the mirror
        passed = {*self._line.lost, *unwanted(local, local.labels, self._keep, self._line)}
        passed |= {rival.id for rival in local.rivals()}
        others = [each for each in reversed(local.commits) if each.run == resumed.run and each.id not in passed]
        if resumed.id in local.folders:
            heal(self._group, self._disks, local, resumed, copies, damaged)
        for commit in others:
            if commit.id != resumed.id:
                heal(self._group, self._disks, local, commit, copies)
