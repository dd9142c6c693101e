"""One rank brings a vote forward, and all ranks find it in the same call."""

import random
import threading
import time

import pytest

from distckpt import PeerError
from distckpt.comm import Cluster
from tests.support.faults import run_threads


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def on_clusters(world, function):
    def run(rank):
        with Cluster.join(None, 30) as cluster:
            return function(rank, cluster)

    return run_threads(world, run)


def test_a_world_of_one_votes_at_once():
    with Cluster.alone() as cluster:
        assert [cluster.calls.count(want) for want in (False, True, False)] == [False, True, False]


@pytest.mark.parametrize("asker", [0, 2])
def test_the_vote_is_in_the_first_call_that_no_rank_has_begun_and_busy_ranks_hold_nobody_up(asker):
    elsewhere = threading.Barrier(3, timeout=30)  # stands for training's own collective

    def run(rank, cluster):
        answers = [cluster.calls.count(False) for _ in range(7 if rank == 1 else 3)]
        elsewhere.wait()
        if rank == asker:
            answers.append(cluster.calls.count(True))
        elsewhere.wait()
        answers += [cluster.calls.count(False) for _ in range(12 - len(answers))]
        return [call for call, vote in enumerate(answers, 1) if vote]

    assert on_clusters(3, run) == [[8]] * 3


def test_ranks_at_any_pace_agree_and_every_wish_is_served():
    calls = 400

    def run(rank, cluster):
        chance, votes, wishes = random.Random(rank), [], []
        for call in range(calls):
            if chance.random() < 0.1:
                time.sleep(0.001)
            want = chance.random() < 0.05
            if want:
                wishes.append(call)
            if cluster.calls.count(want):
                votes.append(call)
            if call % 20 == 19:
                cluster.caller.barrier("training")
        return votes, wishes

    results = on_clusters(4, run)
    votes = results[0][0]
    assert [each for each, _ in results] == [votes] * 4
    for wish in (wish for _, wishes in results for wish in wishes if wish < calls - 20):
        assert any(wish <= vote <= wish + 20 for vote in votes)


@pytest.mark.parametrize("fast", [0, 1])
def test_a_rank_that_has_made_all_its_calls_and_left_is_no_failure(fast):
    left = threading.Event()

    def run(rank, cluster):
        if rank != fast:
            assert left.wait(30)
        answers = [cluster.calls.count(rank != fast) for _ in range(3)]
        cluster.close()
        left.set()
        return answers

    assert on_clusters(3, run) == [[False] * 3] * 3


def test_the_death_of_rank_0_ends_the_wait():
    dead = threading.Event()

    def run(rank, cluster):
        if rank == 0:
            cluster.detector.star.send = lambda message: None  # a dead process says no goodbye
            cluster.close()
            dead.set()
        else:
            assert dead.wait(30)
            with pytest.raises(PeerError, match="rank 0 died"):
                cluster.calls.count(True)

    on_clusters(2, run)
