"""When to save, what to keep and when to stop."""

from distckpt.policy.keep import Keep, Saved, best, kept, protected
from distckpt.policy.requests import Request, clear, pending, post
from distckpt.policy.schedule import Ballot, Schedule, Verdict
from distckpt.policy.stop import Signals, seconds_left

__all__ = [
    "Ballot",
    "Keep",
    "Request",
    "Saved",
    "Schedule",
    "Signals",
    "Verdict",
    "best",
    "clear",
    "kept",
    "pending",
    "post",
    "protected",
    "seconds_left",
]
