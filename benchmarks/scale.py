"""The real planning, manifest and resume code for 1,024 simulated ranks: `python -m benchmarks.scale`.

Plans are pure functions, so one process can make every rank's. Messages are counted in real saves of a small state,
by ranks that are threads with real connections. A resume's plan is replayed on a simulated clock.
"""

import argparse
import json
import logging
import resource
import sys
import tempfile
import time
import tracemalloc
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks.resume_clock import RANKS_PER_HOST, holders_on_local_disks, one_transfer, resume_seconds
from distckpt.checkpointer import ending, saving
from distckpt.checkpointer.core import Checkpointer
from distckpt.checkpointer.options import Options
from distckpt.comm import Cluster
from distckpt.comm.channel import Channel
from distckpt.comm.failure_detector import FailureDetector
from distckpt.comm.join import connect
from distckpt.comm.ranks import Ranks
from distckpt.format.geometry import Box, cell_box
from distckpt.format.manifest import Commit, Manifest, Shard, dump_manifest, parse_manifest
from distckpt.format.schema import parse, to_json
from distckpt.format.shard import BLOCK, blocks_in
from distckpt.restore.plan import Needs, Transfer, find_extents, needs_of
from distckpt.restore.ring import plan_exchange
from distckpt.save.memory import SHARD_BYTES
from distckpt.save.plan import Description, Plan, PlannedShard, cut_into_shards, group_tensors, make_plan


def tensor_specs(count: int) -> list[list[Any]]:
    """Matrices and vectors of many shapes, 20 MB on average, some of which do not divide evenly."""
    shapes = [[8192 + i, 1024] if i % 5 < 3 else [4096 + i] for i in range(count)]
    return [[f"model/layers.{i // 10}.weight{i % 10}", "float32", shape] for i, shape in enumerate(shapes)]


def descriptions(world: int, count: int, sharded: bool) -> list[tuple[str, int]]:
    """As the ranks' gather returns them: the model, and random state that differs on every rank."""
    grid, cells = ([[0, world]], [[rank] for rank in range(world)]) if sharded else ([], None)
    parts = [[grid, cells, False, tensor_specs(count)], [[], None, True, [["rng/torch", "uint8", [5056]]]]]
    return [(to_json(Description(*part)), (1 << world) - 1) for part in parts]


def plan_save(gathered: list[tuple[str, int]], rank: int) -> tuple[Plan, list[PlannedShard]]:
    groups = group_tensors((parse(Description, json.loads(text)), ranks) for text, ranks in gathered)
    plan = make_plan(groups, [()] * len(groups), rank)
    return plan, cut_into_shards(plan, SHARD_BYTES)


def build_manifest(world: int, count: int, sharded: bool) -> bytes:
    gathered = descriptions(world, count, sharded)
    groups = group_tensors((parse(Description, json.loads(text)), ranks) for text, ranks in gathered)
    shards = []
    for rank in range(world):
        plan = make_plan(groups, [()] * len(groups), rank)
        for shard in cut_into_shards(plan, SHARD_BYTES):
            shards.append(
                Shard(
                    f"node-{rank // RANKS_PER_HOST:04d}", len(shard.header), shard.data_size, "0" * 16, shard.runs, None
                )
            )
    nbytes = sum(shard.size for shard in shards)
    commit = Commit("0" * 8, "0" * 16, None, 1, (), 1, 0.0, world, nbytes, len(shards), {}, False, None, 0, 0.0)
    state = {name.partition("/")[2]: ["tensor", name, {"dtensor": True}] for name, _, _ in tensor_specs(count)}
    entries = {"model": ["module", {"state": state, "metadata": {}, "ddp": {}}]}
    return dump_manifest(Manifest(commit, entries, (), {}, plan.layouts, plan.tensors, tuple(shards)))


def needs(manifest: Manifest, world: int, rank: int, sharded: bool) -> Needs:
    """What a rank of a job of `world` ranks needs of the model."""
    models = [(index, record.shape) for index, record in enumerate(manifest.tensors) if record.name != "rng/torch"]
    boxes = [(i, 0, cell_box(shape, ((0, world),), rank) if sharded else Box.whole(shape)) for i, shape in models]
    return needs_of(find_extents(manifest, boxes))


def measured(function: Callable[[], object]) -> tuple[float, float]:
    """CPU seconds and, in a second call, peak MB."""
    began = time.process_time()
    function()
    seconds = time.process_time() - began
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return round(seconds, 3), round(peak / 1e6, 1)


def planning(world: int, count: int, sharded: bool) -> dict[str, float]:
    gathered, everyone, rank = descriptions(world, count, sharded), (1 << world) - 1, world // 3
    raw = build_manifest(world, count, sharded)
    manifest = parse_manifest(raw)
    if sharded:  # a manifest of its own for each rank, which remembers only that rank's pieces
        wants = [(needs(Manifest(**_fields(manifest)), world, each, True), 1 << each) for each in range(world)]
    else:
        wants = [(needs(manifest, world, 0, False), everyone)]
    texts = [(json.dumps(sorted(part.items())), ranks) for part, ranks in wants]
    holders = [everyone] * len(manifest.shards)  # shared storage

    def plan_resume() -> object:
        needs(parse_manifest(raw), world, rank, sharded)
        rings, chains = plan_exchange([(dict(json.loads(text)), ranks) for text, ranks in texts], holders, rank, world)
        return chains, [(ring.fetches(rank), sum(1 for _ in ring.gathers())) for ring in rings]

    reads = [transfer for each in range(world) for transfer in _reads(wants, holders, each, world)]
    files = Counter(reader for reader, _ in {(transfer.reader, transfer.shard) for transfer in reads})
    stored = sum(blocks_in(shard.data_size) for shard in manifest.shards)
    save, resume = measured(lambda: plan_save(gathered, rank)), measured(plan_resume)
    return {
        "checkpoint GB": round(stored * BLOCK / 1e9, 1),
        "manifest MB": round(len(raw) / 1e6, 2),
        "save plan s": save[0],
        "save plan MB": save[1],
        "resume plan s": resume[0],
        "resume plan MB": resume[1],
        "most files opened by a rank": max(files.values()),
        "reads of each byte": round(sum(transfer.stop - transfer.start for transfer in reads) / stored, 3),
    }


def _reads(wants: list[tuple[Needs, Ranks]], holders: list[Ranks], rank: int, world: int) -> list[Transfer]:
    rings, chains = plan_exchange(wants, holders, rank, world)
    for_ring = [transfer for ring in rings for _, transfer in ring.fetches(rank)]
    return [transfer for transfer in (*for_ring, *chains) if transfer.reader == rank]


def resume_under_ddp(world: int, count: int) -> dict[str, float]:
    """From local disks, as multiples of the time for one transfer of the state over one link."""
    manifest = parse_manifest(build_manifest(world, count, False))
    wanted = needs(manifest, world, 0, False)
    writers = [int(shard.host.removeprefix("node-")) * RANKS_PER_HOST for shard in manifest.shards]
    layouts = {
        "copies=1": holders_on_local_disks(writers, world, 1),
        "copies=2": holders_on_local_disks(writers, world, 2),
        "shared storage": [(1 << world) - 1] * len(writers),
    }
    if world > RANKS_PER_HOST:
        layouts["copies=2, a host lost"] = holders_on_local_disks(writers, world, 2, lost_host=True)
    transfer = one_transfer(wanted)
    ratios = {name: round(resume_seconds(wanted, holders, world) / transfer, 2) for name, holders in layouts.items()}
    return {"one transfer s": round(transfer, 1), **ratios}


def _fields(manifest: Manifest) -> dict[str, Any]:
    return {name: getattr(manifest, name) for name in Manifest.__dataclass_fields__}


def messages(world: int) -> dict[str, int]:
    """What the last rank, a leaf of the tree, and rank 0, its root, send in one steady save with retention."""
    sent: Counter[tuple[int, str]] = Counter()
    send, store = Channel.send, torch.distributed.HashStore()
    steady: set[int] = set()

    def counted(channel: Channel, peer: int, buffer: bytes | memoryview) -> None:
        if channel.rank in steady:
            sent[channel.rank, "messages"] += 1
            sent[channel.rank, "bytes"] += len(buffer)
        send(channel, peer, buffer)

    def run(rank: int) -> None:
        watch = FailureDetector(rank, world, 600)
        with Cluster(watch, connect(watch, store, "scale"), list(range(world))) as cluster:
            # The threads share their generators, so `own` is what gives every rank a file to write.
            state = {"weights": {str(index): torch.ones(64) for index in range(10)}, "own": torch.full((64,), rank)}
            checkpointer = Checkpointer(cluster, folder, state, Options(keep=1))
            tracked = checkpointer.track(state)
            for step in (1, 2):
                saving.save(checkpointer, tracked, step, blocking=True)
                (steady.add if step == 1 else steady.discard)(rank)
            ending.close(checkpointer, tracked)

    Channel.send = counted  # type: ignore[method-assign]
    try:
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(world) as ranks:
            list(ranks.map(run, range(world)))
    finally:
        Channel.send = send  # type: ignore[method-assign]
    return {
        f"{who} {what}": sent[rank, what]
        for who, rank in (("leaf", world - 1), ("root", 0))
        for what in ("messages", "bytes")
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--tensors", type=int, default=1000)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    logging.getLogger("distckpt").setLevel(logging.WARNING)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    # Thousands of threads that each ask for the GIL every 5 ms would leave the cores no time for anything else.
    sys.setswitchinterval(1)
    results: dict[str, Any] = {"ranks": options.ranks, "tensors": options.tensors}
    jobs: dict[str, Callable[[], object]] = {
        "replicated": lambda: planning(options.ranks, options.tensors, False),
        "sharded": lambda: planning(options.ranks, options.tensors, True),
        "resume under DDP": lambda: {
            world: resume_under_ddp(world, options.tensors)
            for world in sorted({max(options.ranks // n, 2) for n in (64, 16, 4, 1)})
        },
        "messages": lambda: {  # of fewer ranks, since each is six threads that share this process's GIL
            world: messages(world) for world in sorted({max(options.ranks // n, 2) for n in (32, 8, 4)})
        },
    }
    for name, job in jobs.items():
        results[name] = job()
        print(name, json.dumps(results[name], indent=2), flush=True)
    if options.json:
        options.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
