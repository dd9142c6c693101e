"""The steps of a save in their order, on the caller's thread and then on the writer's."""

import hashlib
import logging
import secrets
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

from distckpt.background import Workers
from distckpt.comm import Cluster
from distckpt.comm.ranks import Ranks, describe
from distckpt.errors import CheckpointError, InvalidArgumentError, PeerError
from distckpt.format.manifest import Commit
from distckpt.policy import Keep
from distckpt.policy.line import Line
from distckpt.restore.choose import Found, step_number
from distckpt.run.catalog import CheckpointInfo
from distckpt.run.disks import Disks
from distckpt.run.folder import step_folder
from distckpt.save.mirror import Mirror
from distckpt.save.ownership import Ownership
from distckpt.save.pending import PendingSave
from distckpt.save.scores import Scoreboard, Scores, merged, plain_metrics
from distckpt.save.stage import Staged, Stager
from distckpt.save.tidy import Holds
from distckpt.save.upkeep import Upkeep
from distckpt.save.write import Draft, Writer, release
from distckpt.state.capture import Snapshot, capture

log = logging.getLogger("distckpt")


class Saver:
    """Holds none of the user's state, so that it can finish its work after the manager is gone."""

    def __init__(
        self,
        cluster: Cluster,
        disks: Disks,
        mirror: Disks | None,
        keep: Keep | None,
        copies: int,
        overlap: bool,
        ranks_on_host: int,
    ) -> None:
        self.ranks_on_host = ranks_on_host
        self.cluster, self.disks, self.keep, self.copies = cluster, disks, keep, copies
        self.caller, self.group = cluster.caller, cluster.writer
        self.line, self.holds = Line(_run_id(cluster.nonce)), Holds()
        self.mirror = mirror and Mirror(cluster.mirror, disks, mirror, keep, self.line, self.holds)
        self.stager = Stager(self.caller, overlap)
        self.thread = Workers("writer")
        self.last: PendingSave | None = None
        self.failure: CheckpointError | None = None  # of the last save, until it has been raised
        self.scores = Scoreboard(cluster.rank, keep.metric if keep else None)
        self.upkeep = Upkeep(self.group, disks, keep, self.line, self.holds if mirror else None)
        self.began = time.monotonic()
        self.locked = False
        self._ownership = Ownership(self.caller, cluster.global_ranks)
        self._arranged = False
        self._writer = Writer(self.group, disks, copies)
        self._unlock: Callable[[], None] = lambda: None

    def await_commit(self) -> None:
        if self.last:
            self.cluster.detector.finish(self.last._outcome, "writer", f"the save of step {self.last.step}")
        self.stager.wait_for_copy()

    def await_writer(self) -> None:
        self.await_commit()
        self.cluster.detector.result(self.thread.last, "writer", self.group.channel.operation)

    def raise_failure(self) -> None:
        """The ranks agreed on it, so each raises it at the same call."""
        failure, self.failure = self.failure, None
        if failure:
            raise failure

    def save(self, state: Mapping[str, object], step: object, metrics: object, pin: bool) -> PendingSave:
        called = time.perf_counter()
        self.await_commit()
        self.raise_failure()
        snapshots: list[Snapshot] = []

        def propose() -> list[Any]:
            parts = [
                ["step", step_number(step)],
                ["pin", bool(pin)],
                ["metrics", plain_metrics({} if metrics is None else metrics)],
            ]
            snapshots.append(capture(state, self.cluster.world))
            if self.cluster.rank == 0:
                parts.append(["commit", secrets.token_hex(4), time.time(), self.trained_seconds()])
            return [*parts, *self.scores.parts()]

        parts = self.caller.agree_on_parts(propose)
        snapshot, commit = snapshots[0], self._commit(parts)
        if not self.locked:
            self._take_directory()
        reports = self.caller.all_gather("ownership", lambda: self._ownership.report(snapshot))
        if self._ownership.update(snapshot, reports) or not self._arranged:
            self._arranged = False
            self.stager.arrange(self._ownership.plan, snapshot.leaves)
            self._arranged = True

        staged = [Staged(shard) for shard in self.stager.shards]
        draft = Draft(commit, snapshot.trees, self._ownership.frozen, self._ownership.plan, staged)
        self.last = pending = PendingSave(commit.step, self.cluster.detector)
        job = partial(self._write, draft, pending, called, self.scores.take(parts))
        self.stager.stage(snapshot, staged, lambda: self.thread.submit(job))
        pending.stats.stall_seconds = time.perf_counter() - called
        return pending

    def resumed(self, found: Found[None]) -> None:
        """Continue the line of what was found, and repair it in the background."""
        self.line.resume(found.catalog, found.commit, set(found.lost))
        self.began = time.monotonic()
        if found.commit:
            self.thread.submit(partial(self.upkeep.repair, found.catalog, found.commit, found.damaged, self.copies))

    def wait(self, *, mirror: bool = True) -> None:
        """Collective."""
        self.await_writer()
        try:
            self._record_scores()
        finally:
            self.raise_failure()
        if mirror and self.mirror and (self.locked or self.line.head):
            self.await_mirror(self.mirror.catch_up())
            if self.locked:  # for what the upload held back
                self.thread.submit(partial(self.upkeep.tidy, {}))
                self.await_writer()

    def await_mirror(self, round_: "Future[None]") -> None:
        self.cluster.detector.result(round_, "mirror", "the upload to the mirror")

    def trained_seconds(self) -> float:
        return self.line.trained_seconds + time.monotonic() - self.began

    def release(self) -> None:
        self.cluster.close()
        for part in (self.stager, self.thread, self._writer, self.mirror):
            if part:
                part.close()
        self._unlock()

    def _record_scores(self) -> None:
        """Collective. It takes no lock, so that an evaluator can score a live run."""
        scores = self.scores.take(self.caller.agree_on_parts(self.scores.parts))
        if scores or self.upkeep.unrecorded:
            tidying = self.thread.submit(partial(self.upkeep.tidy, scores))
            self.await_writer()
            if error := tidying.result():
                steps, self.upkeep.unrecorded = sorted(self.upkeep.unrecorded), {}
                raise CheckpointError(f"cannot record the metrics of steps {steps}: {error}") from error

    def _commit(self, parts: list[tuple[Any, Ranks]]) -> Commit:
        steps = [(part[1], ranks) for part, ranks in parts if part[0] == "step"]
        if len(steps) > 1:
            given = "; ".join(f"{describe(ranks)}: step {step}" for step, ranks in steps)
            raise InvalidArgumentError(f"every rank must save the same step, but they gave {given}. Nothing was saved")
        _, identity, created, trained = next(part for part, _ in parts if part[0] == "commit")
        line, keep = self.line, self.keep or Keep()
        return Commit(
            id=identity,
            run=line.run,
            parent=line.head.id if line.head else None,
            sequence=line.highest + 1,
            abandoned=line.abandoned(),
            step=steps[0][0],
            created=created,
            world_size=self.cluster.world,
            nbytes=0,
            shard_count=0,
            metrics=self.scores.of_save(steps[0][0], parts),
            pinned=any(part == ["pin", True] for part, _ in parts),
            ranked_by=(keep.metric, keep.mode) if keep.metric and keep.mode else None,
            restarts=line.restarts,
            trained_seconds=trained,
        )

    def _take_directory(self) -> None:
        """Collective. The first write is refused by the call itself if the directory is someone else's."""
        self.await_writer()
        storage, catalog = self.disks.folder.storage, self.disks.survey(self.caller)
        if any("" in listing for listing in catalog.listings):
            raise InvalidArgumentError(
                f"{storage.url} is a step folder: save into a run folder, and load() from this one"
            )
        self.line.check(catalog, storage.url)

        def lock() -> None:
            try:
                self._unlock = storage.lock(_run_id(self.cluster.nonce)) if self.disks.leads_disk else self._unlock
            except BlockingIOError as error:
                raise CheckpointError(f"another job is saving into {storage.url}: {error}") from error
            except OSError as error:
                raise CheckpointError(f"cannot write to {storage.url}: {error}") from error

        try:
            self.caller.agree(partial(self.caller.with_timeout, lock))
        except CheckpointError:
            self._unlock()
            self._unlock = lambda: None
            raise
        self.locked = True

    def _write(self, draft: Draft, pending: PendingSave, called: float, scores: Scores) -> None:
        began, step, line, storage = time.perf_counter(), draft.commit.step, self.line, self.disks.folder.storage
        self.group.begin(f"the save of step {step}")
        # Both are spent even if the save fails, since its manifest may have reached one disk.
        line.known.add(draft.commit.id)
        line.highest = draft.commit.sequence
        try:
            line.head = commit = self._writer.write(draft, partial(line.check, where=storage.url, saving=step))
        except BaseException as error:
            kind = PeerError if isinstance(error, PeerError) else CheckpointError
            self.failure = failure = kind(f"the save of step {step} failed: {error}")
            failure.__cause__ = error
            log.error("%s", failure)
            release(draft.staged)
            pending._outcome.set_exception(failure)
            self.upkeep.unrecorded = merged(self.upkeep.unrecorded, scores)
            # An object store does not fill up, and has no lock to say that its unnamed shards are no one's.
            if kind is not PeerError and not all("://" in place.url for place in self.disks.places):
                self.upkeep.tidy({}, failed=True)
            return
        ended, stats = time.perf_counter(), pending.stats
        stats.write_seconds, stats.total_seconds, stats.nbytes = ended - began, ended - called, commit.nbytes
        pending._outcome.set_result(CheckpointInfo.of(commit, storage.path(step_folder(step))))
        if self.cluster.rank == 0:
            log.info("Saved step %d: %.1f MB, durable after %.2f s", step, commit.nbytes / 1e6, ended - called)
        self.upkeep.tidy(scores)
        if self.mirror:
            self.mirror.catch_up()


def _run_id(nonce: str) -> str:
    """The nonce admits connections, so only a digest of it is written to disk."""
    return hashlib.sha256(nonce.encode()).hexdigest()[:16]
