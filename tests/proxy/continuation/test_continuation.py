import json

import pytest
from anthropic.types import RawMessageStreamEvent
from msgspec.structs import replace
from pydantic import TypeAdapter

from coordinator.core.fleet import Instance, Rank
from coordinator.proxy.continuation.eligibility import obstacle
from coordinator.proxy.continuation.resume import (
    SPARE_CONTEXT_TOKENS,
    StreamContinuation,
    WholeContinuation,
    with_sampling_defaults,
)
from coordinator.proxy.continuation.stream_writer import NotContinuable, Original
from coordinator.proxy.continuation.writers import writer_for
from coordinator.proxy.http import sse
from engine_adapters.apis import APIS
from engine_adapters.chat.dialects import WORKER_DIALECT, dialect_of
from engine_adapters.engines import profile_of

INSTANCE = Instance(id="a", url="http://a", model="m", ranks=(Rank(0, 0),), block_size=16)
PLACE = {"item_id": "msg_1", "output_index": 0, "content_index": 0}
ITEM_ADDED = {"type": "response.output_item.added", "output_index": 0, "item": {"id": "msg_1", "type": "message"}}
PART_ADDED = {"type": "response.content_part.added", **PLACE}


def encode(text):
    return list(text.encode())


def original(route, body, prompt_ids, profile=INSTANCE.profile, context=None):
    dialect = dialect_of(WORKER_DIALECT)
    return Original(APIS[route], body, prompt_ids, encode, profile, dialect, len(prompt_ids), max_model_len=context)


def continued(original, transcript):
    return StreamContinuation(original, writer_for(original, transcript))


def stream(*events):
    return b"".join(map(sse.data_event, events))


def chat_chunk(finish_reason=None, **delta):
    return {"id": "chat-1", "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def completion(text, finish_reason=None):
    return {"id": "other", "choices": [{"text": text, "finish_reason": finish_reason}]}


def usage(tokens):
    return {"choices": [], "usage": {"completion_tokens": tokens, "prompt_tokens_details": {"cached_tokens": 4}}}


def parsed(events):
    return [fields for fields in map(sse.payload, sse.each_event(events)) if fields]


@pytest.mark.parametrize(
    ("sent_ids", "kept_ids"),
    [([500, 99], [500, 99]), ([500, 99, 100], [500, 99]), ([120, 99], [97, 98, 99])],
    ids=["equal", "text lags", "other text"],
)
def test_generate_goes_on_from_the_engines_ids_if_they_spell_its_text(sent_ids, kept_ids):
    def event(text, ids):
        return {"text": text, "output_ids": ids, "meta_info": {"completion_tokens": len(ids)}}

    asked = original("generate", {"sampling_params": {"max_new_tokens": 9}}, [1])
    writer = writer_for(asked, stream(event("ab", [500]), event("abc", sent_ids)))
    writer.match_ids_to_text(lambda ids: "".join("ab" if each == 500 else chr(each) for each in ids))
    rest = StreamContinuation(asked, writer)
    body = rest.next_body()
    assert (body["prompt"], body["max_tokens"]) == ([1, *kept_ids], 9 - len(kept_ids))
    assert parsed(rest.translate(stream(completion("d")))) == [event("abcd", [*kept_ids, 100])]


@pytest.mark.parametrize("early_bytes", [1, 2, 3])
def test_incremental_generate_repeats_no_id_after_a_cut_inside_a_character(early_bytes):
    def event(text, ids, count):
        return {"text": text, "output_ids": ids, "meta_info": {"completion_tokens": count}}

    begun = [event("a", [97], 1), event("b", [98], 2), event("", encode("🌊")[:early_bytes], 2 + early_bytes)]
    asked = original("generate", {}, [1])
    writer = writer_for(asked, stream(*begun))
    writer.match_ids_to_text(lambda ids: bytes(ids).decode(errors="replace"))
    rest = StreamContinuation(asked, writer)
    assert rest.next_body()["prompt"] == [1, 97, 98]
    events = begun + parsed(rest.translate(stream(completion(""), completion("🌊"), completion("🌊"))))
    assert "".join(each["text"] for each in events) == "ab🌊🌊"
    assert [token for each in events for token in each["output_ids"]] == encode("ab🌊🌊")
    assert events[-1]["meta_info"]["completion_tokens"] == 10


def test_a_chat_that_breaks_twice_has_one_id_and_exact_counts():
    body = {"max_tokens": 6, "min_tokens": 3, "temperature": 0, "stream_options": {"include_usage": True}}
    rest = continued(original("chat", body, [1, 2, 3]), stream(chat_chunk(role="x"), chat_chunk(content="ab")))
    first = rest.next_body()
    assert (first["prompt"], first["max_tokens"], first["min_tokens"]) == ([1, 2, 3, 97, 98], 4, 1)
    sent = rest.translate(stream(completion("c")))
    assert rest.next_body()["max_tokens"] == 3
    sent += rest.translate(stream(completion("def", "length"), usage(3)) + sse.DONE) + rest.last_events()
    *chunks, last = parsed(sent)
    assert {each["id"] for each in parsed(sent)} == {"chat-1"}
    assert [(c["delta"]["content"], c["finish_reason"]) for each in chunks for c in each["choices"]] == [
        ("c", None),
        ("def", "length"),
    ]
    assert last["usage"] == {
        "prompt_tokens": 3,
        "completion_tokens": 6,
        "total_tokens": 9,
        "prompt_tokens_details": {"cached_tokens": 3},
    }
    assert sent.count(sse.DONE) == 1


def test_limits_that_the_client_left_unsaid():
    chat = continued(original("chat", {}, [1], context=500), stream(chat_chunk(content="ab")))
    assert chat.next_body()["max_tokens"] == 497 - SPARE_CONTEXT_TOKENS
    completions = continued(original("completions", {}, [1], context=50), stream(completion("ab")))
    assert completions.next_body()["max_tokens"] == 14


@pytest.mark.parametrize(("finish_reason", "added"), [(None, ["length"]), ("stop", [])])
def test_a_break_after_the_last_token_needs_no_second_engine(finish_reason, added):
    rest = continued(original("chat", {"max_tokens": 2}, [1]), stream(chat_chunk(finish_reason, content="ab")))
    assert rest.next_body() is None
    assert [each["choices"][0]["finish_reason"] for each in parsed(rest.last_events())] == added


def test_messages_end_with_events_that_the_official_client_accepts():
    begun = stream(
        {"type": "message_start", "message": {"usage": {"input_tokens": 2, "cache_creation_input_tokens": 8}}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text"}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "a"}},
    )
    rest = continued(original("messages", {"max_tokens": 3, "stop_sequences": ["x"]}, [1] * 10), begun)
    assert rest.next_body()["stop"] == ["x"]
    sent = rest.translate(stream(completion("bc", "length"), usage(2))) + rest.last_events()
    delta, _, ending, stop = map(TypeAdapter(RawMessageStreamEvent).validate_python, parsed(sent))
    assert (delta.delta.text, ending.delta.stop_reason, stop.type) == ("bc", "max_tokens", "message_stop")
    assert (ending.usage.input_tokens, ending.usage.cache_read_input_tokens, ending.usage.output_tokens) == (6, 4, 3)
    assert ending.usage.cache_creation_input_tokens == 0


def test_a_response_ends_with_its_whole_text_and_unbroken_numbering():
    begun = stream(
        {"type": "response.created", "sequence_number": 0, "response": {"id": "resp_1"}},
        ITEM_ADDED,
        PART_ADDED,
        {"type": "response.output_text.delta", "sequence_number": 1, "delta": "a", **PLACE},
    )
    rest = continued(original("responses", {}, [1]), begun)
    rest.next_body()
    events = parsed(rest.translate(stream(completion("bc", "stop"), usage(2))) + rest.last_events())
    assert [event["sequence_number"] for event in events] == [2, 3, 4, 5, 6]
    response = events[-1]["response"]
    assert (response["id"], response["status"], response["usage"]["output_tokens"]) == ("resp_1", "completed", 3)
    assert response["output"][0]["content"][0]["text"] == "abc"


def test_a_recomputed_whole_reply_is_joined_to_its_rest():
    half = {
        "id": "c",
        "choices": [{"message": {"content": "ab"}, "finish_reason": "stop", "stop_reason": "recomputed"}],
    }
    rest = WholeContinuation(original("chat", {"max_tokens": 5}, [1]), json.dumps(half).encode())
    assert rest.next_body() == {"prompt": [1, 97, 98], "max_tokens": 3}
    rest.absorb(usage(3) | completion("cde", "length"))
    whole = json.loads(rest.whole_reply())
    assert whole["choices"] == [{"message": {"content": "abcde"}, "finish_reason": "length", "stop_reason": None}]
    assert whole["usage"]["completion_tokens"] == 5


@pytest.mark.parametrize("message", [{"content": None}, {"reasoning": "Hm", "content": "So"}])
def test_a_recomputed_whole_reply_that_may_have_reasoning_starts_again(message):
    with pytest.raises(NotContinuable):
        WholeContinuation(original("chat", {}, [1]), json.dumps({"choices": [{"message": message}]}).encode())


@pytest.mark.parametrize(
    "event", [chat_chunk(reasoning="hm"), chat_chunk(audio={"id": "a"}), chat_chunk(tool_calls=[{}]), {"choices": 3}]
)
def test_a_stream_that_is_not_plain_text_is_not_continued(event):
    with pytest.raises(NotContinuable):
        continued(original("chat", {}, [1]), stream(chat_chunk(content="a"), event))


@pytest.mark.parametrize(
    "body",
    [
        {"n": 2},
        {"prompt": ["a", "b"]},
        {"logprobs": 0},
        {"response_format": {"type": "json_object"}},
        {"text": {"format": {"type": "json_schema"}}},
        {"guided_regex": "a"},
        {"echo": True},
    ],
    ids=json.dumps,
)
def test_requests_that_cannot_be_continued(body):
    assert obstacle(APIS["completions"], body)


@pytest.mark.parametrize(
    ("body", "why"),
    [
        ({"include": ["message.output_text.logprobs"]}, "log probabilities"),
        ({"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": []}}, "only some of its tools"),
        ({"return_token_ids": True}, "token ids"),
    ],
)
def test_an_obstacle_is_named(body, why):
    assert why in obstacle(APIS["responses"], body)


def test_harmless_values_of_the_same_fields_are_no_obstacle():
    body = {"n": 1, "seed": None, "logprobs": False, "tools": [{}], "tool_choice": "none"}
    assert obstacle(APIS["chat"], body | {"response_format": {"type": "text"}}) is None


@pytest.mark.parametrize(("begun", "rest_texts"), [(["a", "ab"], ["abc", "abcd"]), (["a", "b"], ["c", "d"])])
def test_generate_goes_on_cumulatively_or_not_as_it_began(begun, rest_texts):
    events = [{"text": text, "meta_info": {"id": "g", "completion_tokens": n + 1}} for n, text in enumerate(begun)]
    body = {"sampling_params": {"max_new_tokens": 4, "min_new_tokens": 3, "temperature": 0}}
    rest = continued(original("generate", body, [1]), stream(*events))
    assert (
        rest.next_body().items() >= {"temperature": 0, "prompt": [1, 97, 98], "max_tokens": 2, "min_tokens": 1}.items()
    )
    sent = parsed(rest.translate(stream(completion("c"), completion("d", "length"), usage(2))) + rest.last_events())
    assert [event["text"] for event in sent] == rest_texts
    assert sent[-1]["meta_info"] == {
        "id": "g",
        "completion_tokens": 4,
        "finish_reason": {"type": "length", "length": 4},
    }


@pytest.mark.parametrize(
    ("engine", "version", "last"),
    [("sglang", "0.5.23", "incomplete"), ("vllm", "0.32.0", "completed"), ("vllm", "0.33.0", "incomplete")],
)
def test_a_response_at_its_limit_ends_as_its_engine_would_have_ended_it(engine, version, last):
    begun = stream(
        {"type": "response.created", "response": {}},
        ITEM_ADDED,
        {"type": "response.output_text.delta", "delta": "a", **PLACE},
    )
    rest = continued(original("responses", {}, [1], profile_of(engine, version)), begun)
    rest.translate(stream(completion("b", "length")))
    event = parsed(rest.last_events())[-1]
    assert (event["type"], event["response"]["status"]) == (f"response.{last}", "incomplete")


@pytest.mark.parametrize(
    ("fields", "route", "expected"),
    [
        ({"engine": "sglang"}, "chat", {"temperature": 0.6, "top_k": 20, "top_p": 0.5}),
        ({"engine": "sglang", "uses_model_sampling": False}, "responses", {"temperature": 0.7, "top_p": 0.5}),
        ({"engine": "sglang"}, "generate", {"top_p": 0.5}),
        ({"engine": "vllm"}, "chat", {"top_p": 0.5}),
    ],
)
def test_a_continuation_samples_as_its_beginning_did(fields, route, expected):
    models = {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "eos_token_id": 2}
    assert with_sampling_defaults(route, {"top_p": 0.5}, replace(INSTANCE, **fields), models) == expected
