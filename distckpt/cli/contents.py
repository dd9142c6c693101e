"""The commands that only look: list, show and diff."""

import time
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from distckpt.cli import display
from distckpt.cli.options import Entry, Folders, Json, Metric, Mode, Rank, Sources, Step
from distckpt.cli.view import View, step_number
from distckpt.errors import CheckpointError
from distckpt.format.manifest import Commit
from distckpt.run import requests
from distckpt.run.folder import shard_name
from distckpt.run.labels import set_aside_folders
from distckpt.run.nested import runs_below
from distckpt.run.run import Run
from distckpt.run.stored import StoredCheckpoint
from distckpt.snapshots.inventory import survey_written


def list_(folders: Folders, json: Json = False) -> None:
    """List the checkpoints, oldest commit first, and mark the one that a job would resume."""
    view = View.of(folders)
    catalog, problems = view.catalog, list(view.catalog.problems)
    try:
        line, resumed = {commit.id for commit in catalog.line()}, next(filter(catalog.is_whole, catalog.line()), None)
    except CheckpointError as error:
        line, resumed = set(catalog.folders), None
        problems = sorted({*problems, str(error)})
    checkpoints = []
    for commit in catalog.commits:
        missing = sum(not places for places in catalog.holders(commit))
        status = "diverged" if commit.diverged else "complete" if commit.id in line else "rolled back"
        status = "incomplete" if missing else status
        checkpoints.append(
            {**_summary(view, commit), "status": status, "missing": missing, "resume": commit == resumed}
        )
    snapshots = _snapshots(view)
    unreadable = {name for listing in catalog.listings for name, folder in listing.items() if folder.problem}
    others = [
        {"folder": name, "status": "unreadable" if name in unreadable else "incomplete"} for name in catalog.uncommitted
    ]
    waiting: list[dict[str, Any]] = [
        {"request": each.kind, "age": None if each.posted is None else round(time.time() - each.posted, 3)}
        for folder in view.run.folders.values()
        for each in requests.pending(folder.storage)
    ]
    set_aside = set_aside_folders(view.run)
    runs = [] if checkpoints or snapshots or others else _runs_below(view, problems)
    if json:
        document = {"checkpoints": checkpoints, "snapshots": snapshots, "uncommitted": others, "problems": problems}
        return display.emit({**document, "requests": waiting, "set_aside": set_aside, "runs": runs})
    notes = {"unreadable": "unreadable manifest", "incomplete": "incomplete: being written, or left by a failed save"}
    has_snapshot = any(each["resume"] for each in snapshots)
    rows = [_row(each, _checkpoint_status(each, has_snapshot)) for each in checkpoints]
    rows += [_row(each, _snapshot_status(each)) for each in snapshots]
    rows += [
        (each["folder"][5:-1].lstrip("0") + each["folder"][-1:], *[""] * 5, notes[each["status"]]) for each in others
    ]
    display.table([">step", ">age", ">size", ">ranks", "metrics", "pin", "status"], rows)
    if runs:
        rows = [(each["path"], each["checkpoints"], *_newest(each)) for each in runs]
        display.table(["run", ">checkpoints", ">last step", ">age"], rows)
        display.say(f"{view.run.where} is not a run folder, but holds {len(runs)}: name one to list its checkpoints")
    elif not rows:
        display.say(f"{view.run.where} holds no checkpoint")
    if origin := next((each["origin"] for each in [*checkpoints, *snapshots] if each["resume"]), None):
        display.say(_forked_from(origin))
    for path in set_aside:
        display.say(f"a pinned checkpoint whose step was saved anew is kept in {path}")
    for each in waiting:
        made = "" if each["age"] is None else f", made {display.age(each['age'])} ago,"
        display.say(f"a request to {each['request']}{made} has not been served: `request cancel` takes it back")
    for problem in problems:
        display.complain("warning", problem)


def _snapshots(view: View) -> list[dict[str, Any]]:
    """Those in the run folder that follow its newest commit, oldest first."""
    run, survey = survey_written(view.run, view.catalog)
    resumable, commits = survey.resumable(), {commit.id: commit for commit in survey.files.all_commits}
    snapshots = []
    for note in reversed(survey.inventory.current(view.catalog)):
        if commit := commits.get(note.id):
            given_up = note.id in survey.inventory.given_up
            status = "incomplete" if note not in resumable else "given up" if given_up else "complete"
            resumes = status == "complete" and note == resumable[0]
            snapshots.append({**_summary(View(run, survey.files), commit), "status": status, "resume": resumes})
    return snapshots


def _runs_below(view: View, problems: list[str]) -> list[dict[str, Any]]:
    runs = []
    for folder in view.run.folders.values():
        paths, finished = runs_below(folder.storage)
        if not finished:
            problems.append(f"{folder.storage.url} is too large to search wholly for runs")
        for path in paths:
            try:
                commits = Run.open(path).survey().commits
            except CheckpointError as error:
                problems.append(str(error))
                continue
            step, age = (commits[-1].step, round(time.time() - commits[-1].created, 3)) if commits else (None, None)
            runs.append({"path": path, "checkpoints": len(commits), "step": step, "age": age})
    return runs


def _newest(run: dict[str, Any]) -> tuple[object, str]:
    return (run["step"], display.age(run["age"])) if run["checkpoints"] else ("", "")


def _summary(view: View, commit: Commit) -> dict[str, Any]:
    info = view.run.info(view.catalog, commit)
    age, origin = round(time.time() - commit.created, 3), info.origin and vars(info.origin)
    return {**vars(info), "created": info.created.isoformat(), "age": age, "origin": origin}


def _forked_from(origin: dict[str, Any]) -> str:
    return f"forked from step {origin['step']} of {origin['location']}"


def _checkpoint_status(each: dict[str, Any], has_snapshot: bool) -> str:
    if each["resume"]:
        return "" if has_snapshot else "<- resumes here"
    if each["missing"]:
        return f"{each['status']}: {each['missing']} shard(s) not here"
    return "" if each["status"] == "complete" else str(each["status"])


def _snapshot_status(each: dict[str, Any]) -> str:
    if each["resume"]:
        return "snapshot <- resumes here"
    return "snapshot" if each["status"] == "complete" else f"snapshot: {each['status']}"


def _row(each: dict[str, Any], status: str) -> tuple[object, ...]:
    sizes = display.age(each["age"]), display.size(each["nbytes"]), each["world_size"]
    return each["step"], *sizes, display.scores(each["metrics"]), "pinned" if each["pinned"] else "", status


def show(
    sources: Sources,
    step: Step = None,
    metric: Metric = None,
    mode: Mode = None,
    entry: Annotated[str | None, Option(help="Only this entry, or what is under this dotted name.")] = None,
    json: Json = False,
) -> None:
    """Show a checkpoint's entries, tensors, values and files. Reads other people's formats too."""
    from distckpt.publish.describe import brief, describe, foreign_files, is_run
    from distckpt.publish.sources import open_any

    if len(sources) > 1 or is_run(sources[0]):
        view = View.of(sources)
        commit = view.choose(step, metric, mode)
        source, about, files = open_any(sources, commit.step), _summary(view, commit), _files(view, commit)
    else:
        source = open_any(sources, step_number(sources, step, metric, mode))
        about, files = {"path": source.label}, foreign_files(sources[0])
    found = describe(source, entry)
    if json:
        return display.emit({"format": source.format, **about, **found, "files": files})
    display.say(f"{about['path']} ({source.format})")
    if "step" in about:
        pinned = " pinned" if about["pinned"] else ""
        facts = f"step {about['step']}, saved {display.age(about['age'])} ago by {about['world_size']} rank(s)"
        display.say(f"{facts}{pinned and ','}{pinned}  {display.scores(about['metrics'])}".rstrip())
        if about["origin"]:
            display.say(_forked_from(about["origin"]))
    print()
    rows: list[Any] = [(each["name"], each["tensors"], display.size(each["nbytes"])) for each in found["entries"]]
    display.table(["entry", ">tensors", ">size"], rows)
    rows = [
        (
            each["name"],
            each["dtype"],
            each["shape"],
            f"= {each['tied_to']}" if each["tied_to"] else display.size(each["nbytes"]),
            "" if each["value"] is None else each["value"],
        )
        for each in found["tensors"]
    ]
    display.table(["tensor", "dtype", "shape", ">size", "value"], rows)
    display.table(["name", "value"], [(name, brief(value)) for name, value in found["values"].items()])
    display.table(["file", ">size", ">copies"], [(f["name"], display.size(f["nbytes"]), f["copies"]) for f in files])


def _files(view: View, commit: Commit) -> list[dict[str, Any]]:
    shards = zip(
        StoredCheckpoint.fetch(view.run, view.catalog, commit).manifest.shards,
        view.catalog.holders(commit),
        strict=True,
    )
    return [
        {"name": shard_name("", commit.id, number), "nbytes": shard.size, "copies": len(places)}
        for number, (shard, places) in enumerate(shards)
    ]


def diff(
    a: Annotated[str, Argument(metavar="A", help="A checkpoint of any format.")],
    b: Annotated[str, Argument(metavar="B", help="The one to compare it with.")],
    step: Annotated[list[str] | None, Option(metavar="N|best", help="Once for both, or twice: A's, then B's.")] = None,
    metric: Metric = None,
    mode: Mode = None,
    entry: Entry = None,
    rank: Rank = None,
    everything: Annotated[bool, Option("--all", help="Compare every entry's tensors, not only the weights.")] = False,
    top: Annotated[int, Option(min=0, help="How many of the largest changes to show in the table.")] = 10,
    with_a: Annotated[list[str] | None, Option(metavar="DIR", help="A's folder on another node. May repeat.")] = None,
    with_b: Annotated[list[str] | None, Option(metavar="DIR", help="B's folder on another node. May repeat.")] = None,
    json: Json = False,
) -> None:
    """Compare the weights of two checkpoints: what was added, removed or reshaped, and what changed most."""
    from distckpt.publish.compare import compare
    from distckpt.publish.describe import is_run
    from distckpt.publish.pairing import pair
    from distckpt.publish.sources import open_any

    if step and len(step) > 2:
        raise BadParameter("give --step once for both checkpoints, or twice")
    sides, sources, runs = [], [[a, *(with_a or ())], [b, *(with_b or ())]], [is_run(a), is_run(b)]
    steps = (step[0], step[-1]) if step else (None, None)
    for folders, wanted, of_run in zip(sources, steps, runs, strict=True):
        # Between a run and a file, a step can only be the run's.
        number = step_number(folders, wanted, metric, mode) if of_run or not any(runs) else None
        sides.append(open_any(folders, number, rank))
    with display.progress("comparing") as report:
        found = compare(*pair(sides[0], sides[1], entry, everything), report)
    if json:
        return display.emit(found)
    kinds = "added", "removed", "reshaped", "retyped"
    display.table(
        ["change", "tensor", "in A", "in B"],
        [
            (kind, each["name"], *(_signature(each.get(side)) for side in "ab"))
            for kind in kinds
            for each in found[kind]
        ],
    )
    rows = [
        (c["name"], f"{c['max_abs']:.4g}", f"{c['relative']:.4g}", f"{c['values']:,}") for c in found["changed"][:top]
    ]
    display.table(["tensor", ">largest change", ">relative (L2)", ">values changed"], rows)
    for each in found["tied"]:
        display.say(f"{each['name']} is tied to {each['to']}, and {each['once_in'].upper()} stores only that")
    counts = [f"{len(found[kind])} {kind}" for kind in (*kinds, "changed") if found[kind]]
    display.say(", ".join([*counts, f"{found['equal']} equal"]))


def _signature(kind: dict[str, Any] | None) -> str:
    return f"{kind['dtype']} {kind['shape']}" if kind else ""
