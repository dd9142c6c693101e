"""The private names of torchrun that make restarts fast. When one of these fails, `distckpt run` has become slower."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

from torch.distributed import HashStore
from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler, get_subprocess_handler
from torch.distributed.elastic.rendezvous import dynamic_rendezvous
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend

from distckpt.launcher import internals


def test_torchrun_asks_us_to_start_a_rank(tmp_path, monkeypatch):
    monkeypatch.setattr(SubprocessHandler, "_popen", SubprocessHandler._popen)
    assert internals.start_ranks_with(lambda *arguments: arguments)
    handler = get_subprocess_handler("program", ("argument",), {"RANK": "3"}, str(tmp_path / "out"), "", 0)
    command, environment, stdout, stderr = handler.proc
    stdout.close()
    assert command == ("program", "argument")
    assert (environment["RANK"], stdout.name, stderr) == ("3", str(tmp_path / "out"), None)


def test_the_same_nodes_meet_again_without_the_last_call_or_a_second_of_sleep(monkeypatch):
    for owner, name in ((dynamic_rendezvous, "_delay"), (dynamic_rendezvous._RendezvousJoinOp, "__call__")):
        monkeypatch.setattr(owner, name, getattr(owner, name))
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    store, pauses, sleep = HashStore(), set(), time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: pauses.add(seconds) or sleep(seconds))
    timeout = dynamic_rendezvous.RendezvousTimeout(join=timedelta(seconds=20), last_call=timedelta(seconds=0.1))
    nodes = [
        dynamic_rendezvous.DynamicRendezvousHandler.from_backend(
            "job", store, C10dRendezvousBackend(store, "job"), 2, 3, "127.0.0.1", timeout
        )
        for _ in range(2)
    ]
    assert internals.skip_last_call_for_same_nodes()
    assert all(internals.poll_every(0.01, node) for node in nodes)
    with ThreadPoolExecutor(2) as threads:
        for _ in range(3):
            assert sorted(threads.map(lambda node: node.next_rendezvous().rank, nodes)) == [0, 1]
            timeout._last_call = timedelta(hours=1)
    assert all(node.shutdown() for node in nodes)
    assert pauses == {0.01}
