"""Where a fork would be unsafe or would show, ranks start as under torchrun, and the launcher says why."""

import subprocess
import sys

import pytest

from distckpt.launcher.forking import ForkServer
from tests.launcher.jobs import ONE_NODE, OURS, SCRIPTS, launched


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reader", "variable", "restarts", "imports"),
    [("torch", "PYTORCH_JIT", 1, 2), ("compiler", "TORCHDYNAMO_VERBOSE", 0, 2)],
)
def test_a_variable_that_is_set_before_the_import_takes_effect(tmp_path, reader, variable, restarts, imports):
    with launched(OURS, tmp_path, *ONE_NODE, f"--max-restarts={restarts}", "variables.py", reader) as job:
        assert job.wait() == 0, job.output
    assert all(job.record(f"attempt-{attempt}") for attempt in range(restarts + 1))
    assert job.output.count(f"plain way, so restarts take longer: the script sets {variable}") == 1
    assert job.output.count("first lines") == restarts + 2  # only the first attempt starts twice
    assert job.output.count("torch is imported") == imports


@pytest.mark.slow
def test_a_thread_in_the_server_rules_out_forking(tmp_path, monkeypatch, caplog):
    start = "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()"
    (tmp_path / "sitecustomize.py").write_text(start)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{SCRIPTS.parents[2]}")
    command = [sys.executable, "-u", str(SCRIPTS / "endings.py")]
    server = ForkServer(command)
    server.prepare()
    assert server.start_rank(command, {}, None, None) is None
    assert "has started a thread" in caplog.text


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
