"""The mean of one entry's weights over the last checkpoints of a run, computed one tensor at a time."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial

import torch

from distckpt.errors import CheckpointError, CheckpointNotFoundError, InvalidArgumentError, StateMismatchError
from distckpt.format.manifest import Commit
from distckpt.publish.sources import Location, Selection, Step, as_list, open_any, select, tensors_of
from distckpt.run.catalog import abandons
from distckpt.run.holds import HoldFile
from distckpt.run.run import Run
from distckpt.run.select import check_step, choose
from distckpt.tensors.lazy import ComputedTensor, LazyTensor
from distckpt.wording import abridged

_CHUNK = 1 << 20  # elements that are widened at a time


def commits_to_average(run: Run, step: Step, count: int) -> list[Commit]:
    """The checkpoint that `step` chooses and those that led to it, oldest first."""
    if isinstance(count, bool) or not isinstance(count, int) or count < 1:
        raise InvalidArgumentError(f"average takes a number of checkpoints, 1 or more, not {count!r}")
    catalog = run.survey()
    last, rivals = choose(catalog, check_step(step), None, run.where), catalog.rivals()
    before = [each for each in catalog.commits if each.run == last.run and each.sequence < last.sequence]
    line = [*(each for each in before if not (each.diverged or each in rivals or abandons(last, each))), last]
    if len(line) < count:
        steps = ", ".join(str(commit.step) for commit in line)
        raise CheckpointNotFoundError(f"cannot average {count} checkpoints: the line in {run.where} has steps {steps}")
    return line[-count:]


@contextmanager
def averaged(
    source: Location | Sequence[Location],
    step: Step,
    count: int,
    entry: str | None,
    rank: int | None,
    dtype: torch.dtype | None,
) -> Iterator[Selection]:
    """Inside the block, a running job prunes none of the checkpoints."""
    run = Run.open(as_list(source))
    commits = commits_to_average(run, step, count)
    logging.getLogger("distckpt").info("Averaging steps %s", [commit.step for commit in commits])
    with closing(HoldFile(folder.storage for folder in run.folders.values())) as hold_file:
        hold_file.hold(commits)
        newest = select(open_any(source, commits[-1].step, rank), entry)
        states = [tensors_of(open_any(source, commit.step, rank), entry)[0] for commit in commits[:-1]]
        for commit, state in zip(commits, states, strict=False):
            if different := sorted({name for name, _ in _shapes(state) ^ _shapes(newest.state)}):
                raise StateMismatchError(
                    f"cannot average steps {commit.step} and {commits[-1].step}, which differ in their tensors or "
                    f"in the shapes of those: {abridged(different)}"
                )
        means: dict[int, LazyTensor] = {}  # by the newest tensor, so that tied weights stay tied
        for name, tensor in newest.state.items():
            means.setdefault(id(tensor), _mean_of(name, [*(state[name] for state in states), tensor], dtype))
        yield replace(newest, state={name: means[id(tensor)] for name, tensor in newest.state.items()})


def _shapes(state: dict[str, LazyTensor]) -> set[tuple[str, tuple[int, ...]]]:
    return {(name, tuple(tensor.shape)) for name, tensor in state.items()}


def _mean_of(name: str, tensors: Sequence[LazyTensor], dtype: torch.dtype | None) -> LazyTensor:
    """Counters and masks are the newest checkpoint's."""
    newest = tensors[-1]
    if newest.dtype.itemsize == 1 and newest.dtype != torch.bool:
        return ComputedTensor(newest.shape, newest.dtype, partial(_unchanged, name, tensors))
    if newest.dtype.is_complex:
        return ComputedTensor(newest.shape, newest.dtype, partial(_mean, tensors, torch.complex128, newest.dtype))
    if not newest.dtype.is_floating_point:
        return newest
    wide, result = torch.float32 if newest.dtype.itemsize < 4 else torch.float64, dtype or newest.dtype
    return ComputedTensor(newest.shape, result, partial(_mean, tensors, wide, result))


def _mean(tensors: Sequence[LazyTensor], wide: torch.dtype, result: torch.dtype) -> torch.Tensor:
    """A sum could overflow, as it would for a mask of the lowest bfloat16, so each term is scaled first."""
    scale = 2.0 ** -len(tensors).bit_length()  # a power of two, which rounds nothing
    total = torch.zeros(tensors[0].shape, dtype=wide)
    for tensor in tensors:
        for sums, values in zip(total.view(-1).split(_CHUNK), tensor.read().reshape(-1).split(_CHUNK), strict=True):
            sums.add_(values, alpha=scale)
    return total.div_(len(tensors) * scale).to(result)


def _unchanged(name: str, tensors: Sequence[LazyTensor]) -> torch.Tensor:
    """Values of one byte are quantized, and mean something only beside their own scales."""
    newest = tensors[-1].read()
    as_bytes = newest.reshape(-1).view(torch.uint8)
    if not all(torch.equal(each.read().reshape(-1).view(torch.uint8), as_bytes) for each in tensors[:-1]):
        raise CheckpointError(f"cannot average {name}, which is quantized ({newest.dtype}) and has changed in training")
    return newest
