"""Local disks: direct I/O and its fall-backs, durability, and odd things in the folder."""

import ctypes
import errno
import fcntl
import mmap
import os
import random
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from distckpt import CheckpointError
from distckpt.storage import aligned_buffer, open_storage

DATA = random.Random(0).randbytes(5 * 4096 + 17)
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's direct I/O and memory advice")


def address(view):
    return ctypes.addressof(ctypes.c_char.from_buffer(view))


def is_direct(descriptor):
    return bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & getattr(os, "O_DIRECT", 0))


def fail(number):
    raise OSError(number, os.strerror(number))


def wrap(monkeypatch, name, wrapper):
    real = getattr(os, name)
    monkeypatch.setattr(os, name, lambda *args, **kwargs: wrapper(real, *args, **kwargs))


def round_trip(folder):
    source, target = aligned_buffer(len(DATA)), aligned_buffer(len(DATA))
    source[:] = DATA
    open_storage(folder).write("step/file", [source[:8192], source[8192:]])
    assert (folder / "step/file").read_bytes() == DATA
    with closing(open_storage(folder).open("step/file")) as reader:
        reader.read_into(0, target)
    assert bytes(target) == DATA
    return source


@linux
def test_aligned_blocks_go_straight_to_the_disk_and_only_the_tail_is_buffered(tmp_path, monkeypatch):
    try:
        os.close(os.open(tmp_path / "probe", os.O_CREAT | os.O_WRONLY | os.O_DIRECT))
    except OSError:
        pytest.skip("this filesystem has no direct I/O")
    writes, reads = [], []

    def pwrite(real, descriptor, view, offset):
        writes.append((is_direct(descriptor), address(view), len(view)))
        return real(descriptor, view, offset)

    wrap(monkeypatch, "pwrite", pwrite)
    wrap(monkeypatch, "preadv", lambda real, fd, *rest: reads.append(is_direct(fd)) or real(fd, *rest))
    start = address(round_trip(tmp_path))
    assert writes == [(True, start, 8192), (True, start + 8192, 12288), (False, start + 20480, 17)]
    assert reads == [True, False]
    with closing(open_storage(tmp_path).open("step/file", cached=True)) as reader:
        reader.read_into(0, aligned_buffer(4096))
    assert reads[2:] == [False]


def refused_when_direct(real, descriptor, *rest):
    return fail(errno.EINVAL) if is_direct(descriptor) else real(descriptor, *rest)


QUIRKS = {
    "no direct open": (
        "open",
        lambda real, p, flags, *r: fail(errno.EINVAL) if flags & os.O_DIRECT else real(p, flags, *r),
    ),
    "no direct write": ("pwrite", refused_when_direct),
    "no direct read": ("preadv", refused_when_direct),
    "short writes": ("pwrite", lambda real, fd, view, offset: real(fd, view[:4096], offset)),
    "odd short writes": ("pwrite", lambda real, fd, view, offset: min(1000, real(fd, view, offset))),
    "short reads": ("preadv", lambda real, fd, views, offset: real(fd, [views[0][:4096]], offset)),
    "no folder fsync": ("fsync", lambda real, fd: fail(errno.EINVAL) if os.path.isdir(fd) else real(fd)),
}


@linux
@pytest.mark.parametrize("quirk", QUIRKS)
def test_a_plainer_filesystem_works(tmp_path, monkeypatch, quirk):
    wrap(monkeypatch, *QUIRKS[quirk])
    round_trip(tmp_path)


@pytest.mark.parametrize("call", ["pwrite", "fsync", "replace"])
def test_a_full_disk_is_raised_and_leaves_no_file_or_descriptor(tmp_path, monkeypatch, call):
    wrap(monkeypatch, call, lambda *args: fail(errno.ENOSPC))
    with pytest.raises(OSError, match="No space"):
        round_trip(tmp_path)
    assert os.listdir(tmp_path / "step") == []
    assert not [file for file in psutil.Process().open_files() if file.path.startswith(str(tmp_path))]


def test_the_file_is_synced_before_its_rename_and_then_every_folder_that_may_be_new(tmp_path, monkeypatch):
    events = []
    wrap(monkeypatch, "fsync", lambda real, fd: events.append(os.fstat(fd).st_ino))
    wrap(monkeypatch, "replace", lambda real, *names: events.append("rename") or real(*names))
    root = tmp_path / "a/run"
    (root / "1").mkdir(parents=True)  # by another rank, which has not synced it
    storage = open_storage(root)

    def inodes(path, parents):
        return [path.stat().st_ino, "rename", *(folder.stat().st_ino for folder in list(path.parents)[:parents])]

    storage.write("1/file", [b"x"])
    assert events[:6] == inodes(root / "1/file", 4)
    events.clear()
    storage.write("2/file", [b"x"])
    assert events == inodes(root / "2/file", 2)
    events.clear()
    storage.write("3/file", [b"x"], durable=False)
    storage.remove("2/file", durable=True)
    assert events == ["rename", (root / "2").stat().st_ino]


def test_a_write_survives_its_new_folder_being_removed(tmp_path, monkeypatch):
    removals = [os.rmdir, os.rmdir]
    wrap(monkeypatch, "mkdir", lambda real, path: real(path) or (removals and removals.pop()(path)))
    round_trip(tmp_path)
    assert not removals


def test_files_and_folders_follow_the_umask(tmp_path):
    before = os.umask(0o027)
    try:
        round_trip(tmp_path)
    finally:
        os.umask(before)
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in ["step", "step/file"]] == [0o750, 0o640]


@pytest.mark.parametrize("root", ["file", "file/run", "dangling", "dangling/run"])
def test_a_folder_that_cannot_be_reached_is_not_taken_for_an_empty_one(tmp_path, root):
    (tmp_path / "file").touch()
    (tmp_path / "dangling").symlink_to(tmp_path / "unmounted")
    storage = open_storage(tmp_path / root)
    for action in [storage.list, lambda: storage.write("step/x", [b"x"]), lambda: storage.lock("nonce")]:
        with pytest.raises(OSError) as caught:
            action()
        assert not isinstance(caught.value, FileNotFoundError)


def test_a_fifo_does_not_block_and_a_broken_link_is_passed_over(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "latest").symlink_to("gone")
    assert list(open_storage(tmp_path).list()) == ["fifo"]
    with pytest.raises(OSError, match="Not a regular file"):
        open_storage(tmp_path).read("fifo", 10)


def test_every_spelling_of_a_path_means_the_same_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "link").symlink_to(tmp_path)
    storages = [open_storage(one) for one in ["run", Path("run"), "~/run", f"file://{tmp_path}/run", "link/run"]]
    monkeypatch.chdir("/")
    identities = {storage.identity() for storage in storages}
    storages[0].write("file", [b"x"])
    assert {storage.identity() for storage in storages} == identities and len(identities) == 1
    assert (tmp_path / "run/file").read_bytes() == b"x"


@pytest.mark.parametrize(
    ("location", "message"), [("", "not a path"), (Path("s3://bucket/run"), "lost a slash"), ("nope://x", "nope")]
)
def test_a_location_that_makes_no_sense_is_refused(location, message):
    with pytest.raises(CheckpointError, match=message):
        open_storage(location)


@pytest.mark.parametrize(("kind", "remote"), [("nfs4", True), ("fuse.gcsfuse", True), ("xfs", False)])
def test_the_nearest_mount_says_whether_a_folder_is_remote(monkeypatch, kind, remote):
    mounts = {"/": "ext4", "/no-such": "lustre", "/no-such/mount": kind, "/no-such/mount/r": "tmpfs"}
    table = [SimpleNamespace(mountpoint=point, fstype=name) for point, name in mounts.items()]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: table)
    assert open_storage("/no-such/mount/run").remote is remote


def mapped(start):
    ranges = (line.split()[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines())
    return any(int(low, 16) <= start < int(high, 16) for low, high in ranges)


@linux
def test_a_buffer_is_freed_with_its_last_view():
    view = aligned_buffer(64 << 20)[32 << 20 :]
    start = address(view)
    assert start % 4096 == 0 and mapped(start)
    del view
    assert not mapped(start)


@linux
def test_a_forked_child_gets_no_buffer_and_keeps_what_it_maps_in_its_place():
    view = aligned_buffer(8 << 20)
    start = address(view)
    if not (pid := os.fork()):
        status = 1
        try:
            assert not mapped(start)
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            ctypes.CDLL(None).mmap(ctypes.c_void_p(start), ctypes.c_size_t(4096), 3, flags, -1, ctypes.c_long(0))
            del view
            assert mapped(start)
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(pid, 0)[1] == 0


def test_local_storage_and_policies_import_nothing_heavy():
    code = "import sys, distckpt.policy, distckpt.storage as s; s.open_storage('.').list(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "distckpt.policy" in modules and not {"torch", "numpy", "fsspec"} & set(modules)
