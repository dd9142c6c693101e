"""Only what is wrong with a file leads to an older step, and all of that does."""

import json
import os
import resource
import shutil
import tracemalloc

import psutil
import pytest
import torch
import xxhash

from distckpt import CheckpointError, CheckpointManager, CorruptCheckpointError, open_checkpoint
from distckpt.format.manifest import parse_manifest, parse_own_trees
from tests.format import samples
from tests.format.fuzz import sealed, unsealed
from tests.support.faults import resumed, saved, step_path, steps_in
from tests.support.ranks import run_ranks


def resume_with_little_memory(_, folder):
    with CheckpointManager(folder, {"moments": (moments := {})}) as manager:
        manager.save(1)
        moments["large"] = torch.zeros(1).expand(16 << 20)
        manager.save(1000)
    with CheckpointManager(folder, {"moments": {}}, keep=1) as manager:
        manager.peek("rng")  # starts the threads, whose stacks count too
        limits = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (48 << 20), limits[1]))
        for call in (manager.resume, lambda: manager.peek("moments")):
            with pytest.raises(CheckpointError, match="allocate memory") as caught:
                call()
            assert type(caught.value) is CheckpointError and isinstance(caught.value.__cause__, RuntimeError)
        resource.setrlimit(resource.RLIMIT_AS, limits)
        return manager.resume()


def test_lack_of_memory_is_raised_with_its_cause(tmp_path):
    assert run_ranks(1, resume_with_little_memory, tmp_path) == [1000]
    assert steps_in(tmp_path) == [1, 1000]


@pytest.mark.parametrize("digit", [b"0", b"3", b"5", b"9"])
def test_a_flipped_bit_in_the_version_leads_to_another_copy_or_an_older_step(tmp_path, digit):
    saved(run := tmp_path / "run", 1, 2)
    shutil.copytree(run, tmp_path / "copy")
    manifest = step_path(run, 2) / "manifest.json"
    manifest.write_bytes(manifest.read_bytes().replace(b'"version":1', b'"version":' + digit, 1))
    assert open_checkpoint([run, tmp_path / "copy"]).info.step == 2
    assert resumed(run) == 1


def test_an_undecodable_plain_value_leads_to_an_older_step(tmp_path):
    saved(tmp_path, 1, 2)
    fields = unsealed(manifest := step_path(tmp_path, 2) / "manifest.json")
    fields["entries"]["progress"]["mark"] = ["nonsense", 2]
    manifest.write_bytes(sealed(fields))
    assert resumed(tmp_path) == 1
    with pytest.raises(CorruptCheckpointError, match="nonsense"):
        resumed(tmp_path, 2)


@pytest.mark.parametrize("trees", [[], {"absent": 1}, {"own": ["per_rank"]}, {"own": ["tensor", "absent"]}])
def test_a_ranks_own_values_are_checked_too(trees):
    manifest = parse_manifest((samples.FIXTURES / "ddp/step-00000007/manifest.json").read_bytes())
    assert parse_own_trees(b'{"own":["per_rank",1]}', manifest) == {"own": ["per_rank", 1]}
    with pytest.raises(ValueError):
        parse_own_trees(json.dumps(trees).encode(), manifest)


@pytest.mark.parametrize("size", [900 << 20, 5 << 30])
def test_a_manifest_padded_with_zeros_is_passed_over_in_little_memory(tmp_path, size):
    saved(tmp_path, 1, 2)
    os.truncate(step_path(tmp_path, 2) / "manifest.json", size)
    tracemalloc.start()
    try:
        assert resumed(tmp_path) == 1
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()


def test_a_large_manifest_is_read_if_its_checksum_is_right(tmp_path):
    saved(tmp_path, 1, 2)
    manifest = step_path(tmp_path, 2) / "manifest.json"
    head, _, body = manifest.read_bytes().partition(b"\n")
    padded = body + b" " * (17 << 20)
    manifest.write_bytes(head + b"\n" + padded)
    assert resumed(tmp_path) == 1
    checksums = (xxhash.xxh3_64_hexdigest(each).encode() for each in (body, padded))
    manifest.write_bytes(head.replace(*checksums) + b"\n" + padded)
    assert resumed(tmp_path) == 2
