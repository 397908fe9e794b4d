"""The poller against servers that frame, split and drop their replies in every way."""

import asyncio
import contextlib

import pytest

from coordinator.demo.launch import free_ports
from engine_adapters.discovery import polling
from engine_adapters.discovery.polling import Poller

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhello"
CLOSE = b""


@contextlib.asynccontextmanager
async def serving(*script):
    """Each item answers one request, with pieces that are written one by one."""
    answers, heads = list(script), []

    async def serve(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                heads.append(await reader.readuntil(b"\r\n\r\n"))
                for piece in answers.pop(0):
                    if piece == CLOSE:
                        return
                    writer.write(piece)
                    await asyncio.sleep(0.001)

    async with await asyncio.start_server(serve, "127.0.0.1", port := free_ports()):
        with contextlib.closing(Poller(f"http://127.0.0.1:{port}/base", {"authorization": "Bearer k"})) as poller:
            yield poller, heads


@pytest.mark.parametrize(
    ("reply", "reconnections"),
    [
        (OK, 0),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhe\r\n3\r\nllo\r\n0\r\n\r\n", 0),
        (b"HTTP/1.1 103 Early Hints\r\n\r\n" + OK, 0),
        (b"HTTP/1.0 200 OK\r\n\r\nhello", 1),
    ],
)
async def test_a_reply_is_whole_however_it_is_framed_and_split(reply, reconnections):
    pieces = [bytes([byte]) for byte in reply] + [CLOSE] * reconnections
    async with serving(pieces, pieces) as (poller, heads):
        assert [await poller.get("/health", None) for _ in range(2)] == [(200, b"hello")] * 2
        assert poller.reconnections == reconnections
    assert heads[0].startswith(b"GET /base/health HTTP/1.1\r\nhost: 127.0.0.1:")
    assert b"authorization: Bearer k\r\n" in heads[0]


async def test_a_kept_connection_that_closes_as_it_is_reused_is_replaced_and_counted():
    async with serving([OK], [CLOSE], [OK]) as (poller, _):
        assert [(await poller.get("/", None)).status for _ in range(2)] == [200, 200]
        assert poller.reconnections == 1


async def test_the_rest_of_an_abandoned_reply_is_not_taken_for_the_next():
    async with serving([b"HTTP/1.1 503 No\r\nContent-Length: 99\r\n\r\n"], [OK]) as (poller, heads):
        abandoned = asyncio.create_task(poller.get("/", None))
        while not heads:
            await asyncio.sleep(0.01)
        abandoned.cancel()
        assert await poller.get("/", None) == (200, b"hello")


@pytest.mark.parametrize(
    ("pieces", "message"),
    [([OK[:-1], CLOSE], "closed"), ([b"SSH-2.0\r\n"], "not HTTP"), ([b"HTTP/1.1 200 OK\r\nX: " + b"x" * 999], "over")],
)
async def test_a_bad_reply_is_an_error(pieces, message, monkeypatch):
    monkeypatch.setattr(polling, "MAX_REPLY_BYTES", 500)
    async with serving(pieces) as (poller, _):
        with pytest.raises(OSError, match=message):
            await poller.get("/", None)
