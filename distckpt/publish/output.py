"""Put finished files into a local folder, all of them or none, and never over somebody else's."""

import filecmp
import os
import secrets
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from distckpt.errors import CheckpointError


class Rename(NamedTuple):
    source: str | None  # in the staging folder; None removes the target
    target: str  # in the output folder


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


def require_room(stage: Path, nbytes: int) -> None:
    """Refuse at once what would fill the disk, and with it stop any job that saves there."""
    disk = shutil.disk_usage(stage)
    if disk.total and nbytes > disk.free:  # A FUSE mount may not know its size.
        raise CheckpointError(f"the weights take {nbytes:,} bytes, but {stage.parent} has only {disk.free:,} free")


def install(stage: Path, folder: Path, switch: Sequence[Rename] = (), *, replace: Collection[str] = ()) -> None:
    """Move what is in `stage` to `folder`. A new folder appears in one rename.

    In a folder that exists, the files that `switch` does not name go first. Of those, only the ones in `replace`
    may take the place of other content. The first rename of `switch` is then the commit: an error or an interruption
    before it is undone, and one after it lets the other renames finish.
    """
    files = sorted(path.relative_to(stage).as_posix() for path in stage.rglob("*") if path.is_file())
    added, replaced = [], []
    for name in files:
        _sync(stage / name)
        if any(name == rename.source for rename in switch):
            continue
        if not (folder / name).exists():
            added.append(name)
        elif not filecmp.cmp(stage / name, folder / name, shallow=False):
            if name not in replace:
                raise in_the_way(folder / name)
            replaced.append(name)
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):  # Another process may have made the folder meanwhile.
            stage.rename(folder)
        if not stage.exists():
            return _sync_folders(folder, files)
        folder.mkdir(exist_ok=True)
        return install(stage, folder, switch, replace=replace)
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    _move_in(stage, folder, added, replaced, switch)
    _sync_folders(folder, files)


def _move_in(stage: Path, folder: Path, added: list[str], replaced: list[str], switch: Sequence[Rename]) -> None:
    with staging(folder) as aside:
        backups = {name: aside / f"replaced-{number}" for number, name in enumerate(replaced)}
        for name, backup in backups.items():
            shutil.copy2(folder / name, backup, follow_symlinks=False)
        # A removal is a rename too, so a move has been made exactly when its source is gone.
        moves = [
            (stage / source, folder / target) if source else (folder / target, aside / f"removed-{number}")
            for number, (source, target) in enumerate(switch)
        ]
        try:
            for name in added:
                (stage / name).replace(folder / name)
            _sync_folders(folder, added)
            for name in replaced:  # just before the commit, since the old weights may not fit a new config
                (stage / name).replace(folder / name)
            _make_moves(moves, folder)
        except BaseException:
            if moves and not moves[0][0].exists():
                _make_moves([move for move in moves if move[0].exists()], folder)
            else:
                for name in added:
                    if not (stage / name).exists():
                        (folder / name).unlink()
                for name, backup in backups.items():
                    backup.replace(folder / name)
            raise


def _make_moves(moves: list[tuple[Path, Path]], folder: Path) -> None:
    for source, target in moves:
        source.replace(target)
        _sync_folders(folder, [])  # A power loss must not keep a later rename and lose an earlier one.


def _sync_folders(folder: Path, files: list[str]) -> None:
    for parent in {folder.parent, folder, *(folder / parent for name in files for parent in Path(name).parents)}:
        with suppress(OSError):  # FUSE and SMB cannot sync a folder.
            _sync(parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
