"""In a rank that has just been forked: run the script as a new `python -u` would."""

import multiprocessing
import os
import runpy
import sys
import tempfile
from importlib.machinery import SourceFileLoader
from types import TracebackType

from distckpt.launcher.variables import VariableGuard


def run(command: list[str], environment: dict[str, str]) -> None:
    """`command` is `python -u SCRIPT ...` or `python -u -m MODULE ...`.

    However the script ends, the interpreter then ends as it always does: it joins threads, runs `atexit` functions
    and sets the exit status.
    """
    os.environ.clear()
    os.environ.update(environment)
    _forget_the_server()
    sys.orig_argv = list(command)
    VariableGuard(command).install()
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
    import numpy
    import torch

    torch.default_generator.seed()
    numpy.random.seed()
    multiprocessing.current_process().authkey = os.urandom(32)
    tempfile.tempdir = None  # the script may yet set TMPDIR
    names = vars(sys.modules["__main__"])
    for name in [name for name in names if not name.startswith("__")]:
        del names[name]


def _run_file(path: str) -> None:
    names, loader = vars(sys.modules["__main__"]), SourceFileLoader("__main__", path)
    names.update(__file__=path, __cached__=None, __loader__=loader)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), names)


def _hide_our_frames() -> None:
    """Have the traceback of the exception that is on its way begin in the script."""
    hook = sys.excepthook

    def show(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        traceback = traceback and traceback.tb_next  # the server's `-c`
        while traceback and traceback.tb_frame.f_globals.get("__package__") == __package__:
            traceback = traceback.tb_next
        sys.excepthook = hook
        hook(kind, error.with_traceback(traceback), traceback)

    sys.excepthook = show
