import asyncio
import ssl

import trustme
import uvloop

from coordinator.config.schema import Listen
from coordinator.proxy.http.server import HttpServer
from coordinator.proxy.http.tls_handshake import TlsHandshake


async def greet(exchange):
    exchange.respond(200, b"", b"hello")


def test_handshakes_that_never_end_make_room_for_one_that_does():
    authority = trustme.CA()
    ours, theirs = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), ssl.create_default_context()
    authority.issue_cert("127.0.0.1").configure_cert(ours)
    authority.configure_trust(theirs)

    async def run():
        server = HttpServer(Listen(), greet)
        server.slots.limit = 8
        listener = await asyncio.get_running_loop().create_server(lambda: TlsHandshake(server, ours), "127.0.0.1")
        address = listener.sockets[0].getsockname()
        silent = [await asyncio.open_connection(*address) for _ in range(20)]
        for reader, _ in silent[:12]:
            assert await reader.read() == b""
        reader, writer = await asyncio.open_connection(*address, ssl=theirs)
        writer.write(b"GET / HTTP/1.1\r\n\r\n")
        assert (await reader.readuntil(b"hello")).startswith(b"HTTP/1.1 200")
        for each in (listener, writer, *(writer for _, writer in silent)):
            each.close()
        while TlsHandshake._running or server.connections:
            await asyncio.sleep(0.01)

    uvloop.run(asyncio.wait_for(run(), 20))
