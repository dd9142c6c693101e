"""Collectives and transfers among the ranks, for one thread of each. Only JSON and raw bytes travel."""

import json
import socket
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from distckpt import errors
from distckpt.background import spawn
from distckpt.cluster.links import POLL_SECONDS, Links
from distckpt.cluster.ranks import Ranks, describe, lowest, members
from distckpt.cluster.watch import Watch
from distckpt.errors import CheckpointError, PeerError

T = TypeVar("T")
FAN_OUT = 16
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)


class Channel:
    """Every rank makes the same gathers in the same order. Between two, one thread may send while another receives."""

    def __init__(self, name: str, links: Links | None, watch: Watch) -> None:
        self.name, self.watch = name, watch
        self.rank, self.world = watch.rank, watch.world
        self.everyone: Ranks = (1 << self.world) - 1
        self.what = "a call to distckpt"  # names the work in errors; ranks that differ in it are told so
        self._links = links
        self._broken: str | None = None

    def pool(self, texts: Iterable[str]) -> dict[str, Ranks]:
        """Each distinct line of text that any rank gives, with the ranks that give it, the lowest ranks' first.

        Equal texts merge on their way up a tree, so what all ranks agree on costs the same at any world size.
        """
        if self._broken or self.watch.failure:
            raise PeerError(self._broken or self.watch.failure)
        merged = dict.fromkeys(texts, 1 << self.rank)
        if self.world == 1:
            return merged
        merged[f"\0{self.what}"] = 1 << self.rank
        children = range(self.rank * FAN_OUT + 1, min((self.rank + 1) * FAN_OUT + 1, self.world))
        with self._whole_or_broken():
            for child in children:
                for text, ranks in _decode(self.receive_message(child)).items():
                    merged[text] = merged.get(text, 0) | ranks
            message = _encode(merged)
            if self.rank:
                self.send_message((self.rank - 1) // FAN_OUT, message)
                message = self.receive_message((self.rank - 1) // FAN_OUT)
                merged = _decode(message)
            for child in children:
                self.send_message(child, message)
        self.watch.finished[self.name] += 1
        calls = {text[1:]: merged.pop(text) for text in list(merged) if text.startswith("\0")}
        if len(calls) > 1:
            made = ", but ".join(f"{describe(ranks)} in {call}" for call, ranks in calls.items())
            self._broken = f"found {made}. Every rank must make the same calls: is one under `if rank == 0`?"
            raise PeerError(self._broken)
        return dict(sorted(merged.items(), key=lambda item: lowest(item[1])))

    def agree_on_parts(self, function: Callable[[], Iterable[Any]]) -> list[tuple[Any, Ranks]]:
        """Pool the JSON values that `function` returns on each rank. If it raises on any rank, raise on all."""
        cause = None
        try:
            texts = [json.dumps(part, separators=(",", ":")) for part in function()]
        except PeerError:
            raise
        except Exception as error:
            cause, texts = error, ["!" + json.dumps(_report(error))]
        pooled = self.pool(texts)
        failures = [(json.loads(text[1:]), ranks) for text, ranks in pooled.items() if text.startswith("!")]
        if failures:
            raise _combined(failures, self.world) from cause
        return [(json.loads(text), ranks) for text, ranks in pooled.items()]

    def agree(self, function: Callable[[], Any]) -> list[Any]:
        """The JSON value that `function` returns on each rank. If it raises on any rank, raise on all."""
        values: list[Any] = [None] * self.world
        for value, ranks in self.agree_on_parts(lambda: [function()]):
            for rank in members(ranks):
                values[rank] = value
        return values

    def together(self, function: Callable[[], T]) -> T:
        """What `function` returns on this rank, once it has returned on all. If it raises on any rank, raise on all."""
        results: list[T] = []
        self.agree(lambda: results.append(function()))
        return results[0]

    def gather(self, value: Any) -> list[Any]:
        return self.agree(lambda: value)

    def guarded(self, function: Callable[[], T]) -> T:
        """Call storage, which may never answer, under the deadline. Other threads have the caller waiting for them."""
        return self.watch.result(spawn(function), self.name, self.what) if self.name == "caller" else function()

    def broadcast(self, buffer: memoryview, root: int, ranks: Sequence[int] | None = None) -> None:
        """Pass `buffer` from `root` along a chain of `ranks`. Consecutive broadcasts keep all links busy at once."""
        chain = sorted({root, *(range(self.world) if ranks is None else ranks)}, key=lambda r: (r - root) % self.world)
        if self.rank in chain:
            position = chain.index(self.rank)
            if position:
                self.receive(chain[position - 1], buffer)
            if position + 1 < len(chain):
                self.send(chain[position + 1], buffer)

    def send_message(self, peer: int, message: bytes) -> None:
        self.send(peer, len(message).to_bytes(8, "little") + message)

    def receive_message(self, peer: int) -> bytes:
        self.receive(peer, memoryview(length := bytearray(8)))
        self.receive(peer, memoryview(message := bytearray(int.from_bytes(length, "little"))))
        return bytes(message)

    def send(self, peer: int, buffer: bytes | memoryview) -> None:
        self._move(peer, memoryview(buffer), lambda view: self._outgoing(peer).send(view, _NO_SIGNAL))

    def receive(self, peer: int, buffer: memoryview) -> None:
        self._move(peer, memoryview(buffer), lambda view: self._incoming(peer).recv_into(view, 0, socket.MSG_WAITALL))

    def _move(self, peer: int, view: memoryview, step: Callable[[memoryview], int]) -> None:
        view = view.cast("B") if view.nbytes else memoryview(b"")
        with self._whole_or_broken(), self.watch.waiting(self.name, self.what, peer) as check:
            while view:
                try:
                    moved = step(view)
                except (BlockingIOError, TimeoutError):
                    check()
                    continue
                except OSError:
                    moved = 0
                if not moved:
                    self.watch.lost(peer, self.what)
                if len(view) > 1 << 16:
                    self.watch.tick()
                view = view[moved:]

    def _outgoing(self, peer: int) -> socket.socket:
        links = self._links
        assert links
        if (self.name, peer) not in links.outgoing:
            try:
                links.outgoing[self.name, peer] = links.dial(links.peers[peer], links.nonce, self.name)
            except TimeoutError:
                time.sleep(POLL_SECONDS)
                raise
        return links.outgoing[self.name, peer]

    def _incoming(self, peer: int) -> socket.socket:
        links, key = self._links, (self.name, peer)
        assert links
        with links.arrival:
            if not links.arrival.wait_for(lambda: key in links.incoming, POLL_SECONDS):
                raise TimeoutError
        return links.incoming[key]

    @contextmanager
    def _whole_or_broken(self) -> Iterator[None]:
        """After half a message, as Ctrl-C may leave, nothing more can be understood."""
        try:
            yield
        except BaseException as error:
            self._broken = str(error) if isinstance(error, PeerError) else f"{self.what} was interrupted"
            raise


def _encode(pooled: dict[str, Ranks]) -> bytes:
    return "".join(f"{ranks:x} {text}\n" for text, ranks in pooled.items()).encode()


def _decode(message: bytes) -> dict[str, Ranks]:
    return {text: int(ranks, 16) for ranks, text in (line.split(" ", 1) for line in message.decode().split("\n")[:-1])}


def _report(error: Exception) -> tuple[str, str]:
    if not isinstance(error, CheckpointError):
        return "CheckpointError", f"{type(error).__name__}: {error}"
    return next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == errors.__name__), str(error)


def _combined(failures: list[tuple[Any, Ranks]], world: int) -> CheckpointError:
    lines = [message if world == 1 else f"{describe(ranks)}: {message}" for (_, message), ranks in failures[:5]]
    if len(failures) > 5:
        lines.append(f"and {len(failures) - 5} more")
    # Damage sends a resume back to an older step, so any other failure outweighs it.
    names = sorted((name for (name, _), _ in failures), key=lambda name: name == "CorruptCheckpointError")
    kind: type[CheckpointError] = getattr(errors, names[0])
    return kind("\n".join(lines))
