"""What a job leaves open: processes of an attempt that has ended, and ports."""

import socket

import pytest

from distckpt.comm.interfaces import is_loopback, local_interfaces
from distckpt.launcher.stores import Stores
from tests.launcher.jobs import OURS, free_port, launched


@pytest.mark.slow
@pytest.mark.parametrize("static", [False, True])
def test_one_node_listens_on_loopback_and_restarts_once_the_old_ranks_children_are_gone(tmp_path, static):
    options = [f"--master-port={free_port()}", f"--master-addr={socket.gethostname()}"] if static else ["--standalone"]
    without_interface = ["env", "-u", "GLOO_SOCKET_IFNAME", *OURS]
    with launched(without_interface, tmp_path, *options, "--max-restarts=1", "leftovers.py") as job:
        assert job.wait() == 0, job.output
    assert job.record("child runs") is False
    for attempt in range(2):
        addresses = job.record(f"listening-{attempt}")
        assert len(addresses) >= 2 and all(map(is_loopback, addresses))


def test_the_first_of_several_nodes_listens_on_the_address_of_the_rendezvous():
    own = [address for address in local_interfaces() if "." in address and not is_loopback(address)]
    if not own:
        pytest.skip("this machine has only loopback")
    with Stores(one_node=False)._listen(own[0], 0) as listener:
        assert listener.getsockname()[0] == own[0]


@pytest.mark.parametrize("host", ["localhost", "127.0.1.1", "0.0.0.0", "192.0.2.1"])
def test_an_address_that_other_nodes_do_not_call_or_that_is_forwarded_restricts_nothing(host):
    assert Stores(one_node=False)._listen(host, 0) is None
