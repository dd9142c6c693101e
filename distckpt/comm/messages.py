"""How a message travels on a connection: its length, then its bytes. A typed message is a dataclass as JSON."""

import json
from collections.abc import Callable, Iterable
from typing import TypeVar

from distckpt.format.schema import parse, to_json

T = TypeVar("T")
_LENGTH_BYTES = 8


def frame(message: bytes) -> bytes:
    return len(message).to_bytes(_LENGTH_BYTES, "little") + message


class FrameReader:
    """Puts messages together from one connection's bytes, however they are cut. It never reads past a message."""

    def __init__(self) -> None:
        self._start(_LENGTH_BYTES, is_length=True)

    def read(self, receive_into: Callable[[memoryview], int]) -> bytes | None:
        """Call `receive_into` once. Returns the message if that completed it, and raises EOFError at the end."""
        received = receive_into(memoryview(self._part)[self._filled :])
        if received == 0:
            raise EOFError
        self._filled += received
        if self._is_length and self._filled == _LENGTH_BYTES:
            self._start(int.from_bytes(self._part, "little"), is_length=False)
        if self._is_length or self._filled < len(self._part):
            return None
        message = bytes(self._part)
        self._start(_LENGTH_BYTES, is_length=True)
        return message

    def _start(self, size: int, *, is_length: bool) -> None:
        self._part = bytearray(size)
        self._filled = 0
        self._is_length = is_length


def read_frame(receive_into: Callable[[memoryview], int]) -> bytes:
    """The next message of a connection whose `receive_into` waits for bytes."""
    reader = FrameReader()
    while (message := reader.read(receive_into)) is None:
        pass
    return message


def encode(message: object) -> bytes:
    return f"{type(message).__name__} {to_json(message)}".encode()


def decode(data: bytes, kinds: Iterable[type[T]]) -> T:
    """The message in `data`. Raises ValueError unless it is of one of the `kinds`."""
    name, _, fields = data.decode().partition(" ")
    for kind in kinds:
        if kind.__name__ == name:
            return parse(kind, json.loads(fields))
    raise ValueError(f"unexpected message {name[:40]!r}: do all ranks run the same version of distckpt?")
