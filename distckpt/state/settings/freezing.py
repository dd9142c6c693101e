"""`requires_grad` of the parameters that optimizers hold. What the run has changed is restored."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch

from distckpt.format.script import ScriptRecord
from distckpt.state.live import Live
from distckpt.state.models import doubts
from distckpt.state.optim.optimizers import NameOf, OptimizerView, groups_of
from distckpt.tensors import internals
from distckpt.wording import abridged

KIND = "requires_grad"


@dataclass
class _ScriptFlags:
    requires_grad: dict[int, bool]  # by the parameter's id
    was_frozen: bool = False  # while another optimizer stepped
    takes_turns: bool = False  # it has been thawed again after that


_scripts: WeakKeyDictionary[torch.optim.Optimizer, _ScriptFlags] = WeakKeyDictionary()
MAX_TAKING_TURNS = 8  # optimizers; a program with more has one for each layer


def note(optimizers: Sequence[Any]) -> None:
    own = [each for each in optimizers if isinstance(each, torch.optim.Optimizer)]
    for optimizer in (each for each in own if each not in _scripts):
        _scripts[optimizer] = _ScriptFlags(
            {id(parameter): parameter.requires_grad for parameter in _parameters(optimizer)}
        )
        if 1 < len(own) <= MAX_TAKING_TURNS:
            with suppress(AttributeError):  # a wrapper that has not run `Optimizer.__init__`
                optimizer.register_step_post_hook(partial(_after_step, list(map(ref, own))))


def _after_step(optimizers: Sequence[ref[torch.optim.Optimizer]], stepped: torch.optim.Optimizer, *_: object) -> None:
    """Notice a loop that freezes one network while it trains the other, as that of a GAN does."""
    for reference in () if torch.compiler.is_compiling() else optimizers:
        if (optimizer := reference()) and not (script := _scripts[optimizer]).takes_turns:
            trains = any(parameter.requires_grad for parameter in _parameters(optimizer))
            if optimizer is stepped:
                script.takes_turns = script.was_frozen and trains
            else:
                script.was_frozen |= not trains


def records(optimizer: Any, path: str, name_of: NameOf) -> Iterator[ScriptRecord]:
    """A parameter that joined the optimizer in mid-run counts as changed."""
    script = _scripts.get(optimizer) if isinstance(optimizer, torch.optim.Optimizer) else None
    if not script:
        return
    parameters = list(_parameters(optimizer))
    changed = {id(each) for each in parameters if script.requires_grad.get(id(each)) is not each.requires_grad}
    if script.takes_turns and not any(each.requires_grad for each in parameters):
        changed.clear()  # it only waits for its turn, and the script's loop expects it as the script left it
    named = OptimizerView(optimizer, name_of).parameters if changed else {}
    ended = {name: str(each.requires_grad) for name, (_, each) in named.items() if id(each) in changed}
    yield ScriptRecord(KIND, path, {}, ended)


def restore(live: Live, optimizer: Any, path: str, recorded: Sequence[ScriptRecord]) -> Callable[[], None]:
    """What the run had changed gets its saved value. All else gets the script's, which only a rollback notices.

    Call it before the optimizer is loaded, and the result afterwards. DCP's `set_state_dict` loads the moments of just
    those parameters that require a gradient, so what has once trained is frozen last.
    """
    script = _scripts.get(optimizer) if isinstance(optimizer, torch.optim.Optimizer) else None
    if not script or not recorded:
        return lambda: None
    own = [record for record in recorded if record.path == path] or recorded
    ended = {name: mark == "True" for record in own for name, mark in record.ended.items()}
    named = OptimizerView(optimizer, live.name_of).parameters if ended else {}
    by_run = {id(each): ended[name] for name, (_, each) in named.items() if name in ended}
    wanted = script.requires_grad | by_run
    changing = [each for each in _parameters(optimizer) if wanted.get(id(each)) is (not each.requires_grad)]
    thawing = {id(each) for each in changing if not each.requires_grad}
    left = [
        (module, {name: each for name, each in unreduced.items() if id(each) in thawing})
        for module, unreduced in (_unreduced(live) if thawing else ())
    ]
    thawing -= {id(each) for _, parameters in left for each in parameters.values()}
    for parameter in changing:
        if id(parameter) in thawing or (parameter.requires_grad and id(parameter) not in by_run):
            parameter.requires_grad_(wanted[id(parameter)])

    def finish() -> None:
        for parameter in (each for each in changing if not wanted[id(each)]):
            parameter.requires_grad_(False)
        for module, parameters in left:
            if parameters:
                doubts.add(module, _StillFrozen(path, parameters))

    return finish


def _unreduced(live: Live) -> Iterator[tuple[torch.nn.Module, dict[str, torch.Tensor]]]:
    """Each model under DDP, with the parameters that were frozen when it was wrapped. It never averages theirs."""
    for view in live.views:
        for path, ddp in view.ddp.items():
            reduced = set(map(id, internals.reduced_parameters(ddp)))
            inside = {name: each for name, each in view.parameters.items() if name.startswith(path)}
            ignored = {path + name for name in ddp.parameters_to_ignore}
            if ddp.process_group.size() > 1:
                yield (
                    ddp.module,
                    {n: each for n, each in inside.items() if id(each) not in reduced and n not in ignored},
                )


@dataclass(frozen=True, eq=False)
class _StillFrozen:
    """The script may yet thaw these parameters itself, and wrap its model anew."""

    path: str
    parameters: dict[str, torch.Tensor]

    def problem(self) -> str | None:
        if not (names := [name for name, each in self.parameters.items() if not each.requires_grad]):
            return None
        return (
            f"{self.path}: the run had thawed {abridged(names)}, but DistributedDataParallel was built while that was "
            "frozen. Thaw it before you wrap the model: peek() can tell you how far the run had come"
        )


def _parameters(optimizer: Any) -> Iterator[torch.Tensor]:
    return (parameter for group in groups_of(optimizer) for parameter in group["params"])
