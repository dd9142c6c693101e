"""Progress on a real terminal, while storage is held up until the bar has been seen."""

import os
import pty
import random
import re
import threading
from unittest import mock

from distckpt import progress
from tests.monitor.jobs import wait_until
from tests.support.faults import Job, intercepted
from tests.support.ranks import run_ranks


class Terminal:
    """Takes over this process's stderr."""

    def __init__(self):
        self._output = bytearray()
        self._screen, device = pty.openpty()
        os.environ.update(TERM="xterm", COLUMNS="120")
        os.dup2(device, 2)
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        while True:
            self._output += os.read(self._screen, 4096)

    def text(self):
        return re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", self._output.decode(errors="replace"))

    def wait_for(self, pattern):
        wait_until(lambda: re.search(pattern, self.text()))


def _save_and_resume(_, folder):
    terminal, size = Terminal(), 1 << 20
    progress.DELAY_SECONDS = 1000
    with Job(folder, size=size) as job:
        before = random.getstate()
        job.resume()
        job.put(1, blocking=True)
        assert random.getstate() == before
    terminal.wait_for("Saved step 1")
    quick = terminal.text()

    progress.DELAY_SECONDS = 0
    read = os.preadv

    def slow_write(call, path):
        terminal.wait_for(r"Saving step 2 .*/4\.2 MB" if "safetensors" in path else "Waiting for the checkpoints")

    def slow_read(file, buffers, offset):
        if len(buffers[0]) >= size:
            terminal.wait_for(r"Reading step 2 .*/4\.2 MB")
        return read(file, buffers, offset)

    with Job(folder, size=size) as job:
        job.resume()
        with intercepted(folder, slow_write, ["pwrite"]):
            job.put(2)
            job.wait()
        with mock.patch.object(os, "preadv", slow_read):
            assert job.get() == 2
    return quick, terminal.text()


def test_a_long_wait_or_resume_shows_a_bar_and_a_short_one_does_not(tmp_path):
    ((quick, slow),) = run_ranks(1, _save_and_resume, tmp_path)
    assert [line.split()[1] for line in quick.splitlines()] == ["Starting", "Saved"]
    assert "Saving step 2" in slow and "Reading step 2" in slow


def test_no_bar_goes_into_a_log_file(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    with Job(tmp_path) as job:
        job.resume()
        job.put(1)
    assert all(line.startswith("distckpt: ") for line in capfd.readouterr().err.splitlines())
