"""When to save, what to keep and when to stop. Pure functions of plain data."""

from distckpt.policy.deadline import check_deadline, seconds_left
from distckpt.policy.keep import Keep, Saved, best, kept, protected
from distckpt.policy.schedule import RankStatus, SaveDecision, Schedule

__all__ = [
    "Keep",
    "RankStatus",
    "SaveDecision",
    "Saved",
    "Schedule",
    "best",
    "check_deadline",
    "kept",
    "protected",
    "seconds_left",
]
