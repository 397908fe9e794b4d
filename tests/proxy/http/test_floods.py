"""Clients that cost the server more than they cost themselves. A made-up transport says exactly what is read when."""

import asyncio
import random

import pytest

from coordinator.config.schema import Listen
from coordinator.proxy.http.server import SLICE_BYTES, STEPS_PER_TURN, TURNS_PER_PASS, ClientConnection, HttpServer

CHUNKED = b"POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n"
MOST_CHUNKS_A_TURN = STEPS_PER_TURN + SLICE_BYTES // 6


async def echo(exchange):
    exchange.respond(200, b"", b"<%b>" % exchange.body)


class Client:
    """A transport that gives the server `data`, for as long as it is willing to read."""

    def __init__(self, server, data=b"", read_bytes=256 << 10):
        self.reply, self.read_bytes, self.paused, self.closed = bytearray(), 0, False, False
        self._data, self._size = data, read_bytes
        self.connection = server.protocol()
        self.connection.connection_made(self)

    def deliver(self):
        while self.read_bytes < len(self._data) and not (self.paused or self.closed):
            self.read_bytes += self._size
            self.connection.data_received(self._data[self.read_bytes - self._size : self.read_bytes])

    async def until(self, ending):
        for _ in range(100_000):
            self.deliver()
            if self.reply.endswith(ending):
                return bytes(self.reply)
            await asyncio.sleep(0)
        raise AssertionError(self.reply[-300:])

    def write(self, data):
        self.reply += data

    def pause_reading(self):
        self.paused = True

    def resume_reading(self):
        self.paused = False

    def is_closing(self):
        return self.closed

    def can_write_eof(self):
        return False

    def close(self):
        if not self.closed:
            self.closed = True
            asyncio.get_running_loop().call_soon(self.connection.connection_lost, None)

    abort = close


@pytest.fixture
def server():
    return HttpServer(Listen(), echo)


@pytest.mark.parametrize(
    "start",
    [CHUNKED + b"1\r\na\r\n0\r\nendless: ", CHUNKED + b"1\r\na\r\n0\r\n", CHUNKED + b"1;"],
    ids=["trailer", "trailer's name", "extension"],
)
async def test_what_is_neither_head_nor_body_counts_against_the_header_limit(server, start):
    client = Client(server, start + b"x" * (1 << 20), read_bytes=1000)
    assert b"over the limit of 65536 bytes" in await client.until(b"}}")
    client = Client(server, start + b"x" * (1 << 20))
    assert (await client.until(b"}}")).startswith(b"HTTP/1.1 431")


async def test_hundreds_of_headers_are_refused(server):
    assert b"more than 256 headers" in await Client(server, b"GET / HTTP/1.1\r\n" + b"a:\r\n" * 300).until(b"}}")


async def test_tiny_chunks_on_many_connections_get_a_bounded_share_of_each_pass(server):
    clients = [Client(server, CHUNKED + b"1\r\nx\r\n" * 5000 + b"0\r\n\r\n") for _ in range(20)]
    for client in clients:
        client.deliver()
    assert server.held_bytes <= len(clients) * MOST_CHUNKS_A_TURN
    while not all(client.reply for client in clients):
        before = server.held_bytes
        await asyncio.sleep(0)
        assert server.held_bytes - before <= TURNS_PER_PASS * MOST_CHUNKS_A_TURN
    assert all(client.reply.endswith(b"<%b>" % (b"x" * 5000)) for client in clients)


async def test_pipelined_requests_are_parsed_only_as_they_are_needed(server, monkeypatch):
    begun, begin = [], ClientConnection.on_message_begin
    monkeypatch.setattr(ClientConnection, "on_message_begin", lambda self: begun.append(1) or begin(self))
    request = b"GET / HTTP/1.1\r\n\r\n"
    client = Client(server, request * 2000 + b"POST / HTTP/1.1\r\ncontent-length: 1\r\n\r\nz")
    client.deliver()
    assert len(begun) <= SLICE_BYTES // len(request) + 1
    assert (await client.until(b"<z>")).count(b"<>") == 2000


async def test_idle_connections_make_room_and_busy_ones_are_kept(server):
    server.slots.limit = 8
    upload = b"POST / HTTP/1.1\r\ncontent-length: 1\r\n\r\n"
    busy = [Client(server, upload) for _ in range(3)]
    for client in busy:
        client.deliver()
    answered = Client(server, upload + b"a")
    await answered.until(b"<a>")
    await asyncio.sleep(0)
    idle = [Client(server) for _ in range(50)]
    assert [client.closed for client in (answered, *idle)] == [True] * 46 + [False] * 5
    for _ in range(4):
        busy.append(Client(server, upload))
        busy[-1].deliver()
    refusal = await Client(server, upload).until(b"}}")
    assert refusal.startswith(b"HTTP/1.1 503") and b"limit on open files" in refusal
    assert not any(client.closed or client.reply for client in busy)


async def test_damaged_requests_get_the_same_answers_wherever_they_are_cut_and_leave_nothing_held(server, caplog):
    rng = random.Random(3)
    requests = [
        b"POST / HTTP/1.1\r\nx-request-id: 1\r\ncontent-length: 3\r\n\r\nabc",
        CHUNKED + b"2;e=1\r\nab\r\n1\r\nc\r\n0\r\ntrailer: 1\r\n\r\n",
        b"POST / HTTP/1.1\r\nconnection: upgrade\r\nupgrade: h2c\r\ncontent-length: 1\r\n\r\nu",
        b"CONNECT a:1 HTTP/1.1\r\n\r\n",
        b"GET / HTTP/1.0\r\n\r\n",
    ]
    statuses = set()
    for _ in range(500):
        data = bytearray(b"".join(rng.choices(requests, k=3)))
        for _ in range(rng.randrange(3)):
            at = rng.randrange(len(data))
            data[at : at + rng.randrange(3)] = rng.choice([b"", b"\r\n", b"\0", b"9" * 9, b" ", b":", b"\xff"])
        answers = []
        for read_bytes in (len(data), rng.randint(1, 40)):
            client = Client(server, bytes(data), read_bytes)
            for _ in range(15):
                client.deliver()
                await asyncio.sleep(0)
            client.close()
            await asyncio.sleep(0)
            answers.append([bytes(reply[:3]) for reply in client.reply.split(b"HTTP/1.1 ")[1:]])
        assert answers[0] == answers[1], data
        assert not (server.held_bytes or server.connections)
        statuses.update(answers[0])
    assert statuses >= {b"200", b"400", b"405"}
    assert not caplog.records
