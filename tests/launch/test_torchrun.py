"""The launch scripts under the real launcher."""

import re
import subprocess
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
            signal_all(family(process), "kill")


def read_until(process, text):
    output = ""
    for line in process.stdout:
        output += line
        if text in line:
            return output
    pytest.fail(f"no {text!r} in:\n{output}")


def test_the_demos_kill_freeze_and_nan_cost_few_steps_and_leave_the_weights_equal(tmp_path, capsys):
    disturbed = demo.train(tmp_path / "disturbed", "tiny", 60, 3, [(4, "kill"), (12, "freeze"), (24, "NaN")])
    options = [f"--folder={tmp_path / 'whole'}", "--steps=60", "--batch-size=2", "--snapshot-every=0"]
    undisturbed = run_ranks(2, train, *options)[0]
    summary = demo.verdict(weights(undisturbed), disturbed)
    assert re.search(
        rf"kill cost \d.*freeze cost \d.*redone: [01], [01] and [123].*{weights(undisturbed)}", summary, re.S
    )
    assert re.search(r"rank \d did not answer.*DivergedError", capsys.readouterr().out, re.S)


@pytest.mark.parametrize(
    ("freeze", "found", "message"),
    [((1, 3.0), "b", "weights differ"), ((2, 3.0), "a", "redid 2"), ((None, None), "a", "over before a fault")],
)
def test_the_demo_fails_when_it_has_shown_nothing(freeze, found, message):
    faults = [demo.Fault("kill", 0, 0, 1.0), demo.Fault("freeze", 0, *freeze), demo.Fault("NaN", 0, 2, 1.0)]
    run = demo.Run(2, faults=faults, weights=found)
    with pytest.raises(SystemExit, match=message):
        demo.verdict("a", run)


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
