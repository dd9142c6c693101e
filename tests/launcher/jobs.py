"""Real launchers, whose ranks run the scripts in this folder."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

SCRIPTS = Path(__file__).parent / "scripts"
OURS = [sys.executable, "-m", "distckpt", "run"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
ONE_NODE = ["--standalone", "--local-addr=127.0.0.1"]


class Job:
    """One launcher. Its output goes to a file in `folder`, where its ranks leave their records too."""

    def __init__(self, process, folder, log):
        self.process, self.folder, self._log = process, folder, log

    @property
    def output(self):
        return self._log.read_text()

    def wait(self):
        return self.process.wait(120)

    def record(self, name):
        """Wait for what a rank writes with `scripts/records.py`."""
        path, deadline = self.folder / f"{name}.json", time.monotonic() + 120
        while not path.exists():
            assert path.exists() or (self.process.poll() is None and time.monotonic() < deadline), self.output
            time.sleep(0.02)
        return json.loads(path.read_text())


@contextmanager
def launched(launcher, folder, *arguments, **variables):
    folder.mkdir(exist_ok=True)
    scratch = tempfile.mkdtemp()  # not in `folder`: a DataLoader's socket there would have too long a path
    environment = {**os.environ, "RECORDS": str(folder), "TMPDIR": scratch, "GLOO_SOCKET_IFNAME": "lo"}
    environment.pop("OMP_NUM_THREADS", None)
    environment.update({"PYTHONPATH": str(Path(__file__).parents[2]), **variables})
    log = folder / f"launcher-{len(list(folder.glob('launcher-*')))}.log"
    with log.open("w") as output:
        command = [*launcher, *map(str, arguments)]
        process = psutil.Popen(command, cwd=SCRIPTS, env=environment, stdout=output, stderr=subprocess.STDOUT)
    try:
        yield Job(process, folder, log)
    finally:
        if process.poll() is None:
            for member in [process, *process.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            process.wait()
        shutil.rmtree(scratch, ignore_errors=True)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def running(processes):
    """Those that have not ended after a generous wait."""
    deadline = time.monotonic() + 10
    while (left := [process for process in processes if _runs(process)]) and time.monotonic() < deadline:
        time.sleep(0.05)
    return left


def _runs(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
