"""Find the checkpoint to use, the same on every rank, and go back to an older one only when bytes are lost."""

import logging
import operator
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, Literal, TypeVar

from distckpt.comm import Group
from distckpt.comm.ranks import lowest
from distckpt.errors import CheckpointError, CheckpointNotFoundError, CorruptCheckpointError, InvalidArgumentError
from distckpt.format.manifest import Commit, Manifest, parse_manifest
from distckpt.policy import best
from distckpt.restore.read import Shards
from distckpt.run.catalog import Catalog, CheckpointInfo
from distckpt.run.disks import Disks

T = TypeVar("T")
Step = int | Literal["best"] | None
LISTINGS = 10  # how often to start over because a live job changed the directory
log = logging.getLogger("distckpt")


def step_number(step: Any) -> int:
    """A Python, NumPy or torch integer as an int."""
    with suppress(TypeError):
        if not isinstance(step, bool) and 0 <= (number := operator.index(step)) < 2**63:
            return number
    raise InvalidArgumentError(f"a step is a whole number, 0 or more, not {step!r}")


def check_step(step: object) -> Step:
    return None if step is None else "best" if isinstance(step, str) and step == "best" else step_number(step)


def candidates(catalog: Catalog, step: Step, ranked_by: tuple[str, str] | None, where: str) -> list[Commit]:
    """The commits that would do, in order of preference."""
    if step is None:
        return catalog.line()
    if step != "best":
        return catalog.at_step(step, where)
    line = catalog.line()
    if not line and not catalog.problems:
        raise CheckpointNotFoundError(f"{where} has no checkpoint, so none is best")
    if not line:
        return []
    if not (ranked_by := ranked_by or line[0].ranked_by):
        raise InvalidArgumentError("'best' needs a metric: give the manager keep=Keep(best=1, metric=..., mode=...)")
    if not (ranking := best(catalog.commits, *ranked_by)):
        raise CheckpointNotFoundError(f"no checkpoint in {where} has the metric {ranked_by[0]!r}")
    return [catalog.commits[index] for index in ranking]


def fetch_manifest(group: Group, disks: Disks, catalog: Catalog, commit: Commit) -> tuple[Manifest, bytes]:
    """Collective. One holder reads it for all."""
    folder, failure = catalog.folders[commit.id], None
    for place in catalog.manifest_holders(commit):
        root, raw = lowest(disks.places[place].ranks), bytearray()

        def read(place: int = place, root: int = root, raw: bytearray = raw) -> int:
            try:
                if group.rank == root:
                    raw += group.with_timeout(partial(disks.mine[place].read_manifest, folder))
            except FileNotFoundError:
                raise CorruptCheckpointError(f"the manifest in {folder} has vanished") from None
            return len(raw)

        try:
            raw += bytes(group.agree(read)[root] - len(raw))
            group.broadcast(memoryview(raw), root)
            return group.together(partial(_parse, bytes(raw), commit, folder)), bytes(raw)
        except CorruptCheckpointError as error:
            failure = error
    raise failure or CorruptCheckpointError(f"no disk has the manifest of {folder}")


def _parse(raw: bytes, commit: Commit, folder: str) -> Manifest:
    try:
        manifest = parse_manifest(raw)
    except ValueError as error:
        raise CorruptCheckpointError(f"the manifest in {folder or 'the step folder'} cannot be read: {error}") from None
    if manifest.commit.id != commit.id:
        raise CorruptCheckpointError(f"the manifest in {folder} was replaced just now")
    return manifest


@dataclass
class Found(Generic[T]):
    catalog: Catalog
    commit: Commit | None = None  # None only if there is no history at all
    result: T | None = None
    lost: dict[str, str] = field(default_factory=dict)  # the commits passed over: id -> why
    damaged: dict[tuple[int, int], str] = field(default_factory=dict)  # copies of the chosen one's shards

    def info(self, disks: Disks) -> CheckpointInfo | None:
        if not self.commit:
            return None
        holders = self.catalog.manifest_holders(self.commit)
        url = disks.places[min(holders, key=lambda place: (place not in disks.mine, place))].url
        return CheckpointInfo.of(self.commit, f"{url.rstrip('/')}/{self.catalog.folders[self.commit.id]}".rstrip("/"))


def first_usable(
    group: Group, disks: Disks, choose: Callable[[Catalog], Sequence[Commit]], use: Callable[[Shards], T]
) -> Found[T]:
    """Collective. Call `use` on one candidate after another, for as long as it raises CorruptCheckpointError."""
    catalog, reasons = disks.survey(group), list[str]()
    for _ in range(LISTINGS):
        found: Found[T] = Found(catalog)
        for commit in choose(catalog):
            try:
                shards = Shards(group, disks, catalog, fetch_manifest(group, disks, catalog, commit)[0])
                if absent := [number for number, holders in enumerate(shards.holders) if not holders]:
                    raise CorruptCheckpointError(shards.missing(absent))
                found.result, found.commit, found.damaged = use(shards), commit, shards.damaged
                _warn(found)
                return found
            except CorruptCheckpointError as error:
                found.lost[commit.id] = f"step {commit.step}: {error}"
                reasons = list(found.lost.values())
            # Disks are not listed at one instant: a manifest may have been seen without its newest shards.
            catalog = disks.survey(group)
            if catalog.folders != found.catalog.folders or catalog.holders(commit) != found.catalog.holders(commit):
                break
        else:
            # Between two listings a live job may commit one step and remove another, so that neither is seen.
            if not found.lost and catalog.uncommitted:
                time.sleep(0.05)
                catalog = disks.survey(group)
            if catalog.folders == found.catalog.folders and catalog.uncommitted == found.catalog.uncommitted:
                if reasons := [*reasons, *catalog.problems]:
                    raise CorruptCheckpointError(
                        f"{disks.folder.storage.url} has checkpoints, but none that can be used:\n  "
                        + "\n  ".join(reasons[:20])
                        + "\nBring back the missing disks or files, or start afresh with resume(step=0)"
                    )
                return found
    raise CheckpointError(f"the checkpoints in {disks.folder.storage.url} are replaced faster than they can be read")


def _warn(found: Found[T]) -> None:
    assert found.commit
    catalog, commit = found.catalog, found.commit
    for problem in (*catalog.problems, *found.lost.values()):
        log.warning("Passing over what cannot be used, and taking step %d: %s", commit.step, problem)
    cut = {
        f"{catalog.folders[commit.id]}/{commit.id}-{number:05d}.safetensors has the wrong size on one disk"
        for place in catalog.manifest_holders(commit)
        for number in catalog.listings[place][catalog.folders[commit.id]].wrong_size
    }
    for damage in (*found.damaged.values(), *sorted(cut)):
        log.warning("Using another copy: %s", damage)
    if rivals := [rival.step for rival in catalog.rivals() if rival.run == commit.run]:
        log.warning("Disks that were apart hold rival lines of this run: passing over steps %s", rivals)
