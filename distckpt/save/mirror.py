"""Upload committed checkpoints to a slower, safer second home, on a thread and a group of their own."""

import logging
import time
from collections.abc import Iterator
from concurrent.futures import Future
from functools import partial

from distckpt.background import Workers
from distckpt.comm import Group
from distckpt.comm.ranks import members
from distckpt.errors import CheckpointError, CorruptCheckpointError, PeerError
from distckpt.format.manifest import Commit, Shard
from distckpt.format.shard import read_shard
from distckpt.policy import Keep, protected
from distckpt.policy.line import Line
from distckpt.policy.retention import unwanted
from distckpt.restore.choose import fetch_manifest
from distckpt.run.catalog import Catalog
from distckpt.run.disks import Disks
from distckpt.run.folder import MANIFEST, RunFolder, inside, shard_name
from distckpt.save.tidy import Holds, relabel, tidy

log = logging.getLogger("distckpt")
UPLOAD_THREADS = 2


class Mirror:
    """Works in rounds. Each looks at both homes and closes the gap, so a round that failed needs no memory."""

    def __init__(self, group: Group, local: Disks, remote: Disks, keep: Keep | None, line: Line, holds: Holds) -> None:
        self.remote = remote
        self.seconds: float | None = None  # of the last upload
        self._group, self._keep, self._line, self._holds = group, keep, line, holds
        self._local = Disks(
            local.places, {i: RunFolder(folder.storage) for i, folder in local.mine.items()}, local.rank
        )
        self._thread, self._uploads = Workers("mirror"), Workers("upload", UPLOAD_THREADS)
        self._asked = 0
        self._trouble: type[CheckpointError] | None = None  # each kind is warned about once, not at every save
        group.begin("the upload to the mirror")

    @property
    def last_round(self) -> "Future[None]":
        return self._thread.last

    def catch_up(self) -> "Future[None]":
        """Every rank calls this equally often."""
        self._asked += 1
        return self._thread.submit(partial(self._round, self._asked))

    def excuse(self) -> None:
        """The last round's failure has been reported, and is not to change how the process ends."""
        self._thread.submit(lambda: None)

    def close(self) -> None:
        self._thread.close()
        self._uploads.close()

    def _round(self, number: int) -> None:
        if all(self._group.gather(number < self._asked)):
            return  # a later round will see everything that this one would
        try:
            self._close_gap()
            self._trouble = None
        except PeerError:
            raise
        except CheckpointError as error:
            message = f"the mirror {self.remote.folder.storage.url} is behind: {error}"
            if type(error) is not self._trouble and self._group.rank == 0:
                log.warning("Training goes on, but %s", message)
            self._trouble = type(error)
            raise CheckpointError(message) from error
        finally:
            self._holds.hold(None)

    def _close_gap(self) -> None:
        group, line = self._group, self._line
        head = line.head
        # A job that has only resumed may be an evaluator. The files in both homes may then be a live job's.
        owner = all(group.gather(line.has_saved))
        remote, local = self.remote.survey(group), self._local.survey(group)
        both = Catalog([*local.listings, *remote.listings])
        if not owner and any(group.gather(any(commit.id not in line.known for commit in both.all_commits))):
            return
        group.agree(lambda: line.check(remote, self.remote.folder.storage.url, mirror=True))
        ours = [commit for commit in both.commits if commit.run == line.run and commit.id not in line.lost]
        due = [ours[index] for index in sorted({*protected(self._keep, ours), len(ours) - 1}, reverse=True) if ours]
        failure = None
        for commit in due:
            if commit.id in local.folders and not _has_whole(remote, commit):
                try:
                    self._upload(commit, local, remote)
                except CorruptCheckpointError as error:
                    failure = error  # the others can still go up
        remote = self.remote.survey(group)
        labels = remote.labels | relabel(Catalog([*local.listings, *remote.listings]), line.run, None, {})
        doomed = unwanted(remote, labels, self._keep, line) if owner else set()
        tidy(group, self.remote, remote, labels, doomed, leftovers=owner)
        if failure:
            raise failure
        # Unless there is a later commit, which has a round of its own, nothing excuses the lack of the newest.
        newest = head and head is line.head and all(commit.sequence <= head.sequence for commit in ours)
        lacking = bool(owner and head and newest and not _has_whole(remote, head))
        if all(group.gather(lacking)) and head:
            raise CorruptCheckpointError(f"files of step {head.step} are damaged, or have vanished from the disks")

    def _upload(self, commit: Commit, local: Catalog, remote: Catalog) -> None:
        group, began = self._group, time.monotonic()
        holders, folder = local.holders(commit), local.folders[commit.id]
        if not all(group.gather(self._holds.hold(commit.id))):
            return  # retention took it, so a newer one is on its way
        if not all(holders):
            return  # retention is taking it, or its files are on a node that is away
        try:
            manifest, raw = fetch_manifest(group, self._local, local, commit)
        except CorruptCheckpointError:
            return  # retention took it, or its step was saved again
        there = remote.listings[0].get(folder)
        left = set(range(commit.shard_count)) - set(there.shards.get(commit.id, ()) if there else ())
        left |= set(there.wrong_size if there and there.commit and there.commit.id == commit.id else ())
        faults: dict[int, str] = {}
        for attempt in range(max(map(len, holders))):  # a damaged copy is never uploaded: the next one is
            mine = [
                n for n in sorted(left) if self._uploader(holders[n][(n + attempt) % len(holders[n])], n) == group.rank
            ]
            jobs = {
                n: self._uploads.submit(partial(self._send, shard_name(folder, commit.id, n), manifest.shards[n]))
                for n in mine
            }
            faults = dict(part for part, _ in group.agree_on_parts(partial(_faults, jobs)))
            left = set(faults)
        if faults:
            raise CorruptCheckpointError("; ".join(faults.values()))
        group.agree(
            lambda: self.remote.folder.storage.write(inside(folder, MANIFEST), [raw]) if group.rank == 0 else None
        )
        self.seconds = time.monotonic() - began

    def _uploader(self, place: int, number: int) -> int:
        ranks = members(self._local.places[place].ranks)
        return ranks[number % len(ranks)]

    def _send(self, name: str, shard: Shard) -> None:
        def parts() -> Iterator[memoryview]:
            for part in read_shard(self._local.folder.storage, name, shard):
                yield part
                self._group.report_progress()

        self.remote.folder.storage.write(name, parts())


def _has_whole(catalog: Catalog, commit: Commit) -> bool:
    return commit.id in catalog.folders and catalog.is_whole(commit)


def _faults(jobs: dict[int, "Future[None]"]) -> list[tuple[int, str]]:
    errors = {number: error for number, job in jobs.items() if (error := job.exception())}
    for error in errors.values():
        if not isinstance(error, CorruptCheckpointError):
            raise error
    return [(number, str(error)) for number, error in errors.items()]
