"""A real SLURM of two nodes, on hosts that are namespaces."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.network import ENVIRONMENT, TOOLS

NODES = {"n1": "192.0.2.1", "n2": "192.0.2.2"}  # these names resolve nowhere, and are not the hosts' names
CPUS = 64  # as configured; nothing is bound to them

_CONFIGURATION = """
ClusterName=test
SlurmctldHost=head(192.0.2.100)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
PluginDir={plugins}
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
TmpFS={folder}
{nodes}
PartitionName=normal Nodes=ALL Default=YES PriorityTier=1 GraceTime=600
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


def wait_until(condition, describe, seconds=240):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, describe()
        time.sleep(0.25)
    return found


class Slurm:
    """A context manager. Each daemon is the first process of a PID namespace, so its jobs end with it."""

    def __init__(self, network, folder):
        if not (TOOLS / "usr/sbin/slurmctld-wlm").exists() and not (TOOLS / "usr/sbin/slurmctld").exists():
            pytest.skip("needs SLURM: run scripts/setup-cluster")
        self._folder = folder
        self._head = network.add_host("head", eth0="192.0.2.100/24")
        self._nodes = {name: network.add_host(f"host-{name}", eth0=f"{address}/24") for name, address in NODES.items()}
        self._daemons = []
        self._environment = ENVIRONMENT | {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), ENVIRONMENT["PATH"]]),
            "PYTHONPATH": str(TOOLS.parents[1]),
            "SLURM_CONF": str(folder / "slurm.conf"),
            "GLOO_SOCKET_IFNAME": "eth0",
            "OMP_NUM_THREADS": "1",
        }

    def __enter__(self):
        nodes = "\n".join(f"NodeName={name} NodeAddr={address} CPUs={CPUS}" for name, address in NODES.items())
        [plugins] = TOOLS.glob("usr/lib/*/slurm-wlm")
        (self._folder / "slurm.conf").write_text(
            _CONFIGURATION.format(folder=self._folder, nodes=nodes, plugins=plugins)
        )
        self._start("slurmctld", self._head, _program("slurmctld"), "-D")
        for name, host in self._nodes.items():
            (self._folder / name).mkdir()
            self._start(name, host, _program("slurmd"), "-D", "-N", name, "-d", _program("slurmstepd"))
        return self

    def __exit__(self, *_):
        for daemon in self._daemons:
            daemon.kill()
            daemon.wait()

    def run(self, *words):
        """Run one of SLURM's commands on the head node."""
        result = subprocess.run(
            self._head.command(*map(str, words)), env=self._environment, capture_output=True, text=True
        )
        assert result.returncode == 0, f"{words}: {result.stderr}\n{self.logs()}"
        return result.stdout.strip()

    def show_job(self, job):
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", job)))

    def logs(self):
        return "\n".join(f"{path.name}:\n{path.read_text()[-3000:]}" for path in self._folder.glob("*.log"))

    def _start(self, name, host, *command):
        own_processes = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
        with open(self._folder / f"{name}.log", "w") as log:
            options = {"env": self._environment, "stdout": log, "stderr": log}
            self._daemons.append(subprocess.Popen(host.command(*own_processes, *command), **options))


def _program(name):
    """Debian 12 adds -wlm to the names."""
    return str(next(TOOLS.glob(f"usr/sbin/{name}*")))
