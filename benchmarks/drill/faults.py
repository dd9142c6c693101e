"""The faults, and what each one costs."""

import itertools
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial

from benchmarks.drill.cluster import Node, alive, family, kill_all, signal_all
from benchmarks.drill.progress import Progress

# How many of each in a round of 50. The last three are rare, since a new launcher takes far longer than a new rank.
KINDS = {"kill": 23, "kill-all": 6, "erase": 10, "freeze": 5, "cut": 2, "wipe": 2, "relaunch": 1, "replace": 1}


def in_turn(kinds: list[str]) -> Iterator[str]:
    """Rounds without end. Each begins with one fault of every kind, so that a short drill has them all."""
    left = Counter({kind: KINDS[kind] for kind in kinds})
    return itertools.cycle([kind for turn in range(max(left.values())) for kind in kinds if left[kind] > turn])


def inject(progress: Progress, kind: str, victim: Node) -> dict:
    """Cause one fault, wait until the job trains again, and return what that cost."""
    cluster, earlier = progress.cluster, len(progress.starts)
    ranks = [rank for node in cluster.nodes for rank in node.ranks()]
    victims = victim.ranks()
    began = time.monotonic()
    match kind:
        case "kill":
            signal_all(victims, "kill")
        case "kill-all":
            signal_all(ranks, "kill")
        case "erase":
            cluster.erase(victim)
        case "freeze":
            signal_all(victims, "suspend")
        case "wipe":
            cluster.destroy(victim)
            cluster.start(victim)
        case "cut":
            cluster.connect(victim, up=False)
        case "relaunch":
            kill_all(partial(family, victim.agent))
            cluster.start(victim)
        case "replace":
            victim.agent.terminate()
    survivors = [rank for rank in ranks if rank not in victims]
    noticed = progress.until("the other ranks to exit", lambda: not any(map(alive, survivors)))
    if kind == "cut":
        cluster.connect(victim, up=True)
    elif kind == "replace":
        progress.until("the old node to leave", lambda: victim.agent.poll() is not None)
        cluster.destroy(victim)
        cluster.nodes.remove(victim)
        cluster.add()
    progress.until("training to go on", lambda: len(progress.starts) > earlier and progress.training_since)

    starts = progress.starts[earlier:]
    return {
        "kind": kind,
        "node": victim.name,
        "durable_step": starts[0].durable,
        "resumed_step": starts[-1].resumed,
        "steps_redone": starts[0].reached - starts[-1].resumed,
        "recover_seconds": round(progress.training_since - began, 2),
        "notice_seconds": round(noticed - began, 2),
        "resume_seconds": round(sum(start.seconds for start in starts), 3),
    }
