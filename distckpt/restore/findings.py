"""What the ranks find when they lay a checkpoint over their states, and the one error that lists all mismatches."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from distckpt.comm import Group
from distckpt.comm.group import Gathered
from distckpt.comm.ranks import describe
from distckpt.errors import InvalidArgumentError, StateMismatchError
from distckpt.restore.offer import Offer
from distckpt.state.binding import Binding
from distckpt.state.models import frozen

SHOWN = 30  # mismatches of each kind in one error


@dataclass(frozen=True)
class _Problem:
    text: str


@dataclass(frozen=True)
class _Mismatched:
    entry: str


@dataclass(frozen=True)
class _Unclaimed:
    """Saved names that one rank has no place for. That is a mismatch only if no rank has."""

    path: str
    names: list[str]
    remedy: str | None


@dataclass(frozen=True)
class _Frozen:
    shares: Any  # a list of frozen.Share


def findings_of(binding: Binding, offer: Offer) -> Iterator[object]:
    """This rank's messages for `raise_mismatches`."""
    plan = binding.plan
    yield from (_Problem(f"{entry}: {text}") for entry, text in offer.problems.items())
    yield from map(_Problem, plan.problems)
    yield from map(_Mismatched, [*offer.problems, *binding.mismatched])
    yield from (_Unclaimed(path, names, plan.remedies.get(path)) for path, names in plan.unclaimed.items())
    yield _Frozen(plan.frozen)


def raise_mismatches(findings: Gathered, offer: Offer, group: Group, own_names: Mapping[str, str]) -> None:
    """`own_names` has the user's names for the entries that `rename` gave the checkpoint's."""
    manifest = offer.manifest
    problems = [
        problem.text if ranks == group.everyone else f"{problem.text} ({describe(ranks)})"
        for problem, ranks in findings.with_ranks(_Problem)
    ]
    by_path: dict[str, list[_Unclaimed]] = {}
    for unclaimed in findings.distinct(_Unclaimed):
        by_path.setdefault(unclaimed.path, []).append(unclaimed)
    extra, remedies, to_skip = [], [], []
    for path, reports in by_path.items():
        names = sorted(set.intersection(*(set(report.names) for report in reports)))
        extra += [f"{path}/{name} is in the checkpoint, but not here" for name in names]
        remedy = next((report.remedy for report in reports if report.remedy), None)
        if names and remedy:
            remedies.append(remedy)
        elif names:
            to_skip.append(f"{path}/")

    shares = (frozen.Share(*share) for message in findings.distinct(_Frozen) for share in message.shares)
    changed = [name for name, total in frozen.totals(shares).items() if manifest.frozen[name] != total]
    other_base = [
        f"{name} was frozen and not saved, and has other values here: load the same base model first"
        for name in changed
    ]
    if not (problems or extra or other_base):
        return

    entries = {message.entry for message in findings.distinct(_Mismatched)}
    entries |= {entry for entry in manifest.entries for name in to_skip + changed if name.startswith(f"{entry}/")}
    if entries := {own_names.get(entry, entry) for entry in entries}:
        remedies.append(
            f"To leave an entry as it is, pass skip={sorted(entries)}. To load only what fits, use load_weights"
        )
    raise StateMismatchError(
        f"{offer.title} does not fit the state:\n"
        + "".join(f"  {line}\n" for kind in (problems, extra, other_base) for line in _first(kind))
        + "\n".join(remedies)
    )


def check_skip(skip: Collection[str], known: Collection[str]) -> None:
    """One list may serve several scripts, so a name that no entry has is an error only if it looks like a slip."""
    loaded = {name.lower(): name for name in sorted(known) if name not in skip}
    for name in (name for name in skip if name not in known):
        for match in get_close_matches(str(name).lower(), loaded, cutoff=0.8):
            if not _are_numbered_alike(str(name), loaded[match]):
                raise InvalidArgumentError(f"skip has {name!r}, which names no entry. Did you mean {loaded[match]!r}?")


def _are_numbered_alike(first: str, second: str) -> bool:
    """As "optimizer" and "optimizer_1" are, or "optimizer_g" and "optimizer_d"."""
    return len({re.sub(r"(_?\d+|_[a-zA-Z])$", "", name) for name in (first, second)}) == 1


def _first(lines: Sequence[str]) -> Sequence[str]:
    return lines if len(lines) <= SHOWN else [*lines[:SHOWN], f"and {len(lines) - SHOWN} more"]
