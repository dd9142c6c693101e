"""The `verify` command: every copy of every file against its checksums."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from typer import Exit, Option

from distckpt.cli import display
from distckpt.cli.options import Folders, Json, Metric, Mode, Step
from distckpt.cli.view import View
from distckpt.errors import CheckpointError, CheckpointNotFoundError
from distckpt.format.manifest import Commit
from distckpt.run import verify as library
from distckpt.run.catalog import Catalog
from distckpt.run.folder import shard_name
from distckpt.run.run import Run
from distckpt.run.stored import StoredCheckpoint


@dataclass
class _Outcome:
    status: str
    nbytes: int
    problems: dict[str, str]  # by file
    non_finite: list[dict[str, Any]]
    repaired: list[str] = field(default_factory=list)


def verify(
    folders: Folders,
    step: Step = None,
    metric: Metric = None,
    mode: Mode = None,
    finite: Annotated[bool, Option("--finite", help="Also report tensors that hold NaN or inf.")] = False,
    repair: Annotated[
        bool, Option("--repair", help="Write damaged and missing files anew, from good copies in the named folders.")
    ] = False,
    json: Json = False,
) -> None:
    """Check every checksum of every checkpoint, or of one. The status is 1 if anything is damaged."""
    view = View.of(folders)
    one = step is not None or metric or mode
    commits = [view.choose(step, metric, mode)] if one else view.catalog.commits
    damage = {} if one else library.unreadable_manifests(view.run, view.catalog)
    if not commits and not damage:
        raise CheckpointNotFoundError(f"{view.run.where} holds no distckpt checkpoint")
    results: list[dict[str, Any]] = []
    non_finite, repaired = [], []
    for commit in commits:
        outcome, findings = _check(view.run, view.catalog, commit, finite)
        if repair and outcome.status != "removed meanwhile":
            outcome = _repair(view, commit, outcome, findings, finite)
        damage |= outcome.problems
        non_finite += outcome.non_finite
        repaired += outcome.repaired
        results.append({"step": commit.step, "status": outcome.status, "nbytes": outcome.nbytes})
    ok = not damage and not non_finite
    if json:
        damaged = [{"file": file, "problem": problem} for file, problem in damage.items()]
        document = {"ok": ok, "checkpoints": results, "damaged": damaged, "non_finite": non_finite if finite else None}
        display.emit({**document, "repaired": repaired} if repair else document)
    else:
        rows = [(each["step"], display.size(each["nbytes"]), each["status"]) for each in results]
        display.table([">step", ">read", "status"], rows)
        display.table([">step", "tensor", ">NaN", ">inf"], [list(tensor.values()) for tensor in non_finite])
        for line in (*(f"repaired {file}" for file in repaired), *damage.values()):
            display.say(line)
    raise Exit(0 if ok else 1)


def _check(run: Run, catalog: Catalog, commit: Commit, finite: bool) -> tuple[_Outcome, library.Findings]:
    censuses = []

    def count_non_finite(stored: StoredCheckpoint) -> library.Inspect:
        from distckpt.cli.finite import Census

        censuses.append(Census(stored.manifest))
        return censuses[0].look

    with display.progress(f"step {commit.step}") as report:
        findings = library.verify(run, catalog, commit, count_non_finite if finite else None, report)
    tensors = [{"step": commit.step, **row} for census in censuses for row in census.rows()]
    if findings.problems and commit.id not in run.survey_folders([catalog.folders[commit.id]]).folders:
        return _Outcome("removed meanwhile", findings.nbytes, {}, tensors), findings
    status = "damaged" if findings.problems else "not finite" if tensors else "ok"
    return _Outcome(status, findings.nbytes, findings.problems, tensors), findings


def _repair(view: View, commit: Commit, before: _Outcome, findings: library.Findings, finite: bool) -> _Outcome:
    """Whatever is written is read again, so that "repaired" is a finding too."""
    try:
        if not library.repair(view.run, view.catalog, commit, findings):
            return before
    except CheckpointError as error:
        display.complain("warning", f"step {commit.step} could not be wholly repaired: {error}")
    catalog = view.run.survey_folders([view.catalog.folders[commit.id]])
    if commit.id not in catalog.folders:
        return _Outcome("removed meanwhile", before.nbytes, {}, [])
    after, _ = _check(view.run, catalog, commit, finite)
    added = sorted(_shard_files(view.run, catalog, commit) - _shard_files(view.run, view.catalog, commit))
    after.repaired = [file for file in dict.fromkeys([*before.problems, *added]) if file not in after.problems]
    if after.status == "ok":
        after.status = "repaired"
    return after


def _shard_files(run: Run, catalog: Catalog, commit: Commit) -> set[str]:
    return {
        run.folders[place].storage.path(shard_name(catalog.folders[commit.id], commit.id, number))
        for number, places in enumerate(catalog.holders(commit, any_size=True))
        for place in places
    }
