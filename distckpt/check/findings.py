"""What a check finds, and the remedies for storage's errors."""

import errno
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from distckpt.comm import Group
from distckpt.comm.ranks import describe
from distckpt.version import __version__

OK, WARNING, FAILED = "ok", "warning", "failed"

_RIGHTS = "Give the job's user the rights to list, read, write and delete there, or choose another place."
_ROOM = "Free some space or raise the quota, or choose another place."
_REMEDIES: dict[int | None, str] = {
    errno.EACCES: _RIGHTS,
    errno.EPERM: _RIGHTS,
    errno.EROFS: "Mount the filesystem for writing, or choose another folder.",
    errno.ENOSPC: _ROOM,
    errno.EDQUOT: _ROOM,
    errno.ENOTDIR: "A file is in the way. Move it, or correct the path.",
    errno.ENOLINK: "Mount the volume that the link leads to.",
    errno.ENXIO: "Create the bucket, or correct the URL or the endpoint.",
    errno.EHOSTUNREACH: "Correct the endpoint, or allow connections to it from every node.",
}


@dataclass(frozen=True)
class Finding:
    """The outcome of one trial. With the status FAILED a job would fail, and with WARNING it is at risk or slow."""

    name: str
    status: str
    text: str
    remedy: str | None = None
    values: dict[str, float] = field(default_factory=dict)  # the numbers in `text`, in bytes and seconds


@dataclass(frozen=True)
class Disk:
    """Folders that turned out to be one."""

    paths: list[str]
    hosts: list[str]
    ranks: list[int]


@dataclass
class Report:
    """Filled in as the check goes on. Equal on all ranks, unless they have lost each other."""

    world_size: int
    size: int | None  # of one checkpoint
    findings: dict[str, list[Finding]] = field(default_factory=dict)  # by subject, such as "directory"
    disks: list[Disk] = field(default_factory=list)
    version: str = __version__

    @property
    def ok(self) -> bool:
        return not any(map(any_failed, self.findings.values()))

    def add(self, subject: str, *findings: Finding) -> None:
        self.findings.setdefault(subject, []).extend(findings)

    def value(self, subject: str, name: str) -> float | None:
        """A number that was measured, if the check got that far."""
        return next((each.values[name] for each in self.findings.get(subject, ()) if name in each.values), None)


def any_failed(findings: Iterable[Finding]) -> bool:
    return any(finding.status == FAILED for finding in findings)


def failure(name: str, error: BaseException, remedy: str | None = None) -> Finding:
    """Unless a remedy is given, it follows from the number of the error, or of the OSError that caused it."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OSError):
        cause = cause.__cause__
    remedy = remedy or _REMEDIES.get(cause.errno if cause else None, "Correct that, or choose another place.")
    return Finding(name, FAILED, (isinstance(error, OSError) and error.strerror) or str(error), remedy)


def gather(group: Group, name: str, produce: Callable[[], Iterable[Finding]]) -> list[Finding]:
    """Collective. All ranks' findings. Equal ones merge, a problem names its ranks, and no "ok" stands beside one."""
    found = group.all_gather(name, produce).with_ranks(Finding)
    problems = {finding.name for finding, _ in found if finding.status != OK}
    return [
        finding
        if finding.status == OK or ranks == group.everyone
        else replace(finding, text=f"{describe(ranks)}: {finding.text}")
        for finding, ranks in found
        if finding.status != OK or finding.name not in problems
    ]


def format_seconds(seconds: float) -> str:
    if seconds < 1:
        return f"{1000 * seconds:.{1 if seconds < 0.01 else 0}f} ms"
    return f"{seconds:.{1 if seconds < 10 else 0}f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
