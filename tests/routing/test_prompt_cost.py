"""Requests that are dear to render, to hash or to edit. What ordinary clients bring must not be taken for one."""

import json

import pytest

from coordinator.core.errors import RoutingError
from coordinator.routing import prompt_cost
from coordinator.routing.body import JsonBody
from coordinator.routing.field_limits import check_fields
from engine_adapters.apis import APIS
from engine_adapters.chat.arguments import ArgumentReader
from engine_adapters.chat.errors import RenderError

MIB = 1 << 20


def user(content):
    return {"role": "user", "content": content}


def call(arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


def image(size):
    return {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * size}}


def tool(parameters):
    return {"type": "function", "function": {"name": "f", "parameters": parameters}}


CHATS = {
    "ascii": (lambda: {"messages": [user("a" * MIB)] * 15}, None, True),
    "a million tokens and an emoji": (lambda: {"messages": [*[user("—" * 10_000)] * 400, user("🌊")]}, None, True),
    "screenshots and an emoji": (lambda: {"messages": [user([image(5 * MIB)] * 5 + ["🌊"])]}, None, True),
    "many biases": (lambda: {"messages": [], "logit_bias": dict.fromkeys(map(str, range(50_000)), 1)}, None, True),
    "an emoji in another message": (lambda: {"messages": [user("a" * 5 * MIB), user("🌊")]}, "characters", True),
    "an emoji in arguments": (lambda: {"messages": [user("a" * 5 * MIB), call(json.dumps("🌊"))]}, "characters", True),
    "an emoji in each message": (lambda: {"messages": [user("a" * MIB + "🌊")] * 3}, "emoji", True),
    "a tool that poses as an image": (lambda: {"tools": [tool({"image": "a" * 5 * MIB, "é": 1})]}, "characters", True),
    "huge tools": (lambda: {"tools": [tool({"a": "潮" * MIB})] * 5}, "characters", False),
    "long calls": (lambda: {"messages": [call("a" * MIB)] * 5}, "tools and calls", True),
    "floats": (lambda: {"tools": [tool({"enum": [3e300] * 40_000})]}, "numbers", False),
    "long integers": (lambda: {"tools": [tool({"enum": [10**4000] * 200})]}, "numbers", False),
}


@pytest.mark.parametrize("name", CHATS)
def test_what_a_chat_can_afford(name):
    make, limit, can_hash = CHATS[name]
    cost = prompt_cost.measure(APIS["chat"], make())
    assert cost.can_hash == can_hash
    assert limit in cost.why_not_tokenized if limit else cost.why_not_tokenized is None


def test_a_plain_prompt_is_held_to_the_limit_on_emoji_but_not_to_that_on_numbers():
    def why_not(prompt):
        return prompt_cost.measure(APIS["completions"], {"prompt": prompt}).why_not_tokenized

    assert "emoji" in why_not("a" * 3 * MIB + "🌊")
    assert [why_not(prompt) for prompt in ("a" * 3 * MIB + "潮", "a" * MIB + "🌊", [300] * MIB)] == [None] * 3


def checked(route, fields):
    body = JsonBody.parse(json.dumps(fields, separators=(",", ":")).encode(), 128)
    check_fields(APIS[route], body, 16_384)
    return body


@pytest.mark.parametrize(
    ("route", "name", "make"),
    [
        ("chat", "vllm_xargs", lambda: {"kv_transfer_params": 1, "x": [{"a": "bcdefghijklm"}] * 30_000}),
        ("chat", "stream_options", lambda: {"x": [0.5] * 20_000}),
        ("chat", "cache_salt", lambda: "a" * 2 * MIB),
        ("chat", "rid", lambda: [10**4000] * 300),
        ("completions", "prompt", lambda: [[["abcdefghij"] * 9]] * 16_000),
        ("other", "input", lambda: ["abcdefghij"] * 250_000),
        ("generate", "logprob_start_len", lambda: [1] * 20_000),
    ],
)
def test_a_field_that_is_counted_or_edited_is_refused_by_name_if_it_is_huge(route, name, make):
    with pytest.raises(RoutingError, match=f'"{name}"') as refusal:
        checked(route, {name: make()})
    assert refusal.value.code == "json_too_large"


def test_full_batches_are_within_the_limits():
    names, settings = [f"request-{number}" for number in range(16_384)], {"temperature": 0, "max_new_tokens": 1}
    texts = [f"What is the {name} about? Answer in a word." for name in names]
    assert checked("generate", {"text": texts, "rid": names, "sampling_params": [settings] * 16_384}).is_whole
    assert checked("other", {"input": ["a b"] * 2048}).is_whole
    assert checked("other", {"input": [[300, 301]] * 2048}).is_whole


def test_dense_arguments_are_refused_across_calls_but_a_dense_file_in_them_is_text():
    dense = json.dumps({"a": [[[]]] * 150})
    reader, written = ArgumentReader(), {"path": "a.json", "content": dense + '\\"'}
    assert all(reader.decode(json.dumps(written)) == written for _ in range(1000))
    reader = ArgumentReader()
    with pytest.raises(RenderError, match="values"):
        for _ in range(200):
            assert reader.decode(dense) == json.loads(dense)
    with pytest.raises(RenderError, match="characters"):
        ArgumentReader().decode(json.dumps({"a": "x" * MIB}))
