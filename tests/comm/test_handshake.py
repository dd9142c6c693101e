"""Strangers, silence and lateness at a rank's port."""

import socket
import time
from contextlib import ExitStack, closing

import pytest

from distckpt.comm import handshake
from distckpt.comm.handshake import Dial, Hello
from distckpt.comm.messages import FrameReader, frame
from distckpt.comm.transport import Links

NONCE = "n" * 32


@pytest.fixture
def links(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with closing(Links(0, 2)) as links:
        yield links


def dial(port, hello=None, addresses=("127.0.0.1",)):
    return Dial(hello or Hello(NONCE, "writer", 1, 0), port, [(address, 0) for address in addresses])


def finish(dial):
    while not (link := dial.poll()):
        pass
    return link


def assert_connected(link, links):
    with link:
        link.sendall(b"x")
        while not (other_end := links.incoming("writer", 1)):
            pass
        assert other_end.recv(2) == b"x"


def test_silent_and_babbling_connections_hold_nobody_up_and_are_bounded(links):
    links.admit(NONCE)
    with ExitStack() as stack:
        count = handshake.MAX_SILENT_CONNECTIONS + 10
        strangers = [stack.enter_context(socket.create_connection(("127.0.0.1", links.port), 60)) for _ in range(count)]
        strangers[-1].sendall(b"GET /")
        strangers[-2].sendall(b"GET /health HTTP/1.1\r\n".ljust(48, b"\xff"))
        assert_connected(finish(dial(links.port)), links)
        assert strangers[0].recv(1) == strangers[-2].recv(1) == b""
        strangers[-3].setblocking(False)
        with pytest.raises(BlockingIOError):  # still open, so it was not waited out
            strangers[-3].recv(1)


@pytest.mark.parametrize("hello", [Hello("x" * 32, "writer", 1, 0), Hello(NONCE, "writer", 1, 5)], ids=["job", "rank"])
def test_a_connection_that_is_meant_for_another_is_turned_away(links, hello):
    links.admit(NONCE)
    with pytest.raises(ConnectionError, match=r"127\.0\.0\.1: another process listens there"):
        finish(dial(links.port, hello))


def test_a_listener_may_be_late_and_of_two_ways_to_it_both_sides_keep_the_same(links, monkeypatch):
    attempt = dial(links.port, addresses=["127.0.0.1"] * 2)
    assert attempt.poll() is None
    clock = time.monotonic
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: clock() + 3600)
        assert attempt.poll() is None
    links.admit(NONCE)
    assert_connected(finish(attempt), links)


def test_messages_are_put_together_from_single_bytes():
    messages = [b"one", b"", bytes(range(256))]
    stream, reader = list(b"".join(map(frame, messages))), FrameReader()

    def receive_into(buffer):
        buffer[0] = stream.pop(0)
        return 1

    found = [reader.read(receive_into) for _ in range(len(stream))]
    assert [message for message in found if message is not None] == messages
