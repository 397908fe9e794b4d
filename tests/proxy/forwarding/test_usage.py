"""What is counted and logged of replies, with the bytes that real engines sent."""

import json
import re
from pathlib import Path

import pytest

from coordinator.proxy.http import sse
from tests.proxy.wire import END, STREAM_HEAD, chunk, completion, whole

VECTORS = Path(__file__).parents[2] / "vectors"


def recorded(engine):
    lines = map(json.loads, (VECTORS / f"{engine}_replies.jsonl").read_text().splitlines())
    return [each for each in lines if each["name"].startswith(("cold", "warm"))]


def as_script(recording, repeats=1):
    """`repeats` lengthens a stream by its deltas, so that its start is not among its last events."""
    reply = recording["reply"].encode()
    if not recording["body"].get("stream"):
        return whole(json.loads(reply))
    events = [copy for event in sse.each_event(reply) for copy in [event] * (repeats if b"_delta" in event else 1)]
    return [STREAM_HEAD, *map(chunk, events), END]


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
async def test_the_cached_count_is_read_on_every_route(rig, engine):
    recordings = recorded(engine)
    await rig.start({"engine": engine, "version": recordings[0]["version"], "reports_cached_tokens": True})
    for each in recordings:
        # So many events cannot come in a few reads.
        rig.scripts = [as_script(each, repeats=5000)]
        assert (await rig.client.post(each["path"], json=each["body"] | {"model": "m"})).status_code == 200
        counts = re.findall(r'"(?:cached_tokens|cache_read_input_tokens)": ?(\d+)', each["reply"])
        cached = int(counts[-1]) if each["name"].startswith("warm") else 0
        assert cached or each["name"].startswith("cold")
        assert rig.last_record().reported_cached_tokens == cached, (each["path"], each["name"])


async def test_a_missing_count_is_zero_only_from_an_engine_that_reports_counts(rig):
    await rig.start({"version": "0.23.0"})
    reported = []
    for usage in ({}, {"prompt_tokens_details": {"cached_tokens": 16}}, {}, None):
        counts = {} if usage is None else {"usage": {"completion_tokens": 1} | usage}
        rig.scripts = [whole(completion("a", "stop") | counts)]
        await rig.client.post("/v1/completions", json={"prompt": "Hello"})
        reported.append(rig.last_record().reported_cached_tokens)
    assert reported == [None, 16, 0, None]


FAILED = {"id": "r", "object": "response", "status": "failed", "error": {"code": "server_error", "message": "no"}}
CREATED = {"type": "response.created", "response": {"id": "r", "error": None}}
DELTA = {"type": "response.output_text.delta", "delta": "a"}


def responses_stream(*events):
    return [STREAM_HEAD, *(chunk(sse.named_event(event)) for event in events), END]


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_failed_response_is_retried_and_never_logged_as_a_success(rig, streamed):
    await rig.start({"engine": "sglang"}, {"engine": "sglang"})
    failure = responses_stream(CREATED, {"type": "response.failed", "response": FAILED}) if streamed else whole(FAILED)
    rig.scripts = [failure, failure]
    reply = await rig.client.post("/v1/responses", json={"input": "Hello", "stream": streamed})
    assert (len(rig.requests), rig.last_record().status, b'"failed"' in reply.content) == (2, 500, True)


async def test_a_response_that_fails_after_its_first_token_ends_with_an_error(rig):
    await rig.start({"engine": "sglang"})
    rig.scripts = [responses_stream(CREATED, DELTA, {"type": "response.failed", "response": FAILED})]
    reply = await rig.client.post("/v1/responses", json={"input": "Hello", "stream": True, "seed": 1})
    last = sse.payload([*sse.each_event(reply.content)][-1])
    assert (last["type"], "(no)" in last["message"], rig.last_record().status) == ("error", True, 502)
