"""Comments on silent streams. Time passes here only when a test sweeps."""

import asyncio
import time

import pytest

from coordinator.proxy.forwarding.keep_alive import COMMENT
from coordinator.proxy.http import sse
from tests.proxy.wire import END, STREAM_HEAD, STREAMED, chunk, completion, stream, token, whole

PING = b": no data: yet\n\n"


class Stream:
    def __init__(self, rig, path="/v1/completions", body=STREAMED):
        self.received = b""
        self.head = None
        self.done = asyncio.create_task(self._read(rig, path, body))

    async def _read(self, rig, path, body):
        async with rig.client.stream("POST", path, json=body) as self.head:
            async for piece in self.head.aiter_bytes():
                self.received += piece

    async def events(self):
        await self.done
        return [fields for fields in map(sse.payload, sse.each_event(self.received)) if fields]


def sweep_after(rig, seconds):
    rig.proxy.sweep(time.monotonic() + seconds)


async def test_an_engines_comments_reach_the_client_and_a_retry_is_still_unseen(rig):
    await rig.start()
    rig.scripts = [[STREAM_HEAD, chunk(PING), dying := asyncio.Event(), None], stream("a")]
    client = Stream(rig)
    await rig.until(lambda: client.received == PING)
    assert rig.proxy.requests.find(None, True, 1)[0].phase == "prefill"
    dying.set()
    assert await client.events() == [completion("a", "stop")]
    first, second = rig.last_record().attempts
    assert client.head.headers["x-kv-instance"] == first.instance
    assert f": x-kv-instance: {second.instance}\n".encode() in client.received
    assert rig.requests[0] == rig.requests[1]


async def test_comments_are_sent_in_the_queue_in_prefill_and_between_tokens(rig):
    await rig.start({})
    prefilled, going_on = asyncio.Event(), asyncio.Event()
    rig.scripts = [[prefilled, STREAM_HEAD, token("a"), going_on, token("b", "stop"), END]]
    rig.delayed = []
    client = Stream(rig)
    await rig.until(lambda: rig.delayed)
    sweep_after(rig, 16)
    await rig.until(lambda: client.received == COMMENT)
    rig.place_delayed()
    await rig.until(lambda: rig.requests)
    for seconds in (20, 36):
        sweep_after(rig, seconds)
    prefilled.set()
    await rig.until(lambda: b'"a"' in client.received)
    assert client.received.count(COMMENT) == 2
    for seconds in (60, 65, 80):
        sweep_after(rig, seconds)
    going_on.set()
    assert len(await client.events()) == 2
    assert client.received.count(COMMENT) == 3


async def test_comments_do_not_put_off_the_timeout_of_a_frozen_engine(rig):
    await rig.start(timeouts={"between_tokens_seconds": 100}, listen={"keep_alive_seconds": 0})
    first, second = asyncio.Event(), asyncio.Event()
    rig.scripts = [[STREAM_HEAD, token("a"), first, chunk(PING), second, chunk(PING), asyncio.Event()], stream("b")]
    client = Stream(rig)
    await rig.until(lambda: client.received)
    sweep_after(rig, 0)
    for count, event in enumerate((first, second), 1):
        event.set()
        await rig.until(lambda count=count: client.received.count(PING) == count)
        sweep_after(rig, 60 * count)
    assert [event["choices"][0]["text"] for event in await client.events()] == ["a", "b"]
    assert COMMENT not in client.received


@pytest.mark.parametrize(("status", "kind"), [(400, "invalid_request_error"), (500, "api_error")])
async def test_an_error_after_a_comment_is_an_event_with_the_engines_words(rig, status, kind):
    await rig.start({})
    rig.scripts = [[answering := asyncio.Event(), *whole({"error": {"message": "too long"}}, status)]]
    client = Stream(rig, "/v1/messages", {"messages": [{"role": "user", "content": "Hi"}], "stream": True})
    await rig.until(lambda: rig.requests)
    sweep_after(rig, 16)
    answering.set()
    assert await client.events() == [{"type": "error", "error": {"type": kind, "message": "too long"}}]
    assert rig.last_record().status == status


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_whole_reply_gets_comments_only_if_a_stream_was_asked_for(rig, streamed):
    await rig.start({})
    rig.scripts = [[answering := asyncio.Event(), *whole(completion("a", "stop"))]]
    client = Stream(rig, body=STREAMED | {"stream": streamed})
    await rig.until(lambda: rig.requests)
    sweep_after(rig, 16)
    answering.set()
    events = await client.events()
    assert (events if streamed else [sse.json_object(client.received)]) == [completion("a", "stop")]


@pytest.mark.parametrize(("path", "flag"), [("/v1/completions", "False"), ("/v1/embeddings", True)])
async def test_a_request_that_no_engine_would_stream_keeps_its_json_reply(rig, path, flag):
    await rig.start({})
    rig.scripts = [[answering := asyncio.Event(), *whole({"id": "c"})]]
    client = Stream(rig, path, {"prompt": "Hi", "input": "Hi", "stream": flag})
    await rig.until(lambda: rig.requests)
    sweep_after(rig, 16)
    answering.set()
    await client.done
    assert client.received == b'{"id": "c"}'
