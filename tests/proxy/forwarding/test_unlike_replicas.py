"""Replicas that were started with different flags: a request ends up on one that can serve it."""

import json

import pytest

from engine_adapters.refusals import lack_in

NO_PARSER = '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set'
TOO_LONG = "This model's maximum context length is 1024 tokens. However, you requested 9 output tokens"
CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
WITH_TOOLS = CHAT | {"tools": [{"type": "function", "function": {"name": "ls"}}]}
IN_TURN = {"scheduler": {"policy": "round_robin"}}


def reply(status, document):
    body = json.dumps(document).encode()
    head = b"HTTP/1.1 %d X\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n" % (status, len(body))
    return [head + body]


def refusal(message):
    return reply(400, {"error": {"message": message, "code": 400}})


SERVED = reply(200, {"choices": [{"message": {"content": "Hello"}, "finish_reason": "stop"}]})


async def tried(rig, body, *scripts):
    rig.scripts[:] = scripts
    answer = await rig.client.post("/v1/chat/completions", json=body)
    return answer, [attempt.instance for attempt in rig.last_record().attempts]


async def test_a_replica_with_no_tool_parser_is_found_once_and_then_gets_no_tools(rig):
    await rig.start(**IN_TURN)
    answer, (lacking, able) = await tried(rig, WITH_TOOLS, refusal(NO_PARSER), SERVED)
    assert answer.status_code == 200
    assert [(await tried(rig, WITH_TOOLS, SERVED))[1] for _ in range(4)] == [[able]] * 4
    assert {(await tried(rig, CHAT, SERVED))[1][0] for _ in range(4)} == {lacking, able}


async def test_a_replica_that_says_it_has_no_parser_gets_no_tools(rig):
    await rig.start({"parses_tools": False}, {}, **IN_TURN)
    assert [(await tried(rig, WITH_TOOLS, SERVED))[1] for _ in range(4)] == [["b"]] * 4


async def test_what_every_replica_lacks_is_relayed_and_soon_no_longer_retried(rig):
    await rig.start()
    for attempts in (2, 1):
        answer, instances = await tried(rig, WITH_TOOLS, *[refusal(NO_PARSER)] * 2)
        assert (answer.status_code, answer.json()["error"]["message"], len(instances)) == (400, NO_PARSER, attempts)


async def test_a_prompt_that_proves_too_long_is_retried_only_on_a_longer_context(rig):
    await rig.start({"max_model_len": 1024}, {"max_model_len": 1024}, {"max_model_len": 4096}, **IN_TURN)
    paths = [(await tried(rig, CHAT, *[refusal(TOO_LONG)] * 3))[1] for _ in range(3)]
    assert all(path in (["a", "c"], ["b", "c"], ["c"]) for path in paths) and max(map(len, paths)) == 2


async def test_a_name_that_only_some_replicas_have_is_translated_for_the_rest(rig):
    await rig.start({"served_names": ("m", "alias")}, {"served_names": ("m",)}, **IN_TURN)
    sent = {(await tried(rig, CHAT | {"model": "alias"}, SERVED))[1][0]: rig.requests[-1]["model"] for _ in range(2)}
    assert sent == {"a": "alias", "b": "m"}


@pytest.mark.parametrize(
    ("message", "lack"),
    [
        ('tool_choice="required" requires --tool-call-parser to be set', "tools"),
        ("/models/qwen is not a multimodal model", "media"),
        ("At most 0 image(s) may be provided in one prompt.", "media"),
        ("The model `sql` does not exist.", "adapter"),
        ("LoRA adapter 'sql' was requested, but LoRA is not enabled. ", "adapter"),
        ("The input (2000 tokens) is longer than the model's context length (1024 tokens).", "context"),
        (f"1 validation error: input was {NO_PARSER}", None),
    ],
)
def test_only_the_engines_own_words_count(message, lack):
    assert lack_in(message) == lack
