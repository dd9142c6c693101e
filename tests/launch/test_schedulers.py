"""What can be checked of the SLURM script and the Kubernetes manifest without either scheduler."""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
import yaml

LAUNCH = Path(__file__).parents[2] / "launch"
# Stand-ins for SLURM's commands. This srun takes a while to "save" after SIGTERM, and then fails as torchrun does.
COMMANDS = {
    "srun": """echo $$ > step; printf '%s\\n' "$@" > arguments; [ "$ENDING" ] && exit "$ENDING"
        trap 'sleep 0.1; echo saved; exit 1' TERM; echo training; for _ in $(seq 600); do sleep 0.05; done""",
    "scancel": 'kill -TERM "$(cat step)"',
    "scontrol": 'if [ "$1" = show ]; then echo "JobId=7 $JOB"; else echo "$@"; fi',
}


def sbatch(folder, ending="", job="JobState=RUNNING PreemptTime=None"):
    for name, body in COMMANDS.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    environment = {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "localhost", "SLURM_JOB_NUM_NODES": "2", "ENDING": ending}
    environment["JOB"] = job
    environment["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"
    command = ["bash", LAUNCH / "slurm.sbatch", "train.py", "--text", "my text; $HOME"]
    return subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True)


def test_slurms_warning_of_the_time_limit_requeues_after_the_save(tmp_path):
    with sbatch(tmp_path) as job:
        assert job.stdout.readline() == "training\n"
        job.send_signal(signal.SIGUSR1)
        assert job.stdout.read() == "saved\nrequeue 7\n"


def test_a_job_that_is_too_short_for_the_warning_ignores_it(tmp_path):
    with sbatch(tmp_path, job=f"JobState=RUNNING EndTime={int(time.time()) + 600}") as job:
        assert job.stdout.readline() == "training\n"
        job.send_signal(signal.SIGUSR1)
        os.kill(int((tmp_path / "step").read_text()), signal.SIGTERM)
        assert job.stdout.read() == "saved\n"


@pytest.mark.parametrize("status", [0, 3])
def test_a_slurm_job_that_ends_by_itself_is_not_requeued(tmp_path, status):
    with sbatch(tmp_path, ending=str(status)) as job:
        assert job.stdout.read() == ""
    assert job.returncode == status
    assert (tmp_path / "arguments").read_text().splitlines()[-3:] == ["train.py", "--text", "my text; $HOME"]


@pytest.mark.parametrize(
    ("status", "fields", "requeued"),
    [
        (75, "JobState=RUNNING PreemptTime=None", True),
        (1, "JobState=RUNNING PreemptEligibleTime=5 PreemptTime=1700000000", True),
        (1, "JobState=RUNNING PreemptEligibleTime=5 PreemptTime=None", False),
        (0, "JobState=RUNNING PreemptTime=1700000000", False),
        (75, "JobState=COMPLETING PreemptTime=1700000000", False),
    ],
    ids=["deadline", "preempted", "failed", "finished while preempted", "cancelled meanwhile"],
)
def test_only_an_unfinished_job_that_slurm_still_runs_is_requeued(tmp_path, status, fields, requeued):
    with sbatch(tmp_path, ending=str(status), job=fields) as job:
        assert job.stdout.read() == ("requeue 7\n" if requeued else "")


def test_every_kubernetes_pod_requests_memory_and_storage():
    for item in yaml.safe_load_all((LAUNCH / "kubernetes.yaml").read_text()):
        if item["kind"] in ("Job", "Deployment"):
            [container] = item["spec"]["template"]["spec"]["containers"]
            assert {"memory", "ephemeral-storage"} <= set(container["resources"]["requests"])


def test_the_kubernetes_job_finds_its_rendezvous_and_has_time_to_save():
    manifest = {item["kind"]: item for item in yaml.safe_load_all((LAUNCH / "kubernetes.yaml").read_text())}
    service, pod = manifest["Service"], manifest["Job"]["spec"]["template"]["spec"]
    [container] = pod["containers"]
    variables = {variable["name"]: variable.get("value") for variable in container["env"]}
    assert service["spec"]["selector"] == manifest["Deployment"]["spec"]["template"]["metadata"]["labels"]
    assert container["command"][1] == f"{service['metadata']['name']}:{service['spec']['ports'][0]['port']}"
    assert os.access(LAUNCH.parent / container["command"][0], os.X_OK)
    assert {word[2:-1] for word in container["command"] if word.startswith("$(")} <= set(variables)
    assert int(variables["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"]) < pod["terminationGracePeriodSeconds"]
