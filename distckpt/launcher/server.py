"""The fork server: a process that imports torch once, and then forks a rank whenever the launcher asks."""

import gc
import json
import os
import signal
import socket
import time
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from distckpt.launcher import script

PROCESS_NAME = "distckpt-server"  # in `top` and `pgrep`, since the ranks have the same command line
_NAME_FILE = Path("/proc/self/comm")
# torch imports its compiler when the first optimizer is made, which takes as long again as torch itself.
_PRELOADED = ("numpy.random", "torch", "torch._dynamo", "torch.distributed.fsdp", "distckpt.manager")
# Open once the driver for CUDA, ROCm or XPU has been initialised. No driver works in a fork after that.
_DRIVER_FILES = ("/dev/nvidia-uvm", "/dev/kfd", "/dev/dri/")
_TORCHRUNS_SIGNALS = "SIGTERM,SIGINT,SIGHUP,SIGQUIT"  # where torch is too old to name them in the environment


def main(control_fd: int) -> None:
    """Returns in the server when the launcher has ended, and in a rank when its script has."""
    pythons_name = _NAME_FILE.read_text().removesuffix("\n")
    _NAME_FILE.write_text(PROCESS_NAME)
    with socket.socket(fileno=control_fd) as control:
        _preload()
        reason = _why_unsafe()
        control.sendall(json.dumps(reason).encode() + b"\n")
        descriptors = None if reason else _serve(control)
    if descriptors is None:
        os._exit(0)  # torch's exit functions are the ranks' business
    _NAME_FILE.write_text(pythons_name)
    link_fd, stdout, stderr = descriptors
    with socket.socket(fileno=link_fd) as link, link.makefile() as lines:
        command, environment = json.loads(lines.readline())
        _stop_ignoring(environment.get("TORCHELASTIC_SIGNALS_TO_HANDLE", _TORCHRUNS_SIGNALS))
        link.sendall(b"%d\n" % os.getpid())
    for source, target in ((stdout, 1), (stderr, 2)):
        os.dup2(source, target)
        os.close(source)
    script.run(command, environment)


def _stop_ignoring(names: str) -> None:
    """`nohup` and a script's `&` pass signals on as ignored. torchrun's ranks get the defaults of those it handles."""
    handled = {name.strip() for name in names.split(",")}
    for number in signal.Signals:
        if number.name in handled and signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)


def _preload() -> None:
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or `torch.cuda.is_available()` would initialise the driver
    for name in _PRELOADED:
        import_module(name)
    # The compiler's exit function imports this. An import so late turns the status after a KeyboardInterrupt into 1.
    if find_spec("tabulate"):
        import_module("tabulate")
    gc.collect()
    gc.freeze()  # A collection in a rank would write to every object, and so copy every page.


def _why_unsafe() -> str | None:
    # Libraries that are ready for forks, such as OpenBLAS, end their threads at the first one.
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)
    for descriptor in os.listdir("/proc/self/fd"):
        if (path := os.path.realpath(f"/proc/self/fd/{descriptor}")).startswith(_DRIVER_FILES):
            return f"importing torch has opened {path}, and a GPU's driver does not survive a fork"
    patience = time.monotonic() + 1  # a thread that has been joined is still listed for a moment
    while len(os.listdir("/proc/self/task")) > 1:
        if time.monotonic() > patience:
            return "starting Python or importing torch has started a thread, which would not survive a fork"
        time.sleep(0.01)
    return None


def _serve(control: socket.socket) -> list[int] | None:
    """Returns in each new rank, with the descriptors of its request, and in the server with None at the end."""
    while descriptors := socket.recv_fds(control, 1, 3)[1]:
        if (child := os.fork()) == 0:
            _become_orphan()
            os.setsid()  # torchrun signals a rank's whole process group
            return descriptors
        for descriptor in descriptors:
            os.close(descriptor)
        os.waitpid(child, 0)
    return None


def _become_orphan() -> None:
    """Go on in a child, once the launcher has adopted it."""
    parent = os.getpid()
    if os.fork():
        os._exit(0)
    while os.getppid() == parent:
        time.sleep(0.001)
