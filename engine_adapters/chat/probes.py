"""Requests whose ids show whether we and an engine agree, and how to ask the engine for its ids."""

from collections.abc import Mapping
from functools import lru_cache

from engine_adapters.chat.conversation import is_media
from engine_adapters.chat.dialects import dialect_of
from engine_adapters.chat.errors import RenderError, malformed_requests
from engine_adapters.chat.options import chat_options
from engine_adapters.chat.routes import CHAT_ROUTES, as_chat, id_prompts, text_prompts, truncation
from engine_adapters.chat.tools import Json
from engine_adapters.chat.traits import EFFORTS, TemplateTraits, effort_probe, least_effort
from engine_adapters.engines.dialect import Dialect
from engine_adapters.profile import Route

_TEXT = "High tide is at 06:40, 1234567 mm.\n\n\tdef naïve(x):  return x**2  # 潮汐表 🌊 Приливы"
_SHORTEST_DEFINITION_TOKENS = 16
_TURN_OPTIONS = ("add_generation_prompt", "continue_final_message")


def probe_requests(model: str) -> list[tuple[Route, Json]]:
    """In order, they test the tokenizer, the template, the joining of content parts, and the shape of tools."""
    question = {"role": "user", "content": "When is high tide?"}
    turns = [question, {"role": "assistant", "content": "At 06:40."}, {"role": "user", "content": _TEXT}]
    parts = [{"type": "text", "text": "First part."}, {"type": "text", "text": "Second part."}]
    schema = {"type": "object", "properties": {"harbour": {"type": "string"}}}
    tool = {"type": "function", "function": {"name": "tides", "description": "Look up tides.", "parameters": schema}}
    system = {"role": "system", "content": "Be brief."}
    return [
        ("completions", {"model": model, "prompt": _TEXT}),
        ("chat", {"model": model, "messages": turns}),
        ("chat", {"model": model, "messages": [{"role": "user", "content": parts}]}),
        ("chat", {"model": model, "messages": [system, question], "tools": [tool]}),
    ]


def trait_requests(model: str) -> dict[str, Json]:
    """Chats whose ids show what an engine's template allows, where we do not have that template."""
    question = {"role": "user", "content": "When is high tide?"}
    call = {"id": "call00001", "type": "function", "function": {"name": "tides", "arguments": "{}"}}
    tool = {"name": "tides", "description": "Look up tides.", "parameters": {"type": "object", "properties": {}}}

    def late(text: str) -> Json:
        system = {"role": "system", "content": "Be brief."}
        return {"messages": [system, question, system | {"content": text}, question]}

    def called(result: object, **reply: str) -> Json:
        answer = {"role": "tool", "tool_call_id": call["id"], "content": result}
        messages = [question, {"role": "assistant", "content": "", "tool_calls": [call], **reply}, answer]
        return {"messages": messages, "tools": [{"type": "function", "function": tool}]}

    chats = {effort: effort_probe(effort) for effort in EFFORTS} | {
        "late": late("One."),
        "other_late": late("Two."),
        "named": called("tides"),
        "reasoned": called("tides", reasoning_content="Look it up."),
        "referred": called([{"type": "tool_reference", "name": "tides"}]),
    }
    return {name: {"model": model} | chat for name, chat in chats.items()}


def traits_label(ids: Mapping[str, list[int] | None], dialect: str) -> str:
    """What to append to the dialect's label, for `tokenize_body`. `ids` answer `trait_requests`; None is a refusal."""
    rule = dialect_of(dialect).late_system
    late = ids["late"] is not None and (rule == "if_accepted" or ids["late"] != ids["other_late"])
    found = {
        "merged": rule == "merged" or not late,
        "low": least_effort(ids) == "low",
        "reasoning": ids["reasoned"] != ids["named"],
        # A whole definition is much longer than a name.
        "references": len(ids["referred"] or ()) > len(ids["named"] or ()) + _SHORTEST_DEFINITION_TOKENS,
    }
    return "".join(f"+{name}" for name, holds in found.items() if holds)


@lru_cache(maxsize=256)
def _labelled_traits(dialect: str) -> TemplateTraits:
    names = dialect.split("+")[1:]
    return TemplateTraits(
        inline_system="merged" not in names,
        least_effort="low" if "low" in names else "none",
        reads_reasoning="reasoning" in names,
        shows_references="references" in names,
    )


def tokenize_body(route: Route, body: Json, dialect: str) -> Json | None:
    """What to POST to /tokenize, whose reply has the ids under "tokens".

    None for a batch, for ids, for a malformed body, and for whatever the engine would tokenize otherwise there.
    """
    try:
        with malformed_requests():
            asked = _question(route, body, dialect_of(dialect), _labelled_traits(dialect))
    except RenderError:
        return None
    return asked if asked is None or body.get("model") is None else {"model": body["model"], **asked}


def _question(route: Route, body: Json, dialect: Dialect, traits: TemplateTraits) -> Json | None:
    if id_prompts(route, body, dialect) is not None or truncation(body, dialect):
        return None
    if route not in CHAT_ROUTES:
        text, *others = text_prompts(route, body)
        special = not dialect.reads_token_options or body.get("add_special_tokens", True)
        return None if others else {"prompt": text, "add_special_tokens": special}
    chat = as_chat(route, body, dialect, traits)
    if not dialect.tokenize_chat_keys or not chat.get("messages") or _has_media(chat["messages"]):
        return None
    asked = {key: chat[key] for key in dialect.tokenize_chat_keys if chat.get(key) is not None}
    if dialect.tokenize_needs_kwargs:
        options = chat_options(chat, dialect, {})
        if kwargs := {key: value for key, value in options.items() if key not in _TURN_OPTIONS}:
            asked["chat_template_kwargs"] = kwargs
    return asked | {"messages": [_for_tokenize(message, dialect) for message in chat["messages"]]}


def _for_tokenize(message: Json, dialect: Dialect) -> Json:
    """/tokenize knows fewer spellings than the routes that generate."""
    if isinstance(content := message.get("content"), list):
        message = message | {
            "content": [part | {"type": "text"} if _is_response_text(part) else part for part in content]
        }
    if dialect.short_reasoning == "preferred" and message.get("reasoning") is None and "reasoning_content" in message:
        return message | {"reasoning": message["reasoning_content"]}
    return message


def _is_response_text(part: Json | str) -> bool:
    return isinstance(part, dict) and part.get("type") in ("input_text", "output_text")


def _has_media(messages: list[Json]) -> bool:
    """Asking would make the engine fetch and process each image a second time."""
    lists = (message["content"] for message in messages if isinstance(message.get("content"), list))
    return any(is_media(part) for parts in lists for part in parts)
