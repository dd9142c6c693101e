"""The manager in a worker of Ray Train: when it reports to Ray, and how it ends."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import TracebackType
from typing import Any, Literal

import ray.train
from ray.train.collective import broadcast_from_rank_zero

import distckpt
from distckpt.extend import request_save, set_job_id
from distckpt.integrations.ray import internals
from distckpt.integrations.ray.handover import Handover
from distckpt.integrations.ray.options import set_up


class RayCheckpointManager(distckpt.CheckpointManager):
    """A `distckpt.CheckpointManager` that lives in the storage of Ray's run, and reports each commit to Ray.

    Make it inside the training function, on every worker. It is closed when that function returns, if not before.

    A commit is reported by a later call, once it is durable. Ray takes reports in order, so one that was made at the
    start of the write would hold up the user's own, and could not be taken back if the save failed.

    Args:
        state: Entry names and what to save under them, held by reference.
        options: Those of `distckpt.CheckpointManager`. `keep` follows Ray's CheckpointConfig by default. `directory`
            names a folder on each node's own disk, and the run's storage is then the mirror.
    """

    def __init__(self, state: Mapping[str, object], **options: Any) -> None:
        if not internals.is_in_worker():
            raise distckpt.InvalidArgumentError(
                "this manager belongs in the training function of a Ray Train trainer with at least one worker. "
                "Elsewhere use distckpt.CheckpointManager, or in a Tune trial save_checkpoint and load_checkpoint"
            )
        context, config = ray.train.get_context(), internals.run_config()
        storage = context.get_storage()
        self._setup = setup = set_up(config, storage, options)
        self._filesystem = storage.storage_filesystem
        self._score_attribute = config.checkpoint_config.checkpoint_score_attribute
        self._handover: Handover | None = None
        if context.get_world_rank() == 0:
            self._handover = Handover(setup, storage, _await_reports())
        self._calls_since_save: int | None = None  # of `maybe_save`
        self._preemption_notice: object = None
        self._can_report = True

        set_job_id(internals.job_id())
        on_event = options.get("on_event")
        if on_event is None or callable(on_event):  # anything else is for the base class to refuse
            on_event = partial(self._on_event, on_event)
        arguments: dict[str, Any] = {**setup.options, "on_event": on_event}
        super().__init__(setup.directory, state, **arguments)
        self._calls_at_end = internals.calls_after_training_function()
        self._calls_at_end.append(self.close)

    def resume(self, step: int | Literal["best"] | None = None, *, skip: Iterable[str] = ()) -> int:
        resumed = super().resume(step, skip=skip)
        if self._handover:  # an earlier attempt may have ended between a commit and its report
            self._handover.catch_up()
        self._calls_since_save = 0
        return resumed

    def save(
        self, step: int, *, metrics: Mapping[str, float] | None = None, pin: bool = False, blocking: bool = False
    ) -> distckpt.PendingSave:
        self._before_save()
        pending = super().save(step, metrics=metrics, pin=pin, blocking=blocking)
        self._after_save(pending)
        if blocking:
            self._await_handover()
            self._report_ready()
        return pending

    def maybe_save(self, step: int, *, metrics: Mapping[str, float] | None = None) -> distckpt.PendingSave | None:
        self._answer_preemption_notice()
        if self.should_save(step):
            self._before_save()
        try:
            pending = super().maybe_save(step, metrics=metrics)
        except distckpt.Preempted as stop:
            self._prevent_restart(stop)
            self._report_all()
            raise
        if pending:
            self._after_save(pending)
        elif self._calls_since_save is not None:
            self._calls_since_save += 1
            if self._calls_since_save.bit_count() == 1:  # asking is a barrier, so it is done at calls 1, 2, 4, 8, ...
                self._report_ready()
        return pending

    def record(self, step: int, metrics: Mapping[str, float]) -> None:
        if isinstance(metrics, Mapping) and self._score_attribute in metrics:
            raise distckpt.InvalidArgumentError(
                f"Ray ranks checkpoints by {self._score_attribute!r}, and takes no metric after the report. "
                "Evaluate when should_save(step) is true, and give the metric to maybe_save or save"
            )
        super().record(step, metrics)

    def wait(self) -> None:
        super().wait()
        self._report_all()

    def close(self) -> None:
        try:
            self._await_handover()
            super().close()
            if self._can_report:
                self._report_all()
        finally:
            self._stop_reporting()

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        try:
            super().__exit__(kind, error, _)
        finally:
            self._stop_reporting()

    def _on_event(self, users_callback: Callable[[distckpt.Event], object] | None, event: distckpt.Event) -> None:
        """On the thread of events."""
        handover = self._handover
        if event.kind == "peer_lost":
            self._can_report = False
        elif handover and event.kind == "mirrored" and self._setup.has_local_disks:
            handover.catch_up()
            handover.prune()
        elif handover and event.kind == "pruned":
            handover.prune()
        if users_callback:
            users_callback(event)

    def _answer_preemption_notice(self) -> None:
        """Save and go on, as Ray asks. It restarts a run that loses its node."""
        if self._handover and (notice := internals.preemption_notice()) != self._preemption_notice:
            self._preemption_notice = notice
            self._handover.submit(partial(request_save, self._setup.directory))

    def _prevent_restart(self, stop: distckpt.Preempted) -> None:
        """Ray takes any exception for a crash. As with the exit status, only a stop on request is a success."""
        if stop.reason == "request":
            internals.count_as_success(stop)
        elif stop.reason == "deadline" and self._handover:
            internals.forbid_restart_after_exit()

    def _before_save(self) -> None:
        """The next commit may prune the last, so Ray's folder for that must be whole."""
        if not self._setup.has_local_disks:
            self._await_handover()

    def _after_save(self, pending: distckpt.PendingSave) -> None:
        self._calls_since_save = 0
        self._report_ready()
        if self._handover and not self._setup.has_local_disks:
            self._handover.add(pending)

    def _await_handover(self) -> None:
        if self._handover:
            with self.paused():
                self._handover.wait()

    def _report_ready(self) -> None:
        """Collective. It waits neither for a write nor for Ray's controller."""
        while report := broadcast_from_rank_zero(self._handover and self._handover.take()):
            if isinstance(report, str):
                raise distckpt.CheckpointError(report)
            path, metrics = report
            ray.train.report(
                metrics,
                ray.train.Checkpoint(path, self._filesystem) if self._handover else None,
                checkpoint_upload_mode=ray.train.CheckpointUploadMode.ASYNC,
                checkpoint_upload_fn=lambda checkpoint, _: checkpoint,
                delete_local_checkpoint_after_upload=False,
            )

    def _report_all(self) -> None:
        """Collective. Returns once Ray's list is up to date."""
        with self.paused():
            if self._handover:
                self._handover.catch_up(mirror_is_idle=True)
                self._handover.wait()
            self._report_ready()
            if self._handover:
                _await_reports()
                self._handover.prune()
                self._handover.wait()
            self._report_ready()

    def _stop_reporting(self) -> None:
        handover, self._handover, self._can_report = self._handover, None, False
        if handover:
            handover.close()
        if self.close in self._calls_at_end:
            self._calls_at_end.remove(self.close)


def _await_reports() -> list[str]:
    """The paths on Ray's list, once its controller has taken all reports so far."""
    reported = ray.train.get_all_reported_checkpoints(ray.train.CheckpointConsistencyMode.COMMITTED)
    return [each.checkpoint.path for each in reported]
