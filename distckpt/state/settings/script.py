"""The steps: note the script's values, record them at a save, and bring the script's edits into what is loaded."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

from distckpt.errors import StateMismatchError
from distckpt.format.nodes import Node
from distckpt.format.script import ScriptRecord
from distckpt.libraries import deepspeed
from distckpt.state.live import Live
from distckpt.state.optim.optimizers import groups_of
from distckpt.state.optim.reach import scheduled_by
from distckpt.state.plan import LoadPlan, Note
from distckpt.state.settings import configs, freezing, groups, schedules
from distckpt.state.settings.marks import ByIdentity
from distckpt.tensors import internals
from distckpt.wording import abridged

_configs = ByIdentity[configs.Field | None]()  # None for one that the run has made, which is all progress
_seen_in_mid_run = ByIdentity[None]()  # optimizers and schedulers that no longer hold what the script gave them


def script_records(live: Live, trees: dict[str, Node]) -> list[ScriptRecord]:
    """For a save of `trees`. An object that no `resume` has seen gets none, so its saved values will win."""
    records: list[ScriptRecord] = []
    if any(getattr(optimizer, "state", None) for _, _, optimizer in live.reach.optimizers):
        for _, _, obj in (*live.reach.optimizers, *live.reach.schedulers):
            if obj not in _seen_in_mid_run:
                _seen_in_mid_run.add(obj, None)
    for _, path, optimizer in live.reach.optimizers:
        records += [*groups.records(optimizer, path), *freezing.records(optimizer, path, live.name_of)]
    for _, path, scheduler in live.reach.schedulers:
        records += schedules.records(scheduler, path)
    for keys, config in configs.configs_in(live.entries):
        if config not in _configs and hasattr(config, "__weakref__"):
            _configs.add(config, None)
        if script := _configs.get(config):
            changed = configs.changed_by_run(script, configs.node_at(trees, keys))
            records.append(ScriptRecord(configs.KIND, _path(keys), dict.fromkeys(changed, ""), {}))
    return records


class ScriptValues:
    """The script's side of the loads into one state. It belongs to the caller's thread, and nothing is collective."""

    def __init__(self) -> None:
        # A config that cannot be changed in place is replaced, by a load or by the run, and is then known by its place.
        self._configs: dict[configs.Keys, configs.Field | None] = {}

    def note(self, live: Live) -> None:
        """Before a load. Only what an object holds when it is first seen counts."""
        optimizers = [obj for _, _, obj in live.reach.optimizers if obj not in _seen_in_mid_run]
        for optimizer in optimizers:
            groups.note(optimizer)
        freezing.note(optimizers)
        for scheduler in (obj for _, _, obj in live.reach.schedulers if obj not in _seen_in_mid_run):
            schedules.note(scheduler, live.state_if_any)
        for keys, config in configs.configs_in(live.entries):
            if config not in _configs:
                _configs.add(config, self._configs[keys] if keys in self._configs else configs.field_of(config))
            self._configs[keys] = _configs.get(config)

    def edited_trees(
        self, live: Live, trees: dict[str, Node], skip: Collection[str], plan: LoadPlan
    ) -> dict[str, Node]:
        """The saved trees, with the script's values in the configs' fields that the run had not changed."""
        trees, recorded = dict(trees), _recorded(plan, configs.KIND)
        for keys, config in configs.configs_in({name: obj for name, obj in live.entries.items() if name not in skip}):
            script, saved, edited = _configs.get(config), configs.node_at(trees, keys), list[str]()
            own = [record for record in recorded if record.path == _path(keys)]
            if script is None or saved is None:
                continue
            node = configs.with_edits(script, saved, {name for record in own for name in record.began}, edited)
            if own:
                trees[keys[0]] = configs.with_node(trees[keys[0]], keys[1:], node)
                _tell(plan, _path(keys), edited)
            else:
                _warn_if_unrecorded(plan, _path(keys), edited)
        for entry, path, scheduler in live.reach.schedulers:
            if path == entry and entry in trees and entry not in skip:
                trees[entry] = schedules.fitted_tree(scheduler, path, trees[entry], _recorded(plan, schedules.KIND))
        return trees

    @contextmanager
    def applied(self, live: Live, loaded: Collection[str], plan: LoadPlan) -> Iterator[None]:
        """Around the steps that give the entries in `loaded` their saved values."""
        optimizers = [each for each in live.reach.optimizers if each.entry in loaded]
        steps = [
            freezing.restore(live, optimizer, path, _recorded(plan, freezing.KIND, entry))
            for entry, path, optimizer in optimizers
        ]
        yield
        for step in steps:
            step()
        for keys, config in configs.configs_in(live.entries):
            if config not in _configs:
                _configs.add(config, self._configs.get(keys))
        with live.generators_kept():
            _edit_optimizers(live, loaded, plan)
            _align_rates(live, loaded)
        for _, path, optimizer in optimizers:
            _warn_if_unrecorded(plan, path, groups.overridden(optimizer, is_scheduled=bool(live.reach.schedulers)))
        for entry, path, scheduler in live.reach.schedulers:
            _warn_if_unrecorded(plan, path, schedules.overridden(scheduler) if entry in loaded else ())


def _edit_optimizers(live: Live, loaded: Collection[str], plan: LoadPlan) -> None:
    by_id: dict[int, groups.LoadedGroup] = {}  # each group once, although a wrapper shares its optimizer's
    for entry, path, optimizer in (each for each in live.reach.optimizers if each.entry in loaded):
        for group in groups.loaded_groups(optimizer, path, _recorded(plan, groups.KIND, entry)):
            by_id.setdefault(id(group.live), group)

    found = [
        schedule
        for entry, path, scheduler in live.reach.schedulers
        if entry in loaded
        if (schedule := schedules.loaded_schedule(scheduler, path, _recorded(plan, schedules.KIND)))
    ]
    rivals = Counter(id(scheduled_by(schedule.scheduler)) for schedule in found if schedule.follows_steps)
    drivers = Counter(id(scheduled_by(schedule.scheduler)) for schedule in found)
    decided: dict[int, set[str]] = {}
    changed = []
    for schedule in found:
        optimizer = scheduled_by(schedule.scheduler)
        driven = [by_id[id(group)] for group in groups_of(optimizer) if id(group) in by_id]
        if not schedule.is_edited and not any(group.may_change_schedule for group in driven):
            continue
        changed.append(schedule)
        _tell(plan, schedule.path, schedule.edited)
        if schedule.follows_steps and drivers[id(optimizer)] == 1 and len(driven) == len(groups_of(optimizer)):
            decided |= {id(group.live): names for group, names in zip(driven, schedule.replay(driven), strict=True)}
        elif schedule.follows_steps and rivals[id(optimizer)] > 1 and schedule.edited:
            raise StateMismatchError(
                f"{schedule.path} has a new {abridged(schedule.edited)}, but shares its optimizer with another "
                "scheduler, so the new rate at the saved position is not known. Go back to the old value, or take "
                "the schedulers out of the state, build them after resume() and step them to where the run is"
            )
        else:
            schedule.take_edits(driven[0].rate_factor() if driven else 1.0)

    for key, group in by_id.items():
        group.take_edits(decided.get(key, ()))
        _tell(plan, group.path, [name for name in group.edited if name != "initial_lr"] or group.edited)
    for schedule in changed:
        internals.refresh_last_lr(schedule.scheduler)
    for entry, _, scheduler in live.reach.schedulers:
        if entry in loaded:
            deepspeed.reapply_schedule(scheduler)


def _align_rates(live: Live, loaded: Collection[str]) -> None:
    """Where only one of a scheduler and its optimizer was loaded, the rate becomes that of the schedule's position.

    Most of torch's schedulers multiply the rate that they find, so a stale one would scale the rest of the schedule.
    A scheduler inside another object is left to that object.
    """
    unloaded = {id(group) for entry, _, obj in live.reach.optimizers if entry not in loaded for group in groups_of(obj)}
    drivers = Counter(id(scheduled_by(scheduler)) for _, _, scheduler in live.reach.schedulers)
    outermost = {id(obj) for _, obj in live.of_kind("stateful")}
    for entry, path, scheduler in live.reach.schedulers:
        optimizer = scheduled_by(scheduler)
        driven = groups.noted_groups(optimizer, path)
        if not driven or drivers[id(optimizer)] > 1 or id(scheduler) not in outermost:
            continue
        optimizer_is_loaded = id(driven[0].live) not in unloaded
        if (entry in loaded) != optimizer_is_loaded:
            schedules.run_to_position(scheduler, path, driven)
            deepspeed.reapply_schedule(scheduler, even_at_start=True)


def _recorded(plan: LoadPlan, kind: str, entry: str | None = None) -> list[ScriptRecord]:
    records = (record for record in plan.targets.manifest.script or () if record.kind == kind)
    return [record for record in records if entry is None or f"{record.path}/".startswith(f"{entry}/")]


def _tell(plan: LoadPlan, path: str, names: Sequence[str]) -> None:
    """Without the values, since one may be a credential."""
    if names:
        plan.notes.append(Note(logging.INFO, f"{path}: continuing with the script's new {abridged(names)}"))


def _warn_if_unrecorded(plan: LoadPlan, path: str, overridden: Iterable[str]) -> None:
    """A checkpoint of an earlier release, or of a job that called no `resume`, cannot tell an edit from progress."""
    if plan.resuming and not plan.targets.manifest.script and (names := sorted(set(overridden))):
        plan.warn(
            f"{path}: keeping the saved {abridged(names)}, since this checkpoint does not know what its script began "
            "with. If the script's value is meant, assign it after resume()"
        )


def _path(keys: configs.Keys) -> str:
    return "/".join(map(str, keys))
