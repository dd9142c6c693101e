"""Put finished files into a local folder, all of them or none, and never over somebody else's."""

import filecmp
import os
import secrets
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from distckpt.errors import CheckpointError


def local_path(out: str | os.PathLike[str]) -> Path:
    if "://" in os.fspath(out):
        raise CheckpointError("the output must be a local path, not a URL: write it to disk, then upload it")
    return Path(out).expanduser().absolute()


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A hidden folder on the same filesystem as `folder`, which need not exist. It is gone afterwards."""
    home = next(path for path in (folder, *folder.parents) if path.exists())
    if not home.is_dir():
        raise CheckpointError(f"cannot write to {folder}: {home} is a file, not a folder")
    stage = home / f".distckpt-{secrets.token_hex(4)}.tmp"
    try:
        stage.mkdir()
        yield stage
    except OSError as error:
        if isinstance(error, CheckpointError):
            raise
        raise CheckpointError(f"could not write {folder}: {error}") from error
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def in_the_way(path: Path) -> CheckpointError:
    return CheckpointError(f"{path} is in the way, and distckpt did not write it: move it, or choose another output")


def install(
    stage: Path, folder: Path, *, last: str = "", replace: Collection[str] = (), remove: Collection[str] = ()
) -> None:
    """Move what is in `stage` to `folder`. A new folder appears in one rename.

    In a folder that exists, only the names in `replace` and `remove` may lose their content. Those in `remove` go
    first, in order, and `last`, the file that readers start from, arrives last: no reader sees old and new mixed.
    """
    files = sorted(path.relative_to(stage).as_posix() for path in stage.rglob("*") if path.is_file())
    for name in files:
        target = folder / name
        if target.exists() and name not in {*replace, *remove} and not filecmp.cmp(stage / name, target, shallow=False):
            raise in_the_way(target)
        _sync(stage / name)
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):  # Another process may have made the folder meanwhile.
            stage.rename(folder)
        if not stage.exists():
            return _sync_folders(folder, files)
        folder.mkdir(exist_ok=True)
        return install(stage, folder, last=last, replace=replace, remove=remove)
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    changed = [name for name in files if name in replace or name in remove or not (folder / name).exists()]
    changed.sort(key=lambda name: name == last)
    _swap(stage, folder, changed, list(dict.fromkeys([*remove, *changed[:-1]])))
    _sync_folders(folder, files)


def _swap(stage: Path, folder: Path, arriving: list[str], leaving: list[str]) -> None:
    """Old files are only set aside, so that an error or an interruption before the last rename can put them back."""
    with staging(folder) as aside:
        moves = [(folder / name, aside / str(n)) for n, name in enumerate(leaving) if (folder / name).is_file()]
        moves += [(stage / name, folder / name) for name in arriving]
        try:
            for source, target in moves:
                source.replace(target)
        except BaseException:
            if any((stage / name).exists() for name in arriving):
                for source, target in reversed(moves):
                    if not source.exists():
                        target.replace(source)
            raise


def _sync_folders(folder: Path, files: list[str]) -> None:
    for parent in {folder.parent, *(folder / parent for name in files for parent in Path(name).parents)}:
        with suppress(OSError):  # FUSE and SMB cannot sync a folder.
            _sync(parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
