"""Saying where a conversation's prompt parted from its earlier turn."""

import pytest

from coordinator.tokenizer.locate import origin_of
from coordinator.tokenizer.model import ModelTokenizer
from engine_adapters.chat.dialects import WORKER_DIALECT as DIALECT
from tests.tokenizer.families import prose


def chat(seed, system="Be brief.", turns=3, **extra):
    history = [{"role": ("user", "assistant")[n % 2], "content": prose(f"{seed}{n}", 1500)} for n in range(turns)]
    return {"messages": [{"role": "system", "content": system}, *history], **extra}


def sent(tokenizer, body, route="chat"):
    return tokenizer.encode(route, body, DIALECT)[0].token_ids()


@pytest.mark.parametrize("model", ["smol", "dsv4"])
def test_a_timestamp_in_the_system_prompt(model, request):
    tokenizer = request.getfixturevalue(model)
    old = sent(tokenizer, chat("stamp", "The time is 09:14:07. Be brief."))
    for other in range(20):
        sent(tokenizer, chat(f"other{other}", "The time is 09:15:00. Be brief."))
    body = chat("stamp", "The time is 09:15:32. Be brief.", turns=5)
    found = tokenizer.divergence("chat", body, DIALECT)
    new = sent(tokenizer, body)
    assert (found.message_index, found.role) == (0, "system")
    assert found.position == next(at for at in range(len(old)) if old[at] != new[at])
    assert len(old) - found.position - 10 <= found.lost_tokens < len(old) - found.position
    assert tokenizer.divergence("chat", body, DIALECT) == found, "it can be explained after it was sent, too"


def test_reordered_tools(dsv4):
    tools = [{"type": "function", "function": {"name": f"tool_{n}", "description": prose(n, 300)}} for n in range(4)]
    old = sent(dsv4, chat("tools", "Prefer tool_3.", tools=tools))
    found = dsv4.divergence("chat", chat("tools", "Prefer tool_3.", turns=5, tools=tools[::-1]), DIALECT)
    assert (found.message_index, found.role) == (None, "tools")
    assert found.lost_tokens > 0.9 * (len(old) - found.position)


@pytest.mark.parametrize("at", [0, 700, 1500])
def test_an_edited_turn(smol, at):
    body = chat(f"edit{at}", turns=5)
    sent(smol, body)
    text = body["messages"][2]["content"]
    body["messages"][2]["content"] = f"{text[:at]}EDIT{text[at:]}"
    found = smol.divergence("chat", body, DIALECT)
    assert (found.message_index, found.role) == (2, "assistant")


@pytest.mark.parametrize(
    ("route", "make", "role"),
    [
        ("completions", lambda head, text: {"prompt": head + text}, "prompt"),
        ("responses", lambda head, text: {"instructions": head, "input": text}, "system"),
        ("messages", lambda head, text: {"system": head, "messages": [{"role": "user", "content": text}]}, "system"),
    ],
)
def test_other_routes(smol, route, make, role):
    sent(smol, make("Day 1. ", prose(route, 3000)), route)
    found = smol.divergence(route, make("Day 2. ", prose(route, 3000)), DIALECT)
    assert (found.message_index, found.role) == (None, role)


def test_healthy_traffic_has_no_divergence(smol):
    system = prose("shared", 3000)
    sent(smol, chat("healthy", system))
    assert smol.divergence("chat", chat("healthy", system), DIALECT) is None
    assert smol.divergence("chat", chat("healthy", system, turns=5), DIALECT) is None
    assert smol.divergence("chat", chat("a new conversation", system), DIALECT) is None


def test_an_old_edit_is_not_blamed_once_its_cache_is_rebuilt(smol):
    sent(smol, chat("rebuilt", "Version 1."))
    sent(smol, chat("rebuilt", "Version 2."))
    assert smol.divergence("chat", chat("rebuilt", "Version 2.", turns=5), DIALECT) is None


def test_explaining_leaves_no_trace(smol_renderer):
    tokenizer = ModelTokenizer(smol_renderer)
    tokenizer.encode("chat", chat("quiet", "One."), DIALECT, remember=False)[0].hashes(16)
    assert tokenizer.divergence("chat", chat("quiet", "Two."), DIALECT) is None
    assert tokenizer.cached_bytes == 0


def test_an_origin_holds_no_text_of_the_clients_and_its_search_is_bounded():
    message = {"role": "my secret", "content": "Hello"}
    assert origin_of({"messages": [message]}, "Hello", 2) == (0, "unknown")
    padded = message | {"role": "user", "unrendered": ["absent"] * 100}
    assert origin_of({"messages": [padded]}, "Hello", 2) == (0, "user")
    assert origin_of({"messages": [padded]}, "Hello" + " " * 1_000_000, 2) == (None, "unknown")
