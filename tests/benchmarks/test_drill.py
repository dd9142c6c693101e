"""Short forms of the drill, and its verdict."""

import json
import sys
from collections import Counter
from itertools import islice

import pytest

from benchmarks.drill.__main__ import failures
from benchmarks.drill.faults import KINDS, in_turn
from tests.launch.test_torchrun import started

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="snapshots need Linux")


@pytest.mark.timeout(900)
@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "kinds"),
    [("ddp", ["kill", "erase", "cut"]), ("fsdp", list(KINDS))],
    ids=["ddp", "fsdp"],
)
def test_three_nodes_redo_at_most_a_step_for_each_fault_and_exit_with_0_when_asked(tmp_path, layout, kinds):
    options = [f"--faults={len(kinds)}", "--kinds", *kinds, "--layouts", layout, f"--json={tmp_path / 'drill.json'}"]
    with started(sys.executable, "-m", "benchmarks.drill", *options) as drill:
        output = drill.communicate()[0]
    assert drill.returncode == 0, output
    result = json.loads((tmp_path / "drill.json").read_text())["results"][layout]
    assert [fault["kind"] for fault in result["faults"]] == kinds
    assert all(fault["steps_redone"] <= 1 and fault["resumed_step"] > 0 for fault in result["faults"])
    assert result["weights"] == result["undisturbed_weights"]


def test_each_round_begins_with_every_kind_of_fault():
    faults = list(islice(in_turn(list(KINDS)), 100))
    assert faults[:8] == faults[50:58] == list(KINDS)
    assert Counter(faults[:50]) == KINDS


@pytest.mark.parametrize("wrong", [{"checkpoints_lost": 1}, {"most_steps_redone": 2}, {"weights": "b"}])
def test_the_drill_fails_for_any_loss(wrong):
    good = {"checkpoints_lost": 0, "most_steps_redone": 1, "weights": "a", "undisturbed_weights": "a"}
    assert not failures(good)
    assert len(failures(good | wrong)) == 1
