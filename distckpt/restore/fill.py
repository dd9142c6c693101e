"""Read the tensors of a load, so that one that fails leaves nothing that an older checkpoint would not put right.

Tensors are read straight into the live state, before all of their checksums are known to hold. For most that is safe,
since the older checkpoint overwrites them. But it may lack an item of a dict, or a layer that was thawed later. Such
*optional* targets are held back: their bytes are checked along with all others, and read again once those have passed.
"""

from collections.abc import Callable, Collection

from distckpt.errors import CheckpointError, PeerError
from distckpt.format.manifest import Manifest
from distckpt.restore.read import Shards
from distckpt.restore.scatter import Scatter
from distckpt.run.stored import StoredCheckpoint
from distckpt.state.targets import Targets

REREAD_BYTES = 16 << 20  # for each rank. To read more than this twice costs more than to look into older manifests.


def fill(shards: Shards, targets: Targets) -> None:
    """Collective. Read the bytes of all targets, where a failure leaves nothing to put right."""
    scatter = shards.group.run_on_all("locate tensors", lambda: Scatter(shards.manifest, targets.all))
    shards.read(scatter.needs(), scatter)


def fill_live(shards: Shards, targets: Targets, before_writing: Callable[[Collection[str]], None]) -> None:
    """Collective. `before_writing` is given the names of the optional targets that are about to change.

    No training goes on while its state is replaced, so the job's process group is free to carry blocks.
    """
    group, manifest = shards.group, shards.manifest
    if not group.on_any_rank("optional targets", lambda: bool(targets.optional)):
        scatter = group.run_on_all("locate tensors", lambda: Scatter(manifest, targets.all))
        before_writing([])
        shards.read(scatter.needs(), scatter, scatter.devices())
        return

    held_back = _to_hold_back(shards, targets)

    def locate() -> tuple[Scatter, Scatter]:
        first = [target for index, target in enumerate(targets.all) if index not in held_back]
        return Scatter(manifest, first), Scatter(manifest, [targets.all[index] for index in held_back])

    first, second = group.run_on_all("locate tensors", locate)
    before_writing([name for index, name in targets.optional.items() if index not in held_back])
    shards.read([*first.needs(), *second.needs()], first, first.devices())
    before_writing(held_back.values())
    shards.read(second.needs(), second, second.devices())


def _to_hold_back(shards: Shards, targets: Targets) -> dict[int, str]:
    """Collective. All optional targets if they are small, or else those that older checkpoints lack."""
    nbytes = sum(targets.all[index].local.nbytes for index in targets.optional)
    if not shards.group.on_any_rank("large optional targets", lambda: nbytes > REREAD_BYTES):
        return targets.optional
    try:
        older = _older_manifests(shards)
    except PeerError:
        raise
    except CheckpointError:  # on all ranks. They only save time, so this load does not depend on them.
        return targets.optional
    return {index: name for index, name in targets.optional.items() if not all(each.holders(name) for each in older)}


def _older_manifests(shards: Shards) -> list[Manifest]:
    """Collective. The one before this checkpoint and the oldest. A state gains tensors, and seldom loses any."""
    catalog = shards.stored.catalog
    older = [commit for commit in catalog.commits if commit.order < shards.manifest.commit.order]
    chosen = older if len(older) < 2 else [older[0], older[-1]]
    return [StoredCheckpoint.fetch(shards.run, catalog, commit).manifest for commit in chosen]
