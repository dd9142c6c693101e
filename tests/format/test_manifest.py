"""Writing, checking and querying a manifest."""

import json
from dataclasses import replace

import pytest

from distckpt.errors import CorruptCheckpointError
from distckpt.format.manifest import (
    ElementRun,
    Layout,
    Segment,
    TensorRecord,
    dump_manifest,
    parse_commit,
    parse_manifest,
)
from distckpt.format.seal import NewerFormatError, seal
from tests.format.records import commit, manifest


def edited(path, value):
    fields = json.loads(b"{" + dump_manifest(manifest()).partition(b"\n")[2])
    parent = fields
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    return seal("distckpt", fields)


def test_it_is_strict_json_and_comes_back_equal():
    made = manifest(commit(3, metrics={"é": float("-inf")}, abandoned=((1, 2),), ranked_by=("é", "min")))
    raw = dump_manifest(made)
    assert json.loads(raw, parse_constant=pytest.fail)["commit"]["metrics"] == {"é": "-inf"}
    assert parse_manifest(raw) == made
    assert parse_commit(raw) == (made.commit, [32, 32])


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_any_flipped_bit_or_cut_is_damage(version):
    raw = dump_manifest(manifest(), version)
    # Of a newer format, only the version can be judged.
    for at in range(len(raw)) if version < 4 else [raw.index(b"4")]:
        for damaged in (raw[:at], *(raw[:at] + bytes([raw[at] ^ 1 << bit]) + raw[at + 1 :] for bit in range(8))):
            with pytest.raises(ValueError):
                parse_commit(damaged)


def test_a_newer_version_is_refused_by_name_whatever_follows():
    with pytest.raises(NewerFormatError, match=r"version 12.*upgrade"):
        parse_commit(b'{"format":"distckpt","version":12,\0anything')
    with pytest.raises(NewerFormatError, match=r"version 4.*upgrade"):
        parse_commit(dump_manifest(manifest(), 4))


def test_unknown_fields_are_ignored():
    assert parse_manifest(edited(["commit", "later"], 1)) == parse_manifest(edited(["later"], 1)) == manifest()


@pytest.mark.parametrize(
    ("path", "value"),
    [
        (["commit", "id"], "../../aa"),
        (["commit", "step"], -1),
        (["commit", "step"], True),
        (["commit", "created"], "nan"),
        (["commit", "trained_seconds"], "inf"),
        (["commit", "ranked_by"], ["loss", "least"]),
        (["commit", "shard_count"], 2**40),
        (["layouts", 0, 0], [[0, 0]]),
        (["layouts", 0, 0], [[0, 2**40]]),
        (["layouts", 0, 0], [[1, 2]]),
        (["layouts", 0, 0], {"boxes": []}),
        (["layouts", 0, 0], {"boxes": [[[0], [1]], [[0], [1]]]}),
        (["layouts", 0, 0], {"boxes": [[[0, 0], [2**40]]]}),
        (["tensors", 0, 1], "object"),
        (["tensors", 0, 2], [2**40]),
        (["tensors", 0, 3], 1),
        (["shards", 0, "runs", 0, 3], 2),
        (["own_entries"], ["absent"]),
        (["entries", "a"], []),
        (["entries", "a"], ["tensor", "absent"]),
        (["entries", "a"], {"deep": ["list", ["no such tag"]]}),
        (["entries", "a"], ["dtype", "load"]),
        (["entries", "a"], ["defaultdict", {}, "eval"]),
        (["entries", "a"], ["dict", ["tuple", ["list"]], 1]),
        (["entries", "a"], ["bytes", "a"]),
        (["entries", "a"], ["module", {"state": {}}]),
    ],
)
def test_the_impossible_is_refused_despite_a_right_checksum(path, value):
    raw = edited(path, value)
    with pytest.raises(ValueError):
        parse_commit(raw), parse_manifest(raw)


def test_a_run_spells_out_as_segments():
    assert manifest().locate(0, 0, 2) == [(0, Segment(0, 0, 0, 2, 0))]
    assert manifest().locate(1, 1, 4) == [(1, Segment(1, 1, 0, 4, 8))]


@pytest.mark.parametrize(
    ("runs", "message"),
    [
        ([ElementRun(0, 0, 0, 1, 4, 4)], "outside its shard"),
        ([ElementRun(0, 0, 0, 1, 3, 0)], "does not say where"),
        ([ElementRun(0, 0, 0, 1, 4, 0)] * 2, "twice"),
    ],
)
def test_runs_must_tile_a_variant_inside_their_shard(runs, message):
    first, second = manifest().shards
    with pytest.raises(CorruptCheckpointError, match=message):
        replace(manifest(), shards=(replace(first, runs=tuple(runs)), second)).locate(1, 0, 4)


def test_a_rank_finds_its_own_version_or_else_the_lowest_ranks():
    layouts = (Layout((), ((2,), (3,))), Layout((), ((0, 1),)))
    tensors = (TensorRecord("a", "int8", (1,), 0), TensorRecord("a", "int8", (2,), 1), TensorRecord("b", "int8", (), 1))
    made = replace(manifest(), layouts=layouts, tensors=tensors)
    assert [made.find("a", rank) for rank in (None, 1, 2, 3, 9)] == [(1, 0), (1, 0), (0, 0), (0, 1), (1, 0)]
    assert (made.differs("a"), made.differs("b")) == (True, False)
    with pytest.raises(CorruptCheckpointError, match="lacks the tensor 'c'"):
        made.find("c", 0)
