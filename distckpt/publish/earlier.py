"""Tell the files of an earlier export from the user's own.

Each file of weights has a *listing* in its header: the export's other files, each with a fingerprint. So a config that
the user has added or edited since is the user's.
"""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from distckpt.libraries.peft import ADAPTER, ADAPTER_CONFIG
from distckpt.publish.folder import weight_files_in
from distckpt.publish.writers import is_ours, metadata_of

LISTING = "exported_with"


@dataclass(frozen=True)
class EarlierExport:
    """File names are relative to the folder."""

    weights: list[str]  # `model.safetensors`, or the index and its shards
    files: set[str]  # the others, where they are still as it wrote them

    @staticmethod
    def in_folder(folder: Path) -> "EarlierExport":
        weights = weight_files_in(folder)
        others = [path.relative_to(folder).as_posix() for path in folder.glob("*/*.safetensors")]
        listed: dict[str, str] = {}
        for name in (*weights, ADAPTER, *others):
            listing = _listing_in(folder / name)
            # A subfolder may hold an export of its own, whose listing has other names.
            if listing and (name in weights or name in listing):
                listed |= listing
        files = {name for name, mark in listed.items() if _is_unchanged(folder, name, mark)}
        # The first releases wrote no listing. A `config.json` beside their weights may be the user's, so it is left.
        if is_ours(folder / ADAPTER) and _listing_in(folder / ADAPTER) is None:
            files |= {name for name in (ADAPTER, ADAPTER_CONFIG) if (folder / name).is_file()}
        return EarlierExport(weights, files)


def fingerprint(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _listing_in(path: Path) -> dict[str, str] | None:
    try:
        return dict(json.loads(metadata_of(path)[LISTING]))
    except (KeyError, ValueError, TypeError):
        return None


def _is_unchanged(folder: Path, name: str, mark: str) -> bool:
    path = folder / name
    if not path.is_file() or not path.resolve().is_relative_to(folder.resolve()):
        return False
    if name.endswith(".safetensors"):
        return name in (_listing_in(path) or {})
    return fingerprint(path.read_bytes()) == mark
