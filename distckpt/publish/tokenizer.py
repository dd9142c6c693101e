"""A tokenizer's files, kept beside a run's checkpoints so that `export` can put them into its folder."""

import io
import os
import re
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from distckpt.errors import CheckpointError, CorruptCheckpointError
from distckpt.publish.sources import Location
from distckpt.run.folder import MAX_TOKENIZER_BYTES, TOKENIZER
from distckpt.storage import Storage, open_storage


def keep_tokenizer(directory: Location, tokenizer: Any) -> None:
    """Keep what `tokenizer.save_pretrained` writes in a run folder. A processor will do too.

    Call it on one rank, once for each job. The file is written only if it would differ.
    """
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
            for path in sorted(filter(Path.is_file, Path(folder).rglob("*"))):
                name = path.relative_to(folder).as_posix()
                archive.writestr(zipfile.ZipInfo(name), path.read_bytes())  # dated 1980, not now
    storage = open_storage(directory)
    try:
        if _read(storage) != data.getvalue():
            storage.write(TOKENIZER, [data.getvalue()])
    except OSError as error:
        raise CheckpointError(f"cannot write {storage.path(TOKENIZER)}: {error}") from error


def kept_tokenizer(locations: Sequence[Location]) -> dict[str, bytes]:
    """The files, by name, from the first run that has them. A step folder stands for its run."""
    for location in [os.fspath(each) for each in locations]:
        whole = location if "://" in location else os.path.abspath(os.path.expanduser(location))
        try:
            storage = open_storage(re.sub(r"/step-[0-9]{8,}/*$", "/", whole))
        except CheckpointError:  # a scheme that only `load_weights` knows
            continue
        try:
            if (data := _read(storage)) is not None:
                return _unpack(data)
        except OSError as error:
            raise CheckpointError(f"cannot read {storage.path(TOKENIZER)}: {error}") from error
        except (zipfile.BadZipFile, EOFError, ValueError, NotImplementedError) as error:
            raise CorruptCheckpointError(
                f"{storage.path(TOKENIZER)} is damaged ({error}): remove it to export without the tokenizer"
            ) from error
    return {}


def _read(storage: Storage) -> bytes | None:
    try:
        return storage.read(TOKENIZER, MAX_TOKENIZER_BYTES)
    except FileNotFoundError:
        return None


def _unpack(data: bytes) -> dict[str, bytes]:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        entries = archive.infolist()
        encoded = any(entry.compress_type or entry.flag_bits & 1 for entry in entries)
        if encoded or sum(entry.file_size for entry in entries) > len(data):
            raise ValueError("its files are compressed or encrypted")
        for entry in entries:
            path = PurePosixPath(entry.filename)
            if path.is_absolute() or ".." in path.parts or not path.parts or entry.is_dir():
                raise ValueError(f"{entry.filename!r} is no file inside it")
        return {entry.filename: archive.read(entry) for entry in entries}
