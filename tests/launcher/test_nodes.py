"""Two launchers, as on two nodes."""

import os
import signal
from contextlib import ExitStack

import pytest

from tests.launcher.jobs import OURS, free_port, launched

pytestmark = pytest.mark.slow


def options(backend, port, node):
    if backend == "static":
        return ["--nnodes=2", f"--node-rank={node}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    settings = f"--rdzv-conf=is_host={node == 0},last_call_timeout=1"
    return [
        "--nnodes=2:3",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=127.0.0.1:{port}",
        "--local-addr=127.0.0.1",
        settings,
    ]


def test_the_ranks_meet_again_after_each_kill_and_when_a_node_joins(tmp_path):
    port = free_port()
    with ExitStack() as stack:

        def join(node):
            arguments = [*options("c10d", port, node), "--max-restarts=4", "collectives.py"]
            return stack.enter_context(launched(OURS, tmp_path, *arguments))

        (tmp_path / "attempt").write_text("0")
        nodes = [join(0), join(1)]
        attempts = []
        for attempt, victim in enumerate([1, 0, 1, None]):
            attempts.append([nodes[0].record(f"{attempt}-{rank}") for rank in range(2)])
            (tmp_path / "attempt").write_text(str(attempt + 1))
            if victim is not None:
                os.kill(attempts[-1][victim]["pid"], signal.SIGKILL)
        nodes.append(join(2))
        attempts.append([nodes[0].record(f"4-{rank}") for rank in range(3)])
        (tmp_path / "finish").touch()
        assert [node.wait() for node in nodes] == [0] * len(nodes), [node.output for node in nodes]
    assert [sum(rank["forked"] for rank in ranks) for ranks in attempts] == [0, 2, 2, 2, 2]


def test_a_frozen_rank_is_killed_on_a_node_that_has_no_other(tmp_path):
    port = free_port()
    (tmp_path / "attempt").write_text("0")
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(
                launched(OURS, tmp_path, *options("static", port, node), "--max-restarts=2", "managed.py", 3600)
            )
            for node in range(2)
        ]
        for attempt, victim in enumerate([1, 0]):
            ranks = [nodes[0].record(f"{attempt}-{rank}") for rank in range(2)]
            assert (ranks[0]["port"] == str(port)) == (attempt == 0)
            (tmp_path / "attempt").write_text(str(attempt + 1))
            os.kill(ranks[victim]["pid"], signal.SIGSTOP)
        nodes[0].record("2-0")
        (tmp_path / "finish").touch()
        assert [node.wait() for node in nodes] == [0, 0], [node.output for node in nodes]
    for rank, node in enumerate(nodes):
        assert f"Killing rank {rank}" in node.output
        assert f"rank {1 - rank} did not answer" in node.output
        assert "distckpt/launcher" not in node.output  # the stack begins in the script
        assert "forcefully" not in node.output  # torchrun's word after its 30 s
