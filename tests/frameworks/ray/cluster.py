"""A Ray cluster in namespaces of its own: it sees no network but loopback, and none of its processes outlives it.

Ray probes outside addresses and writes to HOME, so it must not be started in any other way.
"""

import os
import socket
import subprocess
import sys
import tempfile
import traceback
from contextlib import ExitStack
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import pytest

from tests.frameworks.ray import forking
from tests.support.network import ENVIRONMENT
from tests.support.s3 import client_environment

ROOT = Path(__file__).parents[3]
S3_PORT = 9000
# The shell stays as the first process, and reaps orphans. When it ends, the kernel kills all others.
ISOLATED = [
    *("unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"),
    *("sh", "-ec", 'ip link set lo up; "$@"; exit', "sh"),
]


class IsolatedCluster:
    """A context manager. It skips the test where this machine does not allow namespaces."""

    def __enter__(self):
        try:
            probe = subprocess.run([*ISOLATED, "true"], env=ENVIRONMENT, capture_output=True, text=True)
        except FileNotFoundError as error:
            pytest.skip(f"needs unshare: {error}")
        if probe.returncode:
            pytest.skip(f"needs network and PID namespaces: {probe.stderr}")

        self._stack = ExitStack()
        home = self._stack.enter_context(tempfile.TemporaryDirectory())  # short, since Ray keeps sockets in it
        self._log = Path(home, "log")
        self._link, theirs = Pipe()
        environment = {
            **ENVIRONMENT,
            **client_environment(f"http://127.0.0.1:{S3_PORT}"),
            **dict.fromkeys(("HOME", "TMPDIR", "RAY_TMPDIR"), home),
            "PYTHONPATH": str(ROOT),
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.05",
            "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "300",
            "RAY_worker_niceness": "0",  # at Ray's 15, workers starve on a busy machine
            "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # an actor less to start
        }
        with theirs, self._log.open("w") as log:
            command = [*ISOLATED, sys.executable, "-m", __name__, str(theirs.fileno())]
            self._process = subprocess.Popen(
                command, env=environment, cwd=home, pass_fds=[theirs.fileno()], stdout=log, stderr=log
            )
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        self._link.close()
        self._stack.close()

    def call(self, function, *args):
        """Call `function` in the cluster's driver."""
        logged = self._log.stat().st_size
        try:
            self._link.send((function, args))
            failure, value = self._link.recv()
        finally:
            print(self._log.read_bytes()[logged:].decode(errors="replace"))
        assert not failure, failure
        return value


def drive(link):
    assert [name for _, name in socket.if_nameindex() if _is_up(name)] == ["lo"]
    import ray

    forking.start_server("ray.data", "ray.train.torch", "ray.tune", "tests.support.preload")
    ray.init(num_cpus=3, include_dashboard=False, object_store_memory=80 << 20, _node_ip_address="127.0.0.1")
    while True:
        try:
            function, args = link.recv()
        except EOFError:
            os._exit(0)
        try:
            link.send((None, function(*args)))
        except Exception:
            link.send((traceback.format_exc(), None))


def _is_up(interface):
    """Some kernels put a tunnel device, which is down, into each new namespace."""
    return bool(subprocess.check_output(["ip", "link", "show", "up", "dev", interface]))


if __name__ == "__main__":
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)
    drive(Connection(descriptor))
