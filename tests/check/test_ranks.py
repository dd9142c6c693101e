"""A check by several ranks: the links between them, and which of their folders are one disk."""

import fcntl
import json
import os
import socket
import subprocess
import sys

import pytest

from distckpt.check import check_on, hosts
from distckpt.comm import Cluster
from tests.support.network import Network, run_on_hosts
from tests.support.ranks import run_ranks


def check(rank, folders, mirrors=None, environment=(), timeout=60):
    hosts._SEND_SECONDS, hosts._COPY_BYTES = 0.01, 1 << 20
    os.environ.update(environment)
    with Cluster.join(None, timeout) as cluster:
        return check_on(cluster, folders[rank], mirror=mirrors and mirrors[rank], size=3_000_000)


def finding(report, subject, name):
    (found,) = (each for each in report.findings[subject] if each.name == name)
    return found


def check_on_three_hosts(rank, root):
    socket.gethostname = lambda: f"node{rank}"
    folders = [root / "a/run", root / "alias/run", root / "b/run"]
    reports = [check(rank, folders), check(rank, folders, [root / "m0", root / "m1", root / "m1"])]
    reports.append(check(rank, [root / "a/run", root / "a/run", root / "file/run"]))
    fcntl.lockf = lambda *_: None  # as under `nolock`, where no other host is in the way
    return [*reports, check(rank, folders)]


def test_folders_on_several_hosts(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "alias").symlink_to("a")
    (tmp_path / "file").touch()
    reports = run_ranks(3, check_on_three_hosts, tmp_path)
    assert reports[0] == reports[1] == reports[2]
    assert {path.name for path in tmp_path.rglob("*")} == {"a", "alias", "file"}
    good, split_mirror, blocked, local_locks = reports[0]
    assert good.ok and finding(good, "directory", "lock").status == "ok"
    assert [(disk.hosts, disk.ranks) for disk in good.disks] == [(["node0", "node1"], [0, 1]), (["node2"], [2])]
    assert "of 3.0 MB" in finding(good, "directory", "space").text  # two copies on two disks
    assert good.value("memory", "staging_bytes") == 1_000_000
    assert finding(split_mirror, "mirror", "disks").status == "failed"
    assert not blocked.ok and finding(blocked, "directory", "list").text == "rank 2: Not a directory"
    assert finding(local_locks, "directory", "lock").text.startswith("rank 1: a lock of one host does not hold")


@pytest.mark.slow
def test_the_links_between_hosts(tmp_path):
    with Network(tmp_path) as network:
        nodes = [network.add_host(f"node{n}", eth0=f"192.0.2.{n}/24", fast0=f"198.51.100.{n}/24") for n in (1, 2, 3)]
        folders = [tmp_path / "run"] * 3
        report = run_on_hosts(nodes, check, folders, None, {"NCCL_SOCKET_IFNAME": "fast"})[0]
        assert finding(report, "network", "links").text == "3 ranks on 3 hosts reach each other, over fast0"
        report = run_on_hosts(nodes, check, folders, None, {"NCCL_SOCKET_IFNAME": "ib"})[0]
        assert report.ok and finding(report, "network", "interface").status == "warning"

        # Both still reach rank 0, so a job would start, and fail only at a save.
        nodes[1].run("ip route add unreachable 192.0.2.3; ip route add unreachable 198.51.100.3")
        report = run_on_hosts(nodes, check, folders, None, {}, 20)[0]
        failed = finding(report, "network", "response")
        assert not report.ok and "rank 1 lost its connection to rank 2" in failed.text and "allow TCP" in failed.remedy


@pytest.mark.slow
def test_under_a_launcher_one_report_is_printed_and_the_launcher_fails(tmp_path):
    launcher = [sys.executable, "-m", "distckpt", "run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    (tmp_path / "file").touch()
    arguments = [tmp_path / "run", "--mirror", tmp_path / "file/mirror", "--size", "1MB", "--json"]
    done = subprocess.run([*launcher, "-m", "distckpt", "check", *arguments], capture_output=True, text=True)
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"], report["world_size"]) == (1, False, 2), done.stderr
    assert [disk["ranks"] for disk in report["disks"]] == [[0, 1]]
    assert os.listdir(tmp_path) == ["file"]
