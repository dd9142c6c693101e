"""CheckpointManager: the public face, which only connects the packages below it."""

import gc
import logging
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime, timedelta
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from distckpt.comm import Cluster
from distckpt.errors import CheckpointError, CheckpointNotFoundError, InvalidArgumentError, PeerError
from distckpt.policy import Keep
from distckpt.restore.choose import Found, Step, check_step, step_number
from distckpt.restore.load import look_at, peek_entry, restore
from distckpt.restore.read import Shards
from distckpt.restore.resume import find
from distckpt.run.catalog import Catalog, CheckpointInfo, Location, is_checkpoint
from distckpt.run.disks import Disks
from distckpt.save import ending
from distckpt.save.estimate import staged_bytes, staged_bytes_once_begun
from distckpt.save.options import Options, seconds_of, start_saver
from distckpt.save.pacing import Pacer
from distckpt.save.pending import PendingSave
from distckpt.save.scores import plain_metrics
from distckpt.storage import open_storage
from distckpt.weights import adopt, is_fetched

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

T = TypeVar("T")
log = logging.getLogger("distckpt")


class CheckpointManager:
    """Saves `state` in the background and resumes it, on any number of ranks.

    Every rank of `process_group` makes the manager and calls each of its methods, except `record`.

    Args:
        directory: A path or an fsspec URL. It may differ from rank to rank, and need not be shared.
        state: Entry names and what to save under them, held by reference.
        keep: How many checkpoints to keep, or a `Keep`. None keeps everything.
        every: For `maybe_save`: steps or time between saves, or "auto".
        deadline: For `maybe_save`: when the job must have saved and stopped. By default, SLURM's end time.
        copies: How many disks hold each file. By default 2 where there are several, else 1.
        mirror: A slower, safer second home, filled in the background.
        overlap: A promise that optimizers' parameters and state change only in `step()`, so that they can be copied
            behind the next forward and backward pass.
        timeout: The longest wait without progress.
        process_group: The ranks that checkpoint together. By default, all.
    """

    def __init__(
        self,
        directory: Location,
        state: Mapping[str, object],
        *,
        keep: int | Keep | None = None,
        every: int | timedelta | Literal["auto"] = timedelta(minutes=30),
        deadline: datetime | timedelta | None = None,
        copies: int | None = None,
        mirror: Location | None = None,
        overlap: bool = False,
        timeout: timedelta = timedelta(minutes=10),
        process_group: "ProcessGroup | None" = None,
    ) -> None:
        options = Options.checked(keep, every, copies, overlap)
        ending.await_dropped()
        self._saver = saver = start_saver(
            Cluster.join(process_group, seconds_of(timeout)), directory, mirror, state, options
        )
        ending.watch_over(saver)
        self._dropped = weakref.finalize(self, ending.drop, saver)
        self._dropped.atexit = False
        self._pacer = Pacer(saver, options.schedule, deadline)
        self._state = state
        self._restored: CheckpointInfo | None = None
        self._undefined = False
        self._spent: PeerError | None = None
        self._prepare()

    @property
    def restored(self) -> CheckpointInfo | None:
        """What `resume` loaded, if anything."""
        return self._restored

    def resume(self, step: int | Literal["best"] | None = None, *, skip: Iterable[str] = ()) -> int:
        """Load the last commit that is whole, or the given step, and return its step: 0 if there is none.

        `resume(step=0)` starts afresh. The entries in `skip` are left as they are.
        """
        saver = self._saver
        with self._call("resume"):
            step, skip = self._agree_on(step, skip)
            with self._loading():
                if step == 0:
                    found, disks = Found[None](self._survey_all()), saver.disks
                else:
                    found, disks = self._find(step, partial(self._restore, skip, True))
            if not found.commit:
                saver.caller.together(partial(look_at, self._state))
            saver.resumed(found)
        self._restored = found.info(disks)
        self._report(found, step)
        self._pacer.restart_clock()
        return found.commit.step if found.commit else 0

    def load(self, source: Location, *, step: int | Literal["best"] | None = None, skip: Iterable[str] = ()) -> int:
        """Load the state from another run, a `torch.save` file or a DCP folder, and return the step that it names."""
        group = self._saver.caller
        with self._call("load"):
            step, skip = self._agree_on(step, skip)
            with self._loading():
                if not any(group.agree(lambda: not is_fetched(source) and is_checkpoint(source))):
                    return self._adopt(source, step, skip)
                disks = Disks.discover(group, group.together(partial(open_storage, source)), None)
                found, _ = find(group, disks, None, step, None, partial(self._restore, skip, False))
        if not found.commit:
            raise CheckpointNotFoundError(f"{source} has no committed checkpoint")
        return found.commit.step

    def peek(self, entry: str, default: object = None) -> Any:
        """One entry of the checkpoint that `resume` would take, or `default`. The state is left alone."""
        with self._call(f"peek({entry!r})"):
            self._saver.wait(mirror=False)
            found, _ = self._find(None, partial(peek_entry, entry=entry, default=default))
        return found.result if found.commit else default

    def save(
        self, step: int, *, metrics: Mapping[str, float] | None = None, pin: bool = False, blocking: bool = False
    ) -> PendingSave:
        """Copy the state and write it in the background. `step` is the number of completed steps.

        A pinned checkpoint is never pruned. With `blocking`, return only once it is durable.
        """
        with self._call("save"):
            if self._undefined:
                raise CheckpointError("the state is undefined after a load that failed, so it must not be saved")
            pending = self._saver.save(self._state, step, metrics, pin)
            self._pacer.restart_clock(pending.stats)
            if blocking:
                self._saver.await_writer()
                self._saver.raise_failure()
        return pending

    def maybe_save(self, step: int, *, metrics: Mapping[str, float] | None = None) -> PendingSave | None:
        """Call after every step. Saves when it is time to; on preemption, saves durably and raises `Preempted`."""
        pacer = self._pacer
        with self._call("maybe_save"):
            if not pacer.nbytes:
                pacer.nbytes = max(1, staged_bytes(self._state, 1)[0])
            verdict = pacer.verdict()
        if not (verdict.save or pacer.schedule.due(step_number(step))):
            return None
        pending = self.save(step, metrics=metrics, blocking=verdict.stop is not None)
        if verdict.save:
            pacer.serve_requests()
        if verdict.stop:
            pacer.stop(verdict.stop, pending, self.wait)
        return pending

    def record(self, step: int, metrics: Mapping[str, float]) -> None:
        """Add metrics to a saved step, from any one rank. The next `save`, `wait` or `close` applies them."""
        if self._closed:
            raise CheckpointError("the manager is closed")
        self._saver.scores.recorded.append({step_number(step): plain_metrics(metrics)})

    def wait(self) -> None:
        """Return once everything asked for so far is durable, in the mirror too."""
        with self._call("wait"):
            self._saver.wait()

    def close(self) -> None:
        """Wait, then release the buffer, the lock, the connections and the signal handlers."""
        if self._closed:
            return
        try:
            if not self._spent:
                with self._call("wait"):
                    self._saver.wait(mirror=not self._pacer.left_mirror_behind)
        finally:
            self._release()
            ending.release(self._saver)

    def __enter__(self) -> "CheckpointManager":
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if error is None or self._closed:
            self.close()
            return
        try:
            failure = ending.wind_down(self._saver)
        finally:
            self._release()
        if failure and isinstance(error, SystemExit | GeneratorExit) and not getattr(error, "code", None):
            raise failure  # or the process would exit with 0
        if failure and not isinstance(error, SystemExit | CheckpointError):
            ending.fail_at_exit(self._saver, failure)  # `error` may be caught by someone who knows nothing of it

    @property
    def _closed(self) -> bool:
        """Also after the end of the script, and in a forked child."""
        return not ending.is_open(self._saver)

    def _release(self) -> None:
        self._dropped.detach()
        self._pacer.signals.restore()

    @contextmanager
    def _call(self, what: str) -> Iterator[None]:
        if self._spent:
            raise PeerError(f"this manager cannot be used again: {self._spent}")
        if self._closed:
            raise CheckpointError("the manager is closed")
        self._saver.caller.begin(what if "(" in what else f"{what}()")
        # A walk over many tensors makes enough short-lived objects to set off full collections, which free nothing
        # and take longer than the walk.
        collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        except PeerError as error:
            self._spent = error
            raise
        finally:
            if collecting:
                gc.enable()

    @contextmanager
    def _loading(self) -> Iterator[None]:
        self._saver.stager.buffer.stop_preparing()
        try:
            yield
        except CheckpointError as error:
            if self._undefined:
                error.args = (f"{error}\nThe state was partly overwritten and is undefined: saving it is refused",)
            raise
        self._prepare()

    def _agree_on(self, step: object, skip: Iterable[str]) -> tuple[Step, list[str]]:
        self._saver.wait(mirror=False)
        skipped = [skip] if isinstance(skip, str) else list(skip)
        steps = self._saver.caller.agree(lambda: check_step(step))
        if len(set(steps)) > 1:
            raise InvalidArgumentError(f"every rank must ask for the same step, but they asked for {steps}")
        return steps[0], skipped

    def _find(self, step: Step, use: Callable[[Shards], T]) -> tuple[Found[T], Disks]:
        saver, keep = self._saver, self._saver.keep or Keep()
        ranked_by = (keep.metric, keep.mode) if keep.metric and keep.mode else None
        return find(saver.caller, saver.disks, saver.mirror.remote if saver.mirror else None, step, ranked_by, use)

    def _survey_all(self) -> Catalog:
        saver = self._saver
        return (saver.disks + saver.mirror.remote if saver.mirror else saver.disks).survey(saver.caller)

    def _restore(self, skip: list[str], resuming: bool, shards: Shards) -> None:
        restore(shards, self._state, skip, resuming, partial(setattr, self, "_undefined", True))
        self._undefined = False

    def _adopt(self, source: Location, step: Step, skip: list[str]) -> int:
        if step is not None:
            raise CheckpointNotFoundError(f"{source} is not a distckpt run, so it has no step {step!r} to choose")
        changing = partial(setattr, self, "_undefined", True)
        named = adopt(self._state, source, skip=skip, group=self._saver.caller, before_change=changing)
        self._undefined = False
        return named

    def _report(self, found: Found[None], step: Step) -> None:
        reached = found.commit.order if found.commit else ()
        newer = [commit.step for commit in found.catalog.commits if commit.order > reached]
        if step is not None and newer:
            log.warning(
                "Going back to step %d, past the newer commits of steps %s",
                found.commit.step if found.commit else 0,
                newer,
            )
        if self._restored and self._saver.cluster.rank == 0:
            log.info("Resumed step %d from %s", self._restored.step, self._restored.path)

    def _prepare(self) -> None:
        saver = self._saver
        if saver.last is None:
            here = saver.ranks_on_host
            saver.stager.buffer.prepare(partial(staged_bytes_once_begun, self._state, saver.cluster.world), here)
