import asyncio
import math
from types import SimpleNamespace

import pytest

from coordinator.proxy import sse
from coordinator.proxy.relay import Relay
from coordinator.proxy.reply import LegFailure, Reply


@pytest.mark.parametrize("streams", [1, 100_000])
async def test_a_long_stream_is_kept_whole_however_often_it_was_packed(streams):
    written = []
    exchange = SimpleNamespace(status=200, blocked=False, write=written.append)
    reply = Reply(("engine", 0), b"data:", math.inf)
    reply.status, reply.is_event_stream = 200, True
    relay = Relay(exchange, reply, streams, keep=True)
    running = asyncio.create_task(relay.run(b""))
    await asyncio.sleep(0)
    events = [sse.data_event({"text": number}) for number in range(3000)]
    for event in events:
        reply.feed(event)
    reply.fail("broken", "cut")
    with pytest.raises(LegFailure):
        await running
    assert written == events
    assert relay.transcript() == b"".join(events)
