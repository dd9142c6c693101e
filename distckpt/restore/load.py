"""Load one checkpoint's entries: into the live state, or as new values."""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

from distckpt.comm import Group
from distckpt.data.seeds import LoaderSeed, agree_on_seeds, seeds_of
from distckpt.errors import CheckpointError, CorruptCheckpointError
from distckpt.format.manifest import Manifest
from distckpt.format.nodes import Node
from distckpt.restore.continuing import continues_training
from distckpt.restore.findings import check_skip, findings_of, raise_mismatches
from distckpt.restore.offer import Loadable, Offer
from distckpt.restore.rename import Pass, passes
from distckpt.restore.trees import own_rank
from distckpt.state.binding import Binding
from distckpt.state.capture import check_savable
from distckpt.state.live import Live
from distckpt.state.models.buckets import BucketGroup, rebuild_all
from distckpt.state.models.coverage import unsaved_state
from distckpt.state.plan import Finish, LoadPlan, Note
from distckpt.state.settings.script import ScriptValues
from distckpt.state.targets import Targets
from distckpt.tensors.fingerprints import fingerprints
from distckpt.tensors.uneven import UnevenCell
from distckpt.values.generators import RNG
from distckpt.values.nodes import holds_plain_values
from distckpt.wording import abridged

log = logging.getLogger("distckpt")


@dataclass(frozen=True)
class _Entries:
    """The names in one rank's state."""

    names: list[str]
    optimizers: list[str]  # those that hold one
    skip: list[str]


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
    """The live state, and what a save would miss of it."""

    live: Live
    notes: list[Note]


@dataclass(frozen=True)
class _Bound:
    """A checkpoint laid over the state, and found to fit on all ranks."""

    look: _Look
    offer: Offer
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
        self._script = ScriptValues()
        self._overwritten: set[str] = set()  # the optional targets that failed loads have written to
        self._warned: set[str] = set()

    def check(self, group: Group, skip: Collection[str]) -> None:
        """For a resume that finds no checkpoint: raise what a save would, and warn of what a save would miss."""
        looks: list[_Look] = []

        def messages() -> Iterator[object]:
            looks.append(look := self._look(self._state, (), resuming=True))
            yield from (*look.notes, *seeds_of(look.live.of_kind("stateful")))
            yield _Entries(list(self._state), _with_optimizers(look.live), list(skip))

        found = group.all_gather("check the state", messages)
        _check_skip(found.distinct(_Entries), ())
        agree_on_seeds(looks[0].live.of_kind("stateful"), found.distinct(LoaderSeed))
        self._log(group, found.distinct(Note))

    def load(
        self,
        group: Group,
        source: Loadable,
        skip: Collection[str],
        resuming: bool,
        rename: Mapping[str, str] | None = None,
    ) -> None:
        """Leaves the entries in `skip` as they are. `resuming` is false for a checkpoint of another run."""
        first, *later = [Pass(self._state, skip)] if rename is None else passes(group, self._state, skip, rename)
        for each in later:  # so that every mismatch is raised before anything changes
            self._bind(group, source, each, resuming=False, may_lend=False)
        bound = self._bind(group, source, first, resuming=resuming, may_lend=True)
        notes, spoiled = self._apply(group, bound)
        notes += _notes_on_entries(bound.states, bound.offer.manifest)
        if spoiled:
            later.append(Pass(first.state, [*first.skip, *(name for name in first.state if name not in spoiled)]))
        continues = bound.plan.continues
        del bound  # it holds what was read for objects that have copied it
        try:
            for each in later:
                notes += self._apply(
                    group, self._bind(group, source, each, resuming=False, may_lend=False, continues=continues)
                )[0]
        except CorruptCheckpointError as error:  # the rest is restored, so an older step would make a blend
            raise CheckpointError(f"the checkpoint was lost while it was being loaded: {error}") from error
        self.undefined = False
        self._overwritten.clear()
        self._log(group, notes)

    def _bind(
        self,
        group: Group,
        source: Loadable,
        wanted: Pass,
        *,
        resuming: bool,
        may_lend: bool,
        continues: bool | None = None,
    ) -> _Bound:
        """Changes nothing, and raises every rank's mismatches. `continues` is what the first pass has decided."""
        names = [name for name in wanted.state if name not in wanted.skip]
        look = group.run_on_all("look at the state", lambda: self._look(wanted.state, names, resuming=resuming))
        offer = source.offer(look.live, wanted.skip)
        live, manifest, trees = look.live, offer.manifest, offer.trees
        plan = LoadPlan(Targets(manifest, own_rank(manifest, group), live.device), resuming, may_lend)
        steps: list[Finish] = []

        def bind() -> Iterator[object]:
            binding = Binding(plan, live, group.rank)
            skip = [*wanted.skip, *offer.problems]
            steps.extend(binding.entries(self._script.edited_trees(live, trees, skip, plan), skip))
            for name in sorted(name for name in self._overwritten if not manifest.holders(name)):
                plan.problems.append(
                    f"{name} is not in this checkpoint, and a load that failed has overwritten it: "
                    f"restart, and call resume(step={manifest.commit.step})"
                )
            yield from (*findings_of(binding, offer), *plan.targets.uneven)
            yield _Entries(list(wanted.state), _with_optimizers(live), list(wanted.skip))

        findings = group.all_gather("bind", bind)
        _check_skip(findings.distinct(_Entries), manifest.entries)
        raise_mismatches(findings, offer, group, wanted.own_names)
        if uneven := findings.distinct(UnevenCell):
            group.run_on_all("place uneven parts", lambda: plan.targets.place_uneven(uneven))
        loaded = {name: trees[name] for name in live.entries if name in trees and name not in wanted.skip}
        states = findings.distinct(_Entries)
        if continues is None:
            optimizers = {name for state in states for name in state.optimizers}
            anywhere = {name for state in states for name in state.names if name not in state.skip}
            continues = continues_training(manifest.entries, optimizers, anywhere, resuming=resuming)
        plan.continues = continues
        if RNG in loaded and not continues:
            del loaded[RNG], steps[-1]  # the random state is restored last
        return _Bound(look, offer, loaded, plan, steps, states)

    def _apply(self, group: Group, bound: _Bound) -> tuple[list[Note], set[str]]:
        """Returns what to tell the user, and the entries that must be loaded again with nothing lent."""
        look, plan = bound.look, bound.plan

        def finish() -> Iterator[object]:
            with self._script.applied(look.live, bound.trees, plan):
                spoiled = _take_steps(bound.steps, plan)
            if spoiled:
                # A dict may have been given the same tensors, if they were tied when they were saved.
                plain = [name for name in bound.trees if not look.live.objects.get(name)]
                yield from map(_Spoiled, [*spoiled, *plain])
            yield from (*look.notes, *plan.notes)
            yield _Ambiguous(_ambiguous(plan.targets, bound.trees))
            yield from (*seeds_of(look.live.of_kind("stateful")), *(rebuild.group for rebuild in plan.rebuilds))

        bound.offer.fill(plan.targets, self._before_writing)
        results = group.all_gather("finish", finish)
        agree_on_seeds(look.live.of_kind("stateful"), results.distinct(LoaderSeed))
        if ready := [(each, ranks.bit_count()) for each, ranks in results.with_ranks(BucketGroup)]:
            group.run_on_all("rebuild buckets", lambda: rebuild_all(plan.rebuilds, ready))

        notes = results.distinct(Note)
        if names := sorted({name for each in results.distinct(_Ambiguous) for name in each.names}):
            text = f"{abridged(names)} differed between the ranks that saved them: taking the lowest rank's values"
            notes.append(Note(logging.WARNING, text))
        return notes, {each.entry for each in results.distinct(_Spoiled)}

    def _look(self, state: Mapping[str, object], loading: Collection[str], *, resuming: bool) -> _Look:
        live = Live(state)
        live.ask_for_states(loading)
        if resuming:
            check_savable(live)
        self._script.note(live)
        return _Look(live, [Note(logging.WARNING, text) for text in (unsaved_state(live) if resuming else ())])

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


def _with_optimizers(live: Live) -> list[str]:
    return sorted({entry for entry, _, _ in live.reach.optimizers})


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


def _check_skip(states: list[_Entries], saved: Collection[str]) -> None:
    known = {RNG, *saved, *(name for state in states for name in state.names)}
    for state in states:
        check_skip(state.skip, known)


def _notes_on_entries(states: list[_Entries], manifest: Manifest) -> Iterator[Note]:
    known = {name for state in states for name in state.names} | {RNG}
    if unread := [name for name in manifest.entries if name not in known]:
        yield Note(logging.INFO, f"The checkpoint also has {unread}, which the state lacks: left unread")
