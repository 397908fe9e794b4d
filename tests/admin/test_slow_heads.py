import asyncio
import contextlib
import socket

import pytest

from coordinator.admin.routes.worker_link import PATH
from coordinator.admin.server import AdminServer

WHOLE = b"GET /livez HTTP/1.1\r\nhost: localhost\r\n\r\n"


@pytest.fixture
async def connect(admin):
    """connect(first_bytes) has sent them before the server can accept, so they always meet its deadline."""
    _, runtime = admin(listen={"upload_timeout_seconds": 0.3})
    listener = socket.create_server(("127.0.0.1", 0))
    server = AdminServer(runtime, listener)
    serving = asyncio.create_task(server.serve_until_stopped())
    with contextlib.ExitStack() as writers:

        async def connect(first_bytes):
            sock = socket.create_connection(listener.getsockname())
            sock.sendall(first_bytes)
            reader, writer = await asyncio.open_connection(sock=sock)
            writers.callback(writer.close)
            return reader, writer

        yield connect
    server.stop()
    await serving


@pytest.mark.parametrize("first", [True, False])
async def test_slow_headers_are_refused(connect, first):
    reader, writer = await connect(WHOLE[:-2] if first else WHOLE)
    async with asyncio.timeout(10):
        if not first:
            await reader.readuntil(b"}")
            writer.write(WHOLE[:-2])
        assert b"HTTP/1.1 408 " in await reader.read()


async def test_a_connection_that_says_nothing_is_closed(connect):
    reader, _ = await connect(b"")
    assert await asyncio.wait_for(reader.read(), 10) == b""


async def test_a_workers_link_outlives_the_deadline(connect):
    upgrade = b"connection: upgrade\r\nupgrade: websocket\r\nsec-websocket-version: 13\r\nsec-websocket-key: %b=="
    reader, _ = await connect(
        b"GET %b HTTP/1.1\r\nhost: localhost\r\n%b\r\n\r\n" % (PATH.encode(), upgrade % (b"A" * 22))
    )
    assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 101 ")
    await asyncio.sleep(0.7)
    assert not reader.at_eof()


async def test_a_kept_connection_may_rest_for_longer(connect):
    reader, writer = await connect(WHOLE)
    await asyncio.sleep(0.7)
    writer.write(WHOLE.replace(b"host", b"connection: close\r\nhost", 1))
    assert (await reader.read()).count(b"HTTP/1.1 200 ") == 2
