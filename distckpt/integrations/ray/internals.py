"""The private names of Ray Train that the integration relies on."""

from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray
from ray.train.v2._internal.execution.context import get_train_context


def is_in_worker() -> bool:
    """False in the driver, in a Tune trial, and with `num_workers=0`."""
    try:
        get_train_context()
    except RuntimeError:
        return False
    return True


def run_config() -> Any:
    return get_train_context().train_run_context.run_config


def job_id() -> str:
    """It stays when Ray restarts the workers, and is new for each trainer."""
    return str(get_train_context().train_run_context.run_id)


def preemption_notice() -> object:
    """What `ray.train.get_preemption_info` gives, without its barrier."""
    return get_train_context().preemption_context.preemption_info


class _UploadPool(ThreadPoolExecutor):
    """Ray shuts its pool of uploads down when the training function has returned, and then kills the worker."""

    def __init__(self, original: ThreadPoolExecutor) -> None:
        super().__init__()
        self._original = original
        self.before_shutdown: list[Callable[[], None]] = []

    def submit(self, *args: Any, **kwargs: Any) -> Any:
        return self._original.submit(*args, **kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        while self.before_shutdown:
            self.before_shutdown.pop()()
        self._original.shutdown(wait, cancel_futures=cancel_futures)


def calls_after_training_function() -> list[Callable[[], None]]:
    """A list to add to. They run on the training thread, while `ray.train.report` works, and not after an exception."""
    context = get_train_context()
    pool = context.checkpoint_upload_threadpool
    if not isinstance(pool, _UploadPool):
        pool = context.checkpoint_upload_threadpool = _UploadPool(pool)
    calls: list[Callable[[], None]] = pool.before_shutdown
    return calls


def count_as_success(stop: SystemExit) -> None:
    """If the training function ends with `stop`, Ray takes it to have returned. Any other error stays a failure."""
    runner = get_train_context().execution_context.training_thread_runner
    get_error = runner.get_error

    def get_other_error() -> BaseException | None:
        error = get_error()
        return None if getattr(error, "_base_exc", None) is stop else error

    runner.get_error = get_other_error


def forbid_restart_after_exit() -> None:
    """If a training function ends with a SystemExit, the run fails at once, whatever `max_failures` allows."""

    def forbid(controller: Any) -> None:
        policy = controller._failure_policy
        is_retryable = policy._is_retryable_error

        def is_retryable_and_no_exit(error: Exception) -> bool:
            failures = getattr(error, "worker_failures", {}).values()
            return is_retryable(error) and not any(isinstance(each, SystemExit) for each in failures)

        policy._is_retryable_error = is_retryable_and_no_exit

    _call_in_controller(forbid)


def withdraw_checkpoints(prefix: str, staying: Collection[str]) -> list[str]:
    """Take the paths with `prefix` off Ray's list, except `staying` and the latest. Returns them, for deletion.

    Ray refuses to restart a run whose list names a path that is gone, so the list is stored first.
    """

    def withdraw(controller: Any) -> list[str]:
        listing = controller._checkpoint_manager
        gone = [
            result
            for result in listing._checkpoint_results
            if result.checkpoint.path.startswith(prefix) and result.checkpoint.path not in staying
            if result is not listing.latest_checkpoint_result
        ]
        for result in gone:
            listing._checkpoint_results.remove(result)
            del listing._checkpoint_to_report_index[result.checkpoint]
        if gone:
            listing._write_state_to_storage()
        return [result.checkpoint.path for result in gone]

    return list(_call_in_controller(withdraw))


def _call_in_controller(function: Callable[[Any], object]) -> Any:
    """Give it a nested function, which travels by value, so that the controller's node needs no distckpt."""
    return ray.get(get_train_context().controller_actor.__ray_call__.remote(function))
