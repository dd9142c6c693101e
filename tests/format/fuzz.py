"""Mutate the fixtures and read them in every way. `python -m tests.format.fuzz SECONDS [SEED]` does it at length."""

import collections
import faulthandler
import functools
import itertools
import json
import logging
import random
import resource
import shutil
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import suppress
from pathlib import Path

import xxhash

import distckpt
from distckpt.format.geometry import Box
from distckpt.format.manifest import parse_commit, parse_manifest
from distckpt.format.trees import check_trees
from distckpt.restore.lazy import LazyReader
from distckpt.restore.plan import find_extents
from distckpt.values.decode import decode
from tests.format import samples

NUMBERS = [-1, 0, 1, 2, 3, 7, 64, 65, 4096, 2**20, 2**31, 2**36, 2**40, 2**62, 2**63 - 1, 2**63, 2**64, -(2**63)]
ODD = [None, True, 0.5, float("nan"), 1e308, "", "../../x", "\0", "\ud800", "nan", "O", "V2000000000", [], {}, [[]]]


def sealed(fields, kind="distckpt", version=1):
    body = json.dumps(fields).encode()[1:]
    checksum = xxhash.xxh3_64_hexdigest(body, version - 1)
    return f'{{"format":"{kind}","version":{version},"checksum":"{checksum}",\n'.encode() + body


def unsealed(file):
    return json.loads(b"{" + file.read_bytes().partition(b"\n")[2])


def _slots(tree):
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield tree, key
        if isinstance(value, dict | list):
            yield from _slots(value)


def _copied(tree):
    """`copy.deepcopy` runs out of stack on the deep mutants."""
    return json.loads(json.dumps(tree))


def mutate_tree(tree, rng):
    slots = list(_slots(tree)) if isinstance(tree, dict | list) else []
    if not slots:
        return
    (parent, key), roll = rng.choice(slots), rng.random()
    alike = [other[at] for other, at in slots if type(other[at]) is type(parent[key])]
    if roll < 0.1:
        del parent[key]
    elif roll < 0.2 and isinstance(parent, list):
        parent.insert(key, _copied(parent[key]))
    elif roll < 0.23:
        for _ in range(rng.choice([70, 400])):
            parent[key] = ["list", parent[key]]
    elif roll < 0.7 and type(parent[key]) is int:
        parent[key] = rng.choice([parent[key] + rng.choice([-1, 1]), rng.choice(NUMBERS)])
    else:
        parent[key] = _copied(rng.choice(alike if roll < 0.75 else NUMBERS + ODD))


def mutate_bytes(data, rng):
    at = rng.randrange(len(data))
    flipped = data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]
    return rng.choice([flipped, flipped, data[:at], data[:at] + rng.randbytes(9) + data[at:], b"[" * 100_000])


def _mutate_shard(folder, fields, rng):
    """Its header, or a rank's own trees, under checksums that fit."""
    own = [number for number, shard in enumerate(fields["shards"]) if not shard["runs"]]
    number = rng.choice(own if own and rng.random() < 0.6 else range(len(fields["shards"])))
    shard, file = fields["shards"][number], folder / f"{fields['commit']['id']}-{number:05d}.safetensors"
    raw = file.read_bytes()
    header, data = json.loads(raw[8 : shard["header_size"]]), raw[shard["header_size"] :]
    if number in own and rng.random() < 0.9:
        mutate_tree(trees := json.loads(data), rng)
        data = json.dumps(trees).encode()
    elif rng.random() < 0.4:
        data = mutate_bytes(data, rng)[: len(data)].ljust(len(data))
    else:
        header = rng.choice([header, {"__metadata__": header["__metadata__"]}])
        mutate_tree(header, rng)
    if data != raw[shard["header_size"] :]:
        header["__metadata__"]["xxh3"] = xxhash.xxh3_64_hexdigest(data)
    text = json.dumps(header).encode()
    text = len(text).to_bytes(8, "little") + (mutate_bytes(text, rng) if rng.random() < 0.1 else text)
    shard.update(header_size=len(text), data_size=len(data), checksum=xxhash.xxh3_64_hexdigest(text))
    file.write_bytes(text + data)


def _inflate(fields, rng):
    """A larger tensor in a larger shard: consistent with itself, and not with the files."""
    index = rng.randrange(len(fields["tensors"]))
    count, tensor = rng.choice([2**28, 2**33, 2**50]), fields["tensors"][index]
    fields["layouts"].append([rng.choice([[], [[0, count]]]), [[0]]])
    fields["tensors"].append([tensor[0], "uint8", [count], len(fields["layouts"]) - 1])
    last, tensor[0] = len(fields["tensors"]) - 1, "renamed"
    fields["shards"].append({**fields["shards"][0], "data_size": count, "runs": [[0, last, 0, last, count, 0]]})
    fields["commit"].update(shard_count=len(fields["shards"]), world_size=count)


def mutate(folder, rng):
    manifest, labels, roll = folder / "manifest.json", folder / "labels.json", rng.random()
    fields = unsealed(manifest)
    if roll < 0.08:
        file = rng.choice(sorted(folder.iterdir()))
        file.write_bytes(mutate_bytes(file.read_bytes(), rng))
        return
    if roll < 0.14:
        mutate_tree(tree := unsealed(labels), rng)
        labels.write_bytes(sealed(tree, "distckpt-labels"))
    elif roll < 0.3:
        _mutate_shard(folder, fields, rng)
    elif roll < 0.32:
        _inflate(fields, rng)
    else:
        trees = list(fields["entries"].values())
        part = rng.choice([fields, *(fields[name] for name in ("commit", "layouts", "tensors", "shards")), *trees * 2])
        for _ in range(rng.choice([1, 1, 2, 4])):
            mutate_tree(part, rng)
    manifest.write_bytes(sealed(fields))


def _read_lazily(value):
    """A few of the tensors, since each read has a fixed cost."""
    stored = (parent[key] for parent, key in _slots([value]) if hasattr(parent[key], "read"))
    for _, tensor in zip(range(2), stored, strict=False):
        tensor.read()


def _attempts(run, kind, rng):
    yield lambda: distckpt.list_checkpoints(run)
    opened = []
    yield lambda: opened.append(distckpt.open_checkpoint(run))
    for checkpoint in opened:
        yield checkpoint.verify
        for entry in checkpoint.entries:
            yield lambda checkpoint=checkpoint, entry=entry: checkpoint.read(entry)
        for entry in rng.sample(checkpoint.entries, min(1, len(checkpoint.entries))):
            yield lambda checkpoint=checkpoint, entry=entry: _read_lazily(checkpoint.lazy(entry))
        # What each rank of a job of the same size does.
        reader = LazyReader(checkpoint._stored, rng.randrange(2))
        if all(checkpoint._stored.holders) and "own" in checkpoint.entries:
            yield lambda reader=reader: reader.read(reader.trees(["own"])["own"])
    values = {"values": rng.choice([dict, samples.plain_values])(), "odd": {}, "generators": samples.generators(2)}

    def resume():
        with distckpt.CheckpointManager(run, values if kind == "values" else samples.training_state()) as manager:
            manager.resume()

    yield resume


@functools.cache
def _in_memory(source):
    checkpoint = distckpt.open_checkpoint(source / "values")
    reader = LazyReader(checkpoint._stored, 0)
    tensors = {record.name: reader.read(["tensor", record.name]) for record in checkpoint.manifest.tensors}
    trees = [*checkpoint.manifest.entries["values"].values(), *checkpoint.manifest.entries["odd"].values()]
    fields = unsealed(source / f"fsdp2/step-{samples.STEP:08d}/manifest.json")
    return tensors, json.dumps(trees), json.dumps({**fields, "entries": {}})


def _decode_a_value(source, rng):
    tensors, trees, _ = _in_memory(source)
    holder = [rng.choice(json.loads(trees))]
    for _ in range(rng.choice([1, 1, 2, 3])):
        mutate_tree(holder, rng)
    try:
        check_trees(holder, tensors)
    except ValueError as error:
        raise distckpt.CorruptCheckpointError from error
    # What the grammar cannot see, such as a sparse tensor's indices, fails here. A reader passes that on as the cause.
    with suppress(TypeError, ValueError, RuntimeError, IndexError, AttributeError):
        decode(holder[0], lambda node: tensors[node[1]].clone())


def _plan_a_read(source, rng):
    fields = json.loads(_in_memory(source)[2])
    mutate_tree(fields[rng.choice(["commit", "layouts", "tensors", "shards", "shards"])], rng)
    try:
        parse_commit(raw := sealed(fields))
        manifest = parse_manifest(raw)
    except ValueError as error:
        raise distckpt.CorruptCheckpointError from error
    wanted = [manifest.find(record.name, 1) for record in manifest.tensors]
    found = find_extents(manifest, [(*each, Box.whole(manifest.tensors[each[0]].shape)) for each in wanted])
    assert all(0 <= e.offset < e.end <= manifest.shards[n].data_size for n, extents in found.items() for e in extents)


def one_case(source, run, seed):
    """How each attempt on one mutant ended: "read", or the name of a CheckpointError. Anything else is raised."""
    rng = random.Random(seed)
    kind = rng.choice(["values", "values", "ddp", "fsdp2"])
    shutil.rmtree(run, ignore_errors=True)
    shutil.copytree(source / kind, run)
    mutate(run / f"step-{samples.STEP:08d}", rng)
    outcomes = []
    # Files and threads cost far more than the parsers do, so each mutant on disk comes with many in memory.
    quick = [functools.partial(each, source, rng) for each in [_decode_a_value] * 15 + [_plan_a_read] * 5]
    for attempt in itertools.chain(_attempts(run, kind, rng), quick):
        try:
            attempt()
            outcomes.append("read")
        except distckpt.CheckpointError as error:
            outcomes.append(type(error).__name__)
    return outcomes


def many_cases(_, source, seeds, seconds=None):
    """For a process of its own. A case that runs on for a minute ends it; one that grows it by 256 MB is a fault."""
    logging.disable()
    warnings.simplefilter("ignore")
    counts, faults, began = collections.Counter(), {}, time.monotonic()
    with tempfile.TemporaryDirectory() as folder, suppress(KeyboardInterrupt):
        for seed in seeds:
            if seconds and time.monotonic() - began > seconds:
                break
            print(f"\rseed {seed}", end=" ", file=sys.stderr)
            faulthandler.dump_traceback_later(60, exit=True)
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            try:
                counts.update(["cases", *one_case(source, Path(folder, "run"), seed)])
                assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak < 256 << 10, "a huge allocation"
            except Exception:
                faults[seed] = traceback.format_exc(-3)
                print(faults[seed], file=sys.stderr)
    faulthandler.cancel_dump_traceback_later()
    return counts, faults


if __name__ == "__main__":
    faulthandler.enable()
    first = int(sys.argv[2]) if len(sys.argv) > 2 else 1000
    counts, faults = many_cases(0, samples.FIXTURES, range(first, 2**62), float(sys.argv[1]))
    print(f"\n{dict(counts)}; faults at seeds {list(faults)}")
    sys.exit(bool(faults))
