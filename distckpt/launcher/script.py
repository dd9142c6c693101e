"""In a rank: run the script as `python -u` would."""

import importlib
import os
import runpy
import sys
from collections.abc import Mapping
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType

from distckpt.launcher.imports import ImportReporter, Preloaded, Variables


def main(*command: str) -> None:
    """In a new Python. `command` is `python -u SCRIPT ...` or `python -u -m MODULE ...`."""
    sys.meta_path.insert(0, ImportReporter())
    _run(list(command))


def run_forked(
    command: list[str], environment: dict[str, str], modules: Mapping[str, ModuleType], variables: Variables
) -> None:
    """In a fork of the server, which has imported `modules` with `variables` set."""
    os.environ.clear()
    os.environ.update(environment)
    _forget_the_server()
    reporter, folder = ImportReporter(), os.getcwd()

    def start_again_if_variables_differ() -> None:
        if reporter.report_torch() != variables:  # The launcher sees that too, and forks no more.
            os.chdir(folder)
            os.execve(command[0], command, environment)

    preloaded = Preloaded(modules, start_again_if_variables_differ)
    sys.meta_path.insert(0, reporter)
    preloaded.hide()
    try:
        _run(command)
    finally:
        preloaded.reveal()  # for torch's exit functions


def _run(command: list[str]) -> None:
    """However the script ends, Python then ends as it always does: with threads, `atexit` and the exit status."""
    names = vars(sys.modules["__main__"])
    for name in [name for name in names if not name.startswith("__")]:
        del names[name]
    sys.orig_argv = list(command)
    try:
        if command[2] == "-m":
            sys.argv = ["-m", *command[4:]]
            runpy._run_module_as_main(command[3])  # type: ignore[attr-defined]  # what `python -m` calls
        else:
            sys.argv = command[2:]
            _run_file(os.path.join(os.getcwd(), command[2]))
    except SystemExit:
        raise
    except BaseException:
        _hide_our_frames()
        raise


def _forget_the_server() -> None:
    """Draw again what a new process would have drawn for itself. Python does so for `random`."""
    import multiprocessing
    import tempfile

    import numpy
    import torch

    torch.default_generator.seed()
    numpy.random.seed()
    multiprocessing.current_process().authkey = os.urandom(32)
    tempfile.tempdir = None  # the script may yet set TMPDIR
    importlib.invalidate_caches()  # folders on the path may have changed


def _run_file(path: str) -> None:
    names, loader = vars(sys.modules["__main__"]), SourceFileLoader("__main__", path)
    names.update(__file__=path, __cached__=None, __loader__=loader)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), names)


def _hide_our_frames() -> None:
    """Have the traceback of the exception that is on its way begin in the script."""
    hook = sys.excepthook

    def show(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        traceback = traceback and traceback.tb_next  # the launcher's `-c`
        while traceback and traceback.tb_frame.f_globals.get("__package__") == __package__:
            traceback = traceback.tb_next
        sys.excepthook = hook
        hook(kind, error.with_traceback(traceback), traceback)

    sys.excepthook = show
