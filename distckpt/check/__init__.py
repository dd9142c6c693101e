"""`distckpt check`: try out what a job's checkpoints depend on, before the job starts."""

from distckpt.check.findings import Finding, Report
from distckpt.check.steps import check, check_on

__all__ = ["Finding", "Report", "check", "check_on"]
