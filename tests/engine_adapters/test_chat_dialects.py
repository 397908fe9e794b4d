"""Where engines and their releases differ. The expected texts follow the engines' sources."""

import base64
import json
import zlib

import pytest

from engine_adapters.chat.deepseek_markup import ASSISTANT, BOS, EOS, TEXTS, USER
from engine_adapters.chat.dialects import dialect_name
from engine_adapters.chat.errors import RenderError
from engine_adapters.chat.probes import probe_requests, tokenize_body, trait_requests, traits_label
from tests.tokenizer.families import byte_renderer

VLLM, SGLANG = dialect_name("vllm", None), dialect_name("sglang", None, reasoning_parser=True)
TURNS = "{% for m in messages %}[{{ m.role }}:{{ m.reasoning_content }}{{ m.content }}]{% endfor %}"
SYSTEM_FIRST = "{{ raise_exception('order') if messages[1:] | selectattr('role', 'eq', 'system') | list }}" + TURNS
TOOLS = [{"type": "function", "function": {"parameters": {}, "name": name}} for name in ("a", "b")]


def say(role, *texts, **extra):
    content = texts[0] if len(texts) == 1 else [{"type": "text", "text": text} for text in texts]
    return {"role": role, "content": content, **extra}


def texts(template, body, dialect, route="chat", **settings):
    return byte_renderer(template, **settings).render(route, body, dialect)[0].segments


def test_releases_that_tokenize_alike_share_a_name():
    assert dialect_name("vllm", "0.36.0") == dialect_name("npu_worker", "0.10.0") == VLLM
    assert dialect_name("sglang", "0.5.20") == dialect_name("sglang", "0.5.21.post1") != dialect_name("sglang", "1.0.1")
    assert dialect_name("vllm", "0.6.0") == dialect_name("vllm", "0.18.0") != dialect_name("vllm", "0.23.0")


@pytest.mark.parametrize(
    ("messages", "vllm", "sglang"),
    [
        ([say("user", "a", "b")], "[user:a\nb]", "[user:a b]"),
        ([say("user", "q"), say("assistant", "a")], "[user:q][assistant:a]", "[user:q][user:a]"),
        ([say("assistant", "a", reasoning="r")], "[assistant:ra]", "[assistant:ra]"),
        ([say("user", "q"), say("developer", "d")], "[system:d][user:q]", "[user:q][developer:d]"),
        (
            [say("system", "x-anthropic-billing-header: 1\ns")],
            "[system:s]",
            "[system:x-anthropic-billing-header: 1\ns]",
        ),
    ],
)
def test_messages(messages, vllm, sglang):
    assert texts(TURNS, {"messages": messages}, VLLM) == [vllm]
    assert texts(TURNS, {"messages": messages}, SGLANG) == [sglang]


def test_sglang_tokenizes_a_continued_reply_on_its_own():
    body = {"messages": [say("user", "q"), say("assistant", "a")], "continue_final_message": True}
    assert texts(TURNS + "{{ '>' if add_generation_prompt }}", body, SGLANG) == ["[user:q]>", "a"]


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        ("0.5.5", {"description": None, "name": "b", "parameters": {}, "strict": False}),
        (
            "0.5.12",
            {"type": "function", "function": {"description": None, "name": "b", "parameters": {}, "strict": False}},
        ),
        ("1.0.1", {"type": "function", "function": {"parameters": {}, "name": "b", "description": None}}),
    ],
)
def test_sglang_shows_the_chosen_tool_in_its_releases_shape(version, expected):
    body = {
        "messages": [say("user", "q")],
        "tools": TOOLS,
        "tool_choice": {"type": "function", "function": {"name": "b"}},
    }
    dialect = dialect_name("sglang", version)
    assert texts("{{ tools | tojson }}", body, dialect) == [json.dumps([expected])]
    assert texts("{{ tools }}", body | {"tool_choice": "none"}, dialect) == ["None"]


def test_sglang_retries_with_bare_tools():
    assert texts("{{ tools[0].name + '!' }}", {"messages": [say("user", "q")], "tools": TOOLS}, SGLANG) == ["a!"]


def test_who_wins_among_template_arguments():
    template = "{{ reasoning_effort }} {{ thinking }} {{ enable_thinking }} {{ a }}{{ b }}"
    body = {"messages": [say("user", "q")], "reasoning_effort": "high"}
    body["chat_template_kwargs"] = {"reasoning_effort": "low", "b": 2}
    assert texts(template, body, VLLM, defaults={"a": 1, "b": 1}) == ["high  True 12"]
    assert texts(template, body, SGLANG, defaults={"a": 1, "b": 1}) == ["low True True 12"]


def test_responses_in_sglang():
    items = [say("user", "q"), say("assistant", "a"), say("assistant", "b"), say("developer", "d"), say("user", "r")]
    body = {"instructions": "i", "input": items}
    turns, late = "[user:q][assistant:a\n\nb]", "Developer instructions:\nd"
    assert texts(TURNS, body, SGLANG, "responses") == [f"[system:i]{turns}[system:{late}][user:r]"]
    assert texts(SYSTEM_FIRST, body, SGLANG, "responses") == [f"[system:i\n\n{late}]{turns}[user:r]"]


def test_a_stored_response_cannot_be_rebuilt():
    with pytest.raises(RenderError, match="previous_response_id"):
        texts(TURNS, {"input": "q", "previous_response_id": "resp_1"}, VLLM, "responses")


def test_messages_in_sglang_keep_tool_results_in_place():
    blocks = [{"type": "text", "text": "a"}, {"type": "tool_result", "content": "r"}, {"type": "text", "text": "b"}]
    body = {"system": say("system", "s", "t")["content"], "messages": [{"role": "user", "content": blocks}]}
    assert texts(TURNS, body, SGLANG, "messages") == ["[system:s\nt][user:a][tool:r][user:b]"]


@pytest.mark.parametrize(
    ("dialect", "expected"),
    [
        (VLLM, "[system:slate][user:q]"),
        (dialect_name("sglang", "0.5.21"), "[system:s\nlate][user:q]"),
        (SGLANG, "[system:s][user:q\n\n<system>late</system>]"),
    ],
)
def test_a_late_system_message_under_a_template_that_refuses_one(dialect, expected):
    body = {"system": "s", "messages": [say("user", "q"), say("system", "late")]}
    assert texts(SYSTEM_FIRST, body, dialect, "messages") == [expected]


def test_vllm_asks_for_low_effort_where_none_would_not_disable_thinking():
    body = {"messages": [say("user", "q")], "thinking": {"type": "disabled"}}
    assert texts("{{ reasoning_effort }}", body, VLLM, "messages") == ["none"]
    assert texts("{{ 'short' if reasoning_effort == 'low' else 'long' }}", body, VLLM, "messages") == ["short"]


def test_deepseek_v32():
    call = {"id": "1", "type": "function", "function": {"name": "a", "arguments": '{"n": 1}'}}
    messages = [say("user", "q"), say("assistant", "x", reasoning="old"), say("user", "r")]
    messages += [say("assistant", "", reasoning="new", tool_calls=[call]), say("tool", "done")]
    body = {"messages": messages, "tools": TOOLS[:1], "chat_template_kwargs": {"thinking": True}}
    assert texts(None, body, VLLM, config={"model_type": "deepseek_v32"}) == [
        f'{BOS}\n\n{TEXTS["v32_tools_head"]}{{"name": "a", "description": null, "parameters": {{}}}}'
        f"{TEXTS['v32_tools_tail']}{USER}q{ASSISTANT}</think>x{EOS}{USER}r{ASSISTANT}<think>new</think>"
        '\n\n<｜DSML｜function_calls>\n<｜DSML｜invoke name="a">\n'
        '<｜DSML｜parameter name="n" string="false">1</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜function_calls>'
        f"{EOS}\n\n<function_results>\n<result>done</result>\n</function_results>\n\n<think>"
    ]


def test_the_probes_tell_a_template_from_a_dialect():
    def answers(template, dialect):
        return [byte_renderer(template).encode(route, body, dialect) for route, body in probe_requests("m")]

    def differing(template, dialect):
        return [ours != theirs for ours, theirs in zip(answers(shown, VLLM), answers(template, dialect), strict=True)]

    shown = "{{ tools | tojson }}" + TURNS
    assert differing("!" + shown, VLLM) == [False, True, True, True]
    assert differing(shown, dialect_name("sglang", "0.5.21")) == [False, False, True, True]


@pytest.mark.parametrize("dialect", [VLLM + "#engine", SGLANG])
@pytest.mark.parametrize(
    ("route", "body"),
    [
        *probe_requests("m"),
        ("generate", {"text": "a"}),
        ("responses", {"model": "m", "instructions": "i", "input": "q", "reasoning": {"effort": "low"}}),
        ("messages", {"model": "m", "system": "s", "messages": [say("user", "a", "b")]}),
    ],
)
def test_what_is_asked_of_an_engine_renders_like_the_request(route, body, dialect):
    asked = tokenize_body(route, body | {"stream": True}, dialect)
    assert asked.get("model") == body.get("model")
    assert "stream" not in asked
    template = "{{ tools }}{{ reasoning_effort }}" + TURNS
    assert texts(template, asked, dialect, "completions" if "prompt" in asked else "chat") == texts(
        template, body, dialect, route
    )


@pytest.mark.parametrize(
    ("route", "body", "dialect"),
    [
        ("completions", {"prompt": ["a", "b"]}, VLLM),
        ("completions", {"prompt": [1]}, VLLM),
        ("chat", {"messages": [say("user", "q")]}, dialect_name("sglang", "0.5.5")),
        ("chat", {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, VLLM),
        ("responses", {"input": "q", "previous_response_id": "resp_1"}, VLLM),
        ("other", {"input": "q"}, VLLM),
    ],
)
def test_what_cannot_be_asked(route, body, dialect):
    assert tokenize_body(route, body, dialect) is None


@pytest.mark.parametrize("dialect", [VLLM, SGLANG])
@pytest.mark.parametrize("template", [TURNS, SYSTEM_FIRST, TURNS + "{{ reasoning_effort }}"])
def test_with_no_template_here_the_engines_answers_tell_how_to_convert_for_it(template, dialect):
    engine = byte_renderer(template)

    def tokenize(route, body, label=""):
        try:
            return engine.encode("chat", tokenize_body(route, body, dialect + label), dialect)[0]
        except RenderError:
            return None

    label = "#digest" + traits_label(
        {name: tokenize("chat", chat) for name, chat in trait_requests("m").items()}, dialect
    )
    thought = {"role": "assistant", "content": [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "a"}]}
    body = {"system": "s", "messages": [say("user", "q"), thought, say("user", "r"), say("system", "late")]}
    body["thinking"] = {"type": "disabled"}
    assert tokenize("messages", body, label) == engine.encode("messages", body, dialect)[0]


def test_packed_reasoning_cannot_unpack_to_much_more_than_the_request():
    state = "sglang-reasoning-v1." + base64.urlsafe_b64encode(zlib.compress(b"a" * 10_000_000)).decode()
    body = {"input": [say("user", "q"), {"type": "reasoning", "encrypted_content": state}, say("user", "r")]}
    assert len(texts(TURNS, body, SGLANG, "responses")[0]) < 32 * len(state)


@pytest.mark.parametrize(("content", "end"), [("", "hm"), ("At", "hm</think>At")])
def test_deepseek_v32_continues_the_reasoning_if_there_is_no_text_yet(content, end):
    body = {"messages": [say("user", "q"), say("assistant", content, reasoning="hm")], "continue_final_message": True}
    body |= {"add_generation_prompt": False, "chat_template_kwargs": {"thinking": True}}
    assert texts(None, body, VLLM, config={"model_type": "deepseek_v32"}) == [f"{BOS}{USER}q{ASSISTANT}<think>{end}"]
