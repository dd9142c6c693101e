"""The `check` command."""

from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Exit, Option

from distckpt.cli import display
from distckpt.cli.options import Json
from distckpt.comm.ranks import describe, mask_of
from distckpt.errors import InvalidArgumentError
from distckpt.redaction import redact
from distckpt.sizes import parse_size

if TYPE_CHECKING:
    from distckpt.check import Report


def check(
    directory: Annotated[str, Argument(metavar="DIR", help="The job's run folder or URL. It need not exist.")],
    mirror: Annotated[str | None, Option(metavar="URL", help="The job's mirror.")] = None,
    size: Annotated[
        str | None, Option("--size", metavar="SIZE", help="Of one checkpoint, like 40GB. By default, the newest's.")
    ] = None,
    timeout: Annotated[float, Option(min=1, metavar="SECONDS", help="The longest wait for a rank or storage.")] = 60,
    json: Json = False,
) -> None:
    """Say whether checkpointing will work here, and what it will cost. The status is 1 if a job would fail."""
    try:
        nbytes = None if size is None else parse_size(size)
    except InvalidArgumentError as error:
        raise BadParameter(str(error)) from None
    from distckpt.check import check

    locations = {"directory": redact(directory), "mirror": mirror and redact(mirror)}
    show = partial(_emit if json else _print, locations)
    raise Exit(0 if check(directory, mirror=mirror, size=nbytes, timeout=timeout, show=show).ok else 1)


def _emit(locations: dict[str, str | None], report: "Report") -> None:
    findings = [{"subject": subject, **asdict(each)} for subject, found in report.findings.items() for each in found]
    display.emit({"ok": report.ok, **locations, **asdict(report), "findings": findings})
    print(end="", flush=True)  # before a launcher ends this rank, for another's exit status


def _print(locations: dict[str, str | None], report: "Report") -> None:
    print(f"distckpt {report.version}\n")
    for subject, findings in report.findings.items():
        display.say(f"{subject} {locations.get(subject) or ''}".rstrip())
        for finding in findings:
            status = finding.status.upper() if finding.status == "failed" else finding.status
            display.say(f"  {status:<8} {finding.name:<18} {' '.join(finding.text.splitlines())}")
            if finding.remedy:
                display.say(f"{'':<30}-> {finding.remedy}")
        print()
    if report.world_size > 1:
        rows = [(", ".join(d.paths), ", ".join(d.hosts), describe(mask_of(d.ranks))) for d in report.disks]
        display.table(["disk", "hosts", "seen by"], rows)
    if report.size is None and report.ok:
        display.say("With --size, this also says whether the checkpoints fit, and what a save will cost.")
    warnings = sum(each.status == "warning" for findings in report.findings.values() for each in findings)
    verdict = "Checkpointing will work" if report.ok else "A job would fail"
    print(f"{verdict}{f', with {warnings} warning(s)' if warnings and report.ok else ''}.", flush=True)
