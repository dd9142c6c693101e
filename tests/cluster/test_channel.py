"""Gathers and broadcasts, over real connections between threads."""

import socket

import pytest

from distckpt import CheckpointError, CorruptCheckpointError, PeerError, StateMismatchError
from distckpt.cluster import Cluster
from distckpt.cluster.ranks import describe, mask_of, members
from tests.support.faults import run_threads


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def on_channels(world, function):
    def run(rank):
        with Cluster.join(None, 60) as cluster:
            return function(rank, cluster.channel("caller"))

    return run_threads(world, run)


@pytest.mark.parametrize(("world", "fan_out"), [(2, 16), (17, 16), (40, 16), (16, 2)])
def test_every_rank_gets_every_value_through_a_tree_of_any_depth(monkeypatch, world, fan_out):
    monkeypatch.setattr("distckpt.cluster.channel.FAN_OUT", fan_out)

    def run(rank, channel):
        values = channel.gather({"rank": rank, "text": "two\nlines \0 \udc80 !"})
        parts = channel.agree_on_parts(lambda: ["all", rank % 2])
        buffer = bytearray(b"x" * 200_000 if rank == world - 1 else 200_000)
        channel.broadcast(memoryview(buffer), world - 1)
        channel.gather(None)
        return values, [(part, members(ranks)) for part, ranks in parts], bytes(buffer)

    ranks = list(range(world))
    values = [{"rank": rank, "text": "two\nlines \0 \udc80 !"} for rank in ranks]
    parts = [("all", ranks), (0, ranks[::2]), (1, ranks[1::2])]
    assert on_channels(world, run) == [(values, parts, b"x" * 200_000)] * world


def test_a_failure_on_a_leaf_is_raised_on_all_and_the_channel_goes_on():
    def run(rank, channel):
        with pytest.raises(CheckpointError, match=r"^rank 19: ZeroDivisionError"):
            channel.agree(lambda: 1 / (rank - 19))
        return channel.gather(rank)

    assert on_channels(20, run) == [list(range(20))] * 20


def test_damage_on_one_rank_does_not_hide_a_mismatch_on_another():
    def run(rank, channel):
        def fail():
            raise (StateMismatchError if rank else CorruptCheckpointError)("no")

        with pytest.raises(StateMismatchError, match="rank 0: no\nrank 1: no"):
            channel.agree(fail)

    on_channels(2, run)


def test_a_leaf_that_leaves_is_named_on_all_ranks():
    def run(rank, channel):
        channel.gather(None)
        if rank != 18:
            with pytest.raises(PeerError, match="rank 18 left"):
                channel.gather(None)

    on_channels(20, run)


def test_a_connection_without_the_nonce_is_turned_away():
    def run(rank, channel):
        with socket.create_connection(("127.0.0.1", channel._links.port)) as stray:
            stray.sendall(b"GET / HTTP/1.0\r\n\r\n".ljust(44))
            assert stray.recv(1) == b""
        return channel.gather(rank)

    assert on_channels(2, run) == [[0, 1]] * 2


def test_sets_of_ranks_are_described_briefly():
    assert describe(mask_of([3])) == "rank 3"
    assert describe(mask_of([0, 1, *range(4, 1024)])) == "ranks 0, 1, 4-1023"
