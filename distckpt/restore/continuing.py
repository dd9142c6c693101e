"""Whether a load continues the training that saved the checkpoint. Only then does it restore the random state.

An evaluator, or a fine-tune with a fresh optimizer, has a seed of its own.
"""

from collections.abc import Collection, Mapping

from distckpt.format.nodes import Node, is_flat, optimizer_fields


def continues_training(
    saved: Mapping[str, Node], optimizers: Collection[str], loaded: Collection[str], *, resuming: bool
) -> bool:
    """`optimizers` are the entries that hold one, and `loaded` those that are not skipped, on any rank."""
    if not resuming:
        return any(name in optimizers or _holds_optimizer(saved.get(name)) for name in loaded)
    if optimizers:
        return True
    holders = {name for name, tree in saved.items() if _holds_optimizer(tree)}
    return not holders or not holders.isdisjoint(loaded)


def _holds_optimizer(node: Node) -> bool:
    """Inside a wrapper's state dict, one shows by torch's key for its groups, which DCP may have flattened."""
    if type(node) is dict:
        return any(key.startswith("param_groups") or _holds_optimizer(item) for key, item in node.items())
    if type(node) is not list or is_flat(node):
        return False
    return optimizer_fields(node) is not None or any(map(_holds_optimizer, node))
