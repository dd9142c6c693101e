"""A scheduler's arguments. Where they or the rate are new, the new schedule is run forward to the saved position."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from distckpt.errors import StateMismatchError
from distckpt.format.nodes import Node, contents_of, is_flat, tag_of
from distckpt.format.script import ScriptRecord
from distckpt.state.optim.reach import held_objects, scheduled_by
from distckpt.state.settings.groups import RATES, LoadedGroup
from distckpt.state.settings.marks import (
    ByIdentity,
    Setting,
    assign,
    changed_by_both,
    copy_of,
    is_argument,
    mark_of,
    number_in,
    settings_among,
)
from distckpt.tensors import internals
from distckpt.values.encode import Encoder
from distckpt.values.nodes import items_of, live_children

KIND = "scheduler"


class _ScriptSchedule(NamedTuple):
    parts: list[dict[str, Setting]]  # the attributes of each of `_parts_of`
    marks: dict[str, str]  # of those and of all else that shapes the schedule, by "<part>.<name>"


_scripts = ByIdentity[_ScriptSchedule]()


def note(scheduler: Any, state_of: Callable[[Any], Any]) -> None:
    """`state_of` gives an object's state dict."""
    if scheduler in _scripts:
        return
    script = _ScriptSchedule([], {})
    for number, part in enumerate(_parts_of(scheduler)):
        script.parts.append(settings_among(_attributes_of(part, state_of)))
        arguments = {"class": type(part).__name__}
        for function in _functions_of(part):
            arguments |= _arguments_of(function)
        settings = settings_among(arguments) | script.parts[-1]
        script.marks.update({f"{number}.{name}": setting.mark for name, setting in settings.items()})
    _scripts.add(scheduler, script)


def records(scheduler: Any, path: str) -> Iterator[ScriptRecord]:
    if script := _scripts.get(scheduler):
        yield ScriptRecord(KIND, path, script.marks, {})


def _parts_of(scheduler: Any) -> list[Any]:
    """Itself, the schedulers inside it, and the callable objects whose attributes torch saves with them."""
    parts = [scheduler]
    for part in parts:
        inner = [each for _, each in held_objects(part) if scheduled_by(each) is not None]
        inner += [each for each in _functions_of(part) if not isinstance(each, FunctionType | partial)]
        parts += {id(each): each for each in inner if hasattr(each, "__dict__") and each not in parts}.values()
    return parts


def _functions_of(part: Any) -> list[Any]:
    """What the script gave a `LambdaLR` or a `MultiplicativeLR`."""
    return list(vars(part).get("lr_lambdas", ()))


def _attributes_of(part: Any, state_of: Callable[[Any], Any]) -> dict[str, Any]:
    """Without the lists and dicts that a load leaves alone, since the loop may share those."""
    saved = live_children(state_of(part)) if hasattr(part, "state_dict") else vars(part)
    return {name: value for name, value in vars(part).items() if name in saved or is_flat([value])}


def _arguments_of(function: Any) -> dict[str, Any]:
    """The numbers that a function was made with or refers to, such as `total` or `args.total`. It is not called."""
    values: dict[str, Any] = {}
    if isinstance(function, partial):
        values = {f"argument {index}": value for index, value in enumerate(function.args)} | function.keywords
        function = function.func
    if isinstance(function, FunctionType):
        code = function.__code__
        values |= {name: function.__globals__[name] for name in code.co_names if name in function.__globals__}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # the variable has no value yet
                values[name] = cell.cell_contents
        for holder in list(values.values()):
            attributes = getattr(holder, "__dict__", {})
            values |= {name: attributes[name] for name in code.co_names if name in attributes}
    return {name: value for name, value in values.items() if type(value) in (int, float)}


class LoadedSchedule:
    """A scheduler that has just got its saved state, beside the script's and that of the script that saved."""

    def __init__(self, scheduler: Any, path: str, script: _ScriptSchedule, began: dict[str, str]) -> None:
        self.scheduler, self.path = scheduler, path
        self._parts = list(zip(_parts_of(scheduler), script.parts, strict=False))
        self._began = began
        self._edited = {key for key, mark in script.marks.items() if began.get(key, mark) != mark}
        self._edited |= _classes(script.marks).keys() ^ _classes(began).keys()  # a phase more or less

    @property
    def is_edited(self) -> bool:
        return bool(self._edited)

    @property
    def edited(self) -> list[str]:
        """The names of the new arguments, without the attributes that only follow the optimizer's rate."""
        names = {key.partition(".")[2] for key in self._edited} - set(internals.SCHEDULER_RATES)
        return sorted({name.lstrip("_") for name in names})

    @property
    def follows_steps(self) -> bool:
        """Whether the number of steps alone decides its rate, so that it can be run forward."""
        return self._steps() > 0 and _is_torch_schedule([part for part, _ in self._parts])

    def replay(self, groups: Sequence[LoadedGroup]) -> list[set[str]]:
        """Begin again from the script's values. Returns the settings that the schedule has decided, for each group."""
        steps, loaded = self._steps(), [dict(group.live) for group in groups]
        for part, script in self._parts:
            vars(part).update(_copies(script))
        for group in groups:
            group.live.update(_copies(group.script))
        self._derive_attributes()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # torch warns of a scheduler that steps before its optimizer
                for _ in range(steps):
                    self.scheduler.step()
        except (ValueError, ArithmeticError, LookupError) as error:
            raise StateMismatchError(
                f"{self.path}: the script's new schedule does not reach the saved position, {steps} steps: {error}"
            ) from error

        decided = []
        for group, saved in zip(groups, loaded, strict=True):
            reached = {name: group.live[name] for name in group.script if name in RATES or _has_moved(group, name)}
            group.live.update(saved)
            for name, value in reached.items():
                assign(group.live, name, value)
            decided.append(set(reached))
        return decided

    def take_edits(self, rate_factor: float) -> None:
        """For a scheduler that cannot be run forward. It goes on from where it was, with the new arguments."""
        for number, (part, script) in enumerate(self._parts):
            for name in (name for name in script if f"{number}.{name}" in self._edited):
                saved = mark_of(vars(part).get(name))
                if saved == self._began[f"{number}.{name}"]:
                    assign(vars(part), name, script[name].value)
                elif name in RATES and (rate := number_in(saved)) is not None:
                    assign(vars(part), name, rate * rate_factor)
                elif saved != script[name].mark and is_argument(part, name):
                    raise changed_by_both(self.path, [name])
        if self._edited and isinstance(self.scheduler, LRScheduler):
            self._derive_attributes()

    def _steps(self) -> int:
        """A `ChainedScheduler` does not count, but those inside it do."""
        for part, script in self._parts:
            if "last_epoch" in script:
                return int(part.last_epoch - script["last_epoch"].value)
        return 0

    def _derive_attributes(self) -> None:
        """Some of torch's schedulers derive attributes from their arguments as they load."""
        self.scheduler.load_state_dict(self.scheduler.state_dict())


def _copies(script: dict[str, Setting]) -> dict[str, Any]:
    return {name: copy_of(setting.value) for name, setting in script.items()}


def _has_moved(group: LoadedGroup, name: str) -> bool:
    return mark_of(group.live[name]) != group.script[name].mark


def run_to_position(scheduler: Any, path: str, groups: Sequence[LoadedGroup]) -> None:
    """Give `groups` the rates that the script's schedule has where the scheduler is, if its steps alone decide them."""
    if (script := _scripts.get(scheduler)) and _is_torch_schedule(_parts_of(scheduler)):
        LoadedSchedule(scheduler, path, script, script.marks).replay(groups)


def overridden(scheduler: Any) -> Iterator[str]:
    """The arguments that are not the script's, after a load that had no record to go by."""
    script = _scripts.get(scheduler)
    for part, settings in zip(_parts_of(scheduler), script.parts if script else (), strict=False):
        for name, setting in settings.items():
            if (
                name not in ("last_epoch", *RATES)
                and is_argument(part, name)
                and mark_of(vars(part).get(name)) != setting.mark
            ):
                yield name


def fitted_tree(scheduler: Any, path: str, saved: Node, recorded: Sequence[ScriptRecord]) -> Node:
    """A scheduler of another class cannot load the saved state. It takes only the position, and is run up to there."""
    script, began = _scripts.get(scheduler), [record.began for record in recorded if record.path == path]
    if not script or not began or _classes(script.marks) in map(_classes, began) or tag_of(saved) != "stateful":
        return saved
    position = (items_of(contents_of(saved)) or {}).get("last_epoch")
    if type(position) is not int or not _is_torch_schedule(_parts_of(scheduler)):
        return saved
    encoder, state = Encoder(), scheduler.state_dict()
    tree = encoder.value(state | {"last_epoch": position}, path)
    return ["stateful", tree] if "last_epoch" in state and not encoder.leaves else saved


def _classes(marks: dict[str, str]) -> dict[str, str]:
    return {key: mark for key, mark in marks.items() if key.endswith(".class")}


def _is_torch_schedule(parts: Sequence[Any]) -> bool:
    """Whether torch's own `step` moves all of these, by the number of steps alone."""
    return all(
        isinstance(part, LRScheduler)
        and not isinstance(part, ReduceLROnPlateau)
        and type(part).step.__module__ == LRScheduler.__module__
        for part in parts
        if scheduled_by(part) is not None
    )


def loaded_schedule(scheduler: Any, path: str, recorded: Sequence[ScriptRecord]) -> LoadedSchedule | None:
    """Ranks may have had different schedules, and this rank's is the one that is most like the script's."""
    script = _scripts.get(scheduler)
    candidates = [record for record in recorded if record.path == path]
    holder, _, position = path.rpartition("/")
    if not candidates and position.isdecimal():  # a list has grown, as when a rank has more pipeline stages now
        candidates = [record for record in recorded if record.path.rpartition("/")[0] == holder]
    if not script or not candidates:
        return None
    closest = max(candidates, key=lambda record: len(record.began.items() & script.marks.items()))
    return LoadedSchedule(scheduler, path, script, closest.began)
