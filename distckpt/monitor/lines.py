"""The log line of each event. Failures have none here: they are logged where they happen, on the rank that has them."""

import logging
import sys

from distckpt.monitor.events import Event
from distckpt.redaction import redact, redact_record
from distckpt.sizes import format_size
from distckpt.wording import abridged

log = logging.getLogger("distckpt")
_SHOWN_BY_DEFAULT = ("started", "resumed", "saved")


def log_event(event: Event) -> None:
    """Through the program's logging if it has set any up, and else the main events straight to stderr."""
    if not (text := _describe(event)):
        return
    level = logging.WARNING if event.kind in ("preempted", "diverged") else logging.INFO
    if event.kind in _SHOWN_BY_DEFAULT and sys.stderr and _logging_is_not_set_up():
        # A handler deals with a stream that is closed or full. It is added to no logger, so it changes no later set-up.
        logging.StreamHandler(sys.stderr).handle(logging.makeLogRecord({"msg": f"distckpt: {redact(text)}"}))
    else:
        log.log(level, "%s", text)


def _logging_is_not_set_up() -> bool:
    """A level that is set without a handler counts too, if it asks for silence."""
    root_level = logging.NOTSET if logging.root.level == logging.WARNING else logging.root.level
    silenced = log.disabled or log.manager.disable >= logging.INFO or (log.level or root_level) > logging.INFO
    has_filter = any(each is not redact_record for each in log.filters)
    return not (log.hasHandlers() or has_filter or silenced)


def _describe(event: Event) -> str | None:
    step, details = event.step, event.details
    match event.kind:
        case "started":
            return f"Starting from step 0 in {details['directory']} ({details['seconds']:.2f} s)"
        case "resumed":
            source = f"a snapshot of {details['source']}" if details["tier"] == "snapshot" else details["source"]
            return f"Resumed step {step} from {source} in {details['seconds']:.2f} s"
        case "saved":
            stall, durable = details["stall_seconds"], details["durable_seconds"]
            size = format_size(details["nbytes"])
            return f"Saved step {step}: {size}, stall {stall:.3f} s, durable after {durable:.2f} s"
        case "diverged":
            return f"Step {step} has diverged: {abridged(details['parameters'])} turned NaN or infinite"
        case "pruned":
            return f"Pruned step {step}"
        case "repaired":
            return f"Repaired step {step}: copied {details['shards']} shards and {details['manifests']} manifests"
        case "mirrored":
            return f"Mirrored step {step} to {details['mirror']} in {details['seconds']:.2f} s"
        case "preempted":
            return f"Saved step {step} and stopping: {details['reason']}"
    return None
