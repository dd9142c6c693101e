"""The private names of torchrun that `distckpt run` uses. Jobs run without them. A test fails when they change."""

import inspect
import time
from collections.abc import Callable, Sequence
from typing import IO, Any

from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler
from torch.distributed.elastic.rendezvous import (
    RendezvousHandler,
    c10d_rendezvous_backend,
    dynamic_rendezvous,
    static_tcp_rendezvous,
)

# (command, environment, stdout, stderr) -> something like a Popen, or None to leave the start to torchrun
StartRank = Callable[[Sequence[str], dict[str, str], IO[str] | None, IO[str] | None], object | None]


def start_ranks_with(start: StartRank) -> bool:
    """Have torchrun call `start` for each rank. Returns False if this torch has no place for that."""
    popen: Any = getattr(SubprocessHandler, "_popen", None)
    if popen is None or list(inspect.signature(popen).parameters) != ["self", "args", "env"]:
        return False

    def start_or_popen(handler: Any, args: Sequence[str], env: dict[str, str]) -> Any:
        if not _has(handler, "_stdout", "_stderr"):
            return popen(handler, args, env)
        return start(args, env, handler._stdout, handler._stderr) or popen(handler, args, env)

    SubprocessHandler._popen = start_or_popen  # type: ignore[assignment]
    return True


def open_stores_with(open_store: Callable[..., object]) -> None:
    """Have the c10d and the static rendezvous call this in place of `TCPStore`."""
    for module in (c10d_rendezvous_backend, static_tcp_rendezvous):
        module.TCPStore = open_store  # type: ignore[attr-defined]


def poll_every(seconds: float, handler: RendezvousHandler) -> bool:
    """Have a c10d or etcd-v2 rendezvous look for news this often, and not once a second."""
    holder: Any = getattr(handler, "_state_holder", None)
    if not (_has(dynamic_rendezvous, "_delay") and _has(holder, "_cache_duration")):
        return False
    holder._cache_duration = interval = seconds
    dynamic_rendezvous._delay = lambda seconds: time.sleep(interval)  # type: ignore[attr-defined]
    return True


def skip_last_call_for_same_nodes() -> bool:
    """Complete a rendezvous as soon as exactly the nodes of the previous one are back.

    With fewer than the most nodes that `--nnodes` allows, torchrun waits 30 s for more, also after a mere crash.
    """
    module: Any = dynamic_rendezvous
    if not (
        _has(module, "_RendezvousJoinOp", "_RendezvousState", "_Action")
        and _has(module._Action, "FINISH", "SYNC", "MARK_RENDEZVOUS_COMPLETE")
        and _has(module._RendezvousState(), "complete", "participants", "wait_list")
    ):
        return False
    decide, actions = module._RendezvousJoinOp.__call__, module._Action
    previous_nodes: set[object] = set()

    def decide_sooner(operation: Any, context: Any, *arguments: Any) -> Any:
        nonlocal previous_nodes
        action, state = decide(operation, context, *arguments), context.state
        if action == actions.FINISH:
            previous_nodes = set(state.participants)
        all_back = previous_nodes and previous_nodes == set(state.participants)
        if action == actions.SYNC and all_back and not (state.complete or state.wait_list):
            return actions.MARK_RENDEZVOUS_COMPLETE
        return action

    module._RendezvousJoinOp.__call__ = decide_sooner
    return True


def _has(owner: object, *names: str) -> bool:
    return all(hasattr(owner, name) for name in names)
