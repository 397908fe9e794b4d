"""The limits on headers, as the worker's port has them. The admin and conductor ports use the same class."""

import asyncio
import contextlib
import socket

import pytest

from engine_adapters.npu_worker.api import server as worker

CHUNKED = b"POST / HTTP/1.1\r\nhost: x\r\ntransfer-encoding: chunked\r\n\r\n"


async def count_body(scope, receive, send):
    size, message = 0, {"more_body": True}
    while message.get("more_body"):
        message = await receive()
        size += len(message.get("body", b""))
    await send({"type": "http.response.start", "status": 200, "headers": [(b"connection", b"close")]})
    await send({"type": "http.response.body", "body": b"%d bytes" % size})


@pytest.fixture
async def answer_to():
    listener = socket.create_server(("127.0.0.1", 0))
    server = worker.worker_server(count_body, graceful_seconds=1)
    serving = asyncio.create_task(server.serve([listener]))

    def exchange(sent, client):
        with client:
            # The server may refuse before it has read everything.
            with contextlib.suppress(ConnectionError):
                client.sendall(sent[100:])
            return b"".join(iter(lambda: receive(client), b""))

    def receive(client):
        with contextlib.suppress(ConnectionResetError):
            return client.recv(4096)
        return b""

    def answer_to(sent):
        client = socket.create_connection(listener.getsockname(), 30)
        client.sendall(sent[:100])  # Before the server can accept, so that these bytes meet any deadline.
        return asyncio.to_thread(exchange, sent, client)

    yield answer_to
    server.stop()
    await serving


async def test_slow_headers_get_408_and_silence_gets_closed(answer_to, monkeypatch):
    monkeypatch.setattr(worker, "UPLOAD_SECONDS", 0.2)
    slow, silent = await asyncio.gather(answer_to(CHUNKED[:-2]), answer_to(b""))
    assert (slow[:12], silent) == (b"HTTP/1.1 408", b"")


@pytest.mark.parametrize("start", [CHUNKED[:-2], CHUNKED + b"1\r\na\r\n0\r\n"], ids=["headers", "trailers"])
async def test_endless_headers_and_trailers_are_refused(answer_to, start):
    assert b"over the limit of 65536 bytes" in await answer_to(start + b"x: " + b"a" * (1 << 20))


async def test_a_body_is_not_counted_as_headers(answer_to):
    assert b"1048576 bytes" in await answer_to(CHUNKED + b"100000\r\n" + b"a" * (1 << 20) + b"\r\n0\r\n\r\n")
