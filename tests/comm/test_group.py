"""Gathers and broadcasts, over real connections between threads."""

import threading
from dataclasses import dataclass

import pytest

from distckpt import CheckpointError, CorruptCheckpointError, PeerError, StateMismatchError
from distckpt.comm import Cluster
from distckpt.comm.ranks import describe, mask_of, members
from tests.support.faults import run_threads


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@dataclass(frozen=True)
class Note:
    rank: int
    text: str = ""


@dataclass(frozen=True)
class Parity:
    odd: bool


def on_groups(world, function):
    def run(rank):
        with Cluster.join(None, 60) as cluster:
            return function(rank, cluster.caller)

    return run_threads(world, run)


def ranks_heard(group):
    return [note.rank for note in group.all_gather("ranks", lambda: [Note(group.rank)]).by_rank(Note).values()]


@pytest.mark.parametrize(("world", "fan_out"), [(2, 16), (17, 16), (40, 16), (16, 2)])
def test_every_rank_gets_every_message_through_a_tree_of_any_depth(monkeypatch, world, fan_out):
    monkeypatch.setattr("distckpt.comm.group.FAN_OUT", fan_out)
    text = "two\nlines \0 \udc80 !"

    def run(rank, group):
        gathered = group.all_gather("notes", lambda: [Note(rank, text), Parity(rank % 2 == 1)])
        buffer = bytearray(b"x" * 200_000 if rank == world - 1 else 200_000)
        group.broadcast(memoryview(buffer), world - 1)
        group.barrier("done")
        parities = [(parity.odd, members(ranks)) for parity, ranks in gathered.with_ranks(Parity)]
        return gathered.by_rank(Note), parities, bytes(buffer)

    ranks = list(range(world))
    expected = {rank: Note(rank, text) for rank in ranks}, [(False, ranks[::2]), (True, ranks[1::2])], b"x" * 200_000
    assert on_groups(world, run) == [expected] * world


def test_two_different_collectives_of_one_call_do_not_pair_up():
    def run(rank, group):
        group.begin("save()")
        with pytest.raises(PeerError, match=r"rank 0 in save\(\) at 'plan', but rank 1 in save\(\) at 'lock'"):
            group.all_gather("lock" if rank else "plan", lambda: [Note(rank)])

    on_groups(2, run)


def test_a_failure_on_a_leaf_is_raised_on_all_and_the_group_goes_on():
    def run(rank, group):
        with pytest.raises(CheckpointError, match=r"^rank 19: ZeroDivisionError"):
            group.run_on_all("divide", lambda: 1 / (rank - 19))
        return ranks_heard(group)

    assert on_groups(20, run) == [list(range(20))] * 20


def test_damage_on_one_rank_does_not_hide_a_mismatch_on_another():
    def run(rank, group):
        def fail():
            raise (StateMismatchError if rank else CorruptCheckpointError)("no")

        with pytest.raises(StateMismatchError, match="rank 0: no\nrank 1: no"):
            group.run_on_all("fail", fail)

    on_groups(2, run)


def test_a_leaf_that_leaves_is_named_on_all_ranks():
    all_through = threading.Barrier(19, timeout=60)  # a failure is final, and would end the first barrier too

    def run(rank, group):
        group.barrier("first")
        if rank != 18:
            all_through.wait()
            with pytest.raises(PeerError, match="rank 18 left"):
                group.barrier("second")

    on_groups(20, run)


def test_sets_of_ranks_are_described_briefly():
    assert describe(mask_of([3])) == "rank 3"
    assert describe(mask_of([0, 1, *range(4, 1024)])) == "ranks 0, 1, 4-1023"
