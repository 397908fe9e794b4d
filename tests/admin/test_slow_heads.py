import asyncio
import socket

import pytest

from coordinator.admin.server import AdminServer
from coordinator.gateway.route import PATH

WHOLE = b"GET /livez HTTP/1.1\r\nhost: localhost\r\n\r\n"


@pytest.fixture
async def connection(admin):
    _, runtime = admin(listen={"upload_timeout_seconds": 0.3})
    listener = socket.create_server(("127.0.0.1", 0))
    server = AdminServer(runtime, listener)
    serving = asyncio.create_task(server.serve_until_stopped())
    reader, writer = await asyncio.open_connection(*listener.getsockname())
    yield reader, writer
    writer.close()
    server.stop()
    await serving


@pytest.mark.parametrize("first", [True, False])
async def test_slow_headers_are_refused(connection, first):
    reader, writer = connection
    async with asyncio.timeout(10):
        if not first:
            writer.write(WHOLE)
            await reader.readuntil(b"}")
        writer.write(WHOLE[:-2])
        assert b"HTTP/1.1 408 " in await reader.read()


async def test_a_connection_that_says_nothing_is_closed(connection):
    assert await asyncio.wait_for(connection[0].read(), 10) == b""


async def test_a_workers_link_outlives_the_deadline(connection):
    reader, writer = connection
    upgrade = b"connection: upgrade\r\nupgrade: websocket\r\nsec-websocket-version: 13\r\nsec-websocket-key: %b=="
    writer.write(b"GET %b HTTP/1.1\r\nhost: localhost\r\n%b\r\n\r\n" % (PATH.encode(), upgrade % (b"A" * 22)))
    assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 101 ")
    await asyncio.sleep(0.7)
    assert not reader.at_eof()


async def test_a_kept_connection_may_rest_for_longer(connection):
    reader, writer = connection
    writer.write(WHOLE)
    await asyncio.sleep(0.7)
    writer.write(WHOLE.replace(b"host", b"connection: close\r\nhost", 1))
    assert (await reader.read()).count(b"HTTP/1.1 200 ") == 2
