"""The launch scripts under the real launcher."""

import json
import re
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

import distckpt
from benchmarks.drill.cluster import ENVIRONMENT, LAUNCH, alive, family, signal_all
from launch import demo
from launch.model import digest
from tests.launch.test_train import train, weights
from tests.support.ranks import run_ranks

OUTPUT = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "env": ENVIRONMENT}


@contextmanager
def started(*command):
    with psutil.Popen(command, cwd=LAUNCH.parent, **OUTPUT) as process:
        try:
            yield process
        finally:
            signal_all(process, "kill")


def read_until(process, text):
    output = ""
    for line in process.stdout:
        output += line
        if text in line:
            return output
    pytest.fail(f"no {text!r} in:\n{output}")


def test_torchrun_restarts_the_demos_killed_rank_and_the_weights_are_equal(tmp_path):
    killed = demo.train(tmp_path / "killed", "tiny", 96, kill=True)
    undisturbed = run_ranks(2, train, f"--folder={tmp_path / 'whole'}", "--steps=96")[0]
    summary = demo.verdict(undisturbed, killed)
    assert re.search(rf"from step [1-9].*{weights(undisturbed)}.*stalled training for \d.*after \d", summary, re.S)


@pytest.mark.parametrize(("step", "found", "message"), [(4, "b", "weights differ"), (0, "a", "did not resume")])
def test_the_demo_fails_when_it_has_shown_nothing(step, found, message):
    with pytest.raises(SystemExit, match=message):
        demo.verdict("final weights a", f"starting after step {step}\nfinal weights {found}")


def test_sigterm_saves_the_step_that_was_running(tmp_path):
    folder = tmp_path / "my run"
    command = [LAUNCH / "one_node.sh", "--nproc-per-node=2", LAUNCH / "train.py", "--device=cpu", f"--folder={folder}"]
    command += ["--steps=1000000", "--every=1000000", "--log-every=2"]
    with started(*command) as job:
        read_until(job, "step 4:")
        processes = family(job)
        job.terminate()
        output = job.communicate()[0]
    assert len(processes) == 6  # the launcher, its fork server, two ranks and their loaders' workers
    assert not any(map(alive, processes))
    assert job.returncode != 0
    last = distckpt.open_checkpoint(folder)
    assert f"stopped after step {last.info.step}: SIGTERM" in output
    assert "DataLoader worker" not in output
    whole = run_ranks(2, train, f"--folder={tmp_path / 'whole'}", f"--steps={last.info.step}")[0]
    assert digest(last.read("model")) == weights(whole)


@pytest.mark.timeout(600)
def test_three_nodes_survive_a_wiped_disk_and_a_cut_link_and_exit_with_0_when_asked_to_stop(tmp_path):
    with started(sys.executable, "-m", "benchmarks.drill", "--faults=2", f"--json={tmp_path / 'drill.json'}") as drill:
        output = drill.communicate()[0]
    assert drill.returncode == 0, output
    report = json.loads((tmp_path / "drill.json").read_text())
    assert [fault["kind"] for fault in report["faults"]] == ["wipe", "cut"]
    assert all(fault["resumed_step"] >= fault["durable_step"] > 0 for fault in report["faults"])
    assert report["weights"] == report["undisturbed_weights"]
