"""Jobs on hosts that are network namespaces: odd addresses, firewalls and power cuts."""

import logging
import os
import time
from datetime import timedelta

import psutil
import pytest
import torch.distributed as dist

from distckpt import PeerError
from distckpt.comm import Cluster, sockets, star, transport
from distckpt.comm.failure_detector import Progress
from tests.support.faults import Job, assert_tidy, warnings_logged
from tests.support.network import Network, run_on_hosts

pytestmark = pytest.mark.slow
FLOATS = 1 << 19


@pytest.fixture
def network(tmp_path):
    with Network(tmp_path) as network:
        yield network


def meet(name):
    """A barrier that takes no network."""
    store = dist.distributed_c10d._get_default_store()
    if store.add(name, 1) == dist.get_world_size():
        store.set(f"{name}/all", "")
    store.wait([f"{name}/all"])


def save_and_resume(rank, root, environment):
    """Each rank has a disk of its own, so copies cross the network. Returns the log, and the bytes by interface."""
    os.environ.update(environment)
    lines, logger = [], logging.getLogger("distckpt")
    logger.setLevel(logging.INFO)
    logger.addFilter(lambda record: lines.append(record.getMessage()))
    options = {"size": FLOATS, "copies": dist.get_world_size(), "timeout": timedelta(seconds=30)}
    with Job(root / str(rank), **options) as job:
        job.put(1)
    with Job(root / str(rank), **options) as job:
        assert job.get() == 1
    counters = psutil.net_io_counters(pernic=True)
    return "\n".join(lines), {name: each.bytes_sent + each.bytes_recv for name, each in counters.items()}


def run_job(hosts, root, **environment):
    results = run_on_hosts(hosts, save_and_resume, root, environment)
    assert_tidy([root / str(rank) for rank in range(len(hosts))], [1])
    return results


@pytest.mark.parametrize("address", ["192.0.2.{}/24", "2001:db8::{}/64", ""], ids=["ipv4", "ipv6", "link-local"])
def test_stock_hosts_with_docker_and_equal_names(network, tmp_path, address):
    docker = {"docker0": "172.17.0.1/16"} if address else {}
    first, second = (network.add_host("debian", **docker, eth0=address.format(number)) for number in (1, 2))
    results = run_job([first, first, second, second], tmp_path)
    assert "eth0 (" in results[0][0]


@pytest.mark.parametrize(
    ("variables", "used"),
    [
        ({"NCCL_SOCKET_IFNAME": "fa"}, "fast0"),
        ({"NCCL_SOCKET_IFNAME": "^lo,docker,eth", "GLOO_SOCKET_IFNAME": "eth0"}, "fast0"),
        ({"GLOO_SOCKET_IFNAME": "fast0"}, "fast0"),
        ({"MASTER_ADDR": "192.0.2.1"}, "eth0"),
    ],
)
def test_copies_cross_the_network_that_the_job_names(network, tmp_path, variables, used):
    hosts = [
        network.add_host(f"node{n}", docker0="172.17.0.1/16", eth0=f"192.0.2.{n}/24", fast0=f"198.51.100.{n}/24")
        for n in (1, 2)
    ]
    results = run_job(hosts, tmp_path, **variables)
    assert f"Rank 0 talks to the other ranks over {used} (" in results[0][0]
    for _, traffic in results:
        assert traffic[used] > 4 * FLOATS
        assert traffic["eth0" if used == "fast0" else "fast0"] < 10_000


def save_impatiently(rank, root, environment):
    transport.NAMED_HEAD_START_SECONDS = 0.2
    return save_and_resume(rank, root, environment)


def test_a_named_network_that_swallows_packets_is_left_with_a_warning(network, tmp_path):
    hosts = [network.add_host(f"node{n}", eth0=f"192.0.2.{n}/24", ib0=f"198.51.100.{n}/24") for n in (1, 2)]
    network.switch.run("ip link set ib0-0 nomaster")
    results = run_on_hosts(hosts, save_impatiently, tmp_path, {"NCCL_SOCKET_IFNAME": "ib"})
    assert "Rank 1 cannot reach rank 0 on the interface that the job names (198.51.100.1)" in results[1][0]


def cannot_meet(rank):
    with pytest.raises(PeerError) as caught:
        Cluster.join(None, 1)
    return str(caught.value)


def test_hosts_without_a_common_network_are_told_what_was_tried(network):
    hosts = [network.add_host("node1", eth0="192.0.2.1/24"), network.add_host("node2", eth1="198.51.100.2/24")]
    first, second = run_on_hosts(hosts, cannot_meet)
    assert "rank 1 did not arrive in time, or cannot reach rank 0 (port" in first
    assert "192.0.2.1: Network is unreachable" in second


def test_the_limits_suit_a_cloud():
    assert sockets.KEEPALIVE_SECONDS < 350 / 2
    assert sockets.SILENCE_SECONDS + star.SILENCE_CHECK_SECONDS + 5 < 60


def idle_between_saves(rank, root, seconds):
    sockets.KEEPALIVE_SECONDS = 1
    with warnings_logged() as warnings, Job(root / str(rank), timeout=timedelta(seconds=10)) as job:
        job.put(1).result()
        time.sleep(seconds)
        job.put(2).result()
    assert not warnings


def test_a_firewall_that_forgets_idle_connections(network, tmp_path):
    hosts = [network.add_host(f"node{n}", eth0=f"192.0.2.{n}/24") for n in (1, 2)]
    hosts[1].forget_idle_connections(3)
    run_on_hosts(hosts, idle_between_saves, tmp_path, 5)
    assert_tidy([tmp_path / "0", tmp_path / "1"], [1, 2])


def lose_a_host(rank, switch, lost):
    sockets.KEEPALIVE_SECONDS, sockets.SILENCE_SECONDS, star.SILENCE_CHECK_SECONDS = 1, 3, 0.1
    with Cluster.join(None, 3600) as cluster:
        # Neither a peer that only listens nor one that only talks is silent.
        for _ in range(8):
            if rank == 0:
                cluster.detector.star.send(Progress())
            time.sleep(0.5)
        cluster.caller.barrier("all is well")
        meet("cut")
        if rank == lost:
            switch.run(f"ip link set eth0-{lost} nomaster")
        meet("is cut")
        cluster.detector.star.send(Progress())  # bytes in flight suspend the kernel's keepalive
        with pytest.raises(PeerError) as caught:
            cluster.caller.barrier("never")
        return str(caught.value)


@pytest.mark.parametrize("lost", [0, 2])
def test_a_host_that_loses_power_is_noticed_whatever_the_timeout(network, lost):
    hosts = [network.add_host(f"node{n}", eth0=f"192.0.2.{n}/24") for n in (1, 2, 3)]
    errors = run_on_hosts(hosts, lose_a_host, network.switch, lost)
    for rank in {0, 1, 2} - {lost}:
        assert f"rank {lost} died" in errors[rank]
        assert "its host has stopped answering" in errors[rank]
