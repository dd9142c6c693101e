"""The goodput benchmark: its accounting on jobs whose losses are known, and its peers."""

import time
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from benchmarks.goodput import accounting, report
from benchmarks.goodput.job import Step
from launch.model import digest
from tests.support.ranks import run_ranks

STALL, DRAG, RESTART, INTERVAL = 0.2, 0.1, 7.0, 5


def simulate(step_seconds, last_steps):
    """A job that is killed half-way through the step after each of `last_steps`. Also returns the true parts."""
    attempts, kills, clock, start = [], [], 0.0, 0
    truth = dict.fromkeys(("useful", "saving", "redoing", "restarting"), 0.0)
    for last in [*last_steps, None]:
        attempts.append([])
        resumed = last and (last - 2) // INTERVAL * INTERVAL
        for number in range(start + 1, (last or start + 1) + 1):
            after_save, during_write = (number - start > INTERVAL and number % INTERVAL in at for at in ([1], [2]))
            seconds, saving = step_seconds(clock), STALL * after_save + DRAG * during_write
            if number > 1:
                truth["redoing" if last and number > resumed else "useful"] += seconds
                truth["saving"] += saving
            clock += seconds + saving
            attempts[-1].append(Step(0, len(attempts), number, clock, 0.0, after_save, during_write))
        if last:
            kills.append(clock + 0.4)
            truth["redoing"] += 0.4
            truth["restarting"] += RESTART
            clock, start = kills[-1] + RESTART, resumed
    return attempts, kills, truth


@pytest.mark.parametrize(
    ("step_seconds", "error"), [(lambda _: 1.0, 1e-9), (lambda time: 1 + time / 1000, 0.15)], ids=["steady", "drifting"]
)
def test_the_wall_time_is_split_into_its_true_parts(step_seconds, error):
    attempts, kills, truth = simulate(step_seconds, [43, 91, 154])
    parts = asdict(accounting.split_wall_time(attempts, kills))
    assert parts == pytest.approx(truth, abs=error)
    assert sum(parts.values()) == pytest.approx(attempts[-1][-1].time - attempts[0][0].time)
    costs = accounting.save_costs(attempts)
    assert len(costs) > 15
    assert costs == pytest.approx([STALL + DRAG] * len(costs), abs=error / 10)


def test_a_restart_that_no_kill_caused_is_an_error():
    attempts, kills, _ = simulate(lambda _: 1.0, [43, 91])
    with pytest.raises(ValueError, match="1 kills led to 2 restarts"):
        accounting.split_wall_time(attempts, kills[:1])


@pytest.mark.parametrize(("save", "steps"), [(0.4, 12), (0.02, 3), (0.001, 1), (-0.01, 1)])
def test_the_best_interval_is_youngs(save, steps):
    assert accounting.best_interval(0.5, save, 45) == steps


def result(lost, losses, kills=2):
    seconds = {"useful": 400, "saving": lost / 4, "redoing": lost / 4, "restarting": lost / 2}
    costs = {"step_seconds": 1.0, "save_seconds": 0.24, "restart_seconds": 9.0}
    return {"seconds": seconds, **costs, "losses": losses, "kills": [{}] * kills}


@pytest.mark.parametrize(("ours", "met"), [(25, True), (26, False)])
def test_the_target_is_judged_against_the_best_peer(ours, met):
    results = {"distckpt": result(ours, {}), "dcp-tuned": result(200, {}), "torch.save": result(100, {})}
    conclusions = report.conclude({"setup": {"kills": 2}, "results": results})
    assert conclusions["target"] == {"against": "torch.save", "ratio": 100 / ours, "limit": 4, "met": met}
    # A save every 72 s takes 0.24 s, and every 3 hours half an interval and a restart are lost.
    assert conclusions["computed"]["distckpt"] == pytest.approx({"interval": 72, "lost_share": 0.0075 / 1.0075})


def test_a_contender_that_was_cut_off_is_not_judged():
    results = {"distckpt": result(1, {}, kills=1), "dcp-tuned": result(200, {}), "torch.save": result(100, {})}
    so_far = {"setup": {"kills": 2}, "results": results}
    assert report.finished(so_far) == {"dcp-tuned", "torch.save"}
    assert "target" not in report.conclude(so_far)


def test_contenders_must_agree_on_the_losses():
    with pytest.raises(ValueError, match="from step 40 on"):
        report.check_losses({"a": result(1, {"20": 5.0, "40": 4.0}), "b": result(1, {"20": 5.0, "40": 4.5, "60": 3})})


def _train_with_peer(rank, name, folder):
    def train(folder, steps):
        torch.manual_seed(0)
        model = DistributedDataParallel(torch.nn.Linear(4, 4))
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        saver = import_module(f"benchmarks.goodput.savers.{name}").Saver(folder, model, optimizer, 2)
        start = saver.resume()
        for step in range(start + 1, steps + 1):
            model(torch.full((4,), float(step + rank))).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            saver.after_step(step)
        while saver.is_writing():
            time.sleep(0.01)
        dist.barrier()
        return start, digest(model.state_dict())

    whole, first, second = train(f"{folder}/whole", 7), train(f"{folder}/parts", 5), train(f"{folder}/parts", 7)
    assert second == (4, whole[1]) != (4, first[1])


@pytest.mark.skipif(torch.__version__ < "2.9", reason="the tuned peer needs DCP's DefaultStager")
@pytest.mark.parametrize("name", ["dcp", "torch_save"])
def test_a_peer_resumes_exactly_and_keeps_one_checkpoint(tmp_path, name):
    run_ranks(2, _train_with_peer, name, str(tmp_path))
    assert sorted(path.name for path in Path(tmp_path, "parts").iterdir()) == ["latest", "step-6"]
