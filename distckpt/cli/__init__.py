"""The `distckpt` command. A command that needs torch imports it when it runs, so that the others start at once."""

import logging
import os
import signal
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from distckpt.cli import checking, contents, copying, display, launching, releases, reporting, upkeep, verification
from distckpt.cli.options import Command
from distckpt.errors import CheckpointError
from distckpt.version import __version__

app = typer.Typer(help="Look at, check, tidy, move and release checkpoints.", add_completion=False)
app.command("list", cls=Command)(contents.list_)
for command in (
    *(contents.show, verification.verify, contents.diff, checking.check, reporting.report),
    *(upkeep.prune, upkeep.pin, upkeep.unpin, upkeep.rollback, copying.copy, upkeep.request),
    *(releases.export, releases.publish, releases.gather),
):
    app.command(cls=Command)(command)
app.command(cls=launching.Unparsed)(launching.run)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"distckpt {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def run(arguments: Sequence[str]) -> int:
    """Run one command and return its exit status. Whatever goes wrong becomes one line on stderr."""
    logger, handler = logging.getLogger("distckpt"), display.Warnings(logging.WARNING)
    logger.addHandler(handler)
    try:
        status = typer.main.get_command(app).main(list(arguments) or ["--help"], "distckpt", standalone_mode=False)
        return int(status or 0)
    except (KeyboardInterrupt, typer.Abort):
        return 128 + signal.SIGINT
    except _Terminated:
        return 128 + signal.SIGTERM
    except Exception as error:
        if hasattr(error, "format_message"):  # click's usage errors, whose class typer does not export
            display.complain("error", f"{error.format_message()} (see --help)")
            return 2
        expected = isinstance(error, CheckpointError | OSError)
        display.complain("error", str(error) if expected else f"{type(error).__name__}: {error}")
        return 1
    finally:
        logger.removeHandler(handler)


def main() -> None:
    signal.signal(signal.SIGTERM, _terminate)
    status = run(sys.argv[1:])
    if status > 128:
        os._exit(status)  # A reading thread may still be inside torch, which would abort the interpreter's shutdown.
    sys.exit(status)


class _Terminated(BaseException):
    """SIGTERM, as an exception, because unwinding removes a half-written output."""


def _terminate(number: int, frame: object) -> None:
    raise _Terminated
