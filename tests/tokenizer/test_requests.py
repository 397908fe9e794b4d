"""Each route's body, well formed or not."""

import copy
import json
import random

import pytest

from coordinator.tokenizer.model import ModelTokenizer
from coordinator.tokenizer.prompt import Prompt, TokenizeError, given_ids
from engine_adapters.chat.dialects import DIALECTS, dialect_name
from engine_adapters.chat.probes import tokenize_body
from tests.tokenizer.families import TEMPLATE, byte_renderer, family_renderer

VLLM, SGLANG = dialect_name("vllm", None), dialect_name("sglang", None)
QUESTION = {"role": "user", "content": "When is high tide?"}


@pytest.fixture(scope="module")
def framed():
    """It puts BOS before a text and EOS after it."""
    return ModelTokenizer(family_renderer("llama3"))


def ids(tokenizer, route, body, dialect=VLLM):
    return [prompt.token_ids() for prompt in tokenizer.encode(route, body, dialect)]


def test_special_tokens_follow_the_route_and_the_engine(framed):
    (bos,), (eos,), text = map(framed.encode_continuation, ["<s>", "</s>", "tide"])
    assert ids(framed, "completions", {"prompt": ["tide", ""]}) == [[bos, *text, eos], [bos, eos]]
    plain = {"prompt": "tide", "add_special_tokens": False}
    assert ids(framed, "completions", plain) == [text]
    assert ids(framed, "completions", plain, SGLANG) == [[bos, *text, eos]]
    assert ids(framed, "generate", {"text": "tide"}, SGLANG + "#engine") == [[bos, *text, eos]]
    (chat,) = ids(framed, "chat", {"messages": [QUESTION]})
    assert bos not in chat
    assert ids(framed, "responses", {"input": QUESTION["content"]}) == [[bos, *chat, eos]]
    assert ids(framed, "responses", {"input": QUESTION["content"]}, SGLANG) == [chat]
    assert ids(framed, "messages", {"messages": [QUESTION]}) == [chat]


@pytest.mark.parametrize(
    ("route", "body", "dialect", "expected"),
    [
        ("completions", {"prompt": [1, 2]}, VLLM, [[1, 2]]),
        ("completions", {"prompt": [[1, 2], [3]]}, SGLANG, [[1, 2], [3]]),
        ("completions", {"prompt": [1, 2, 3], "truncate_prompt_tokens": 2}, VLLM, [[2, 3]]),
        ("completions", {"prompt": [1, 2, 3], "truncate_prompt_tokens": 2, "truncation_side": "right"}, VLLM, [[1, 2]]),
        ("completions", {"prompt": [1, 2, 3], "truncate_prompt_tokens": -1}, VLLM, [[1, 2, 3]]),
        ("generate", {"input_ids": [[4], [5]]}, SGLANG, [[4], [5]]),
        ("chat", {"messages": [QUESTION], "input_ids": [6]}, SGLANG, [[6]]),
    ],
)
def test_ids_are_used_as_given(framed, route, body, dialect, expected):
    assert ids(framed, route, body, dialect) == expected
    assert [prompt.token_ids() for prompt in given_ids(route, body)] == expected


@pytest.mark.parametrize("field", [{"input_ids": [6]}, {"kv_transfer_params": {"prompt_token_ids": [7]}}])
def test_ids_that_the_engine_will_not_use_are_ignored(framed, field):
    chat = {"messages": [QUESTION]}
    assert ids(framed, "chat", chat | field) == ids(framed, "chat", chat)


@pytest.mark.parametrize("prompt", ["text", ["text"], [], [-1], [1, "a"], [[1], 2], None, {"a": 1}])
def test_bodies_without_valid_ids(prompt):
    assert given_ids("completions", {"prompt": prompt}) is None


def test_bad_ids_are_a_tokenize_error():
    with pytest.raises(TokenizeError, match="token ids"):
        Prompt.from_ids([1 << 40])


def test_a_truncated_text_keeps_its_end(smol):
    body = {"prompt": "High tide is at six."}
    assert ids(smol, "completions", body | {"truncate_prompt_tokens": 3}) == [ids(smol, "completions", body)[0][-3:]]


def test_chats_that_differ_only_in_tools_or_template_arguments():
    template = "{{ tools | tojson if tools }}{{ 'think' if enable_thinking }}" + TEMPLATE
    renderer = byte_renderer(template)
    tokenizer = ModelTokenizer(renderer)
    tool = {"type": "function", "function": {"name": "ping"}}
    shown = '[{"type": "function", "function": {"name": "ping", "description": null, "parameters": null}}]'
    turns = "<|turn|>user\nWhen is high tide?<|end|>\n<|turn|>assistant\n"
    for extra, start in [
        ({}, ""),
        ({"tools": [tool]}, shown),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "think"),
    ]:
        assert ids(tokenizer, "chat", {"messages": [QUESTION], **extra}) == [renderer.encode_text(start + turns)]


@pytest.mark.parametrize(("dialect", "known"), [(VLLM, ""), (SGLANG, "Look: ")])
def test_ids_end_at_the_first_image(smol, dialect, known):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 100_000}}
    parts = [{"type": "text", "text": "Look:"}, image, {"type": "text", "text": "after " * 100}, image]
    body = {"messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": parts}]}
    (prompt,) = smol.encode("chat", body, dialect)
    text = f"<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n{known}"
    assert prompt.token_ids() == smol.encode_continuation(text)
    assert not prompt.complete
    assert 1100 < prompt.tokens < 1300


def test_a_lone_surrogate_is_a_tokenize_error(smol):
    with pytest.raises(TokenizeError, match="valid Unicode"):
        smol.encode("completions", {"prompt": "secret \ud800"}, VLLM)


def test_a_templates_own_error_does_not_leak_the_prompt():
    tokenizer = ModelTokenizer(byte_renderer("{{ raise_exception('bad: ' + messages[0].content) }}"))
    with pytest.raises(TokenizeError, match="template refused") as caught:
        tokenizer.encode("chat", {"messages": [QUESTION]}, VLLM)
    assert "tide" not in str(caught.value)


def damage(rng, value):
    """Replaces or removes one value, at any depth."""
    if isinstance(value, dict | list) and value and rng.random() < 0.85:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if rng.random() < 0.15:
            del value[key]
        else:
            value[key] = damage(rng, value[key])
        return value
    return rng.choice([None, True, -1, 1.5, 10**20, "", "secret", [], {}, ["secret"], [[]], {"secret": "secret"}])


@pytest.mark.parametrize("model", ["smol", "dsv4"])
async def test_damaged_bodies_raise_only_tokenize_errors_and_stay_unchanged(model, request, vectors):
    tokenizer, rng = request.getfixturevalue(model), random.Random(3)
    recorded = map(json.loads, (vectors / "vllm_dialect.jsonl").read_bytes().splitlines())
    cases = [(case["route"], case["body"]) for case in recorded]
    cases += [("completions", {"prompt": ["a", "b"]}), ("generate", {"input_ids": [[1], [2]]}), ("other", {})] * 3
    refused = 0
    for _ in range(4000):
        route, body = rng.choice(cases)
        body, dialect = damage(rng, copy.deepcopy(body)), rng.choice(list(DIALECTS))
        before = json.dumps(body)
        given_ids(route, body)
        tokenize_body(route, body, dialect)
        try:
            assert await tokenizer.encode_async(route, body, dialect, len(before), [4])
        except TokenizeError as error:
            refused += 1
            assert "secret" not in str(error)
        assert json.dumps(body) == before
    assert 1000 < refused < 3500
