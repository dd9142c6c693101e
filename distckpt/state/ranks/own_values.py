"""Which saved values only the rank that saved them may take, if the ranks' values differed.

Parameters that differ are different parameters under one name, as experts are: one rank's cannot stand for another's.
Buffers, plain values and the replicas of DDP only drift apart, so the lowest rank's will do.
"""

from collections.abc import Collection, Iterable

from distckpt.format.manifest import Manifest
from distckpt.format.nodes import (
    ModuleFields,
    Node,
    fields_of,
    module_fields,
    nodes_in,
    optimizer_fields,
    options_of,
    tensor_names_in,
)
from distckpt.values.nodes import items_of


def needing_own_values(saved: ModuleFields, parameters: Iterable[str]) -> set[str]:
    """Those of a module's parameters that DDP did not keep in step."""
    synchronised = tuple(saved["ddp"])
    ignored = {f"{prefix}{name}" for prefix, names in saved["ddp"].items() for name in fields_of(names)}
    return {name for name in parameters if not name.startswith(synchronised) or name in ignored}


def tensors_of_single_ranks(manifest: Manifest) -> set[str]:
    """For a reader without the live state: the saved tensors that differed, and for which no other rank's will do."""
    nodes = [node for tree in manifest.entries.values() for node in nodes_in(tree) if node[0] != "tensor"]
    optimizers = [fields for node in nodes if (fields := optimizer_fields(node))]
    trained = {_in_module(key) for optimizer in optimizers for key in optimizer["params"]}

    def differing(node: Node) -> set[str]:
        return set(filter(manifest.differs, tensor_names_in(node)))

    found = {name for node in nodes if node[0] == "parameter" for name in differing(node)}
    tensors_saved = (node for tree in manifest.entries.values() for node in nodes_in(tree) if node[0] == "tensor")
    found |= {name for node in tensors_saved if options_of(node).get("own") for name in differing(node)}
    parameters = set()
    for module in filter(None, map(module_fields, nodes)):
        state = items_of(module["state"]) or {}
        for name in needing_own_values(module, _parameters_among(map(str, state), module, trained)):
            if tensors := differing(state.get(name)):
                found |= tensors
                parameters.add(name)
    for optimizer in optimizers:
        for key, node in (items_of(optimizer["state"]) or {}).items():
            if _in_module(key) in parameters:
                found |= differing(node)
    return found


def _in_module(key: object) -> str:
    """An optimizer puts a module's path before a name that several modules have."""
    return str(key).rpartition("/")[2]


def _parameters_among(names: Iterable[str], module: ModuleFields, trained: Collection[str]) -> list[str]:
    if (others := items_of(module.get("buffers"))) is not None:
        return [name for name in names if name not in others]
    # Older checkpoints do not say which names are buffers.
    return [name for name in names if name in trained or name.rpartition(".")[2] in ("weight", "bias")]
