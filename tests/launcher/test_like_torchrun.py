"""A script cannot tell `distckpt run` from torchrun, which is run beside it."""

import re
import signal

import psutil
import pytest

from tests.launcher.jobs import ONE_NODE, OURS, TORCHRUN, launched, running

pytestmark = pytest.mark.slow

# These differ between any two jobs.
OF_THE_JOB = ("RECORDS", "TMPDIR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE")


def observe(launcher, folder, world, command):
    options = [
        *ONE_NODE,
        f"--nproc-per-node={world}",
        "--max-restarts=1",
        f"--log-dir={folder}/logs",
        "--redirects=0:1",
    ]
    with launched(launcher, folder, *options, *command, "--help", "--", "two words") as job:
        assert job.wait() == 0, job.output
    ranks = [job.record(f"rank-{rank}-{attempt}") for attempt in range(2) for rank in range(world)]
    for seen, own in ranks:
        assert own["parent"] == job.process.pid
        variables = seen["environment"]
        variables.update({name: name in variables for name in OF_THE_JOB})
        if launcher is OURS:
            assert variables.pop("DISTCKPT_LAUNCHER_PID") == str(job.process.pid)
            del variables["DISTCKPT_LAUNCHER_SOCKET"]
        seen["printed"] = sorted(re.findall(r"(?:out|error) of rank \d", job.output))
        seen["redirected"] = [path.read_text() for path in folder.glob("logs/*/attempt_0/*/std*.log")]
    return zip(*ranks, strict=True)


@pytest.mark.parametrize(("world", "command"), [(2, ["../scripts/observe.py"]), (1, ["-m", "observe"])])
def test_a_script_sees_the_same_process(tmp_path, world, command):
    seen, own = observe(OURS, tmp_path / "ours", world, command)
    expected, _ = observe(TORCHRUN, tmp_path / "torchrun", world, command)
    assert seen == expected
    assert seen[0]["ending"] == ["thread", "atexit"]
    assert seen[0]["redirected"] == ["out of rank 0\n"]
    assert [rank["forked"] for rank in own] == [False] * world + [True] * world
    assert len({number for rank in own for number in rank["random"]}) == 6 * world


def test_a_forked_rank_finds_what_the_first_attempt_has_compiled(tmp_path):
    with launched(OURS, tmp_path, *ONE_NODE, "--max-restarts=1", "../scripts/pickles.py") as job:
        assert job.wait() == 0, job.output
    (was_forked, expected), second = job.record("pickle-0"), job.record("pickle-1")
    assert not was_forked and second == [True, expected]


def test_signals_that_the_launcher_was_started_ignoring_reach_the_script(tmp_path):
    ignoring = ["sh", "-c", 'trap "" INT QUIT HUP; exec "$@"', "sh"]
    with launched([*ignoring, *OURS], tmp_path, *ONE_NODE, "--max-restarts=1", "../scripts/observe.py") as job:
        assert job.wait() == 0, job.output
    seen, own = job.record("rank-0-1")
    handlers = [seen["handlers"][str(int(number))] for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP)]
    assert own["forked"] and handlers == list(map(str, [signal.default_int_handler, signal.SIG_DFL, signal.SIG_DFL]))


def endings(launcher, folder):
    options = [*ONE_NODE, "--max-restarts=9", f"--log-dir={folder}/logs", "--redirects=3"]
    with launched(launcher, folder, *options, "endings.py") as job:
        job.record("waiting-5")
        family = job.process.children(recursive=True)
        job.process.send_signal(signal.SIGHUP)
        status = job.wait()
    assert not running(family)
    return {
        "status": status,
        "statuses": re.findall(r"failed \(exitcode: (-?\d+)\)", job.output),
        "signal": job.record("signal"),
        "output": [path.read_text() for path in sorted(folder.glob("logs/*/attempt_*/0/std*.log"))],
    }


def test_exit_statuses_tracebacks_and_signals_are_the_same(tmp_path):
    ours = endings(OURS, tmp_path / "ours")
    assert ours == endings(TORCHRUN, tmp_path / "torchrun")
    assert ours["statuses"] == ["1", "1", "143", "-2", "-9"]
    assert ours["signal"] == [signal.SIGHUP, -signal.SIGHUP]  # it reached the rank's child too
    assert len(ours["output"]) == 2 * 6  # no restart after the signal


def test_the_fork_server_may_die_and_ends_with_a_killed_launcher(tmp_path):
    with launched(OURS, tmp_path, *ONE_NODE, "--max-restarts=9", "endings.py") as job:
        rank = psutil.Process(job.record("waiting-5"))
        (server,) = set(job.process.children()) - {rank}
        server.kill()
        assert not running([server])
        for process in [*rank.children(), rank]:
            process.kill()
        rank = psutil.Process(job.record("waiting-6"))
        (server,) = set(job.process.children()) - {rank}
        job.process.kill()
        for process in [*rank.children(), rank]:  # as under torchrun, they outlive it
            process.kill()
        assert not running([server])
    assert "plain way" not in job.output


def test_a_link_that_moves_between_attempts_gives_the_new_script_and_the_new_modules(tmp_path):
    script = """
import os, sys, torch, version
print("attempt", os.environ["TORCHELASTIC_RESTART_COUNT"], "script {0} module", version.NUMBER)
if {0} == 1:
    os.remove({1!r})
    os.symlink("v2", {1!r})
    sys.exit(1)
"""
    link = tmp_path / "current"
    for number in (1, 2):
        (folder := tmp_path / f"v{number}").mkdir()
        (folder / "version.py").write_text(f"NUMBER = {number}")
        (folder / "train.py").write_text(script.format(number, str(link)))
    link.symlink_to("v1")
    with launched(OURS, tmp_path, *ONE_NODE, "--max-restarts=1", link / "train.py") as job:
        assert job.wait() == 0, job.output
    assert re.findall(r"attempt \d script.*", job.output) == [
        "attempt 0 script 1 module 1",
        "attempt 1 script 2 module 2",
    ]
