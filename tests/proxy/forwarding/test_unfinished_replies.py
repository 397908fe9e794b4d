"""Replies that HTTP calls complete although the engine did not finish them, and the ids of their retries."""

import asyncio
import re

import pytest

from coordinator.proxy.http import sse
from tests.proxy.wire import END, STREAM_HEAD, STREAMED, chunk, events_of, stream, text_of, token, whole
from tests.support.replies import Message, Response

SGLANG = {"engine": "sglang"}
GENERATE = {"text": "Hello", "stream": True}
ASKED = {
    "/v1/messages": {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8},
    "/v1/responses": {"input": "Hello"},
}


class CancellableResponse(Response):
    def whole(self):
        return super().whole() | ({"status": "cancelled"} if self.finish_reason == "abort" else {})


def generated(text, finish_reason=None):
    return {"text": text, "meta_info": {"id": "g", "finish_reason": finish_reason}}


def abort(status_code=None):
    return {"type": "abort", "message": "Aborted", "status_code": status_code, "err_type": None}


def sent(*documents):
    return chunk(b"".join(map(sse.data_event, documents)))


def scripted(path, texts, finish_reason):
    """The stream's beginning, its closing events, and the same reply whole."""
    reply = (Message if path == "/v1/messages" else CancellableResponse)("r", {}, 1, None)
    events = reply.opening() + [event for text in texts for event in reply.token(text)]
    reply.pieces, reply.finish_reason = texts, finish_reason
    return chunk(b"".join(events)), chunk(b"".join(reply.closing())), reply.whole()


async def broken_later(rig, path, body, first, last):
    begun = asyncio.Event()
    rig.scripts = [[STREAM_HEAD, first, begun, last, END], stream("c")]
    async with rig.client.stream("POST", path, json=body) as reply:
        begun.set()
        await reply.aread()
    return reply


@pytest.mark.parametrize("last_text", ["ab", ""])
async def test_an_aborted_generate_stream_goes_on(rig, last_text):
    await rig.start(SGLANG, SGLANG)
    last = sent(generated(last_text, abort())) + chunk(sse.DONE)
    reply = await broken_later(rig, "/generate", GENERATE, sent(generated("a"), generated("ab")), last)
    assert [event["text"] for event in events_of(reply)] == ["a", "ab", "abc"]
    assert b"abort" not in reply.content


@pytest.mark.parametrize(("status_code", "retried"), [(None, True), (503, True), (400, False)])
async def test_an_aborted_generate_is_retried_unless_the_request_was_at_fault(rig, status_code, retried):
    await rig.start(SGLANG, SGLANG)
    aborted, finished = generated("", abort(status_code)), generated("a", {"type": "stop"})
    rig.scripts = [[STREAM_HEAD, sent(each), chunk(sse.DONE), END] for each in (aborted, finished)]
    assert events_of(await rig.client.post("/generate", json=GENERATE)) == [finished if retried else aborted]


@pytest.mark.parametrize("path", ASKED)
async def test_an_abort_that_the_client_has_not_seen_is_retried(rig, path):
    await rig.start()
    aborted, finished = scripted(path, [], "abort"), scripted(path, ["a"], "stop")
    rig.scripts = [whole(aborted[2]), whole(finished[2])]
    assert b'"a"' in (await rig.client.post(path, json=ASKED[path])).content
    rig.scripts = [[STREAM_HEAD, *each[:2], END] for each in (aborted, finished)]
    assert b'"a"' in (await rig.client.post(path, json=ASKED[path] | {"stream": True})).content
    assert len(rig.requests) == 4


@pytest.mark.parametrize("path", ASKED)
@pytest.mark.parametrize("finish_reason", ["abort", "stop"])
async def test_a_stream_that_closes_as_aborted_ends_with_an_error(rig, path, finish_reason):
    await rig.start()
    reply = await broken_later(rig, path, ASKED[path] | {"stream": True}, *scripted(path, ["a"], finish_reason)[:2])
    last = sse.payload(list(sse.each_event(reply.content))[-1])
    assert (last["type"] == "error") == ("aborted" in str(last)) == (finish_reason == "abort")


@pytest.mark.parametrize("lookalike", [{"finish_reason": "abort"}, {"stop_reason": "recomputed"}], ids=str)
async def test_a_clients_metadata_or_a_tools_input_is_not_taken_for_the_engines_word(rig, lookalike):
    await rig.start()
    response = {"id": "resp_1", "object": "response", "status": "completed", "metadata": lookalike}
    message = {"type": "message", "content": [{"type": "tool_use", "input": lookalike}], "stop_reason": "tool_use"}
    events = [{"type": kind, "response": response} for kind in ("response.created", "response.completed")]
    events.insert(1, {"type": "response.output_text.delta", "delta": "a"})
    rig.scripts = [whole(message), whole(response), whole(response), [STREAM_HEAD, sent(*events), END]]
    post = rig.client.post
    assert (await post("/v1/messages", json=ASKED["/v1/messages"])).json() == message
    assert (await post("/v1/responses", json={"input": "Hello"})).json() == response
    assert (await rig.client.get("/v1/responses/resp_1")).json() == response
    assert events_of(await post("/v1/responses", json={"input": "Hello", "stream": True})) == events
    assert len(rig.requests) == 4


async def test_a_background_response_may_be_cancelled(rig):
    await rig.start()
    rig.scripts = [whole(scripted("/v1/responses", [], "abort")[2])] * 2
    reply = await rig.client.post("/v1/responses", json={"input": "Hello", "background": True})
    assert (reply.json()["status"], len(rig.requests)) == ("cancelled", 1)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", STREAMED | {"n": 2}),
        ("/v1/completions", STREAMED | {"prompt": ["a", "b"]}),
        ("/generate", GENERATE | {"sampling_params": {"n": 2}}),
        ("/generate", GENERATE | {"text": ["a"], "sampling_params": [{"n": 2}]}),
    ],
)
async def test_one_finished_choice_does_not_complete_a_stream_of_several(rig, path, body):
    await rig.start(SGLANG, SGLANG)
    finished = sent(generated("a", {"type": "stop"})) if path == "/generate" else token("a", "stop")
    rig.scripts = [[STREAM_HEAD, finished, END], [STREAM_HEAD, finished, finished, chunk(sse.DONE), END]]
    assert events_of(await rig.client.post(path, json=body))[-1]["error"]["code"] == "stream_broken"
    assert b"error" not in (await rig.client.post(path, json=body)).content


async def test_each_retry_has_its_own_rid_that_starts_with_the_clients(rig):
    await rig.start({}, {}, {})
    rig.scripts = [[None], [STREAM_HEAD, token("a"), None], stream("b")]
    assert text_of(await rig.client.post("/v1/completions", json=STREAMED | {"rid": "mine"})) == "ab"
    first, *later = [request["rid"] for request in rig.requests]
    assert first == "mine"
    assert len(set(later)) == 2 and all(re.fullmatch("mine-[0-9a-f]{16}", rid) for rid in later)


@pytest.mark.parametrize(
    ("path", "key", "body"),
    [
        ("/generate", "rid", {"text": ["a", "b"], "rid": ["", "x"]}),
        ("/v1/responses", "request_id", {"input": "a", "request_id": "x"}),
    ],
)
async def test_two_tenants_that_choose_the_same_id_do_not_collide(rig, path, key, body):
    await rig.start(SGLANG, SGLANG, api_keys=[{"name": name, "key": name} for name in "ab"])
    rig.scripts = [whole({})] * 2
    for name in "ab":
        await rig.client.post(path, json=body, headers={"x-api-key": name})
    assert len({str(each[key]) for each in (body, *rig.requests)}) == 3
