"""The measurements. Each runs on every rank, in a process of its own, and returns samples by the figure's name."""

import ctypes
import itertools
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.data import DataLoader

from benchmarks.cases import SLOW, Case
from benchmarks.contenders import CONTENDERS
from benchmarks.contenders.base import Contender
from benchmarks.meters import Memory, cpu_seconds, evict, files, now, start_together, wait_until_idle
from benchmarks.states import State, build

Figures = dict[str, list]
IDLE_STEP = 0.020
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


@dataclass(frozen=True)
class Trial:
    case: Case
    contender: str
    folder: str
    repeats: int
    batch: tuple[int, int]  # sequences, and tokens in each


def saves(trial: Trial, device: torch.device) -> Figures:
    """A first save and then `repeats` more, with the process to the one contender, so that its memory shows."""
    state = build(trial.case, device, seed=0)
    memory = Memory(device)
    (contender,) = _started([trial], state)
    figures = defaultdict(list)
    for step in range(1, trial.repeats + 2):
        state.advance()
        taken = _timed_save(contender, step, memory)
        if step == 1:
            taken = {"first_stall": taken["stall"]}
        for name, value in taken.items():
            figures[name].append(value)
    figures |= memory.extra("save", state.optimizer_bytes())
    contender.close()
    if not trial.case.s3:
        dist.barrier()  # until it has closed, another rank may still rename files
        figures["written"] = [sum(path.stat().st_size for path in files(trial.folder))]
    return {**figures, "state": [state.nbytes()], "digest": [state.digest()]}


def alternating_saves(trials: list[Trial], device: torch.device) -> Figures:
    """The contenders take turns to save one state, so that all meet the same machine. Names are "contender/figure"."""
    state = build(trials[0].case, device, seed=0)
    memory = Memory(device)
    contenders = dict(zip((trial.contender for trial in trials), _started(trials, state), strict=True))
    figures = defaultdict(list)
    for step in range(1, trials[0].repeats + 2):
        state.advance()
        for name in rotated(list(contenders), step):
            taken = _timed_save(contenders[name], step, memory)
            if step > 1:
                for figure, value in taken.items():
                    figures[f"{name}/{figure}"].append(value)
    for contender in contenders.values():
        contender.close()
    return {**figures, "digest": [state.digest()]}


def rotated(names: list[str], turn: int) -> list[str]:
    """Each goes first in its turn."""
    first = turn % len(names)
    return names[first:] + names[:first]


def _started(trials: list[Trial], state: State) -> list[Contender]:
    """The contenders as a run has them after its first steps."""
    contenders = [CONTENDERS[trial.contender](state, trial.folder) for trial in trials]
    for contender in contenders:
        contender.start()
    state.fill_optimizer()
    for _ in range(2):
        state.optimizer.step()  # with no gradients this only runs the hooks
        wait_until_idle()
    return contenders


def _timed_save(contender: Contender, step: int, memory: Memory) -> dict[str, float]:
    """One save with the machine to itself."""
    device = contender.state.device
    workers = iter(DataLoader(range(1), num_workers=1, multiprocessing_context="fork"))
    next(workers)
    contender.state.optimizer.step()
    memory.warm(contender.allocates(step))
    cpu, start = cpu_seconds(), start_together(device)
    pending = contender.save(step)
    stall = now(device) - start
    pending.result()
    taken = {"stall": stall, "durable": time.perf_counter() - start, "cpu": cpu_seconds() - cpu}
    del workers
    _tidy(contender, step)
    return taken


def resume(trial: Trial, device: torch.device, way: str, expected: str) -> Figures:
    """A new job takes up the last of `saves`, from a cold page cache. Making the contender is part of the time."""
    state = build(trial.case, device, seed=1)
    if not trial.case.s3:
        evict(trial.folder)
    rank = dist.get_rank()
    folder = f"{trial.folder}-empty-{rank}" if way == "broadcast" and rank else trial.folder
    memory = Memory(device)
    memory.warm(state.weight_bytes() * (5 if trial.contender in SLOW else 2))  # they also fill the page cache
    start = start_together(device)
    contender = CONTENDERS[trial.contender](state, folder)
    contender.resume(trial.repeats + 1)
    figures = {way: [now(device) - start], **memory.extra(way, state.optimizer_bytes()), **contender.figures}
    contender.close()
    if state.digest() != expected:
        raise RuntimeError(f"{trial.contender} restored wrong values on rank {rank}")
    return figures


def training(trial: Trial, device: torch.device) -> Figures:
    """The wall time of real steps with a save among them, less that of as many steps without.

    Stretches with and without a save alternate, so that both meet the same machine. One with a save lasts until the
    checkpoint is durable, and is compared with the steps just before and after it. The first save is left out.
    """
    state = build(trial.case, device, seed=0)
    contender = CONTENDERS[trial.contender](state, trial.folder)
    contender.start()
    memory = Memory(device)
    train = _trainer(state, trial.batch)
    train()
    train()  # DDP rebuilds its buckets in its second step

    def plain_steps() -> list[float]:
        """At least two; on a fast device, twenty."""
        times, more = [start_together(device)], True
        while more:
            more = train(lambda: len(times) < 2 or (len(times) < 20 and time.perf_counter() - times[0] < 1))
            times.append(now(device))
        return [after - before for before, after in itertools.pairwise(times)]

    contender.save(1).result()
    _tidy(contender, 1)
    figures, before = defaultdict(list), plain_steps()
    for step in range(2, trial.repeats + 2):
        if step == trial.repeats + 1:
            figures["digest"].append(state.digest())
        memory.warm(contender.allocates(step))
        start, steps = start_together(device), 1
        pending = contender.save(step)
        while train(lambda: not pending.done()):  # noqa: B023
            steps += 1
        wall = now(device) - start
        pending.result()
        _tidy(contender, step)
        after = plain_steps()
        figures["step"].append(statistics.median(before + after))
        figures["lost"].append(wall - steps * figures["step"][-1])
        before = after
    contender.close()
    return dict(figures)


def idle(trial: Trial, device: torch.device) -> Figures:
    """The mean time inside a `maybe_save` that does not save, between busy steps of 20 ms that end in a collective."""
    contender = CONTENDERS[trial.contender](build(trial.case, device, seed=0), trial.folder)
    contender.start()
    calls = []
    for step in range(1, 100 * trial.repeats + 1):
        end = time.perf_counter() + IDLE_STEP
        while time.perf_counter() < end:
            pass
        start = start_together(device)
        if contender.manager.maybe_save(step) is not None:
            raise RuntimeError(f"maybe_save saved at step {step}")
        calls.append(time.perf_counter() - start)
    contender.close()
    return {"call": [statistics.mean(calls[start : start + 100]) for start in range(0, len(calls), 100)]}


def _trainer(state: State, batch: tuple[int, int]) -> Callable[..., bool]:
    # Steps must take equal times: no denormals, and malloc keeps what is freed instead of faulting it in again.
    torch.set_flush_denormal(True)
    ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, -1)
    config = state.module.config

    def train(busy: Callable[[], bool] = bool) -> bool:
        """Take a step, and say whether any rank is `busy` after it."""
        tokens = torch.randint(config.vocabulary, (batch[0], min(batch[1], config.context) + 1), device=state.device)
        state.optimizer.zero_grad(set_to_none=False)
        F.cross_entropy(state.model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()).backward()
        state.optimizer.step()
        now(state.device)
        dist.all_reduce(flag := torch.tensor([int(busy())]))
        return bool(flag)

    return train


def _tidy(contender: Contender, step: int) -> None:
    """Delete the older checkpoint and let the disk settle, so that neither falls into the next measurement."""
    start_together(contender.state.device)
    contender.tidy(step)
    os.sync()
    start_together(contender.state.device)
