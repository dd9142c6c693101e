"""Where a fork would be unsafe or would show, ranks start as under torchrun, and the launcher says why."""

import os
import subprocess
import sys
from contextlib import closing

import pytest

from distckpt.launcher.forking import ForkServer
from tests.launcher.jobs import ONE_NODE, OURS, SCRIPTS, launched


def attempts_with_variables(folder, kind, restarts):
    with launched(OURS, folder, *ONE_NODE, f"--max-restarts={restarts}", "variables.py", kind) as job:
        assert job.wait() == 0, job.output
    attempts = [job.record(f"attempt-{attempt}") for attempt in range(restarts + 1)]
    assert all(attempt["held"] == [True] * 3 for attempt in attempts)
    return [(attempt["forked"], attempt["threads"]) for attempt in attempts], job.output


@pytest.mark.slow
def test_variables_that_are_set_before_an_import_hold_in_a_fork_and_no_line_runs_twice(tmp_path):
    attempts, output = attempts_with_variables(tmp_path, "constant", 1)
    assert attempts == [(False, 1), (True, 1)]
    assert output.count("first lines") == 2 and "plain way" not in output


@pytest.mark.slow
def test_a_variable_that_differs_in_a_later_attempt_holds_too(tmp_path):
    attempts, output = attempts_with_variables(tmp_path, "varying", 1)
    assert attempts == [(False, 1), (False, 2)]
    assert "plain way" in output and "has set OMP_NUM_THREADS" in output


def test_ranks_that_set_different_variables_are_not_forked(caplog):
    command = [sys.executable, "-u", str(SCRIPTS / "endings.py")]
    server = ForkServer(command)
    server.prepare()
    for threads in "12":
        server.on_import("torch", {"OMP_NUM_THREADS": threads, "TQDM_DISABLE": "1"})
    server.prepare()
    assert server.start_rank(command, {}, None, None) is None
    assert "has set OMP_NUM_THREADS in" in caplog.text


@pytest.mark.slow
def test_a_thread_in_the_server_rules_out_forking(tmp_path, monkeypatch, caplog):
    start = "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()"
    (tmp_path / "sitecustomize.py").write_text(start)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{SCRIPTS.parents[2]}")
    command = [sys.executable, "-u", str(SCRIPTS / "endings.py")]
    server = ForkServer(command)
    server.prepare()
    server.on_import("torch", {})
    server.prepare()
    assert server.start_rank(command, {}, None, None) is None
    assert "has started a thread" in caplog.text


@pytest.mark.slow
def test_later_imports_get_their_variables_and_one_that_rules_out_a_fork_is_left_to_the_ranks(tmp_path):
    (tmp_path / "threaded.py").write_text("import threading; threading.Thread(target=threading.Event().wait).start()")
    (tmp_path / "reader.py").write_text("import os; STATUS = int(os.environ.get('STATUS', 10))")
    (tmp_path / "train.py").write_text("import reader; exit(reader.STATUS)")
    command = [sys.executable, "-u", str(tmp_path / "train.py")]
    with closing(ForkServer(command)) as server:
        server.prepare()
        server.on_import("reader", {"STATUS": "11"})
        server.on_import("threaded", {})
        server.on_import("torch", {})
        statuses = []
        for _ in range(2):
            server.prepare()
            statuses.append(server.start_rank(command, dict(os.environ), None, None).wait())
    assert statuses == [10, 11]


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        (["./train.sh"], "they run ./train.sh"),
        (["/other/python", "-u", "train.py"], "not the launcher's Python"),
        ([print, "train.py"], "--run-path"),
        ([sys.executable, "-u", str(SCRIPTS)], "not a file of Python source"),
        ([sys.executable, "-u", "missing.py"], "not a file of Python source"),
    ],
)
def test_other_commands_are_left_to_torchrun(command, reason, caplog):
    server = ForkServer(command)
    server.prepare()
    assert server.start_rank(command, {}, None, None) is None
    assert reason in caplog.text


@pytest.mark.slow
def test_without_the_private_names_a_job_still_restarts(tmp_path):
    other_torch = """
import sys
from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler
from torch.distributed.elastic.rendezvous import dynamic_rendezvous
popen = SubprocessHandler._popen
SubprocessHandler._popen = lambda self, command, variables: popen(self, command, variables)
del dynamic_rendezvous._delay
vars(dynamic_rendezvous)["__builtins__"]["_delay"] = lambda seconds: None
from distckpt.cli import main
main()
"""
    launcher = [sys.executable, "-c", other_torch, "run"]
    with launched(launcher, tmp_path, *ONE_NODE, "--max-restarts=2", "endings.py") as job:
        assert job.wait() == 1
    assert "this version of torch starts them" in job.output
    assert job.output.count("atexit after") == 3
    assert "exitcode  : 143" in job.output


def test_the_command_imports_torch_only_to_run():
    code = "import sys; from distckpt.cli import run; run(['--help']); assert 'torch' not in sys.modules"
    listed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "Start training as torchrun does" in listed.stdout
