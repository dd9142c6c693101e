"""Have rank 0 find something out, or say it, for all."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar, cast

from accelerate import PartialState
from accelerate.utils import broadcast_object_list

from distckpt import CheckpointError

T = TypeVar("T")
log = logging.getLogger("distckpt")


def warn_on_rank_zero(text: str) -> None:
    if PartialState().is_main_process:
        log.warning("%s", text)


def from_rank_zero(function: Callable[[], T]) -> T:
    """Its result or its error, on all ranks. The others may have other disks."""
    outcome: list[Any] = [None, None]
    if PartialState().is_main_process:
        try:
            outcome[0] = function()
        except (CheckpointError, OSError) as error:
            outcome[1] = error
    result, failure = broadcast_object_list(outcome)
    if failure:
        raise failure
    return cast(T, result)
