"""What a request is charged for, with the bytes that real engines sent."""

import asyncio
import json
import time
from types import SimpleNamespace

import pytest

from coordinator.proxy.forwarding import engine_response, request_usage
from coordinator.proxy.http import sse
from coordinator.telemetry import team_metrics
from tests.proxy.forwarding.test_usage import as_script, recorded
from tests.proxy.wire import END, STREAM_HEAD, STREAMED, chunk, completion, events_of, text_of, token, whole

PROMPT_TOKENS = {
    "sglang": [63, 65, 76, 78, 77, 77, 74, 76, 65, 65],
    "vllm": [63, 64, 78, 76, 78, 76, 77, 77],
}
"""Of the recordings of each route, whole and then streamed."""


def charged(rig):
    record = rig.last_record()
    return record.prompt_tokens, record.cached_tokens, record.output_tokens, record.estimated


def counters(rig, name="usage_tokens"):
    rig.proxy.requests.reporter.flush()
    (family,) = [each for each in rig.proxy.metrics.families() if each.name == f"kv_coordinator_{name}"]
    return {tuple(labels.values()): value for _, labels, value in family.samples if value}


def usage_event(prompt, cached, output):
    usage = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
    return sse.data_event({"choices": [], "usage": usage | {"prompt_tokens_details": {"cached_tokens": cached}}})


@pytest.mark.parametrize("engine", PROMPT_TOKENS)
async def test_the_engines_counts_are_read_on_every_route(rig, engine):
    recordings = recorded(engine)
    await rig.start({"engine": engine, "version": recordings[0]["version"], "reports_cached_tokens": True})
    for index, each in enumerate(recordings):
        rig.scripts = [as_script(each, repeats=500)]
        await rig.client.post(each["path"], json=each["body"] | {"model": "m"})
        output = 1 if (engine, each["path"]) == ("sglang", "/v1/responses") else 3
        cached = rig.last_record().reported_cached_tokens
        assert bool(cached) == each["name"].startswith("warm")
        assert charged(rig) == (PROMPT_TOKENS[engine][index // 2], cached, output, ()), (each["path"], each["name"])
    assert counters(rig)["", "m", "prompt"] == 2 * sum(PROMPT_TOKENS[engine])
    assert not counters(rig, "usage_estimated_tokens")


@pytest.mark.parametrize("options", [None, {"include_usage": False, "other": 1}])
@pytest.mark.parametrize("in_one_read", [False, True])
async def test_a_stream_that_asks_for_no_usage_is_counted_and_is_sent_none(rig, options, in_one_read):
    await rig.start({})
    gate = asyncio.Event()
    ending = [token("b", "stop") + chunk(usage_event(40, 16, 7)) + chunk(sse.DONE) + END]
    last = asyncio.Event()
    if not in_one_read:
        ending = [chunk(usage_event(40, 16, 7)), last, chunk(sse.DONE), END]
    rig.scripts = [[STREAM_HEAD, token("a"), gate, *ending]]
    async with rig.client.stream("POST", "/v1/completions", json=STREAMED | {"stream_options": options}) as reply:
        gate.set()
        asyncio.get_running_loop().call_later(0.02, last.set)
        await reply.aread()
    assert rig.requests[0]["stream_options"] == (options or {}) | {"include_usage": True}
    assert all(event["choices"] for event in events_of(reply)) and reply.content.endswith(sse.DONE)
    assert charged(rig) == (40, 16, 7, ())


async def test_a_client_that_leaves_is_charged_an_estimate_of_what_it_was_sent(rig):
    await rig.start({})
    rig.scripts = [[STREAM_HEAD, *[token("a")] * 3000, token("!"), asyncio.Event()]]
    async with rig.client.stream("POST", "/v1/completions", json=STREAMED | {"prompt": [5] * 30}) as reply:
        async for line in reply.aiter_lines():
            if '"!"' in line:
                break
    await rig.until(lambda: rig.last_record().status == 499)
    assert charged(rig) == (30, 0, 3001, ("prompt", "cached", "output"))
    assert (
        counters(rig) == counters(rig, "usage_estimated_tokens") == {("", "m", "prompt"): 30, ("", "m", "output"): 3001}
    )


async def test_a_whole_reply_that_is_left_is_charged_for_its_time_on_the_rank(rig, monkeypatch):
    await rig.start({})

    async def output_of(seconds, script=None, **fields):
        monkeypatch.setattr(request_usage, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + seconds))
        rig.scripts, rig.requests = [script or [asyncio.Event()]], []
        asking = asyncio.create_task(
            rig.client.post("/v1/completions", json={"prompt": [5], "max_tokens": 999} | fields)
        )
        if script is None:
            await rig.until(lambda: rig.requests)
            asking.cancel()
        await asyncio.wait([asking])
        await rig.until(lambda: not rig.proxy.requests.open)
        assert ("output" in rig.last_record().estimated) == (script is None)
        return rig.last_record().output_tokens

    assert await output_of(50_000) == 0, "nothing is known of the model yet"
    usage = {"prompt_tokens": 1, "completion_tokens": 200}
    assert await output_of(100_000, whole(completion("a", "stop") | {"usage": usage}), n=2) == 200
    assert await output_of(30_500) == 30
    assert await output_of(30_100, n=3) == 90
    assert await output_of(30_500, max_tokens=7) == 7
    assert await output_of(10**7) == 100, "a rank that hangs"
    assert await output_of(30_500, stream=True) == 0


async def test_a_reply_that_is_too_large_to_hold_has_the_engines_counts(rig, monkeypatch):
    monkeypatch.setattr(engine_response, "MAX_HELD_BYTES", 1 << 20)
    await rig.start({})
    usage = {"prompt_tokens": 12, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 4}}
    document = completion('"usage": {"prompt_tokens": 1} ' * 50_000, "stop") | {"usage": usage}
    (raw,), last = whole(document), asyncio.Event()
    for path in ("/v1/embeddings", "/v1/completions"):
        last.clear()
        rig.scripts = [[raw[:-30], last, raw[-30:]]]
        async with rig.client.stream("POST", path, json={"prompt": "a"}) as reply:
            last.set()
            assert json.loads(await reply.aread()) == document
        assert charged(rig) == (12, 4, 3, ())


async def test_retries_and_failures_are_not_charged(rig):
    await rig.start()
    usage = {"prompt_tokens": 9, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 0}}
    rig.scripts = [[None], whole(completion("a", "stop") | {"usage": usage}), whole({"error": "no"}, 400)]
    for status in (200, 400):
        assert (await rig.client.post("/v1/completions", json={"prompt": "Hello"})).status_code == status
    assert rig.last_record().output_tokens is None
    assert counters(rig) == {("", "m", "prompt"): 9, ("", "m", "output"): 2}


async def test_a_continued_stream_is_charged_once(rig):
    await rig.start()
    rig.scripts = [
        [STREAM_HEAD, token(" one"), token(" two"), None],
        [STREAM_HEAD, token(" three", "stop"), chunk(usage_event(32, 16, 5)), chunk(sse.DONE), END],
    ]
    reply = await rig.client.post("/v1/completions", json=STREAMED | {"prompt": [5] * 30})
    assert text_of(reply) == " one two three" and b"usage" not in reply.content
    assert charged(rig) == (30, 16, 7, ("prompt", "output"))


async def test_a_pair_is_charged_the_cached_count_of_its_prefill(rig):
    await rig.start({"role": "prefill"}, {"role": "decode"}, scheduler={"skip_prefill": False})
    usage = {"prompt_tokens": 64, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 16}}
    rig.scripts = [
        whole(completion("a", "length") | {"usage": usage, "kv_transfer_params": {"do_remote_prefill": True}}),
        [STREAM_HEAD, token("a", "stop"), chunk(usage_event(64, 63, 4)), chunk(sse.DONE), END],
    ]
    await rig.client.post("/v1/completions", json=STREAMED)
    assert "stream_options" not in rig.requests[0]
    assert charged(rig) == (64, 16, 4, ())


def meta(prompt, cached, output):
    return {"meta_info": {"prompt_tokens": prompt, "cached_tokens": cached, "completion_tokens": output}}


async def test_other_replies(rig):
    await rig.start({"engine": "sglang"})
    posing = {"tools": [{"usage": {"input_tokens": 0, "cached_tokens": 50, "output_tokens": 0}}]}
    usage = {"input_tokens": 50, "output_tokens": 5, "input_tokens_details": {"cached_tokens": 8}}
    for path, body, reply, expected in [
        ("/v1/embeddings", {"input": ["a"]}, {"usage": {"prompt_tokens": 12, "total_tokens": 12}}, (12, 0, 0, ())),
        ("/v1/rerank", {"query": "a"}, {"usage": {"total_tokens": 21}}, (21, 0, 0, ())),
        ("/v1/rerank", {"query": "a"}, [meta(4, 0, 0), meta(5, 0, 0)], (9, 0, 0, ())),
        ("/v2/embed", {"texts": ["a"]}, {"meta": {"billed_units": {"input_tokens": 6}}}, (6, 0, 0, ())),
        ("/v1/embeddings", {"input": "four" * 10}, {"data": []}, (10, 0, 0, ("prompt",))),
        ("/generate", {"text": ["a", "b"]}, [meta(4, 0, 2), meta(5, 3, 6)], (9, 3, 8, ())),
        ("/v1/responses", {"input": "Hi"}, {"usage": usage} | posing, (50, 8, 5, ())),
        ("/tokenize", {"prompt": "Hi"}, {"usage": {"prompt_tokens": 3}}, (0, None, None, ())),
    ]:
        rig.scripts = [whole(reply)]
        assert (await rig.client.post(path, json=body)).status_code == 200
        assert charged(rig) == expected, json.dumps(reply)


async def test_a_streamed_batch_whose_sequences_end_apart_is_added_up(rig):
    await rig.start({"engine": "sglang"})
    events = [{"index": 0, **meta(4, 0, 1)}, *({"index": 1, **meta(5, 3, count)} for count in range(1, 300))]
    rig.scripts = [[STREAM_HEAD, *(chunk(sse.data_event(event)) for event in events), chunk(sse.DONE), END]]
    await rig.client.post("/generate", json={"text": ["a", "b"], "stream": True})
    assert charged(rig) == (9, 3, 300, ())


async def test_teams_that_a_gateway_names_have_a_bounded_number_of_series(rig, monkeypatch):
    monkeypatch.setattr(team_metrics, "MAX_UNLISTED_TEAMS", 2)
    await rig.start({}, listen={"team_header": "x-team"})
    for team in "abcda":
        rig.scripts = [whole({"usage": {"prompt_tokens": 10}})]
        await rig.client.post("/v1/embeddings", json={"input": "a"}, headers={"x-team": team})
        assert rig.last_record().key_name == team
    assert {labels[0]: tokens for labels, tokens in counters(rig).items()} == {"a": 20, "b": 10, "(other)": 20}
