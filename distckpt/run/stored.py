"""One checkpoint in a run: its manifest, and which places hold each of its shards."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from distckpt.comm.ranks import lowest
from distckpt.errors import CorruptCheckpointError, UnreachableError
from distckpt.format.manifest import Commit, Manifest, parse_manifest
from distckpt.run.catalog import Catalog
from distckpt.run.folder import MANIFEST, RunFolder, inside, is_damage, shard_name
from distckpt.run.run import Run

Damage = dict[tuple[int, int], str]  # (shard, place) -> what is wrong with that copy


@dataclass(frozen=True)
class _Length:
    nbytes: int


class StoredCheckpoint:
    """Equal on all ranks. `damaged` grows as reads find bad copies."""

    def __init__(self, run: Run, catalog: Catalog, commit: Commit, manifest: Manifest, raw: bytes) -> None:
        self.run = run
        self.catalog = catalog
        self.commit = commit  # with its latest labels
        self.manifest = manifest
        self.raw_manifest = raw
        self.folder = catalog.folders[commit.id]
        self.holders = catalog.holders(commit)  # for each shard, the places that have it at the right size
        self.damaged: Damage = {}

    @staticmethod
    def fetch(run: Run, catalog: Catalog, commit: Commit) -> "StoredCheckpoint":
        """Collective. One holder reads the manifest for all; if its copy is damaged, the next one does."""
        name = catalog.folders[commit.id]
        failure = CorruptCheckpointError(f"no disk has the manifest of {name}")
        for place in catalog.manifest_holders(commit):
            try:
                raw = _broadcast_manifest(run, place, name)
                manifest = run.group.run_on_all("parse the manifest", partial(parse_manifest_of, commit, raw, name))
                return StoredCheckpoint(run, catalog, commit, manifest, raw)
            except CorruptCheckpointError as error:
                failure = error
        raise failure

    def shard_name(self, number: int) -> str:
        return shard_name(self.folder, self.commit.id, number)

    def check_whole(self) -> None:
        if absent := [number for number, places in enumerate(self.holders) if not places]:
            raise CorruptCheckpointError(self.describe_missing(absent))

    def describe_missing(self, shards: Sequence[int]) -> str:
        files = [f"{self.shard_name(shard)} (written on {self.manifest.shards[shard].host})" for shard in shards]
        more = f" and {len(files) - 10} more" if len(files) > 10 else ""
        return f"no disk has a whole {', '.join(files[:10])}{more}"


def read_manifest(folder: RunFolder, name: str) -> bytes:
    """Raises CorruptCheckpointError only if the file is lost or damaged."""
    try:
        return folder.read_manifest(name)
    except FileNotFoundError:
        raise CorruptCheckpointError(f"the manifest in {name} has vanished") from None
    except (ValueError, OSError) as error:
        damaged = isinstance(error, ValueError) or is_damage(error, folder.storage.remote)
        kind = CorruptCheckpointError if damaged else UnreachableError
        raise kind(f"{folder.storage.path(inside(name, MANIFEST))} cannot be read: {error}") from error


def parse_manifest_of(commit: Commit, raw: bytes, name: str) -> Manifest:
    try:
        manifest = parse_manifest(raw)
    except ValueError as error:
        raise CorruptCheckpointError(f"the manifest in {name or 'the step folder'} cannot be read: {error}") from None
    if manifest.commit.id != commit.id:
        raise CorruptCheckpointError(f"the manifest in {name} was replaced just now")
    return manifest


def _broadcast_manifest(run: Run, place: int, name: str) -> bytes:
    group, root = run.group, lowest(run.places[place].ranks)
    raw = bytearray()

    def read() -> list[_Length]:
        if group.rank != root:
            return []
        raw.extend(group.with_timeout(partial(read_manifest, run.folders[place], name)))
        return [_Length(len(raw))]

    (length,) = group.all_gather("read the manifest", read).distinct(_Length)
    raw.extend(bytes(length.nbytes - len(raw)))
    group.broadcast(memoryview(raw), root)
    return bytes(raw)
