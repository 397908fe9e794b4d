import asyncio
import math
import re

import pytest

from coordinator.config.schema import Listen
from coordinator.proxy.http.server import HttpServer


async def echo(exchange):
    if exchange.path == "/stream":
        exchange.start(200, b"", True)
        exchange.write(b"one")
        exchange.end(b"two")
    elif exchange.path.startswith("/after-eof"):
        if streamed := exchange.path.endswith("stream"):
            exchange.start(200, b"", True)
        while not exchange._probes_sent:
            await asyncio.sleep(0.005)
        exchange.end(b"late") if streamed else exchange.respond(200, b"", b"late")
    elif exchange.path == "/hang":
        await asyncio.Event().wait()
    else:
        await asyncio.sleep(0)
        exchange.respond(200, b"", b"<%b>" % exchange.body)


@pytest.fixture
async def server():
    http = HttpServer(Listen(max_body_bytes=1000, max_header_bytes=500), echo)
    listener = await asyncio.get_running_loop().create_server(http.protocol, "127.0.0.1", 0)
    http.port = listener.sockets[0].getsockname()[1]
    yield http
    listener.close()
    async with asyncio.timeout(30):
        while http.connections or http.held_bytes:
            await asyncio.sleep(0.01)


def post(body, *headers, close=True):
    lines = [b"POST / HTTP/1.1", b"content-length: %d" % len(body), *headers, *[b"connection: close"] * close]
    return b"\r\n".join([*lines, b"", body])


async def talk(server, *pieces):
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    for piece in pieces:
        writer.write(piece)
        await asyncio.sleep(0)
    reply = await reader.read()
    writer.close()
    return reply


async def test_pipelined_requests_are_answered_in_order_wherever_they_are_cut(server):
    sent = post(b"a", close=False) + post(b"b", close=False) + post(b"c")
    for cut in range(0, len(sent), 5):
        assert re.findall(rb"<(.)>", await talk(server, sent[:cut], sent[cut:])) == [b"a", b"b", b"c"]


async def test_a_body_does_not_count_towards_the_headers_that_follow_it(server):
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    second = post(b"b")
    writer.write(post(b"a" * 900, close=False) + second[:10])
    await reader.readuntil(b"a>")
    writer.write(second[10:])
    assert (await reader.read()).endswith(b"<b>")
    writer.close()


@pytest.mark.parametrize("pipelined", [1, 1000])
async def test_an_offer_of_http2_is_declined_and_the_body_kept(server, pipelined):
    offer = b"kept", b"upgrade: h2c", b"connection: upgrade"
    reply = await talk(server, post(*offer, close=False) * (pipelined - 1) + post(*offer))
    assert reply.count(b"<kept>") == pipelined


async def test_a_client_that_asks_is_told_to_continue(server):
    assert (await talk(server, post(b"a", b"expect: 100-continue"))).startswith(b"HTTP/1.1 100 Continue\r\n\r\nHTTP")


async def test_streams_are_chunked_except_for_old_clients(server):
    assert (await talk(server, b"GET /stream HTTP/1.0\r\n\r\n")).endswith(b"\r\n\r\nonetwo")
    chunked = await talk(server, b"GET /stream HTTP/1.1\r\nconnection: close\r\n\r\n")
    assert chunked.endswith(b"3\r\none\r\n3\r\ntwo\r\n0\r\n\r\n")


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (post(b"x" * 1001), b"413"),
        (b"POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n" + b"3e8\r\n%b\r\n" % (b"x" * 1000) * 2, b"413"),
        (post(b"", b"big: " + b"x" * 500), b"431"),
        (b"GET / HTTP/1.1\r\nendless: " + b"x" * 600, b"431"),
        (b"GET /" + b"x" * 600, b"431"),
        (b"\x16\x03\x01 not http", b"400"),
        (post(b"a", b"transfer-encoding: chunked"), b"400"),
        (b"CONNECT 127.0.0.1:1 HTTP/1.1\r\n\r\nmore", b"405"),
    ],
    ids=["length", "chunks", "header", "endless header", "endless target", "garbage", "two lengths", "tunnel"],
)
async def test_bad_requests_are_refused_with_a_reason(server, sent, status):
    reply = await talk(server, sent)
    assert reply.split()[1] == status
    assert b'"message"' in reply


async def test_a_stalled_upload_is_refused(server):
    talking = asyncio.create_task(talk(server, post(b"abcdef")[:-2]))
    while not server.held_bytes:
        await asyncio.sleep(0.01)
    server.sweep(math.inf)
    assert (await talking).split()[1] == b"408"


async def test_a_client_that_leaves_cancels_its_handler(server):
    _, writer = await asyncio.open_connection("127.0.0.1", server.port)
    writer.write(b"POST /hang HTTP/1.1\r\ncontent-length: 1\r\n\r\nx")
    while not server.held_bytes:
        await asyncio.sleep(0.01)
    writer.close()
    async with asyncio.timeout(30):
        while server.held_bytes:
            server.sweep(0)
            await asyncio.sleep(0.01)


@pytest.mark.parametrize(("path", "ending"), [(b"", b"\r\n\r\nlate"), (b"/stream", b"late\r\n0\r\n\r\n")])
async def test_a_client_that_has_closed_only_its_sending_half_is_answered(server, path, ending):
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    writer.write(b"POST /after-eof%b HTTP/1.1\r\ncontent-length: 1\r\n\r\nx" % path)
    writer.write_eof()
    reply = await reader.read()
    writer.close()
    assert reply.startswith(b"HTTP/1.1 200 OK\r\n") and reply.endswith(ending)


@pytest.mark.parametrize(("given", "kept"), [(b"trace 7", True), (b"\xe6\xbd\xae", False), (b"x" * 129, False)])
async def test_only_a_plain_request_id_is_echoed(server, given, kept):
    assert (given in await talk(server, post(b"", b"x-request-id: " + given))) is kept
