"""launch/slurm.sbatch under a real SLURM."""

import re
import sys
from pathlib import Path

import pytest

import distckpt
from tests.support.network import Network
from tests.support.slurm import CPUS, Slurm, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
SBATCH = Path(__file__).parents[2] / "launch" / "slurm.sbatch"
TRAINING = Path(__file__).with_name("slurm_job.py")
ENDED = ("PENDING", "COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED")  # a requeued job is pending


@pytest.fixture
def slurm(tmp_path):
    with Network(tmp_path, real_root=True) as network, Slurm(network, tmp_path) as slurm:
        yield slurm


class SubmittedJob:
    """A job that has started. Once requeued, it stays pending until `let_start_again`."""

    def __init__(self, slurm, folder, *command):
        self.slurm, self.folder = slurm, folder
        options = ["--parsable", f"--chdir={folder}", "--output=job.out", "--gpus-per-node=0", "--cpus-per-task=4"]
        self.id = slurm.run("sbatch", *options, SBATCH, "--nproc-per-node=1", *command)
        wait_until(lambda: slurm.show_job(self.id)["JobState"] != "PENDING", slurm.logs)
        slurm.run("scontrol", "update", "PartitionName=normal", "State=DOWN")

    def let_start_again(self):
        self.slurm.run("scontrol", "update", "PartitionName=normal", "State=UP")

    @property
    def output(self):
        path = self.folder / "job.out"
        return path.read_text() if path.exists() else ""

    def wait_for(self, pattern):
        return wait_until(lambda: re.search(pattern, self.output, re.S), lambda: self.output + self.slurm.logs())

    def outcome(self):
        """The state in which the running attempt ends, and how often the job was requeued."""

        def ended():
            job = self.slurm.show_job(self.id)
            return job["JobState"] in ENDED and (job["JobState"], int(job["Restarts"]))

        return wait_until(ended, lambda: self.output)

    def stopped_step(self, reason):
        """The step of the last stop, which must be the newest checkpoint, with the right contents."""
        step, found = re.findall(r"stopped after step (\d+): (\w+)", self.output)[-1]
        checkpoint = distckpt.open_checkpoint(self.folder / "run")
        assert (checkpoint.info.step, found) == (int(step), reason), self.output
        assert checkpoint.read("total").item() == 2 * int(step)
        return int(step)


def test_a_job_outlives_a_preemption_and_a_failed_rank_and_ends_when_asked(slurm, tmp_path):
    job = SubmittedJob(slurm, tmp_path, TRAINING, tmp_path)
    job.wait_for("reached step")
    assert "CPUs=8 " in slurm.run("scontrol", "show", "step", f"{job.id}.0")

    slurm.run(
        "sbatch", "--partition=urgent", "--nodes=2", f"--ntasks-per-node={CPUS}", f"--chdir={tmp_path}", "--wrap=:"
    )
    assert job.outcome() == ("PENDING", 1), job.output
    step = job.stopped_step("SIGTERM")

    job.let_start_again()
    resumed = f"resumed step {step}\n.*reached step"
    job.wait_for(resumed)
    (tmp_path / "die").touch()
    job.wait_for(f"{resumed}.*{resumed}")

    slurm.run(sys.executable, "-m", "distckpt", "request", "stop", tmp_path / "run")
    assert job.outcome() == ("COMPLETED", 1), job.output
    assert job.stopped_step("request") > step


def test_a_job_saves_and_is_requeued_before_its_time_limit(slurm, tmp_path):
    job = SubmittedJob(slurm, tmp_path, TRAINING, tmp_path)
    end = job.wait_for(r"ends at (\d+)\n.*reached step")[1]
    assert end == slurm.run("env", "SLURM_TIME_FORMAT=%s", "squeue", "--noheader", "--format=%e")
    slurm.run("scontrol", "update", f"JobId={job.id}", "TimeLimit=9")
    assert job.outcome() == ("PENDING", 1), job.output
    job.stopped_step("SIGTERM")


def test_a_deadline_that_comes_before_the_signal_requeues_the_job_with_no_restart(slurm, tmp_path):
    job = SubmittedJob(slurm, tmp_path, TRAINING, tmp_path, 11)  # so near that the first vote stops
    job.wait_for("stopped after")
    assert job.outcome() == ("PENDING", 1), job.output
    job.stopped_step("deadline")
    assert job.output.count("resumed step") == 1


def test_one_task_of_an_array_is_stopped_and_requeued_without_the_others(slurm, tmp_path):
    """The last task's job id is the array's own, which SLURM's commands take to mean every task."""
    options = ["--parsable", f"--chdir={tmp_path}", "--output=%a.out", "--gpus-per-node=0", "--cpus-per-task=4"]
    script = ["--nproc-per-node=1", "--no-python", "sh", "-c", 'touch "started-$SLURM_ARRAY_TASK_ID"; exec sleep 600']
    array = slurm.run("sbatch", *options, "--nodes=1", "--array=1-2", SBATCH, *script)
    wait_until(lambda: len(list(tmp_path.glob("started-*"))) == 2, slurm.logs)
    slurm.run("scontrol", "update", "PartitionName=normal", "State=DOWN")
    assert slurm.show_job(f"{array}_2")["JobId"] == array
    slurm.run("scancel", "--batch", "--signal=USR1", f"{array}_2")
    wait_until(lambda: slurm.show_job(f"{array}_2")["JobState"] in ENDED, slurm.logs)
    tasks = [slurm.show_job(f"{array}_{task}") for task in (1, 2)]
    assert [(task["JobState"], task["Restarts"]) for task in tasks] == [("RUNNING", "0"), ("PENDING", "1")]


def test_a_job_that_keeps_failing_is_not_requeued(slurm, tmp_path):
    job = SubmittedJob(slurm, tmp_path, "--max-restarts=0", "--no-python", "sh", "-c", 'echo "$0"; exit 75', "a; $b")
    job.wait_for(r"a; \$b\n")
    assert job.outcome() == ("FAILED", 0), job.output
