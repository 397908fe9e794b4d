"""Requests that could cost other clients more than their sender."""

import asyncio
import errno
import gc
import json

import pytest

from coordinator.routing import prompts
from coordinator.routing.body import JsonBody
from coordinator.tokenizer.backend import TokenizerBackend
from tests.proxy.wire import STREAMED, completion, stream, text_of, whole

ANSWER = whole(completion("a", "stop"))
DENSE = json.dumps({"a": [[]] * 30_000})


async def test_the_limit_on_values_can_be_set(rig):
    await rig.start(listen={"max_json_values": 200_000})
    reply = await rig.client.post("/v1/completions", json={"prompt": "hi", "x": [1] * 300_000})
    assert (reply.status_code, reply.json()["error"]["code"]) == (413, "json_too_large")
    assert "max_json_values" in reply.text
    assert not rig.requests


async def test_of_many_tiny_prompts_only_the_longest_is_tokenized(rig, monkeypatch):
    await rig.start()
    encoded, encode = [], TokenizerBackend.encode
    monkeypatch.setattr(TokenizerBackend, "encode", lambda self, texts: encoded.extend(texts) or encode(self, texts))
    rig.scripts, batch = [ANSWER], ["a"] * 5000 + ["the longest"] + ["b"] * 5000
    assert (await rig.client.post("/v1/completions", json={"prompt": batch})).status_code == 200
    assert encoded == ["the longest"]
    assert rig.requests == [{"prompt": batch}]
    assert rig.last_record().prompt_tokens == 10_002


@pytest.mark.parametrize(("path", "key"), [("/v1/completions", "prompt"), ("/v1/embeddings", "input")])
async def test_padding_is_not_booked_as_prefill(rig, path, key):
    await rig.start({"token_source": "none"})
    rig.scripts = [ANSWER]
    await rig.client.post(path, content=json.dumps({key: "hi there", "pad": "x" * 280_000}) + " " * 100_000)
    assert rig.last_record().prompt_tokens == 2


async def test_a_body_too_large_to_tokenize_is_served_by_load(rig, monkeypatch):
    monkeypatch.setattr(prompts, "MAX_TOKENIZED_BYTES", 1000)
    await rig.start()
    rig.scripts = [ANSWER]
    reply = await rig.client.post("/v1/completions", json={"prompt": "word " * 400})
    assert (reply.status_code, reply.headers["x-kv-reason"], rig.last_record().prompt_tokens) == (200, "no_tokens", 500)


@pytest.mark.parametrize(
    ("make", "most_tokens"),
    [
        (lambda: [{"role": "user", "content": "a"}] * 23_000, 300_000),
        (lambda: [{"role": "user", "content": "hi", "pad": [{"a": "bcdefghijklm"}] * 30_000}], 32),
        (lambda: [{"role": "user", "content": "word " * 900_000 + "🌊"}], 1_200_000),
        (lambda: [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": DENSE}}]}], 40_000),
    ],
    ids=["tiny messages", "dense padding", "one emoji", "dense arguments"],
)
async def test_a_chat_that_is_dear_to_render_reaches_the_engine_untokenized(rig, monkeypatch, make, most_tokens):
    await rig.start()
    encoded, encode = [], TokenizerBackend.encode
    monkeypatch.setattr(TokenizerBackend, "encode", lambda self, texts: encoded.extend(texts) or encode(self, texts))
    rig.scripts, body = [ANSWER], {"messages": make()}
    assert (await rig.client.post("/v1/chat/completions", json=body)).status_code == 200
    assert (rig.requests == [body], len(encoded)) == (True, 0)
    assert 0 < rig.last_record().prompt_tokens <= most_tokens


async def test_our_own_shortage_of_files_is_not_held_against_an_engine(rig, monkeypatch):
    async def no_files(*_, **__):
        raise OSError(errno.EMFILE, "Too many open files")

    await rig.start()
    await rig.client.get("/health")
    monkeypatch.setattr(asyncio.get_running_loop(), "create_connection", no_files)
    reply = await rig.client.post("/v1/completions", json=STREAMED)
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "overloaded")
    assert "Too many open files" in reply.text
    assert not any(rank.failed for rank in rig.proxy.engines.take_activity([]))


@pytest.mark.parametrize("kind", [b"application/json", b"text/event-stream"])
async def test_an_empty_200_is_tried_again(rig, kind):
    await rig.start()
    rig.scripts = [[b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\ncontent-length: 0\r\n\r\n" % kind], stream("b")]
    assert text_of(await rig.client.post("/v1/completions", json=STREAMED)) == "b"


async def test_a_body_is_freed_with_its_request_and_waits_for_no_collection(rig):
    await rig.start()
    large = {"prompt": "word " * 5000, "marker": 1}
    cases = {
        "whole": (large, [ANSWER]),
        "streamed": (large | {"stream": True}, [stream("a")]),
        "unknown model": (large | {"model": "absent"}, []),
        "not tokenized": (large | {"prompt": ["a" * 20_000, 1]}, [ANSWER]),
    }
    gc.disable()
    try:
        for name, (body, rig.scripts) in cases.items():
            await rig.client.post("/v1/completions", json=body)
            await rig.until(lambda: not rig.http.held_bytes)
            kept = [each for each in gc.get_objects() if type(each) is JsonBody and "marker" in each.fields]
            assert not kept, name
    finally:
        gc.enable()
