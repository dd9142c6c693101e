"""Collectives among the ranks. Each has a name and carries dataclasses, and all ranks must be in the same one."""

import json
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

from distckpt import errors
from distckpt.background import spawn
from distckpt.comm.channel import Channel
from distckpt.comm.ranks import Ranks, describe, lowest, members
from distckpt.comm.torch_groups import JobGroup
from distckpt.errors import CheckpointError, PeerError
from distckpt.format.schema import parse
from distckpt.progress import Meter

T = TypeVar("T")
FAN_OUT = 16
_SHOWN_FAILURES = 5

Texts = dict[str, Ranks]  # each distinct message as text, with the ranks that sent it


@dataclass(frozen=True)
class _Call:
    """Which collective a rank is in."""

    operation: str
    name: str


@dataclass(frozen=True)
class _RankError:
    kind: str  # a class of distckpt.errors
    message: str


@dataclass(frozen=True)
class _Flag:
    value: bool


class Gathered:
    """The distinct messages of one `all_gather`, the lowest ranks' first. Equal on all ranks."""

    def __init__(self, texts: Texts) -> None:
        self._texts = sorted(texts.items(), key=lambda item: lowest(item[1]))

    def with_ranks(self, kind: type[T]) -> list[tuple[T, Ranks]]:
        """The messages of one kind, each with the ranks that sent it."""
        prefix = f"{kind.__name__} "
        return [
            (parse(kind, json.loads(text[len(prefix) :])), ranks)
            for text, ranks in self._texts
            if text.startswith(prefix)
        ]

    def distinct(self, kind: type[T]) -> list[T]:
        """The messages of one kind. One that several ranks sent appears once."""
        return [message for message, _ in self.with_ranks(kind)]

    def by_rank(self, kind: type[T]) -> dict[int, T]:
        """The messages of a kind that each rank sends at most once, in the order of the ranks."""
        found = {rank: message for message, ranks in self.with_ranks(kind) for rank in members(ranks)}
        return dict(sorted(found.items()))


class Group:
    """The ranks, as one thread of each sees them. Every rank makes the same collectives on it, in the same order.

    Local work that can fail belongs in the function that a collective takes. A failure on any rank is then raised on
    all, and the group stays usable. A rank that raises between collectives falls out of step with the others.
    """

    def __init__(self, channel: Channel) -> None:
        self.channel = channel  # for bytes between two ranks
        self.job: JobGroup | None = None  # torch's group of the same ranks, which only the caller's thread may use
        self.rank = channel.rank
        self.world = channel.world
        self.everyone: Ranks = (1 << self.world) - 1
        self.reading = Meter()  # how far this rank is in the checkpoint that the group is reading

    def begin(self, operation: str) -> None:
        """Name the work that the next collectives belong to, such as "save()". Errors mention it."""
        self.channel.operation = operation

    def all_gather(self, name: str, produce: Callable[[], Iterable[object]]) -> Gathered:
        """Collective. Every rank gets the messages, which are dataclasses, that `produce` returns on each rank.

        Equal messages merge on their way, so what all ranks agree on costs the same at any world size.
        """
        cause = None
        try:
            texts = [_encode(message) for message in produce()]
        except PeerError:
            raise
        except Exception as error:
            cause = error
            texts = [_encode(_describe_failure(error))]
        gathered = Gathered(self._merge_over_tree([*texts, _encode(_Call(self.channel.operation, name))]))
        self._check_same_call(gathered.with_ranks(_Call))
        if failures := gathered.with_ranks(_RankError):
            raise _combined_error(failures, self.world) from cause
        return gathered

    def run_on_all(self, name: str, function: Callable[[], T]) -> T:
        """Collective. What `function` returns on this rank, once it has returned on all."""
        results: list[T] = []

        def run() -> list[object]:
            results.append(function())
            return []

        self.all_gather(name, run)
        return results[0]

    def barrier(self, name: str) -> None:
        """Collective."""
        self.all_gather(name, list)

    def on_any_rank(self, name: str, condition: Callable[[], bool]) -> bool:
        """Collective. Whether the condition holds on at least one rank."""
        return _Flag(True) in self.all_gather(name, lambda: [_Flag(condition())]).distinct(_Flag)

    def broadcast(self, buffer: memoryview, root: int, ranks: Sequence[int] | None = None) -> None:
        """Pass `buffer` from `root` along a chain of `ranks`. Consecutive broadcasts keep all links busy at once."""
        receivers = range(self.world) if ranks is None else ranks
        chain = sorted({root, *receivers}, key=lambda rank: (rank - root) % self.world)
        if self.rank not in chain:
            return
        position = chain.index(self.rank)
        if position > 0:
            self.channel.receive(chain[position - 1], buffer)
        if position + 1 < len(chain):
            self.channel.send(chain[position + 1], buffer)

    def with_timeout(self, function: Callable[[], T]) -> T:
        """Call storage, which may never answer, under the timeout.

        A background thread just calls it: the timeout is with the caller's thread, when that waits for the result.
        """
        return function() if self.channel.in_background else self.wait(spawn(function))

    def wait(self, future: "Future[T]") -> T:
        """The result of this rank's own background work, under the same timeout as for a peer."""
        return self.channel.detector.result(future, self.channel.name, self.channel.operation)

    def report_progress(self) -> None:
        """Say that bytes have moved, which holds off every rank's timeout. Any thread may call it."""
        self.channel.detector.report_progress()

    def _merge_over_tree(self, texts: list[str]) -> Texts:
        channel = self.channel
        channel.check_usable()
        merged = dict.fromkeys(texts, 1 << self.rank)
        if self.world == 1:
            return merged
        parent = (self.rank - 1) // FAN_OUT
        children = range(self.rank * FAN_OUT + 1, min((self.rank + 1) * FAN_OUT + 1, self.world))
        with channel.broken_if_interrupted():
            for child in children:
                for text, ranks in _unpack(channel.receive_message(child)).items():
                    merged[text] = merged.get(text, 0) | ranks
            message = _pack(merged)
            if self.rank > 0:
                channel.send_message(parent, message)
                message = channel.receive_message(parent)
                merged = _unpack(message)
            for child in children:
                channel.send_message(child, message)
        channel.detector.finished[channel.name] += 1
        return merged

    def _check_same_call(self, calls: list[tuple[_Call, Ranks]]) -> None:
        if len(calls) == 1:
            return
        same_operation = len({call.operation for call, _ in calls}) == 1
        found = ", but ".join(
            f"{describe(ranks)} in {call.operation}" + (f" at {call.name!r}" if same_operation else "")
            for call, ranks in calls
        )
        self.channel.break_off(f"found {found}. Every rank must make the same calls: is one under `if rank == 0`?")


def _encode(message: object) -> str:
    return f"{type(message).__name__} {json.dumps(vars(message), separators=(',', ':'), default=vars)}"


def _pack(texts: Texts) -> bytes:
    return "".join(f"{ranks:x} {text}\n" for text, ranks in texts.items()).encode()


def _unpack(message: bytes) -> Texts:
    lines = (line.split(" ", 1) for line in message.decode().split("\n")[:-1])
    return {text: int(ranks, 16) for ranks, text in lines}


def _describe_failure(error: Exception) -> _RankError:
    if not isinstance(error, CheckpointError):
        return _RankError("CheckpointError", f"{type(error).__name__}: {error}")
    kind = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
    return _RankError(kind.__name__, str(error))


def _combined_error(failures: list[tuple[_RankError, Ranks]], world: int) -> CheckpointError:
    lines = [
        failure.message if world == 1 else f"{describe(ranks)}: {failure.message}"
        for failure, ranks in failures[:_SHOWN_FAILURES]
    ]
    if len(failures) > _SHOWN_FAILURES:
        lines.append(f"and {len(failures) - _SHOWN_FAILURES} more")
    # Damage sends a resume back to an older step, so any other failure outweighs it.
    names = sorted((failure.kind for failure, _ in failures), key=lambda name: name == "CorruptCheckpointError")
    kind: type[CheckpointError] = getattr(errors, names[0])
    return kind("\n".join(lines))
