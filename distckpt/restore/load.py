"""Load one checkpoint's entries: into the live state, or as new values."""

import logging
from collections.abc import Callable, Collection, Mapping
from typing import Any

from distckpt.comm import Group
from distckpt.comm.ranks import Ranks, describe
from distckpt.errors import CorruptCheckpointError, StateMismatchError
from distckpt.format.manifest import Manifest, parse_own_trees
from distckpt.format.shard import blocks_in
from distckpt.restore.read import Shards
from distckpt.restore.scatter import Scatter
from distckpt.state import frozen
from distckpt.state.binding import Binding
from distckpt.state.capture import rehearse
from distckpt.state.decode import tag_of
from distckpt.state.encode import Node
from distckpt.state.fitting import Finish, Fit
from distckpt.state.live import Live
from distckpt.state.merge import overlay
from distckpt.state.targets import Targets

log = logging.getLogger("distckpt")
SHOWN = 30  # mismatches in one error


def fill(shards: Shards, targets: Targets, on_start: Callable[[], None] = lambda: None) -> None:
    """Collective. Read the bytes of all targets."""
    scatter = shards.group.together(lambda: Scatter(shards.manifest, targets.all))
    on_start()
    shards.read(scatter.needs(), scatter)


def trees_for(shards: Shards, rank: int | None, entries: Collection[str]) -> dict[str, Node]:
    """Collective. The trees of the entries as `rank` saved them, or as the lowest rank did."""
    manifest = shards.manifest
    if not manifest.own_entries:
        return manifest.entries
    wanted = rank is not None and any(name in entries for name in manifest.own_entries)
    numbers = [number for number, shard in enumerate(manifest.shards) if wanted and shard.values_of == rank][:1]
    text = bytearray(sum(manifest.shards[number].data_size for number in numbers))

    def collect(_: int, offset: int, data: memoryview) -> None:
        text[offset : offset + len(data)] = data

    def parse() -> dict[str, Node]:
        try:
            own = parse_own_trees(text or b"{}", manifest)
        except ValueError as error:
            raise CorruptCheckpointError(f"the values of rank {rank} cannot be read: {error}") from None
        return manifest.entries | {name: overlay(tree, manifest.entries[name]) for name, tree in own.items()}

    shards.read([{number: [(0, blocks_in(len(text)))] for number in numbers}], collect)
    return shards.group.together(parse)


def own_rank(manifest: Manifest, group: Group) -> int | None:
    return group.rank if manifest.commit.world_size == group.world else None


def read_value(shards: Shards, node: Node, rank: int | None) -> Any:
    """Collective. A tree as ordinary values, with whole tensors on the CPU."""
    targets = Targets(shards.manifest, rank, None)
    build = shards.group.together(lambda: targets.value(node))
    fill(shards, targets)
    return shards.group.together(build)


def peek_entry(shards: Shards, entry: str, default: object) -> Any:
    if entry not in shards.manifest.entries:
        return default
    rank = own_rank(shards.manifest, shards.group)
    return read_value(shards, trees_for(shards, rank, [entry])[entry], rank)


def look_at(state: Mapping[str, object], resuming: bool = True) -> Live:
    live = Live(state)
    if resuming:
        rehearse(live)
    return live


def restore(
    shards: Shards, state: Mapping[str, object], skip: Collection[str], resuming: bool, on_start: Callable[[], None]
) -> None:
    """Collective. `on_start` is called when everything is known to fit, just before the state begins to change."""
    group, manifest = shards.group, shards.manifest
    rank = own_rank(manifest, group)
    live = group.together(lambda: look_at(state, resuming))
    trees = trees_for(shards, rank, [name for name in live.entries if name not in skip])
    fit = Fit(Targets(manifest, rank, live.device), resuming)
    steps: list[Finish] = []
    with_problems: list[str] = []

    def bind() -> list[Any]:
        binding = Binding(fit, live, group.rank)
        binding.protect([name for name in live.entries if name in skip])
        for name, obj in live.entries.items():
            before = len(fit.problems)
            if name in trees and name not in skip:
                steps.append(binding.item(obj, trees[name], name))
            elif name not in skip:
                fit.problems.append(f"the entry {name!r} is not in the checkpoint, which has {list(trees)}")
            with_problems.extend([name] * (len(fit.problems) > before))
        return [
            *(["problem", problem] for problem in fit.problems),
            *(["entry", name] for name in with_problems),
            *(["unclaimed", path, names] for path, names in fit.unclaimed.items()),
            ["frozen", fit.frozen],
            ["state", list(state)],
        ]

    def finish() -> list[tuple[int, str]]:
        for step in steps:
            step()
        return list(dict.fromkeys(fit.notes))

    findings = group.agree_on_parts(bind)
    _raise_mismatches(findings, manifest, group)
    known = {name for part, _ in findings if part[0] == "state" for name in part[1]} | set(live.entries)
    fill(shards, fit.targets, on_start)
    notes = group.agree_on_parts(finish)
    if group.rank == 0:
        _log_notes([note for note, _ in notes], manifest, known, skip, rank)


def _raise_mismatches(findings: list[tuple[Any, Ranks]], manifest: Manifest, group: Group) -> None:
    problems = [
        part[1] if ranks == group.everyone else f"{part[1]} ({describe(ranks)})"
        for part, ranks in findings
        if part[0] == "problem"
    ]
    unclaimed: dict[str, list[set[str]]] = {}
    for part, _ in findings:
        if part[0] == "unclaimed":
            unclaimed.setdefault(part[1], []).append(set(part[2]))
    extra = [f"{path}/{name}" for path, each in unclaimed.items() for name in sorted(set.intersection(*each))]
    shares = (frozen.Share(*share) for part, _ in findings if part[0] == "frozen" for share in part[1])
    changed = [name for name, total in frozen.totals(shares).items() if manifest.frozen[name] != total]
    kinds = [
        problems,
        [f"{name} is in the checkpoint, but not here" for name in extra],
        [
            f"{name} was frozen and not saved, and has other values here: load the same base model first"
            for name in changed
        ],
    ]
    if not any(kinds):
        return
    lines = [
        line for kind in kinds for line in (*kind[:SHOWN], *[f"and {len(kind) - SHOWN} more"] * (len(kind) > SHOWN))
    ]
    entries = {part[1] for part, _ in findings if part[0] == "entry"}
    entries |= {entry for entry in manifest.entries for name in extra + changed if name.startswith(f"{entry}/")}
    raise StateMismatchError(
        f"step {manifest.commit.step}, saved by {manifest.commit.world_size} rank(s), does not fit the state:\n  "
        + "\n  ".join(lines)
        + f"\nTo leave an entry as it is, pass skip={sorted(entries)}. To load only what fits, use load_weights"
    )


def _log_notes(notes: list[Any], manifest: Manifest, known: set[str], skip: Collection[str], rank: int | None) -> None:
    for level, note in notes:
        log.log(level, "%s", note)
    if unread := [name for name in manifest.entries if name not in known]:
        log.info("The checkpoint also has %s, which the state lacks: left unread", unread)
    if unknown := [name for name in skip if name not in known and name not in manifest.entries]:
        log.warning("skip names %s, which neither the state nor the checkpoint has", unknown)
    # Optimizers under ZeRO and pipeline stages differ only in which names each rank has.
    differing = [name for name in manifest.own_entries if tag_of(manifest.entries[name]) not in ("module", "optimizer")]
    if rank is None and (differing := [name for name in differing if name in known and name not in skip]):
        log.warning("%s differed between the ranks that saved them: taking the lowest rank's values", differing)
