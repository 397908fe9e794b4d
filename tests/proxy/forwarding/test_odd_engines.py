"""Engines, and proxies in front of them, that end or shape their replies in unusual ways."""

import asyncio
import json
import os
import ssl

import pytest
import trustme

from coordinator.core.fleet import EngineAccess
from coordinator.proxy.forwarding.engine_response import LegFailure
from coordinator.proxy.http import sse
from coordinator.proxy.http.client import ConnectionPool
from tests.proxy.wire import END, STREAM_HEAD, STREAMED, chunk, completion, events_of, stream, text_of, token, whole

OLD_HEAD = b"HTTP/1.0 200 OK\r\ncontent-type: %b\r\n\r\n"
OLD_STREAM_HEAD = OLD_HEAD % b"text/event-stream"
LAST_TOKEN = sse.data_event(completion("a", "stop"))


async def complete(rig, body=STREAMED):
    return await rig.client.post("/v1/completions", json=body)


@pytest.mark.parametrize(
    "script",
    [[STREAM_HEAD, END], [STREAM_HEAD, chunk(b": ping\n\n"), END], [OLD_STREAM_HEAD, None]],
    ids=["empty", "comment", "closed"],
)
async def test_a_stream_that_ends_before_its_first_token_is_retried(rig, script):
    await rig.start()
    rig.scripts = [script, stream("a")]
    assert text_of(await complete(rig)) == "a"
    assert rig.requests == [STREAMED | {"stream_options": {"include_usage": True}}] * 2


async def test_half_an_event_at_a_neat_end_is_not_relayed(rig):
    await rig.start()
    rig.scripts = [[STREAM_HEAD, token("a"), chunk(b'data: {"id":"c","cho'), END], stream("b")]
    assert text_of(await complete(rig)) == "ab"


async def test_a_last_event_without_its_blank_line_is_kept(rig):
    await rig.start()
    rig.scripts = [[OLD_STREAM_HEAD, LAST_TOKEN, b"data: [DONE]\n", None]]
    assert (await complete(rig)).content == LAST_TOKEN + b"data: [DONE]\n"
    unended = sse.data_event(completion("a")).rstrip()
    rig.scripts = [[STREAM_HEAD, chunk(unended), END], stream("b")]
    assert text_of(await complete(rig)) == "ab"


async def test_a_whole_reply_with_no_length_is_retried_if_it_is_cut(rig):
    await rig.start()
    head, body = OLD_HEAD % b"application/json", json.dumps([completion("a", "stop")]).encode()
    rig.scripts = [[head, body[:20], None], [head, body, None]]
    assert (await complete(rig, {"prompt": "Hello"})).content == body


async def test_a_stream_that_its_engine_aborts_on_sigterm_goes_on(rig):
    await rig.start()
    begun = asyncio.Event()
    rig.scripts = [[STREAM_HEAD, token("a"), begun, token("b", "abort"), chunk(sse.DONE), END], stream("c")]
    async with rig.client.stream("POST", "/v1/completions", json=STREAMED) as reply:
        begun.set()
        await reply.aread()
    assert (text_of(reply), b"abort" in reply.content) == ("abc", False)


async def test_an_aborted_whole_reply_is_retried_and_passed_on_if_nothing_better_comes(rig):
    await rig.start()
    aborted, finished = completion("a", "abort"), completion("ab", "stop")
    for last in (finished, aborted):
        rig.scripts = [whole(aborted), whole(last)]
        assert (await complete(rig, {"prompt": "Hello"})).json() == last
    assert len(rig.requests) == 4


async def test_a_continuation_that_is_not_streamed_loses_no_text(rig):
    await rig.start({}, {}, {})
    rig.scripts = [[STREAM_HEAD, token("a"), None], whole(completion("b", "stop")), stream("b")]
    assert text_of(await complete(rig)) == "ab"


async def test_a_continuation_finishes_once_though_its_usage_has_a_choice(rig):
    await rig.start()
    rig.scripts = [[STREAM_HEAD, token("a"), None], [STREAM_HEAD, token("b", "stop"), token(""), chunk(sse.DONE), END]]
    reasons = [event["choices"][0]["finish_reason"] for event in events_of(await complete(rig))]
    assert [reason for reason in reasons if reason] == ["stop"]


async def test_output_that_is_not_unicode_is_no_internal_error(rig):
    await rig.start()
    rig.scripts = [[STREAM_HEAD, token("a\ud83d"), None], stream("b")]
    assert text_of(await complete(rig)) == "a\ud83db"


@pytest.mark.parametrize("before", [[], [token("a")]], ids=["first", "later"])
async def test_a_refusal_inside_a_stream_is_counted_as_one_and_not_against_the_engine(rig, before):
    await rig.start()
    refusal = {"error": {"code": 400, "message": "no"}}
    rig.scripts = [[STREAM_HEAD, *before, chunk(sse.data_event(refusal)), END]]
    assert events_of(await complete(rig))[len(before) :] == [refusal]
    assert rig.last_record().status == 400
    assert not any(activity.failed for activity in rig.proxy.engines.take_activity([]))


async def test_a_decode_instance_that_went_down_during_prefill_is_not_waited_for(rig):
    await rig.start({"role": "prefill"}, {"role": "decode"}, {"role": "decode", "state": "cordoned"})
    prefilled, go_on = whole(completion("a", "length")), asyncio.Event()
    rig.scripts = [[go_on, *prefilled], prefilled, stream("a")]
    call = asyncio.create_task(complete(rig))
    await rig.until(lambda: rig.requests)
    rig.change(1, state="down")
    rig.change(2, state="serving")
    go_on.set()
    await call
    assert [attempt.decode_instance for attempt in rig.last_record().attempts] == ["b", "c"]
    assert text_of(call.result()) == "a"


async def test_a_replaced_ca_file_is_read_again(tmp_path):
    old, new, path = trustme.CA(), trustme.CA(), tmp_path / "ca.pem"
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    new.issue_cert("127.0.0.1").configure_cert(tls)
    listener = await asyncio.get_running_loop().create_server(asyncio.Protocol, "127.0.0.1", ssl=tls)
    pool = ConnectionPool(f"https://127.0.0.1:{listener.sockets[0].getsockname()[1]}", EngineAccess(ca_file=str(path)))
    old.cert_pem.write_to_path(path)
    os.utime(path, (1, 1))
    with pytest.raises(LegFailure, match="CERTIFICATE_VERIFY_FAILED"):
        await pool.connect(("a", 0), 20)
    new.cert_pem.write_to_path(path)
    (await pool.connect(("a", 0), 20)).transport.abort()
    listener.close()
