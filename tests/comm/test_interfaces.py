"""Which addresses a rank offers."""

import pytest

from distckpt.comm.interfaces import choose, nccl_matches, preferring

NAMES = ["lo", "docker0", "eth0", "eth1", "eth10", "ib0"]
HOST = {
    "127.0.0.1": "lo",
    "172.17.0.1": "docker0",
    "fd00::1": "eth0",
    "fe80::1%eth0": "eth0",
    "10.0.0.1": "eth0",
    "10.1.0.1": "eth1",
    "10.2.0.1": "ib0",
}
EVERYTHING = "10.0.0.1 10.1.0.1 10.2.0.1 fd00::1 172.17.0.1 127.0.0.1"


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "LOCAL_WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("eth", "eth0 eth1 eth10"),
        ("eth1,ib", "eth1 eth10 ib0"),
        ("=eth1", "eth1"),
        ("=eth0,eth1", "eth0 eth1"),
        ("^docker,lo", "eth0 eth1 eth10 ib0"),
        ("^=eth1,lo,", "docker0 eth0 eth10 ib0"),
    ],
)
def test_nccls_syntax(pattern, expected):
    assert [name for name in NAMES if nccl_matches(pattern, name)] == expected.split()


@pytest.mark.parametrize(
    ("nccl", "gloo", "named", "others", "listen_on_all"),
    [
        ("", "", "", EVERYTHING, True),
        ("ib", "", "10.2.0.1", EVERYTHING.replace("10.2.0.1", ""), True),
        ("", "eth0,eth1", "10.0.0.1 10.1.0.1 fd00::1", "", False),
        ("ib", "eth1", "10.2.0.1", "10.1.0.1", False),
        ("^lo,docker,eth0", "ib0", "10.2.0.1 10.1.0.1", "", False),
        ("^docker0,lo", "", "10.2.0.1 10.0.0.1 10.1.0.1 fd00::1", "172.17.0.1 127.0.0.1", True),
        ("mlx", "bond0", "", EVERYTHING, True),
    ],
)
def test_the_variables(monkeypatch, caplog, nccl, gloo, named, others, listen_on_all):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", nccl)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", gloo)
    choice = choose(HOST, 2)
    assert (choice.addresses.named, choice.addresses.others) == (tuple(named.split()), tuple(others.split()))
    assert choice.listen_on_all == listen_on_all
    assert ("Ignoring NCCL_SOCKET_IFNAME=mlx" in caplog.text) == (nccl == "mlx")


def test_a_job_of_one_node_stays_on_loopback_unless_its_group_is_larger(monkeypatch):
    for name, value in {"LOCAL_WORLD_SIZE": "2", "WORLD_SIZE": "2", "NCCL_SOCKET_IFNAME": "ib"}.items():
        monkeypatch.setenv(name, value)
    assert (choose(HOST, 2).addresses.all, choose(HOST, 2).listen_on_all) == (("127.0.0.1",), False)
    assert choose(HOST, 4).addresses.named == ("10.2.0.1",)


def test_infiniband_comes_first_and_then_the_way_to_the_rendezvous():
    addresses = preferring(choose(HOST, 2).addresses, HOST, ["127.0.0.1", "10.1.0.1"])
    assert addresses.all[:3] == ("10.2.0.1", "10.1.0.1", "10.0.0.1")
