"""Ray's workers as forks of a process that has the imports, which would otherwise take most of each test's time.

Ray runs this file to start a worker. It passes its command line on to the server, and lasts as long as the fork does.
"""

import argparse
import importlib
import json
import os
import runpy
import signal
import socket
import sys

ADDRESS = os.path.expanduser("~/forks")


def start_server(*modules):
    """Call it before `ray.init`."""
    for name in modules:
        importlib.import_module(name)
    with socket.create_server(ADDRESS, family=socket.AF_UNIX) as listener:
        if os.fork() == 0:
            _run_script(_fork_for_each_client(listener))
    importlib.import_module("ray._private.ray_constants").SETUP_WORKER_FILENAME = __file__


def _fork_for_each_client(listener):
    """Returns only in a fork."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that a killed worker leaves no zombie
    while True:
        client, _ = listener.accept()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return client
        client.close()


def _run_script(client):
    os.setpgid(0, 0)  # Ray may kill a worker's whole group
    with client.makefile() as request:
        sys.argv, environment = json.loads(request.readline())
    os.environ.clear()
    os.environ.update(environment)
    runpy.run_path(sys.argv[0], run_name="__main__")
    sys.exit()


def _ask_for_fork():
    """In place of Ray's setup_worker.py. Of a runtime environment, these tests need only the variables."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--serialized-runtime-env-context", dest="context")
    parser.add_argument("--language")
    options, command = parser.parse_known_args()
    environment = {**os.environ, **json.loads(options.context or "{}").get("env_vars", {})}
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(ADDRESS)
        server.sendall(json.dumps([command, environment]).encode() + b"\n")
        server.recv(1)


if __name__ == "__main__":
    _ask_for_fork()
