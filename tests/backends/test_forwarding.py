import socket
import threading

import pytest

from nodeagent import RefusedError, UnavailableError
from nodeagent.client.forwarding import PortForward


def shouting():
    """A stream whose far end answers only once it has heard everything."""
    near, far = socket.socketpair()

    def answer():
        with far, far.makefile("rb") as heard:
            far.sendall(heard.read().upper())

    threading.Thread(target=answer, daemon=True).start()
    return near


def test_forward_outlives_a_head_that_is_away_and_carries_an_answer_after_the_request_has_ended():
    def connect():
        if away.is_set():
            raise UnavailableError("the head is restarting")
        return shouting()

    (away := threading.Event()).set()
    with PortForward(0, connect) as forward:
        with socket.create_connection(("127.0.0.1", forward.port)) as stream:
            assert stream.recv(1) == b""
        away.clear()
        with socket.create_connection(("127.0.0.1", forward.port)) as stream, stream.makefile("rb") as answer:
            stream.sendall(b"a" * 3_000_000)
            stream.shutdown(socket.SHUT_WR)
            assert answer.read() == b"A" * 3_000_000


def test_closing_ends_open_connections_and_frees_the_port():
    near, far = socket.socketpair()
    with far, PortForward(0, lambda: near) as forward, socket.create_connection(("127.0.0.1", forward.port)) as stream:
        with pytest.raises(RefusedError, match=f"cannot listen on port {forward.port}"):
            PortForward(forward.port, shouting)
        stream.sendall(b"x")
        assert far.recv(1) == b"x"
        forward.close()
        assert (stream.recv(1), far.recv(1)) == (b"", b"")
        PortForward(forward.port, shouting).close()
