"""Streams with reasoning, tools or images: what the next engine is asked, and what is refused."""

import asyncio
import json
import time

import pytest

from bench.chaos.cuts.model import write_reasoning_model
from bench.renderers.__main__ import digest
from bench.renderers.models import OWN_TEMPLATES, renderer_for
from coordinator.config.schema import ModelConfig
from coordinator.core.fleet import Instance
from coordinator.proxy.continuation.chat_body import chat_body
from coordinator.proxy.continuation.chat_writer import SentOutput
from coordinator.proxy.continuation.prefill import Prefill
from coordinator.proxy.continuation.stream_writer import Original
from coordinator.proxy.forwarding.call_hold import CallHold
from coordinator.proxy.http import sse
from coordinator.tokenizer.model import ModelTokenizer
from engine_adapters.apis import APIS, CHAT
from engine_adapters.chat.dialects import dialect_name, dialect_of
from engine_adapters.chat.renderer import ChatRenderer
from engine_adapters.chat.unfinished import ReasoningMarks, reasoning_marks
from tests.engine_adapters.recorded import RELEASES, accepted_requests
from tests.proxy.wire import END, STREAM_HEAD, chunk, completion, events_of, whole
from tests.tokenizer.families import byte_renderer

TOOLS = [{"type": "function", "function": {"name": "read", "parameters": {}}}]
ASK = {"messages": [{"role": "user", "content": "Hi"}], "stream": True, "max_tokens": 100}
SCHEMA = {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {}}}}
SGLANG = {"engine": "sglang", "version": "0.5.23", "dialect": dialect_name("sglang", "0.5.23")}
OLD_VLLM = {"version": "0.23.0", "dialect": dialect_name("vllm", "0.23.0")}
CALL = {"index": 0, "id": "call_1", "function": {"name": "read", "arguments": '{"a":'}}
BEGUN_RESPONSE = (
    {"type": "response.created", "response": {"id": "resp_1"}},
    {"type": "response.output_item.added", "output_index": 0, "item": {"id": "rs_1", "type": "reasoning"}},
    {"type": "response.reasoning_summary_part.added", "summary_index": 0},
    {"type": "response.reasoning_summary_text.delta", "delta": "Hm"},
)


@pytest.fixture(scope="module")
def loaded_tokenizer(smol_tokenizer, tmp_path_factory):
    folder = write_reasoning_model(smol_tokenizer, tmp_path_factory.mktemp("reasoning"))
    return ModelTokenizer.load(ModelConfig(tokenizer=str(folder)))


def said(finish_reason=None, **delta):
    return {"id": "c", "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def called(name, arguments, index=0):
    return said(
        tool_calls=[{"index": index, "id": f"call_{index}", "function": {"name": name, "arguments": arguments}}]
    )


def broken(*events):
    return [STREAM_HEAD, *(chunk(sse.data_event(event)) for event in events), None]


def finished(*events, reason="stop"):
    return [*broken(*events, said(reason))[:-1], chunk(sse.DONE), END]


def joined(reply, key):
    return "".join(choice["delta"].get(key) or "" for event in events_of(reply) for choice in event.get("choices", ()))


def named_events(reply):
    return [fields for fields in map(sse.payload, sse.each_event(reply.content)) if fields]


async def test_open_reasoning_goes_as_ids_where_the_template_would_close_it(rig, loaded_tokenizer):
    await rig.start()
    rig.scripts = [broken(said(reasoning="\nFirst")), finished(said(reasoning=" this\n"), said(content="Done"))]
    reply = await rig.client.post("/v1/chat/completions", json=ASK | {"seed": 5})
    assert (joined(reply, "reasoning"), joined(reply, "content")) == ("\nFirst this\n", "Done")
    rest = rig.requests[1]
    prompt = loaded_tokenizer.renderer.decode(rest["kv_transfer_params"]["prompt_token_ids"], skip_special_tokens=False)
    assert prompt == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n<think>\nFirst"
    assert (rest["max_tokens"], rest["seed"]) == (97, 5)


@pytest.mark.parametrize(
    ("instance", "final"),
    [
        (OLD_VLLM, {"reasoning_content": "Hm", "content": "So "}),
        (SGLANG, {"content": "<think>\nHm\n</think>\n\nSo "}),
    ],
)
async def test_text_after_reasoning_goes_as_a_final_message(rig, instance, final):
    await rig.start(instance, instance)
    rig.scripts = [broken(said(reasoning_content="Hm"), said(content="So ")), finished(said(content="it is"))]
    assert joined(await rig.client.post("/v1/chat/completions", json=ASK), "content") == "So it is"
    assert rig.requests[1]["messages"] == [*ASK["messages"], {"role": "assistant", **final}]
    assert rig.requests[1]["continue_final_message"]


async def test_reasoning_that_a_parser_dropped_as_blank_is_written_back(rig):
    await rig.start()
    rig.scripts = [broken(said(content="\n\nSo")), finished(said(content=" it is"))]
    reply = await rig.client.post("/v1/chat/completions", json=ASK | {"tools": TOOLS})
    assert joined(reply, "content") == "\n\nSo it is"
    assert rig.requests[1]["messages"][-1] == {"role": "assistant", "reasoning_content": "", "content": "\n\nSo"}


@pytest.mark.parametrize(
    ("first", "more"),
    [
        (said(role="assistant"), {}),
        (said(content="So"), {"messages": [{"role": "system", "content": "", "tools": TOOLS}, *ASK["messages"]]}),
    ],
    ids=["no output shows yet whether the engine parses", "a message brings the tools"],
)
async def test_what_may_need_a_parser_never_goes_on_as_a_completion(rig, first, more):
    await rig.start()
    rig.scripts = [broken(first), finished(said(content="!"))]
    assert joined(await rig.client.post("/v1/chat/completions", json=ASK | more), "content").endswith("!")
    assert rig.heads[1].startswith(b"POST /v1/chat/completions ")


async def test_a_chat_that_brings_its_own_ids_goes_on_from_them(rig, loaded_tokenizer):
    await rig.start(SGLANG, SGLANG)
    rig.scripts = [broken(said(content="So")), finished(said(content=" it is"))]
    await rig.client.post("/v1/chat/completions", json=ASK | {"tools": TOOLS, "input_ids": [5, 6]})
    assert rig.requests[1]["input_ids"] == [5, 6, *loaded_tokenizer.encode_continuation("So")]


@pytest.mark.parametrize(("limit", "asked"), [(20, 19), (200, None)])
async def test_a_limit_that_the_context_would_reach_first_is_left_to_the_engine(rig, limit, asked):
    await rig.start(*[SGLANG | {"max_model_len": 202}] * 2)
    rig.scripts = [broken(said(content="So")), finished()]
    await rig.client.post("/v1/chat/completions", json=ASK | {"tools": TOOLS, "input_ids": [5, 6], "max_tokens": limit})
    assert rig.requests[1].get("max_tokens") == asked


async def test_a_message_that_breaks_twice_inside_characters_and_calls_is_one_reply(rig):
    await rig.start({}, {}, {})
    half = {"type": "content_block_delta", "index": 0, "delta": {"type": "thinking_delta", "thinking": "潮"}}
    begun = broken(
        {"type": "message_start"},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "thinking"}},
        half,
    )
    begun.insert(-1, chunk(b"data: " + json.dumps(half, ensure_ascii=False).encode()[:-4]))
    second = broken(said(reasoning="水"), said(content="🌊"), called("read", '{"a": "WRONG'))
    rig.scripts = [begun, second, finished(said(content="!"), called("read", '{"a": "é"}'), reason="tool_calls")]
    body = ASK | {"tools": [{"name": "read", "input_schema": {}}], "stop_sequences": ["END"]}
    events = named_events(await rig.client.post("/v1/messages", json=body))
    deltas = [event["delta"] for event in events if event["type"] == "content_block_delta"]
    wholes = ["".join(delta.get(key, "") for delta in deltas) for key in ("thinking", "text", "partial_json")]
    assert (wholes, events[-2]["delta"]["stop_reason"]) == (["潮水", "🌊!", '{"a": "é"}'], "tool_use")
    final = {"role": "assistant", "reasoning_content": "潮水", "content": "🌊"}
    assert (rig.requests[2]["messages"][-1], rig.requests[2]["stop"]) == (final, ["END"])


@pytest.mark.parametrize(
    ("calls", "reason", "expected"),
    [
        ([("a", "1", "")], "tool_calls", [("a", "{}", "completed")]),
        ([("a", "1", "{}"), ("a", "2", "{}")], "tool_calls", [("a", "{}", "completed")] * 2),
        ([("a", "1", "{"), ("a", "1", '"b"'), (None, "3", ":1}")], "tool_calls", [("a", '{"b":1}', "completed")]),
        ([("a", "1", ""), ("b", "2", '{"c')], "length", [("a", "{}", "completed"), ("b", '{"c', "incomplete")]),
    ],
    ids=["no arguments", "one index for two", "pieces of one", "cut off by the limit"],
)
async def test_each_call_has_valid_arguments_or_says_that_it_is_incomplete(rig, calls, reason, expected):
    await rig.start()
    pieces = [{"index": 0, "id": id_, "function": {"name": name, "arguments": text}} for name, id_, text in calls]
    rig.scripts = [broken(*BEGUN_RESPONSE), finished(*(said(tool_calls=[each]) for each in pieces), reason=reason)]
    events = named_events(await rig.client.post("/v1/responses", json={"input": "Hi", "stream": True}))
    _, *items = events[-1]["response"]["output"]
    assert [(item["name"], item["arguments"], item["status"]) for item in items] == expected


async def test_calls_are_held_for_tools_that_come_as_an_item_and_are_chosen_by_a_short_name(rig):
    await rig.start()
    tools = [{"type": "namespace", "name": "files", "tools": [{"type": "function", "name": "read", "parameters": {}}]}]
    body = {
        "input": [{"type": "additional_tools", "role": "developer", "tools": tools}, *ASK["messages"]],
        "tool_choice": {"type": "function", "name": "read"},
        "stream": True,
    }
    call = {"type": "response.output_item.added", "output_index": 1, "item": {"type": "function_call", "id": "WRONG"}}
    has_reasoning = asyncio.Event()
    begun = [*broken(*BEGUN_RESPONSE)[:-1], has_reasoning, *broken(call)[1:]]
    rig.scripts = [begun, finished(called("files__read", "{}"))]
    async with rig.client.stream("POST", "/v1/responses", json=body) as reply:
        has_reasoning.set()
        await reply.aread()
    assert b"WRONG" not in reply.content
    assert named_events(reply)[-1]["response"]["output"][1]["namespace"] == "files"
    assert rig.requests[1]["tool_choice"] == {"type": "function", "function": {"name": "files__read"}}


@pytest.mark.parametrize("template", ["as-strings", "as-parts"])
@pytest.mark.parametrize("release", RELEASES)
def test_an_agents_request_has_the_same_prompt_as_a_chat(release, template):
    renderer, name = renderer_for(template, OWN_TEMPLATES[template]), dialect_name(*release.split(), True)
    dialect = dialect_of(name)
    for at, route, body, expected in accepted_requests(release, template):
        chat = chat_body(Original(APIS[route], body, [], None, None, dialect, 0), renderer.traits(dialect))
        # No request can keep vLLM's chat route from putting an earlier call's arguments before its name.
        if not (route == "responses" and dialect.arguments_first and any("tool_calls" in m for m in chat["messages"])):
            assert digest(renderer.encode("chat", chat, name)[0]) == expected, f"{route} #{at}"


async def test_ids_and_a_hand_off_share_their_field(rig):
    await rig.start({"role": "prefill"}, {"role": "decode"})
    prefilled = whole(completion("a", "length") | {"kv_transfer_params": {"remote_engine_id": "p"}})
    rig.scripts = [prefilled, broken(said(reasoning="Hm")), prefilled, finished(said(reasoning="m"))]
    assert joined(await rig.client.post("/v1/chat/completions", json=ASK), "reasoning") == "Hmm"
    prefill, decode = (request["kv_transfer_params"] for request in rig.requests[2:])
    assert (prefill["do_remote_decode"], decode["remote_engine_id"]) == (True, "p")
    assert prefill["prompt_token_ids"] == decode["prompt_token_ids"] != []


async def test_a_grammar_is_kept_if_only_reasoning_had_been_sent(rig):
    await rig.start()
    rig.scripts = [broken(said(reasoning="Hm")), finished(said(content="{}"))]
    assert joined(await rig.client.post("/v1/chat/completions", json=ASK | SCHEMA), "content") == "{}"
    assert rig.requests[1]["response_format"] == SCHEMA["response_format"]


@pytest.mark.parametrize(
    ("instance", "more", "first", "second", "why"),
    [
        ({}, SCHEMA, [said(content="{")], None, "structured output"),
        (OLD_VLLM, {}, [said(reasoning="Hm")], None, "nor as token ids"),
        ({}, {"tools": TOOLS, "include_reasoning": False}, [said(content="So")], None, "kept from the client"),
        ({}, {"include_reasoning": False}, [said(content="So")], None, "kept from the client"),
        ({}, {}, [said(content="So"), said(reasoning="Hm")], None, "after its text"),
        ({}, {}, [said(reasoning="Hm")], [said(content="WRONG</think>So")], "parser does not begin"),
        ({}, {}, [said(reasoning="Hm"), said(content="So")], [said(reasoning="WRONG")], "parser does not begin"),
        ({}, {}, [said(reasoning="Hm")], [said(reasoning="WRONG") | {"usage": {"prompt_tokens": 3}}], "ignored the"),
    ],
)
async def test_what_cannot_be_continued_soundly_ends_with_its_reason(rig, instance, more, first, second, why):
    await rig.start(instance, instance)
    rig.scripts = [broken(*first)] + ([finished(*second)] if second else [])
    reply = await rig.client.post("/v1/chat/completions", json=ASK | more)
    error = events_of(reply)[-1]["error"]
    assert (error["code"], why in error["message"]) == ("stream_broken", True), error
    assert b"WRONG" not in reply.content
    assert len(rig.requests) == 1 + bool(second)


async def test_a_message_with_an_image_goes_on_as_a_chat_with_that_image(rig):
    await rig.start(SGLANG, SGLANG)
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    body = ASK | {"messages": [{"role": "user", "content": [image, {"type": "text", "text": "What?"}]}]}
    begun = broken(
        {"type": "message_start"},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text"}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "A"}},
    )
    usage = {"usage": {"prompt_tokens": 901, "completion_tokens": 1}}
    rig.scripts = [begun, finished(said(content=" big") | usage, said(content=" cat"))]
    *_, delta, _, ending, _ = named_events(await rig.client.post("/v1/messages", json=body))
    assert (delta["delta"]["text"], ending["usage"]) == (" cat", {"input_tokens": 900, "output_tokens": 3})
    asked, final = rig.requests[1]["messages"]
    assert asked["content"][0] == {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    assert final == {"role": "assistant", "content": "A"}


async def test_a_response_goes_on_with_its_summary_and_with_codexs_kinds_of_tool(rig):
    await rig.start()
    tools = [
        {"type": "custom", "name": "apply_patch"},
        {"type": "namespace", "name": "files", "tools": [{"type": "function", "name": "read", "parameters": {}}]},
        {"type": "tool_search", "execution": "client"},
    ]
    begun = broken(*BEGUN_RESPONSE)
    calls = [("apply_patch", '{"input": "+a"}'), ("files__read", "{}"), ("tool_search", '{"query": "q"}')]
    rig.scripts = [begun, finished(said(reasoning="m"), *(called(*call, n) for n, call in enumerate(calls)))]
    events = named_events(await rig.client.post("/v1/responses", json={"input": "Hi", "tools": tools, "stream": True}))
    assert [event["type"].removeprefix("response.") for event in events[4:8]] == [
        *("reasoning_summary_text.delta", "reasoning_summary_text.done"),
        *("reasoning_summary_part.done", "output_item.done"),
    ]
    reasoning, patch, read, search = events[-1]["response"]["output"]
    assert reasoning["summary"] == [{"type": "summary_text", "text": "Hmm"}]
    assert {"type": "custom_tool_call", "name": "apply_patch", "input": "+a"}.items() <= patch.items()
    assert {"type": "function_call", "namespace": "files", "name": "read", "arguments": "{}"}.items() <= read.items()
    assert {"type": "tool_search_call", "arguments": {"query": "q"}, "call_id": "call_2"}.items() <= search.items()
    assert [tool["function"]["name"] for tool in rig.requests[1]["tools"]] == [name for name, _ in calls]


async def test_a_held_call_leaves_the_stream_alive_and_then_arrives_byte_for_byte(rig):
    await rig.start(listen={"keep_alive_seconds": 1})
    text, call = (sse.data_event(event) for event in (said(content="So"), said(tool_calls=[CALL])))
    has_text, may_end = asyncio.Event(), asyncio.Event()
    rig.scripts = [[STREAM_HEAD, chunk(text), has_text, chunk(call), may_end, *finished(reason="tool_calls")[1:]]]
    async with rig.client.stream("POST", "/v1/chat/completions", json=ASK | {"tools": TOOLS}) as reply:
        pieces = reply.aiter_bytes()
        assert await anext(pieces) == text
        has_text.set()
        (stream,) = rig.proxy.app._forwarder._streams
        await rig.until(lambda: stream._exchange.is_withholding)
        stream._exchange.source.moved = True
        stream.sweep(time.monotonic() + 2, 1)
        assert sse.only_comments(await anext(pieces))
        may_end.set()
        assert call in b"".join([piece async for piece in pieces])


async def test_a_call_that_was_not_held_ends_with_an_error(rig):
    await rig.start(retries={"hold_tool_calls_seconds": 0})
    rig.scripts = [broken(said(content="So"), said(tool_calls=[CALL]))]
    *_, call, last = events_of(await rig.client.post("/v1/chat/completions", json=ASK | {"tools": TOOLS}))
    assert call["choices"][0]["delta"]["tool_calls"] == [CALL]
    assert "part of a tool call had been sent" in last["error"]["message"]


async def test_the_calls_of_an_engine_that_has_frozen_stay_held_so_that_they_can_be_written_again(rig):
    await rig.start(retries={"hold_tool_calls_seconds": 0.01})
    never = asyncio.Event()
    rig.scripts = [[*broken(called("WRONG", "{"))[:-1], never], finished(called("read", "{}"))]
    asking = asyncio.create_task(rig.client.post("/v1/chat/completions", json=ASK | {"tools": TOOLS}))
    await rig.until(lambda: any(each._exchange.is_withholding for each in rig.proxy.app._forwarder._streams))
    await asyncio.sleep(0.05)
    for seconds in (0, 121):
        rig.proxy.engines.sweep(time.monotonic() + seconds)
    content = (await asking).content
    never.set()
    assert (b"WRONG" in content, b'"read"' in content) == (False, True)


def test_a_hold_begins_at_the_call_and_ends_with_its_time():
    text, call = sse.data_event(said(content=json.dumps(CALL))), sse.data_event(said(tool_calls=[CALL]))
    hold = CallHold(CHAT, seconds=60)
    sent = [(text, 0), (text + call, 1), (text, 60), (call, 61), (call, 62)]
    assert [hold.sift(*each) for each in sent] == [text, text, b"", call + text + call, call]
    assert CallHold(CHAT, seconds=60).sift(text + call, 0) == b""


def test_a_space_that_the_template_writes_after_the_role_is_not_written_twice():
    turns = "{% for m in messages %}{{ m.role }}: {{ m.content }}|{% endfor %}"
    renderer = byte_renderer(turns + "{{ 'assistant:' if add_generation_prompt }}")
    instance = Instance(id="a", url="http://a", model="m", ranks=(), block_size=16, **OLD_VLLM)
    sent = SentOutput()
    sent.add_text(" A cat")
    original = Original(CHAT, ASK, [], renderer.encode_text, instance.profile, dialect_of(instance.dialect), 9)
    assert Prefill(original, ASK, renderer, sent).edits_for(instance)["messages"][-1]["content"] == "A cat"


def test_a_format_written_in_code_shows_its_marks_too(dsv4_tokenizer):
    chat = {"messages": ASK["messages"], "tools": TOOLS, "chat_template_kwargs": {"thinking": True}}
    renderer = ChatRenderer.load(dsv4_tokenizer)
    for engine in ("vllm", "sglang"):
        marks = reasoning_marks(renderer, chat, dialect_of(dialect_name(engine, None)))
        assert (marks.written("Hm", ""), marks.written("Hm", "So")) == ("Hm", "Hm</think>So")


@pytest.mark.parametrize(
    ("reasoning", "text", "end"),
    [("Hm", "So", "\n\nSo"), ("\nHm\n", "\n\nSo", "\n\nSo"), ("\nHm\n", "\n", "\n"), ("Hm", " ", "\n\n ")],
)
def test_white_space_beside_a_mark_is_written_once_whether_or_not_the_parser_kept_it(reasoning, text, end):
    assert ReasoningMarks("<think>\n", "\n</think>\n\n").written(reasoning, text) == f"<think>\nHm\n</think>{end}"
