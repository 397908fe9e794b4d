"""Wherever vLLM would read a `uuid`, a tenant's is salted, or the request is refused."""

import hashlib
import json

import pytest

from coordinator.core.errors import RoutingError
from coordinator.routing import json_strings, media_names
from coordinator.routing.body import JsonBody
from coordinator.routing.media_names import salt_media_names
from coordinator.routing.request import RouteRequest

SALTED = hashlib.sha256(b"red\0uuid\x007").hexdigest()
DENSE = [{"role": "user", "content": "a"}] * 20_000


def image(name, url="data:,"):
    return {"type": "image_url", "image_url": {"url": url}, "uuid": name}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def request(route, fields):
    raw = fields if isinstance(fields, bytes) else json.dumps(fields).encode()
    return RouteRequest(route, JsonBody.parse(raw, 64), "m", edits={"cache_salt": "red"})


BODIES = {
    "sound with no type": ("chat", lambda name: {"messages": [user({"audio_url": "data:,", "uuid": name})]}),
    "after many parts": ("chat", lambda name: {"messages": [user(*["some words"] * 9000, image(name))]}),
    "long image": ("chat", lambda name: {"messages": [user(image(name, "A" * 20_000))]}),
    "tool's output": ("responses", lambda name: {"input": [{"type": "function_call_output", "output": [image(name)]}]}),
    "embedding": ("other", lambda name: {"messages": [user(image(name))]}),
    "batch of embeddings": ("other", lambda name: {"input": [[user("a")], [user("b"), user(image(name))]]}),
    "rerank": ("other", lambda name: {"query": user(image(name)), "documents": ["a", {"content": [image(name)]}]}),
}


@pytest.mark.parametrize("name", ["7", 7])
@pytest.mark.parametrize("case", BODIES)
async def test_a_name_is_salted_once_and_nothing_else_changes(case, name):
    route, body = BODIES[case]
    asked = request(route, body(name) | {"model": "m"})
    for _ in range(2):
        await salt_media_names(asked)
    assert json.loads(asked.body.raw) == asked.body.fields == body(SALTED) | {"model": "m"}
    assert json.loads(asked.body.edited({"model": "n"})) == body(SALTED) | {"model": "n"}


async def test_a_uuid_in_a_tool_or_its_arguments_is_left_alone():
    call = {"type": "tool_use", "id": "1", "name": "f", "input": {"uuid": "7", "content": [{"uuid": "7"}]}}
    asked = request("messages", {"messages": [user(call, image(None))], "tools": [{"input_schema": {"uuid": {}}}]})
    before = asked.body
    await salt_media_names(asked)
    assert asked.body is before


@pytest.mark.parametrize(("url", "more"), [("A" * (3 << 20), {}), ("data:,", {"x": DENSE})], ids=["long", "dense"])
async def test_a_name_is_salted_beside_a_value_that_was_not_built(url, more, monkeypatch):
    monkeypatch.setattr(json_strings, "MAX_TEXT_BYTES", 2 << 20)
    asked = request("chat", {"messages": [user(image("7", url), "é")]} | more)
    await salt_media_names(asked)
    assert not asked.body.is_whole
    assert json.loads(asked.body.raw) == {"messages": [user(image(SALTED, url), "é")]} | more


@pytest.mark.parametrize("key", [b'"uuid"', rb'"\u0075u\u0069d"'])
async def test_messages_that_were_not_built_are_refused_only_if_they_have_a_name(key, monkeypatch):
    raw = json.dumps({"messages": [*DENSE, user(image("7"))]}).encode().replace(b'"uuid"', key)
    monkeypatch.setattr(media_names, "_SEARCHED_AT_ONCE_BYTES", raw.index(key) - raw.index(b"[") + 1)
    with pytest.raises(RoutingError, match=r'"messages" for its "uuid"s') as refusal:
        await salt_media_names(request("chat", raw))
    assert refusal.value.code == "json_too_large"
    asked = request("chat", raw.replace(key, b'"name"'))
    await salt_media_names(asked)
    assert asked.has_salted_names and not asked.body.is_whole
