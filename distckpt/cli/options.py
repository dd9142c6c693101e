"""The arguments and options that several commands share."""

from enum import Enum
from typing import Annotated, Any

from typer import Argument, BadParameter, Option
from typer.core import TyperCommand


class Command(TyperCommand):
    """Refuses to choose a checkpoint twice. The parser alone would take the last `--step` and say nothing."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option in given:
            if option.name in ("step", "metric", "mode") and not option.multiple and given.count(option) > 1:
                raise BadParameter(f"--{option.name} was given {given.count(option)} times, but {self.name} takes one")
        return super().parse_args(ctx, args)


class Direction(str, Enum):
    min = "min"
    max = "max"


Folders = Annotated[
    list[str], Argument(metavar="DIR...", help="A run folder, a step folder or a URL, or the folders of several nodes.")
]
Sources = Annotated[
    list[str], Argument(metavar="SRC...", help="A checkpoint of any format, or the folders of several nodes.")
]
Step = Annotated[str | None, Option("--step", metavar="N|best", help="The checkpoint to take.")]
Metric = Annotated[str | None, Option("--metric", help="What makes a checkpoint best. By default, as the run's Keep.")]
Mode = Annotated[Direction | None, Option("--mode", help="Whether the lowest or the highest value is best.")]
Rank = Annotated[int | None, Option(min=0, help="Whose values to take, where the ranks had different ones.")]
Entry = Annotated[str | None, Option("--entry", help="The entry that holds the weights. By default, the model.")]
Dtype = Annotated[str | None, Option("--dtype", help="Convert floats to float32, float16, bfloat16 or float64.")]
DryRun = Annotated[bool, Option("--dry-run", help="Say what would happen, and change nothing.")]
Json = Annotated[bool, Option("--json", help="Print JSON, for scripts.")]
