import asyncio
import math
import random
import re
import tracemalloc
from types import SimpleNamespace

import h11
import pytest

from coordinator.core.fleet import EngineAccess
from coordinator.proxy.forwarding.engine_response import EngineResponse, LegFailure
from coordinator.proxy.forwarding.relay import Relay
from coordinator.proxy.http import sse
from coordinator.proxy.http.client import ConnectionPool, EngineConnection
from coordinator.proxy.http.http1_exchange import Http1Exchange
from engine_adapters.apis import COMPLETIONS, PASS_THROUGH
from tests.proxy.wire import END, STREAM_HEAD, chunk

PARTS = re.compile(rb"\w+\r\ndata: .\n\n\r\n|.*?\r\n|.+", re.DOTALL).findall


class Wire:
    def __init__(self):
        self.written = []
        self.write, self.writelines = self.written.append, self.written.extend
        self.abort = self.close = self.resume_reading = self.is_closing = self.get_write_buffer_size = lambda: None


def cut(rng, pieces):
    """The same bytes, mostly in the same pieces, but some are split and some are joined."""
    out = [b""]
    for piece in pieces:
        at = rng.randrange(len(piece)) if rng.random() < 0.2 else 0
        out[-1] += piece[:at]
        out.append((out.pop() if rng.random() < 0.1 else b"") + piece[at:])
    return list(filter(None, out))


def body_of(response):
    client = h11.Connection(h11.CLIENT)
    client.receive_data(response)
    client.receive_data(b"")
    events = iter(client.next_event, h11.EndOfMessage())
    return b"".join(event.data for event in events if isinstance(event, h11.Data))


@pytest.mark.parametrize("chunked", [True, False])
async def test_a_stream_arrives_whole_however_it_is_chunked_and_read(chunked):
    rng, unparsed = random.Random(0), 0
    for _ in range(300):
        # A chunk's own bytes can look like a chunk, or like the end of one.
        kinds = [b"data: a\n\n", b"data: b\r\n\r\n", b"data: c\n\n\r\n\r\n", chunk(b"data: d\n\n") + b"\n"]
        events = [*rng.choices(kinds, [9, 1, 1, 1], k=20), sse.DONE]
        wire = [STREAM_HEAD, *map(chunk, [b"".join(events)] if rng.random() < 0.1 else cut(rng, events)), END]
        reads = cut(rng, [part for each in wire for part in ([each] if rng.random() < 0.7 else PARTS(each))])
        client, connection = Wire(), EngineConnection(ConnectionPool("http://engine", EngineAccess()))
        connection.connection_made(Wire())
        connection.send((), reply := EngineResponse(("engine", 0), COMPLETIONS, True, math.inf))
        while not reply.ready:
            connection.data_received(reads.pop(0))
        relay = Relay(exchange := Http1Exchange(client, chunked=chunked), reply, 1, keep=True)
        running = asyncio.create_task(relay.run())
        await asyncio.sleep(0)
        for data in reads:
            connection.data_received(data)
            unparsed += client.written[-1] is data
        await running
        exchange.end()
        assert body_of(b"".join(client.written)) == relay.transcript() == b"".join(events)
    assert unparsed > 300 if chunked else not unparsed


@pytest.mark.parametrize("streams", [1, 100_000])
async def test_a_long_stream_is_kept_whole_however_often_it_was_packed(streams):
    written = []
    exchange = SimpleNamespace(
        flush=lambda: None, status=200, blocked=False, write=written.append, chunk_transport=lambda: None
    )
    reply = EngineResponse(("engine", 0), COMPLETIONS, True, math.inf)
    reply.status, reply.is_event_stream = 200, True
    relay = Relay(exchange, reply, streams, keep=True)
    running = asyncio.create_task(relay.run())
    await asyncio.sleep(0)
    events = [sse.data_event({"text": number}) for number in range(3000)]
    for event in events:
        reply.feed(event)
    reply.fail("broken", "cut")
    with pytest.raises(LegFailure):
        await running
    assert written == events
    assert relay.transcript() == b"".join(events)


@pytest.mark.parametrize("keep", [True, False])
async def test_large_events_do_not_pile_up_in_memory(keep):
    client, connection = Wire(), EngineConnection(ConnectionPool("http://engine", EngineAccess()))
    client.write = len
    connection.connection_made(Wire())
    connection.send((), reply := EngineResponse(("engine", 0), PASS_THROUGH, True, math.inf))
    connection.data_received(STREAM_HEAD)
    relay = Relay(Http1Exchange(client), reply, 1, keep)
    running = asyncio.create_task(relay.run())
    await asyncio.sleep(0)
    event = sse.data_event({"text": "tide " * 10_000})
    tracemalloc.start()
    try:
        for _ in range(500):
            connection.data_received(chunk(event))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    connection.data_received(END)
    await running
    assert peak_bytes < 5 << 20
    assert relay.transcript() == (event * 500 if keep else None)
