"""The settings in an optimizer's parameter groups."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch

from distckpt.format.nodes import is_flat
from distckpt.format.script import ScriptRecord
from distckpt.state.optim.optimizers import groups_of, settings_of
from distckpt.state.settings.marks import (
    ByIdentity,
    Setting,
    assign,
    changed_by_both,
    is_argument,
    mark_of,
    number_in,
    settings_among,
)

KIND = "group"
RATES = ("lr", "initial_lr")
_ADDED = ""  # in place of a mark: the script had no such setting

_scripts = ByIdentity[list[dict[str, Setting]]]()


def note(optimizer: Any) -> None:
    if optimizer not in _scripts:
        _scripts.add(optimizer, [settings_among(settings_of(group)) for group in groups_of(optimizer)])


def records(optimizer: Any, path: str) -> Iterator[ScriptRecord]:
    """What is not in `began` still has the script's value. This reads no tensor, so it never waits for a device."""
    for index, (group, script) in enumerate(zip(groups_of(optimizer), _scripts.get(optimizer) or (), strict=False)):
        began, ended = {}, {}
        for name, value in settings_of(group).items():
            if name not in script:
                began[str(name)] = _ADDED
            elif _holds_tensor(value):
                began[name] = script[name].mark
            elif name == "lr" or not _is_unchanged(value, script[name]):
                began[name], ended[name] = script[name].mark, mark_of(value) or ""
        yield ScriptRecord(KIND, f"{path}/{index}", began, ended)


def _holds_tensor(value: Any) -> bool:
    return any(isinstance(item, torch.Tensor) for item in (value if type(value) in (list, tuple) else [value]))


def _is_unchanged(value: Any, setting: Setting) -> bool:
    is_plain = type(value) is type(setting.value) and is_flat(value if type(value) is tuple else [value])
    return (is_plain and value == setting.value) or mark_of(value) == setting.mark


def _is_progress(optimizer: Any, name: str) -> bool:
    """Some optimizers keep their own counters in the groups, as Prodigy does its `k`."""
    return name in getattr(optimizer, "defaults", ()) and not is_argument(optimizer, name)


class LoadedGroup:
    """A parameter group that has just got its saved settings, beside those of this script and of the one that saved."""

    def __init__(self, optimizer: Any, index: int, script: dict[str, Setting], record: ScriptRecord, path: str) -> None:
        self.live: dict[str, Any] = groups_of(optimizer)[index]
        self.script = script
        self.path = f"{path} (group {index})"
        self.saved = {name: mark_of(self.live.get(name)) for name in script}
        self._began = self.saved | record.began
        self._optimizer = optimizer
        self.edited = [
            name
            for name, setting in script.items()
            if self._began[name] not in (setting.mark, _ADDED) and not _is_progress(optimizer, name)
        ]

    @property
    def may_change_schedule(self) -> bool:
        """Whether the script has edited the rate, a setting that a scheduler added, or one that it may have moved."""
        own = getattr(self._optimizer, "defaults", {}).keys() - RATES
        return any(name not in own or self.run_has_changed(name) for name in self.edited)

    def run_has_changed(self, name: str) -> bool:
        return self.saved[name] != self._began[name]

    def rate_factor(self) -> float:
        """By which the script has changed the rate. A scheduler keeps it in "initial_lr", and may warm up from 0."""
        for name in reversed(RATES):
            if name in self.script:
                old, new = number_in(self._began[name]), number_in(self.script[name].mark)
                if old and new is not None:
                    return new / old
        return 1.0

    def take_edits(self, scheduled: Collection[str]) -> None:
        """`scheduled` are the settings that a schedule has already given their values."""
        conflicts = []
        for name in (name for name in self.script if name not in scheduled):
            is_edited, saved = name in self.edited, number_in(self.saved[name])
            if is_edited and not self.run_has_changed(name):
                assign(self.live, name, self.script[name].value)
            elif name in RATES and saved is not None:
                if self.run_has_changed(name) and self._began[name] != _ADDED and (factor := self.rate_factor()) != 1:
                    assign(self.live, name, saved * factor)
            elif is_edited and self.saved[name] != self.script[name].mark:
                conflicts.append(name)
        # A scheduler that is built after the resume begins from the "initial_lr" that its predecessor has added.
        if "initial_lr" in self.live and "initial_lr" not in self.script and (factor := self.rate_factor()) != 1:
            assign(self.live, "initial_lr", self.live["initial_lr"] * factor)
        if conflicts:
            raise changed_by_both(self.path, conflicts)
        if any(name in self.edited and self.live[name] for name in ("fused", "capturable")):
            self._move_counters()

    def _move_counters(self) -> None:
        """Those two kinds of step want the count on the parameter's device, and the others keep it on the CPU."""
        for parameter in self.live["params"]:
            state = getattr(self._optimizer, "state", {}).get(parameter, {})
            if isinstance(state.get("step"), torch.Tensor):
                state["step"] = state["step"].to(parameter.device)


def overridden(optimizer: Any, *, is_scheduled: bool) -> Iterator[str]:
    """The settings that are not the script's, after a load with no record to go by. Not those that schedulers move."""
    for group, script in zip(groups_of(optimizer), _scripts.get(optimizer) or (), strict=False):
        moving = {"lr"} if is_scheduled or "initial_lr" in script else set()
        moving |= {"momentum", "betas"} if "max_momentum" in script else set()
        for name in script.keys() - moving:
            if mark_of(group.get(name)) != script[name].mark and not _is_progress(optimizer, name):
                yield name


def loaded_groups(optimizer: Any, path: str, recorded: Sequence[ScriptRecord]) -> Iterator[LoadedGroup]:
    """Groups may have changed places, or ranks. So a record is known by the values that its group ended with."""
    by_path: dict[str, list[ScriptRecord]] = {}
    for record in recorded:
        by_path.setdefault(record.path, []).append(record)
    for index, (group, script) in enumerate(zip(groups_of(optimizer), _scripts.get(optimizer) or (), strict=False)):
        for record in (*by_path.get(f"{path}/{index}", ()), *recorded):
            if all(mark_of(group.get(name)) == mark for name, mark in record.ended.items()):
                yield LoadedGroup(optimizer, index, script, record, path)
                break


def noted_groups(optimizer: Any, path: str) -> list[LoadedGroup]:
    """All groups, with no record of the run. Empty unless the script's values of each are known."""
    scripts, record = _scripts.get(optimizer) or [], ScriptRecord(KIND, path, {}, {})
    if len(scripts) != len(groups_of(optimizer)):
        return []
    return [LoadedGroup(optimizer, index, script, record, path) for index, script in enumerate(scripts)]
