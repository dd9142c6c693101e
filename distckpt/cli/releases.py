"""The commands that turn checkpoints into released models: export, publish and gather."""

from enum import Enum
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from distckpt.cli import display
from distckpt.cli.options import Direction, Dtype, Entry, Json, Metric, Mode, Rank, Sources, Step
from distckpt.cli.view import View, step_number


class Format(str, Enum):
    safetensors = "safetensors"
    pth = "pth"


def export(
    sources: Sources,
    out: Annotated[str, Argument(metavar="OUT", help="A folder for Hugging Face, or a .pth or .safetensors file.")],
    step: Step = None,
    metric: Metric = None,
    mode: Mode = None,
    average: Annotated[int | None, Option(min=1, metavar="N", help="The mean of the last N, up to --step.")] = None,
    entry: Entry = None,
    dtype: Dtype = None,
    max_shard_size: Annotated[str, Option(metavar="SIZE", help="The most that one file of a folder holds.")] = "5GB",
    config: Annotated[str | None, Option(metavar="FILE", help="A config.json, in place of the run's own.")] = None,
    trained_only: Annotated[bool, Option("--trained-only", help="Accept that Trainable left weights out.")] = False,
    rank: Rank = None,
    json: Json = False,
) -> None:
    """Write one entry's weights as Hugging Face safetensors, or as a .pth."""
    from distckpt.publish import export
    from distckpt.publish.average import commits_to_average

    number = step_number(sources, step, metric, mode)
    steps = [commit.step for commit in commits_to_average(View.of(sources).run, number, average)] if average else []
    with display.progress("exporting") as report:
        files = export(
            *(sources, out),
            step=steps[-1] if steps else number,
            average=average,
            entry=entry,
            dtype=dtype,
            max_shard_size=max_shard_size,
            config=config,
            trained_only=trained_only,
            rank=rank,
            progress=report,
        )
    if json:
        return display.emit({"files": [_describe(file) for file in files]} | ({"averaged": steps} if steps else {}))
    if steps:
        display.say(f"the mean of steps {', '.join(map(str, steps))}")
    display.table(["file", ">size"], [(file, display.size(file.stat().st_size)) for file in files])


def publish(
    sources: Sources,
    out: Annotated[str, Argument(metavar="OUT", help="The name before the hash; end it in .pth for that format.")],
    step: Step = None,
    metric: Metric = None,
    mode: Mode = None,
    entry: Entry = None,
    dtype: Dtype = None,
    json: Json = False,
) -> None:
    """Write the weights and nothing else, reproducibly, with their hash in the file's name."""
    from distckpt.publish import publish

    number = step_number(sources, step, metric, mode)
    with display.progress("publishing") as report:
        file = publish(sources, out, step=number, entry=entry, dtype=dtype, progress=report)
    display.emit(_describe(file)) if json else display.say(file)


def _describe(file: Path) -> dict[str, object]:
    return {"file": file, "nbytes": file.stat().st_size}


def gather(
    root: Annotated[
        str, Argument(metavar="ROOT", help="A folder or URL with distckpt runs or OpenMMLab work folders.")
    ],
    out: Annotated[str, Argument(metavar="OUT", help="The folder for the models and model_info.json.")],
    metric: Annotated[list[str], Option(help="What makes a checkpoint best. Further ones break ties.")],
    mode: Annotated[list[Direction] | None, Option(help="Once, or once for each metric.")] = None,
    entry: Entry = None,
    dtype: Dtype = None,
    format: Annotated[Format, Option(help="The format of the published files.")] = Format.safetensors,
    json: Json = False,
) -> None:
    """Publish the best checkpoint of every run under a folder, with its config and logs."""
    from distckpt.publish import gather

    modes = [each.value for each in mode] if mode else None
    with display.progress("publishing") as report:
        gathered = gather(root, out, metric, mode=modes, entry=entry, dtype=dtype, format=format.value, progress=report)
    if json:
        display.emit(gathered.plain())
    else:
        rows = [
            (
                model.run,
                f"{model.unit} {model.number}",
                ", ".join(f"{mode} {name}={model.results[name]:.6g}" for name, mode in model.ranked_by.items()),
                model.file,
            )
            for model in gathered.models
        ]
        display.table(["run", "checkpoint", "chosen by", "file"], rows)
        display.table(["skipped", "reason"], gathered.skipped.items())
    if not gathered.models:
        display.complain("error", "every run was skipped, so nothing was written")
        raise Exit(1)
