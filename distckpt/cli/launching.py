"""The `run` command."""

from typing import Any

import typer
from typer.core import TyperCommand


class Unparsed(TyperCommand):
    """Leaves every argument to torchrun's parser, `--help` and `--` included."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.args = args
        return args


def run(context: typer.Context) -> int:
    """Start training as torchrun does, with its options, and restart it in about a second."""
    from distckpt.launcher.agent import launch

    return launch(context.args)
