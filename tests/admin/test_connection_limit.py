"""Connections that say nothing cannot use up the supervisor's file descriptors, nor keep a probe out."""

import asyncio
import contextlib
import socket
import ssl

import pytest
import trustme
import uvloop

from coordinator.admin import connections
from coordinator.admin.routes.worker_link import PATH
from coordinator.admin.server import AdminServer

LIMIT = 4
UPGRADE = b"connection: upgrade\r\nupgrade: websocket\r\nsec-websocket-version: 13\r\nsec-websocket-key: %b==\r\n" % (
    b"A" * 22
)


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "tls"])
def test_the_oldest_idle_connections_give_way(admin, monkeypatch, tmp_path, secure):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", LIMIT)
    authority, pem = trustme.CA(), str(tmp_path / "server.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    trusting = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode()) if secure else None
    settings = {"tls": {"cert_file": pem, "key_file": pem}} if secure else {}

    async def check(writers):
        _, runtime = admin(admin=settings, listen={"upload_timeout_seconds": 600})
        listener = socket.create_server(("127.0.0.1", 0))
        address = listener.getsockname()
        server = AdminServer(runtime, listener)
        serving = asyncio.create_task(server.serve_until_stopped())

        async def connect(tls=None):
            reader, writer = await asyncio.open_connection(*address, ssl=tls)
            writers.callback(writer.close)
            return reader, writer

        async def get(path, headers=b""):
            reader, writer = await connect(trusting)
            writer.write(b"GET %b HTTP/1.1\r\nhost: localhost\r\n%b\r\n" % (path.encode(), headers))
            return reader, (await reader.readuntil(b"\r\n\r\n")).split()[1]

        link, status = await get(PATH, UPGRADE)
        assert status == b"101"
        idle = [(await connect())[0] for _ in range(5 * LIMIT)]
        assert (await get("/livez"))[1] == b"200"
        for reader in idle[: -LIMIT + 1]:
            assert await asyncio.wait_for(reader.read(), 20) == b""
        assert not any(reader.at_eof() for reader in [link, *idle[-LIMIT + 1 :]])
        writers.close()
        server.stop()
        await serving

    with contextlib.ExitStack() as writers:
        uvloop.run(check(writers))
