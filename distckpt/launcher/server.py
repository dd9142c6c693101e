"""The fork server: a process that imports what the ranks have imported, and forks a rank whenever the launcher asks.

The launcher sends `[module, variables]` for an import, and three descriptors for a rank: a link, stdout and stderr. On
the link follow the rank's command and environment. The answer is its pid, or `[module, reason]` if a fork is not safe.
"""

import gc
import json
import os
import socket
import sys
import time
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from distckpt.launcher import messages, script
from distckpt.launcher.imports import Variables

PROCESS_NAME = "distckpt-server"  # in `top` and `pgrep`, since forked ranks have the same command line
_NAME_FILE = Path("/proc/self/comm")
# Open once the driver for CUDA, ROCm or XPU has been initialised. No driver works in a fork after that.
_DRIVER_FILES = ("/dev/nvidia-uvm", "/dev/kfd", "/dev/dri/")


def main(control_fd: str, *_: str) -> None:
    """Returns only in a rank, when its script has ended."""
    pythons_name, own_modules = _NAME_FILE.read_text().removesuffix("\n"), set(sys.modules)
    _NAME_FILE.write_text(PROCESS_NAME)
    with socket.socket(fileno=int(control_fd)) as control:
        (link_fd, stdout, stderr), variables = _serve(control)
    _NAME_FILE.write_text(pythons_name)
    command, environment = _answer(link_fd, os.getpid())
    for source, target in ((stdout, 1), (stderr, 2)):
        os.dup2(source, target)
        os.close(source)
    preloaded = {name: module for name, module in sys.modules.items() if name not in own_modules}
    script.run_forked(command, environment, preloaded, variables)


def _serve(control: socket.socket) -> tuple[list[int], Variables]:
    """Returns in each new rank: the descriptors of its request, and the variables that were set for torch."""
    variables: Variables = {}
    refusal: tuple[str, str] | None = None
    while True:
        text, descriptors, _, _ = socket.recv_fds(control, messages.LONGEST_MESSAGE, 3)
        if not text:
            os._exit(0)  # The launcher has ended. torch's exit functions are the ranks' business.
        if not descriptors:
            module, changed = json.loads(text)
            variables = changed if module == "torch" else variables
            _preload(module, changed)
            if not refusal and (reason := _why_unsafe()):
                refusal = module, reason
            continue
        if refusal:
            _answer(descriptors.pop(0), refusal)
        elif child := os.fork():
            os.waitpid(child, 0)
        else:
            _become_orphan()
            os.setsid()  # torchrun signals a rank's whole process group
            return descriptors, variables
        for descriptor in descriptors:
            os.close(descriptor)


def _answer(link_fd: int, answer: object) -> tuple[list[str], dict[str, str]]:
    with socket.socket(fileno=link_fd) as link, link.makefile() as lines:
        command, environment = json.loads(lines.readline())
        link.sendall(json.dumps(answer).encode() + b"\n")
    return command, environment


def _preload(module: str, variables: Variables) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or `torch.cuda.is_available()` would initialise the driver
    import_module(module)
    import_module("numpy.random")  # each rank seeds it
    # The compiler's exit function imports this. An import so late turns the status after a KeyboardInterrupt into 1.
    if "torch._dynamo" in sys.modules and find_spec("tabulate"):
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
            return f"has opened {path}, and a GPU's driver does not survive a fork"
    patience = time.monotonic() + 1  # a thread that has been joined is still listed for a moment
    while len(os.listdir("/proc/self/task")) > 1:
        if time.monotonic() > patience:
            return "has started a thread, which would not survive a fork"
        time.sleep(0.01)
    return None


def _become_orphan() -> None:
    """Go on in a child, once the launcher has adopted it."""
    parent = os.getpid()
    if os.fork():
        os._exit(0)
    while os.getppid() == parent:
        time.sleep(0.001)
