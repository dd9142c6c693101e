"""What distckpt reads from torch's process groups: their store, and their errors. torch's private names are here."""

import sys
import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from distckpt.errors import CheckpointError

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.distributed_c10d import Store


def store_of(group: "ProcessGroup") -> "Store":
    from torch.distributed import distributed_c10d

    if hasattr(group, "get_group_store"):
        return group.get_group_store()
    return distributed_c10d._get_process_group_store(group)  # torch 2.6 has only the private way


@dataclass(frozen=True)
class _Backend:
    group_name: str
    backend: Any  # has `get_error`


class TrainingGroups:
    """The back ends of this process's torch groups that can report an error, as NCCL's can. Any thread may use it.

    When a collective fails, NCCL aborts it without an exception in the training loop, and the kernels queued behind
    it, such as an optimizer step, run on garbage. Asking a back end reads a flag, and sends nothing.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._known = _live_backends()  # kept, because torch forgets a group when it is destroyed

    def check(self) -> None:
        """Raise CheckpointError if a group has reported an error, even one destroyed since an earlier check."""
        with self._lock:
            live = _live_backends()
            known = self._known | live
            errors = {key: error for key, each in known.items() if (error := _error_of(each.backend))}
            self._known = {key: each for key, each in known.items() if key in live or key in errors}
        if errors:
            key, error = next(iter(errors.items()))
            raise CheckpointError(
                f"torch's process group {known[key].group_name} has reported an error ({error}), so the state may "
                "hold the results of a failed collective and is not saved. Resume from the last checkpoint."
            )

    def forget_destroyed(self) -> None:
        """The state has been restored, so the errors of groups that no longer exist do not bear on it."""
        with self._lock:
            self._known = _live_backends()


def _live_backends() -> dict[int, _Backend]:
    world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
    if world is None:
        return {}
    found = {}
    for group, name in world.pg_names.copy().items():
        # A back end that is written in Python is the group itself.
        for backend in (group, *map(group._get_backend, group._device_types)):
            if hasattr(backend, "get_error"):
                found[id(backend)] = _Backend(repr(name), backend)
    return found


def _error_of(backend: Any) -> str | None:
    try:
        name: str = backend.get_error().name
    except RuntimeError as error:
        if "does not support getError" in str(error):  # a wrapper has the method whatever it wraps
            return None
        raise
    return None if name == "SUCCESS" else name
