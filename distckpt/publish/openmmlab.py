"""Read the JSON-lines logs of OpenMMLab's runners, mmcv's and mmengine's."""

import json
import logging
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

log = logging.getLogger("distckpt")

_BOOKKEEPING = frozenset({"mode", "epoch", "iter", "step", "lr", "memory", "time", "data_time"})


@dataclass
class LogHistory:
    """What the logs of one run say."""

    results: dict[int, dict[str, float]] = field(default_factory=dict)  # by epoch, or by iteration
    memory: float | None = None  # the peak in training, in MB


def read_history(logs: Iterable[tuple[str, bytes]], unit: str = "epoch") -> LogHistory:
    """Merge logs, given oldest first as (name, content). `unit` is what numbers the checkpoints: epoch or iter."""
    history = LogHistory()
    for name, content in logs:
        results: dict[int, dict[str, float]] = {}
        trained = None
        for line in _lines(name, content):
            mode = _mode(line)
            if mode == "train":
                trained = _count(line.get(unit))
                # A resumed run that trains an epoch again overwrites its checkpoint: the old scores no longer hold.
                history.results.pop(trained or 0, None)
                if (memory := _number(line.get("memory"))) is not None:
                    history.memory = max(memory, history.memory or 0)
            elif mode == "val" and (at := _scored(line, unit, trained)):
                results.setdefault(at, {}).update(_metrics(line))
        history.results.update(results)
    return history


def _lines(name: str, content: bytes) -> Iterator[dict[str, Any]]:
    text = content.decode(json.detect_encoding(content), errors="replace")
    # Logs joined with `cat` have byte-order marks inside, and a crash can leave a run of NULs.
    lines = [line.strip("\ufeff\0\x1a \t") for line in re.split("\r\n|\r|\n", text)]
    unreadable = []
    for number, line in enumerate(lines, 1):
        try:
            value = json.loads(line or "{}")
        except (ValueError, RecursionError):
            value = None
        if isinstance(value, dict):
            yield value
        elif number < len(lines) or line.endswith("}"):  # A killed or live job cuts off its last line.
            unreadable.append(number)
    if unreadable:
        log.warning(
            "%s: passed over %d line(s) that are not JSON objects, from line %d", name, len(unreadable), unreadable[0]
        )


def _mode(line: dict[str, Any]) -> object:
    if "mode" in line or "step" not in line:
        return line.get("mode")
    # mmengine names no mode. Only its training lines have these keys.
    return "train" if line.keys() & {"iter", "epoch", "lr"} else "val"


def _scored(line: dict[str, Any], unit: str, trained: int | None) -> int | None:
    """The number of the checkpoint that a validation line is about."""
    if "mode" not in line:
        return _count(line["step"])
    # In mmcv's validation lines, `iter` counts validation batches.
    return _count(line.get("epoch")) if unit == "epoch" else trained


def _metrics(line: dict[str, Any]) -> dict[str, float]:
    numbers = {key: _number(value) for key, value in line.items() if key not in _BOOKKEEPING}
    return {key: number for key, number in numbers.items() if number is not None}


def _number(value: Any) -> float | None:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) and not isinstance(value, bool) else None


def _count(value: object) -> int | None:
    number = _number(value)
    return int(number) if number is not None and number.is_integer() else None
