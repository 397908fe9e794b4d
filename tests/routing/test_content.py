"""A later turn's content extends an earlier one's, however agents rewrite what engines leave out."""

import copy
import random
from itertools import pairwise

import pytest

from coordinator.core.content import FEATURES
from coordinator.routing.content import MAX_PARTS, read_content
from engine_adapters.apis import APIS
from tests.support.client import prose

MARK = {"cache_control": {"type": "ephemeral"}}


def read(route, **body):
    return read_content(APIS[route], body)


def text(words, **more):
    return {"type": "text", "text": words} | more


def image(data):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def test_a_turn_of_claude_code_extends_the_one_before():
    def turn(checksum, *messages):
        system = [text(f"x-anthropic-billing-header: cch={checksum};"), text(prose(400, 1), **MARK)]
        tools = [{"name": "read", "input_schema": {}, "defer_loading": True}]
        return read("messages", system=system, tools=tools, messages=list(messages))

    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "read", "input": {"a": 1}}]}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [text("done"), image("AAAA")]}
    asked = {"role": "user", "content": "Fix it"}
    turns = [
        turn(1, {"role": "user", "content": [text("Fix it", **MARK)]}),
        turn(2, asked, call, {"role": "user", "content": [result | MARK]}),
        turn(3, asked, call, {"role": "user", "content": [result]}, {"role": "assistant", "content": [text("Ok")]}),
        turn(4, asked, call, {"role": "user", "content": [result]}, {"role": "assistant", "content": "Ok"}, asked),
    ]
    for earlier, later in pairwise(turns):
        assert later.hashes.startswith(earlier.hashes) and later.ends.startswith(earlier.ends)
        assert later.parts > earlier.parts and later.opening == earlier.opening
    assert [each.follow_up for each in turns] == [False, True, True, True]
    assert {"tools", "deferred_tools", "tool_calls", "tool_results"} <= turns[1].features.keys() <= set(FEATURES)


def test_a_turn_of_codex_extends_the_one_before():
    body = {"instructions": prose(300), "tools": [{"type": "namespace", "name": "mcp", "tools": []}]}
    items = [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Go"}]},
        {"type": "function_call", "call_id": "1", "name": "ls", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "a.py"},
    ]
    first, second = read("responses", input="Go", **body), read("responses", input=items, **body)
    assert second.hashes.startswith(first.hashes) and second.parts == first.parts + 2
    assert "namespace_tools" in first.features and (first.follow_up, second.follow_up) == (False, True)


def test_a_deferred_tool_that_has_been_found_does_not_start_a_new_conversation():
    def turn(*tools):
        return read("messages", tools=[{"name": "read"}, *tools], messages=[{"role": "user", "content": "Go"}])

    assert turn().hashes == turn({"name": "fetch", "defer_loading": True}).hashes != turn({"name": "fetch"}).hashes


def test_reasoning_counts_by_its_text_and_not_by_its_signature():
    def of_claude_code(words, seal):
        thought = {"type": "thinking", "thinking": words, "signature": seal}
        return read("messages", messages=[{"role": "assistant", "content": [thought]}])

    def of_codex(words, seal):
        summary = [{"type": "summary_text", "text": words}]
        return read("responses", input=[{"type": "reasoning", "summary": summary, "encrypted_content": seal}])

    for turn in (of_claude_code, of_codex):
        assert turn("Hm", "A") == turn("Hm", "A" * 9000) != turn("Ah", "A")


def test_any_change_to_a_message_ends_the_shared_start():
    chance = random.Random(0)
    for _ in range(100):
        roles = ["system", *chance.choices(["user", "assistant", "tool"], k=6)]
        messages = [{"role": role, "content": prose(chance.choice([3, 90, 2500]), chance.random())} for role in roles]
        changed, at = copy.deepcopy(messages), chance.randrange(len(messages))
        place = chance.randrange(len(words := messages[at]["content"]))
        changed[at]["content"] = f"{words[:place]}é{words[place + 1 :]}"
        other = read("chat", messages=changed).hashes
        assert not other.startswith(read("chat", messages=messages[: at + 1]).hashes)
        assert not at or other.startswith(read("chat", messages=messages[:at]).hashes)


def test_an_image_counts_by_its_bytes_but_not_by_their_number():
    small, other, large = (
        read("messages", messages=[{"role": "user", "content": [text("See"), image(data)]}])
        for data in ("AAAA", "AAAB", "A" * 1_000_000)
    )
    assert small.media == (1,) and small.hashes[:8] == other.hashes[:8] and small.hashes != other.hashes
    assert small.ends == large.ends


def test_plain_prompts_share_their_start():
    start = prose(3000)
    first, second = (read("completions", prompt=start + ending) for ending in ("?", prose(9000)))
    shared = sum(first.hashes[at : at + 8] == second.hashes[at : at + 8] for at in range(0, len(first.hashes), 8))
    assert first.share(shared) > 0.9


@pytest.mark.parametrize(
    "body",
    [
        {"messages": 5},
        {"messages": [5, None]},
        {"messages": {"a": 1}},
        {"messages": [{"role": [], "content": {}}]},
        {"messages": [{"role": "user", "content": [{"type": {}}]}]},
        {"tools": "all"},
        {"tools": {"a": 1}},
    ],
)
def test_a_malformed_body_has_no_content(body):
    assert read("chat", **body) is None


def test_odd_values_and_endless_lists_are_taken():
    odd = [{"role": "assistant", "content": "\ud800", "tool_calls": [{"n": 1 << 80, "s": "\udfff"}]}]
    assert read("chat", messages=odd, prompt_cache_key="\ud800").parts == 2
    assert read("chat", messages=[{"role": "user", "content": ["a"] * 5000}] * 5000).parts == MAX_PARTS


def test_an_image_is_the_same_in_every_api_and_under_its_uuid():
    def seen(route, part, **more):
        return read(
            route, **{"input" if route == "responses" else "messages": [{"role": "user", "content": [part]}]}, **more
        ).hashes

    url = "data:image/png;base64,AAAA"
    chat = {"type": "image_url", "image_url": {"url": url}}
    plain = seen("chat", chat)
    assert plain == seen("messages", image("AAAA") | MARK)
    assert plain == seen("responses", {"type": "input_image", "image_url": url, "detail": "auto"})
    named = seen("chat", chat | {"uuid": "a"})
    assert named == seen("chat", {"type": "image_url", "image_url": None, "uuid": "a"})
    others = [
        seen("chat", chat | {"uuid": "b"}),
        seen("chat", chat, mm_processor_kwargs={"max_pixels": 9}),
        seen("chat", {"type": "image_url", "image_url": {"url": url, "detail": "low"}}),
        seen("chat", {"type": "image_url", "image_url": {"url": url, "max_dynamic_patch": 2}}),
        seen("chat", {"type": "image_url", "image_url": {"url": "data:é\ud800,AAAA"}}),
        seen("responses", {"type": "input_image", "image_url": None, "file_id": "a"}),
        seen("responses", {"type": "input_image", "image_url": None, "file_id": "b"}),
    ]
    assert len({plain, named, *others}) == 2 + len(others)


def test_documents_and_template_arguments_start_another_prompt_but_the_switch_for_thinking_does_not():
    def start(**settings):
        return read("chat", messages=[{"role": "user", "content": "Go"}], **settings).hashes[:8]

    starts = [start(documents=[{"text": name}]) for name in "ab"] + [
        start(chat_template_kwargs={"a": n}) for n in (1, 2)
    ]
    assert len({start(), *starts}) == 5
    assert start(chat_template_kwargs={"a": 1, "b": 2}) == start(chat_template_kwargs={"b": 2, "a": 1})
    assert start() == start(chat_template_kwargs={"enable_thinking": False}) == start(documents=[])


@pytest.mark.parametrize(
    "item",
    [
        {"type": "computer_call_output", "output": {"type": "computer_screenshot", "image_url": "A" * 100_000}},
        {"type": "image_generation_call", "result": "A" * 100_000},
        {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "A" * 100_000}]},
        {"type": "web_fetch_tool_result", "content": {"content": {"type": "document", "source": "A" * 100_000}}},
    ],
)
def test_base64_in_other_blocks_is_not_counted_as_text(item):
    content = read("responses", input=[{"role": "user", "content": "Go"}, item])
    assert content.size(content.parts) < 4000
