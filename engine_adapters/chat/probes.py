"""Requests whose ids show whether we and an engine agree, and how to ask the engine for its ids."""

from engine_adapters.chat.conversation import is_media
from engine_adapters.chat.dialects import dialect_of
from engine_adapters.chat.errors import RenderError, malformed_requests
from engine_adapters.chat.routes import CHAT_ROUTES, as_chat, id_prompts, text_prompts, truncation
from engine_adapters.chat.tools import Json
from engine_adapters.chat.traits import TemplateTraits
from engine_adapters.engines.dialect import Dialect
from engine_adapters.profile import Route

_TEXT = "High tide is at 06:40, 1234567 mm.\n\n\tdef naïve(x):  return x**2  # 潮汐表 🌊 Приливы"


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


def tokenize_body(route: Route, body: Json, dialect: str) -> Json | None:
    """What to POST to /tokenize, whose reply has the ids under "tokens".

    None for a batch, for ids, for a malformed body, and for whatever the engine would tokenize otherwise there.
    """
    try:
        with malformed_requests():
            asked = _question(route, body, dialect_of(dialect))
    except RenderError:
        return None
    return asked if asked is None or body.get("model") is None else {"model": body["model"], **asked}


def _question(route: Route, body: Json, dialect: Dialect) -> Json | None:
    if id_prompts(route, body, dialect) is not None or truncation(body, dialect):
        return None
    if route not in CHAT_ROUTES:
        text, *others = text_prompts(route, body)
        special = not dialect.reads_token_options or body.get("add_special_tokens", True)
        return None if others else {"prompt": text, "add_special_tokens": special}
    chat = as_chat(route, body, dialect, TemplateTraits())
    if not dialect.tokenize_chat_keys or not chat.get("messages") or _has_media(chat["messages"]):
        return None
    return {key: chat[key] for key in dialect.tokenize_chat_keys if chat.get(key) not in (None, [])}


def _has_media(messages: list[Json]) -> bool:
    """Asking would make the engine fetch and process each image a second time."""
    lists = (message["content"] for message in messages if isinstance(message.get("content"), list))
    return any(is_media(part) for parts in lists for part in parts)
