"""An error that a back end of the training reports is noticed. These tests also pin torch's private names."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from distckpt import CheckpointError
from distckpt.comm import Cluster
from tests.support.faults import Job, intercepted, steps_in
from tests.support.ranks import run_ranks

ErrorType = getattr(torch._C._distributed_c10d, "ErrorType", None)
pytestmark = pytest.mark.skipif(ErrorType is None, reason="this torch's back ends report no errors")


class Reporting(dist.ProcessGroupGloo):
    """A back end that has NCCL's `get_error`."""

    error = "SUCCESS"

    def get_error(self):
        return getattr(ErrorType, self.error)


def reporting_group():
    made = []

    def make(store, rank, world, timeout):
        made.append(Reporting(store, rank, world, timeout))
        return made[0]

    dist.Backend.register_backend("reporting", make, devices=["cpu"])
    return dist.new_group(backend="reporting"), made[0]


def errors_of_groups(rank):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    dist.new_group()  # wrapped, so it has a `get_error` that gloo does not support
    dist.set_debug_level(dist.DebugLevel.OFF)
    with Cluster.join(None, 60) as cluster:
        healthy, _ = reporting_group()
        _, backend = reporting_group()
        before = backend._get_sequence_number_for_group()
        cluster.check_training_groups()
        assert backend._get_sequence_number_for_group() == before
        dist.destroy_process_group(healthy)
        cluster.check_training_groups()
        backend.error = "TIMEOUT"
        cluster.forget_destroyed_training_groups()
        dist.destroy_process_group()
        for _ in range(2):
            with pytest.raises(CheckpointError, match=r"reported an error \(TIMEOUT\)"):
                cluster.check_training_groups()
        cluster.forget_destroyed_training_groups()
        cluster.check_training_groups()


def test_an_error_outlives_its_group_and_a_clean_end_is_none():
    run_ranks(1, errors_of_groups)


def error_during_a_save(rank, root):
    with Job(root) as job:
        _, backend = reporting_group()  # made after the manager, as a mesh's groups may be
        job.put(1).result()

        def fail_while_writing(*_):
            if rank == 1:
                backend.error = "COMM_ERROR"

        refusal = r"rank 1: .*reported an error \(COMM_ERROR\)"
        with intercepted(root, fail_while_writing), pytest.raises(CheckpointError, match=refusal):
            job.put(2, blocking=True)
        dist.destroy_process_group()
        with pytest.raises(CheckpointError, match=refusal):
            job.put(3, blocking=True)
        assert steps_in(root) == [1]
        assert job.get() == 1
        job.put(4)


def test_an_error_on_one_rank_stops_every_commit_until_the_state_is_restored(tmp_path):
    run_ranks(2, error_during_a_save, tmp_path)
    assert steps_in(tmp_path) == [1, 4]


def test_the_check_does_not_import_torch():
    program = (
        "import sys; from distckpt.comm import Cluster;"
        "Cluster.alone().check_training_groups(); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
