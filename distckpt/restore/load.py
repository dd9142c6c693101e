"""Load one checkpoint's entries: into the live state, or as new values."""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from distckpt.comm import Group
from distckpt.errors import CheckpointError, CorruptCheckpointError
from distckpt.format.manifest import Manifest
from distckpt.format.trees import Node, nodes_in
from distckpt.restore.fill import fill, fill_live
from distckpt.restore.findings import findings_of, raise_mismatches
from distckpt.restore.read import Shards
from distckpt.restore.rename import Pass, passes
from distckpt.restore.trees import own_rank, trees_for, trees_for_state
from distckpt.state.binding import Binding
from distckpt.state.capture import check_savable
from distckpt.state.coverage import unsaved_state
from distckpt.state.fingerprints import fingerprints
from distckpt.state.generators import RNG
from distckpt.state.live import Live
from distckpt.state.nodes import holds_plain_values
from distckpt.state.plan import Finish, LoadPlan, Note
from distckpt.state.settings import compare_configs
from distckpt.state.targets import Targets
from distckpt.state.wording import abridged

log = logging.getLogger("distckpt")


def read_value(shards: Shards, node: Node, rank: int | None) -> Any:
    """Collective. A tree as ordinary values, with whole tensors on the CPU."""
    targets = Targets(shards.manifest, rank, None)
    build = shards.group.run_on_all("allocate tensors", lambda: targets.value(node))
    fill(shards, targets)
    return shards.group.run_on_all("build values", build)


def peek_entry(shards: Shards, entry: str, default: object) -> Any:
    """Collective."""
    if entry not in shards.manifest.entries:
        return default
    rank = own_rank(shards.manifest, shards.group)
    return read_value(shards, trees_for(shards, rank, [entry])[entry], rank)


@dataclass(frozen=True)
class _Entries:
    """The names in one rank's state."""

    names: list[str]
    has_optimizer: bool


@dataclass(frozen=True)
class _Spoiled:
    """An entry whose `load_state_dict` changed the memory that it was lent."""

    entry: str


@dataclass(frozen=True)
class _Ambiguous:
    """Saved values of which a rank took another's."""

    names: list[str]


@dataclass(frozen=True)
class _Look:
    """The live state, and what a dry run of a save made of it."""

    live: Live
    trees: dict[str, Node]
    notes: list[Note]


@dataclass(frozen=True)
class _Bound:
    """A checkpoint laid over the state, and found to fit on all ranks."""

    look: _Look
    trees: dict[str, Node]  # of the entries that are loaded
    plan: LoadPlan
    steps: list[Finish]
    states: list[_Entries]  # of all ranks


class StateLoader:
    """Loads checkpoints into one state, and remembers what the loads that failed have left behind.

    It belongs to the caller's thread. `check` and `load` are collective. `undefined` is true from the moment at which a
    load begins to change the state until one succeeds.
    """

    def __init__(self, state: Mapping[str, object]) -> None:
        self.undefined = False
        self._state = state
        self._overwritten: set[str] = set()  # the optional targets that failed loads have written to
        self._warned: set[str] = set()

    def check(self, group: Group) -> None:
        """For a resume that finds no checkpoint: raise what a save would, and warn of what a save would miss."""
        notes = group.all_gather("check the state", lambda: _look(self._state, resuming=True).notes)
        self._log(group, notes.distinct(Note))

    def load(
        self, shards: Shards, skip: Collection[str], resuming: bool, rename: Mapping[str, str] | None = None
    ) -> None:
        """Leaves the entries in `skip` as they are. `resuming` is false for a checkpoint of another run."""
        first, *later = [Pass(self._state, skip)] if rename is None else passes(shards.group, self._state, skip, rename)
        for each in later:  # so that every mismatch is raised before anything changes
            self._bind(shards, each, resuming=False, may_lend=False)
        bound = self._bind(shards, first, resuming=resuming, may_lend=True)
        notes, spoiled = self._apply(shards, bound)
        notes += _notes_on_entries(bound.states, shards.manifest, first.skip)
        if spoiled:
            later.append(Pass(first.state, [*first.skip, *(name for name in first.state if name not in spoiled)]))
        del bound  # it holds what was read for objects that have copied it
        try:
            for each in later:
                notes += self._apply(shards, self._bind(shards, each, resuming=False, may_lend=False))[0]
        except CorruptCheckpointError as error:  # the rest is restored, so an older step would make a blend
            raise CheckpointError(f"the checkpoint was lost while it was being loaded: {error}") from error
        self.undefined = False
        self._overwritten.clear()
        self._log(shards.group, notes)

    def _bind(self, shards: Shards, wanted: Pass, *, resuming: bool, may_lend: bool) -> _Bound:
        """Changes nothing, and raises every rank's mismatches."""
        group, manifest = shards.group, shards.manifest
        look = group.run_on_all("look at the state", lambda: _look(wanted.state, resuming=resuming))
        live, trees = look.live, trees_for_state(shards, look.live, wanted.skip)
        plan = LoadPlan(Targets(manifest, own_rank(manifest, group), live.device), resuming, may_lend)
        steps: list[Finish] = []

        def bind() -> Iterator[object]:
            binding = Binding(plan, live, group.rank)
            steps.extend(binding.entries(trees, wanted.skip))
            for name in sorted(name for name in self._overwritten if not manifest.holders(name)):
                plan.problems.append(
                    f"{name} is not in this checkpoint, and a load that failed has overwritten it: "
                    f"restart, and call resume(step={manifest.commit.step})"
                )
            yield from findings_of(binding)
            yield _Entries(list(wanted.state), live.has_optimizer())

        findings = group.all_gather("bind", bind)
        raise_mismatches(findings, manifest, group, wanted.own_names)
        loaded = {name: trees[name] for name in live.entries if name in trees and name not in wanted.skip}
        return _Bound(look, loaded, plan, steps, findings.distinct(_Entries))

    def _apply(self, shards: Shards, bound: _Bound) -> tuple[list[Note], set[str]]:
        """Returns what to tell the user, and the entries that must be loaded again with nothing lent."""
        look, plan = bound.look, bound.plan

        def finish() -> Iterator[object]:
            if spoiled := _take_steps(bound.steps, plan):
                # A dict may have been given the same tensors, if they were tied when they were saved.
                plain = [name for name in bound.trees if not look.live.objects.get(name)]
                yield from map(_Spoiled, [*spoiled, *plain])
            for name in (name for name in bound.trees if name in look.trees):
                for warning in compare_configs(look.trees[name], bound.trees[name], name):
                    plan.warn(warning)
            yield from (*look.notes, *plan.notes)
            yield _Ambiguous(_ambiguous(plan.targets, bound.trees))

        fill_live(shards, plan.targets, self._before_writing)
        results = shards.group.all_gather("finish", finish)

        notes = results.distinct(Note)
        if names := sorted({name for each in results.distinct(_Ambiguous) for name in each.names}):
            text = f"{abridged(names)} differed between the ranks that saved them: taking the lowest rank's values"
            notes.append(Note(logging.WARNING, text))
        return notes, {each.entry for each in results.distinct(_Spoiled)}

    def _before_writing(self, optional: Collection[str]) -> None:
        self.undefined = True
        self._overwritten.update(optional)

    def _log(self, group: Group, notes: Iterable[Note]) -> None:
        """Rank 0 logs for all, and each warning only once."""
        for note in notes if group.rank == 0 else ():
            if note.text not in self._warned:
                log.log(note.level, "%s", note.text)
            if note.level >= logging.WARNING:
                self._warned.add(note.text)


def _look(state: Mapping[str, object], *, resuming: bool) -> _Look:
    live = Live(state)
    live.ask_for_states()
    if not resuming:
        return _Look(live, {}, [])
    trees, leaves = check_savable(live)
    return _Look(live, trees, [Note(logging.WARNING, text) for text in unsaved_state(live, leaves)])


def _take_steps(steps: Iterable[Finish], plan: LoadPlan) -> list[str]:
    """Returns the entries whose lent tensors have changed in the meantime."""

    def measure() -> dict[str, list[int]]:
        return {entry: fingerprints(lent, [False] * len(lent)) for entry, lent in plan.lent.items()}

    as_read = measure()
    for step in steps:
        step()
    return [entry for entry, now in measure().items() if now != as_read[entry]]


def _ambiguous(targets: Targets, loaded: Collection[str]) -> list[str]:
    """The tensors, and the entries with plain values, for which this rank takes the lowest rank's."""
    manifest = targets.manifest
    # Modules and optimizers differ in which names each rank has, under ZeRO and in a pipeline. That is no conflict.
    entries = [name for name in manifest.own_entries if name in loaded and holds_plain_values(manifest.entries[name])]
    entries = entries if targets.rank is None else []
    prefixes = tuple(f"{entry}/" for entry in entries)
    return [*entries, *(name for name in targets.ambiguous if not name.startswith(prefixes))]


def _notes_on_entries(states: list[_Entries], manifest: Manifest, skip: Collection[str]) -> Iterator[Note]:
    known = {name for state in states for name in state.names} | {RNG}
    if unread := [name for name in manifest.entries if name not in known]:
        yield Note(logging.INFO, f"The checkpoint also has {unread}, which the state lacks: left unread")
    if unknown := [name for name in skip if name not in known and name not in manifest.entries]:
        yield Note(logging.WARNING, f"skip names {unknown}, which neither the state nor the checkpoint has")
    trained = any(node[0] == "optimizer" for name in unread for node in nodes_in(manifest.entries[name]))
    if trained and RNG not in skip and not any(state.has_optimizer for state in states):
        yield Note(
            logging.WARNING,
            "The state has no optimizer, so this looks like an evaluator, and its random generators now have the "
            f"trainer's state. To keep its own, pass skip=[{RNG!r}]",
        )
