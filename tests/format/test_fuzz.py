"""Bad input gives a CheckpointError: never another exception, a crash, a hang or a huge allocation."""

import random
import shutil

import pytest

import distckpt
from tests.format import fuzz, samples
from tests.support.ranks import run_ranks


def test_mutants_are_read_or_refused():
    ((counts, faults),) = run_ranks(1, fuzz.many_cases, samples.FIXTURES, range(120), timeout=280)
    assert not faults, "\n".join(f"seed {seed}: {fault}" for seed, fault in faults.items())
    assert min(counts["read"], counts["CorruptCheckpointError"], counts["StateMismatchError"]) > 0


@pytest.fixture
def step(tmp_path):
    return shutil.copytree(samples.FIXTURES / "values", tmp_path / "run") / "step-00000007"


def test_a_tensor_in_an_absent_file_is_not_allocated(step):
    fields = fuzz.unsealed(step / "manifest.json")
    fuzz._inflate(fields, random.Random(0))
    fields["entries"]["huge"] = ["tensor", fields["tensors"][-1][0]]
    (step / "manifest.json").write_bytes(fuzz.sealed(fields))
    with pytest.raises(distckpt.CorruptCheckpointError, match="no disk has a whole"):
        distckpt.open_checkpoint(step).read("huge")


@pytest.mark.parametrize("depth", [2000, 100_000])
def test_a_tree_that_is_too_deep_is_refused(step, depth):
    fields = fuzz.unsealed(step / "manifest.json")
    body = fuzz.sealed({**fields, "entries": {"deep": "HERE"}}).partition(b"\n")[2]
    body = body.replace(b'"HERE"', b'["list",' * depth + b"0" + b"]" * depth)
    head = f'{{"format":"distckpt","version":1,"checksum":"{fuzz.xxhash.xxh3_64_hexdigest(body)}",\n'
    (step / "manifest.json").write_bytes(head.encode() + body)
    with pytest.raises(distckpt.CorruptCheckpointError, match=r"(?i)recursion|too deeply"):
        distckpt.open_checkpoint(step).read("deep")
