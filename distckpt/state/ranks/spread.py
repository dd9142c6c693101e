"""On another number of ranks: the state that no rank may take from another.

A batch norm's statistics or a logged loss are as good from one rank as from any. A position in the data is not, and
neither is an optimizer's state that the ranks had divided among themselves.
"""

from collections.abc import Iterator, Mapping
from math import prod

from torch.utils.data import DataLoader, IterableDataset, Sampler

from distckpt.format.manifest import Manifest
from distckpt.format.nodes import Node, tensor_names_in
from distckpt.libraries import libraries_of
from distckpt.state.plan import LoadPlan
from distckpt.values.nodes import attributes_of
from distckpt.wording import abridged


def check_spread(plan: LoadPlan, path: str, by_parameter: Mapping[str, Node], prefixes: tuple[str, ...]) -> None:
    """`by_parameter` is the state that this rank's optimizer takes.

    `prefixes` begin the names of the saved tensors that were a parameter's state on any rank.
    """
    manifest = plan.targets.manifest
    if plan.targets.rank is not None or manifest.commit.world_size == 1:
        return
    differing = [
        (key, name)
        for key, node in by_parameter.items()
        for name in tensor_names_in(node)
        if manifest.differs(name) and prod(plan.targets.record(name).shape) > 1
    ]
    # Where the replicas of a parameter had drifted apart, the state that goes with the lowest rank's is right.
    drifted = _endings_of_differing(manifest) if differing else set()
    spread = [name for key, name in differing if key not in drifted]
    if plan.entry in manifest.own_entries:
        known = set(tensor_names_in(manifest.entries[plan.entry]))  # what the ranks' trees could be united to
        unknown = {record.name for record in manifest.tensors} - known
        spread += [name for name in sorted(unknown) if name.startswith(prefixes)]
    if spread:
        plan.problems.append(
            f"{path} had spread its state over the ranks ({abridged(spread)}), so it needs the "
            f"{manifest.commit.world_size} ranks that saved it"
        )


def _endings_of_differing(manifest: Manifest) -> set[str]:
    """An optimizer knows a parameter by the end of its saved name."""
    names = {record.name for record in manifest.tensors if manifest.differs(record.name)}
    return {name.split("/", cut)[-1] for name in names for cut in range(name.count("/") + 1)}


def check_data_position(plan: LoadPlan, obj: object, tree: Node, path: str) -> None:
    """`obj` is a stateful object, and `tree` its saved state."""
    manifest = plan.targets.manifest
    if plan.targets.rank is not None or not manifest.shards:  # a file of `torch.save` does not say who wrote it
        return
    held = [loader for _, loader in attributes_of(obj, DataLoader)]
    is_position = any(library.counts_own_batches(tree) for library in libraries_of([obj, *held]))
    if not is_position and isinstance(obj, DataLoader | IterableDataset | Sampler | Iterator):
        # One that follows a change of world size has the same state on all ranks.
        is_position = plan.entry in manifest.own_entries or any(map(manifest.differs, tensor_names_in(tree)))
    if is_position:
        plan.problems.append(
            f"{path} is a rank's position in its own data, so it needs the {manifest.commit.world_size} ranks that "
            "saved it. distckpt.ResumableLoader follows a change of world size"
        )
