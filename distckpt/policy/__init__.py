"""When to save, what to keep and when to stop. Pure functions of plain data."""

from distckpt.policy.deadline import check_deadline, seconds_left
from distckpt.policy.keep import Candidate, Keep, best, kept, protected
from distckpt.policy.schedule import RankStatus, SaveDecision, Schedule

__all__ = [
    "Candidate",
    "Keep",
    "RankStatus",
    "SaveDecision",
    "Schedule",
    "best",
    "check_deadline",
    "kept",
    "protected",
    "seconds_left",
]
