"""Real runs of Ray Train. Each takes seconds to start, so each has several cases."""

import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import ray
import torch.distributed as dist
from ray import train
from torch.distributed.fsdp import fully_shard

import distckpt
from distckpt.integrations.ray import CheckpointManager
from distckpt.run import requests
from distckpt.storage import LocalStorage, open_storage
from tests.frameworks.ray import job
from tests.frameworks.ray.cluster import S3_PORT
from tests.frameworks.ray.job import STEPS, fit, listed, rank, steps_in, weights, weights_in
from tests.support.s3 import S3Server
from tests.support.training import tiny_state, train_step

BY_SCORE = {"num_to_keep": 2, "checkpoint_score_attribute": "score", "checkpoint_score_order": "min"}
SCORES = {3: 5.0, 6: 1.0, 9: 2.0, 12: 7.0}


def test_a_run_that_is_killed_ends_as_the_undisturbed_one_and_a_new_trainer_continues_it(cluster, tmp_path):
    cluster.call(drill, tmp_path)


def drill(folder):
    expected = fit(job.undisturbed, folder / "plain").return_value
    result = fit(killed_twice, folder, folder, failures=2, **BY_SCORE)
    run = Path(result.path, "distckpt")
    assert result.return_value == weights_in(result.checkpoint) == expected[STEPS]
    assert job.noted(folder / "resumed") == [0, 2, 6]
    assert listed(result) == [9, 6]
    assert weights_in(result.get_best_checkpoint("score", "min")) == expected[6]
    assert result.metrics == {"step": 12, "score": 7.0}
    assert steps_in(run) == [6, 9, 12]
    assert all(shard.stat().st_nlink == 2 for shard in run.glob("step-*/*.safetensors"))

    result = fit(rolled_back_and_killed, folder, folder, workers=1, failures=1, **BY_SCORE)
    assert job.noted(folder / "resumed")[3:] == [9, 10]
    assert result.return_value == weights_in(result.checkpoint)
    assert listed(result) == [6, 11]


def killed_twice(folder):
    """Before the first checkpoint, and between the commit of the best one and its report."""
    state = job.new_state()
    with CheckpointManager(state, every=3, snapshot_every=1) as manager:
        job.note(folder / "resumed", done := manager.resume())
        for step in range(done + 1, STEPS + 1):
            train_step(state)
            if (step, rank()) == (3, 1):
                job.die_once(folder / "first")
            pending = manager.maybe_save(step, metrics={"score": SCORES.get(step, 9.0)})
            if (step, rank()) == (6, 0):
                pending.result()
                job.die_once(folder / "second")
            train.report({"mine": step})
    return weights(state["model"])


def rolled_back_and_killed(folder):
    state = job.new_state()
    del state["progress"]  # it differs between the ranks that saved
    with CheckpointManager(state) as manager:
        job.note(folder / "resumed", done := manager.resume(step=9))
        for step in range(done + 1, 12):
            train_step(state | {"progress": {"losses": []}})
            manager.save(step, metrics={"score": 0.5 if step == 11 else 8.0}, blocking=True)
            job.die_once(folder / "third")
    return weights(state["model"])


def test_keep_rules_rays_list_through_slow_writes_a_divergence_a_preemption_and_an_end_without_close(cluster, tmp_path):
    cluster.call(eventful, tmp_path)


def eventful(folder):
    result = fit(eventful_loop, folder)
    kept = steps_in(Path(result.path, "distckpt"))
    assert kept[0] == 2 and kept[-1] == result.return_value
    assert listed(result) == [
        info.step for info in distckpt.list_checkpoints(f"{result.path}/distckpt") if not info.diverged
    ]
    assert len(list(Path(result.path).glob("checkpoint_distckpt_*"))) == len(listed(result)) == 3
    assert listed(train.Result.from_path(result.path)) == listed(result)  # it raises if a stored path is gone


def reported_steps():
    return [each.metrics["step"] for each in train.get_all_reported_checkpoints()]


def eventful_loop():
    state = job.new_state()
    with pytest.raises(distckpt.InvalidArgumentError, match="process_group"):
        CheckpointManager(state, process_group=dist.group.WORLD)
    with pytest.raises(distckpt.InvalidArgumentError, match="leave mirror out"):
        CheckpointManager(state, directory="here", mirror="there")
    events = []
    manager = CheckpointManager(state, keep=2, every=timedelta(days=1), on_event=events.append)
    manager.resume()

    # Neither our calls nor the user's reports wait for a write.
    may_write, write = threading.Event(), LocalStorage.write
    LocalStorage.write = lambda *args, **kwargs: (may_write.wait(60), write(*args, **kwargs))[1]
    pending = manager.save(1)
    for step in (2, 3, 4):
        manager.maybe_save(step)
        train.report({"mine": step})
    assert not pending.done() and reported_steps() == []
    may_write.set()
    manager.wait()
    assert reported_steps() == [1]

    manager.save(2, pin=True)
    manager.save(2, metrics={"again": 1}, blocking=True)
    job.poison(state["model"])
    with pytest.raises(distckpt.DivergedError):
        manager.save(3, blocking=True)
    assert manager.resume() == 2
    manager.wait()
    assert reported_steps() == [1, 2]
    assert train.get_all_reported_checkpoints()[-1].metrics == {"step": 2, "again": 1}

    notice = train.PreemptionInfo(deadline_ms=int(time.time() + 3600) * 1000, preempted_node_to_ranks={"other": [9]})
    ray.get(ray.get_runtime_context().current_actor.mark_preempt.remote(notice))  # as Ray's watcher does
    saved = []
    for step in range(4, 3000):
        time.sleep(0.01)
        if manager.maybe_save(step):
            saved.append(step)
        if saved and saved[0] in reported_steps():
            break
    assert len(saved) == 1 and saved[0] in reported_steps()
    assert {"started", "saved", "diverged"} <= {event.kind for event in events}

    train_step(state)
    manager.maybe_save(step + 1)
    return step + 1


def test_ray_restarts_no_run_that_a_request_or_a_deadline_has_stopped(cluster, tmp_path):
    cluster.call(stopped, tmp_path)


def stopped(folder):
    result = fit(asked_to_stop, folder, folder, failures=2)
    first, second = listed(result)
    assert job.noted(folder / "resumed") == [0, first]

    with pytest.raises(train.WorkerGroupError, match="stopped: deadline"):
        fit(out_of_time, folder, folder, failures=1)
    assert job.noted(folder / "resumed") == [0, first, second]
    assert listed(train.Result.from_path(result.path)) == [first, second, second + 1]


def asked_to_stop(folder):
    """The first attempt fails in its handler of the stop, which is a crash like any other."""
    with CheckpointManager(job.new_state()) as manager:
        job.note(folder / "resumed", done := manager.resume())
        manager.maybe_save(done + 1)
        if rank() == 0:
            requests.post(open_storage(folder / "job" / "distckpt"), "stop")
        try:
            for step in range(done + 2, done + 3000):
                time.sleep(0.01)
                manager.maybe_save(step)
        except distckpt.Preempted:
            assert done, "a fault in the handler"
            raise
    pytest.fail("the request was not served")


def out_of_time(folder):
    with CheckpointManager(job.new_state(), deadline=timedelta(seconds=1)) as manager:
        job.note(folder / "resumed", done := manager.resume())
        manager.maybe_save(done + 1)


def test_local_disks_in_front_of_a_bucket_and_the_bucket_alone(cluster, tmp_path):
    cluster.call(in_a_bucket, tmp_path)


def in_a_bucket(folder):
    server = S3Server(folder / "s3")
    server.real, server.port, server.endpoint = False, S3_PORT, f"http://127.0.0.1:{S3_PORT}"
    with server:
        result = fit(bucket_loop, "s3://test/runs", folder, **BY_SCORE)
        assert listed(result) == [9, 6]
        assert weights_in(result.checkpoint) == result.return_value
        assert steps_in("s3://test/runs/job/distckpt") == [6, 9, 12, 13]
    assert steps_in(folder / "disk-1" / "job") == [6, 9, 12]


def bucket_loop(folder):
    """FSDP2 saves to a disk for each rank. Then DDP resumes from the bucket alone."""
    state = job.new_state(fully_shard)
    with CheckpointManager(state, directory=folder / f"disk-{rank()}", every=3) as manager:
        for step in range(manager.resume() + 1, STEPS + 1):
            train_step(state)
            manager.maybe_save(step, metrics={"score": SCORES.get(step, 9.0)})
        with pytest.raises(distckpt.InvalidArgumentError, match="should_save"):
            manager.record(STEPS, {"score": 0.0})
    trained = weights(state["model"])

    state = job.new_state()
    with pytest.raises(distckpt.Preempted), CheckpointManager(state, deadline=timedelta(seconds=1)) as manager:
        assert manager.resume() == STEPS
        assert weights(state["model"]) == trained
        train_step(state)
        manager.maybe_save(STEPS + 1)
    return weights(state["model"])


def test_rays_deletions_leave_the_run_whole_when_the_users_own_checkpoints_push_ours_out(cluster, tmp_path):
    cluster.call(pushed_out, tmp_path)


def pushed_out(folder):
    result = fit(pushed_out_loop, folder, folder, workers=1, num_to_keep=1)
    assert [metrics for _, metrics in result.best_checkpoints] == [{"mine": 1}]
    assert list(Path(result.path).glob("checkpoint_distckpt_*")) == []
    for run in (Path(result.path, "distckpt"), folder / "mirror" / "job"):
        state = tiny_state(seed=99)
        assert distckpt.load_checkpoint(run, state) == 1
        assert weights(state["model"]) == result.return_value


def pushed_out_loop(folder):
    state = job.new_state()
    with CheckpointManager(state, mirror=folder / "mirror") as manager:
        train_step(state)
        manager.save(1, blocking=True)
        (folder / "mine").mkdir()
        train.report({"mine": 1}, train.Checkpoint.from_directory(folder / "mine"))
    return weights(state["model"])
