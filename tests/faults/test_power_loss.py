"""Cut the power before every change to the disks: what was not fsynced may be lost, in any combination."""

import os
import random
import re
import threading
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest

from tests.support.faults import Job, run_threads
from tests.support.ranks import run_ranks

FIRST_SAVE = re.compile(r"first\.\w+\.tmp")
SAVES = [(1, 1), (2, 2), (2, 3)]  # (step, mark): a first save, one that prunes, and one that replaces


class Journal:
    """Follows what fsync has promised: a file's bytes by inode, and a folder's names."""

    def __init__(self, root, stack):
        self.root, self.stack = root, stack
        self.acknowledged = 0
        self.images = {}  # what the disks may hold -> the newest mark that had been acknowledged
        self.lock, self.random = threading.Lock(), random.Random(0)
        self.data, self.names, self.held = {}, {}, set()
        for name in ("fsync", "replace", "unlink", "rmdir"):
            stack.enter_context(mock.patch.object(os, name, self.wrap(name, getattr(os, name))))

    def wrap(self, name, real):
        def call(target, *args):
            if ".distckpt-attempts" in str(target):  # written at any time, and no part of a checkpoint
                return real(target, *args)
            with self.lock:
                real(target, *args)
                if name == "fsync":
                    path = Path(os.readlink(f"/proc/self/fd/{target}"))
                    if path.is_dir():
                        self.names[path] = self.entries(path) if path.is_relative_to(self.root) else {}
                    elif ".distckpt" not in path.name:
                        self.data[os.fstat(target).st_ino] = path.read_bytes()
                self.cut()

        return call

    def entries(self, folder):
        """Names, with an inode for a file and None for a folder."""
        paths = [path for path in folder.iterdir() if ".distckpt" not in path.name] if folder.is_dir() else []
        found = {path.name: None if path.is_dir() else path.stat().st_ino for path in paths}
        for name, inode in found.items():
            if inode and inode not in self.held:  # kept open, so that its number is not used again
                self.held.add(inode)
                self.stack.enter_context(open(folder / name, "rb"))  # noqa: SIM115
        return {name: inode for name, inode in found.items() if not name.endswith(".tmp") or FIRST_SAVE.fullmatch(name)}

    def image(self, folder, takes_effect):
        promised, now = self.names.get(folder, {}), self.entries(folder)
        for name in sorted({*promised, *now}):
            side = now if takes_effect(name, name in now) else promised
            if name in side and side[name] is None:
                yield from self.image(folder / name, takes_effect)
            elif name in side:
                yield str((folder / name).relative_to(self.root)), self.data.get(side[name], b"")

    def cut(self):
        for takes_effect in (
            lambda name, exists: False,
            lambda name, exists: True,
            lambda name, exists: not exists,  # removals overtake everything else
            lambda name, exists: exists == (name == "manifest.json"),  # manifests come early and go late
            lambda name, exists: self.random.random() < 0.5,
        ):
            self.images[tuple(self.image(self.root, takes_effect))] = self.acknowledged


def restart(rank, cases, disks):
    marks = []
    for root in cases:
        with Job(root / disks[rank]) as job:
            marks.append(job.get())
    return marks


@pytest.mark.parametrize("disks", ["aa", "ab"])
def test_whatever_was_acknowledged_survives(tmp_path, disks):
    (root := tmp_path / "live").mkdir()

    def train(rank):
        with Job(root / disks[rank], keep=1) as job:
            for step, mark in SAVES:
                job.put(step, mark).result()
                with journal.lock:
                    journal.acknowledged = max(journal.acknowledged, mark)
                    journal.cut()

    with ExitStack() as stack:
        journal = Journal(root, stack)
        run_threads(2, train)
    cases = [tmp_path / str(number) for number in range(len(journal.images))]
    for case, image in zip(cases, journal.images, strict=True):
        for name, data in image:
            (case / name).parent.mkdir(parents=True, exist_ok=True)
            (case / name).write_bytes(data)

    marks, others = run_ranks(2, restart, cases, disks)
    assert marks == others
    assert set(marks) == {0, 1, 2, 3}
    for case, mark, acknowledged in zip(cases, marks, journal.images.values(), strict=True):
        assert mark in (acknowledged, acknowledged + 1), case
