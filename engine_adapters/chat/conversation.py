"""A chat request as an engine normalises it before rendering. The request itself is never changed."""

from dataclasses import dataclass, field
from typing import Any

from engine_adapters.chat.arguments import ArgumentReader
from engine_adapters.chat.errors import RenderError
from engine_adapters.chat.options import chat_options
from engine_adapters.chat.tools import Json, chat_tools
from engine_adapters.engines.dialect import Dialect

MEDIA = "\ufdd0media\ufdd0"
"""Stands for an image, a sound or a video in rendered text. U+FDD0 is a noncharacter, set aside for such uses."""
BILLING_HEADER = "x-anthropic-billing-header"

_PART_KEYS = frozenset({"type", "text", "refusal", "thinking", "name"})
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal", "thinking": "thinking"}


@dataclass(frozen=True, slots=True)
class ContentStyle:
    """How a prompt format wants each message's content."""

    separator: str
    """Between the text parts of a message."""
    tool_separator: str
    keeps_parts: bool = False
    keeps_bad_arguments: bool = False


@dataclass(slots=True)
class Chat:
    """The messages, tools and arguments that an engine hands to a prompt format."""

    messages: list[Json]
    tools: list[Json] | None
    options: Json
    """The template's arguments."""
    has_media: bool = False
    prefill: str = ""
    """The start of the reply, where the engine tokenizes it apart from the rest."""
    arguments: ArgumentReader = field(default_factory=ArgumentReader, compare=False, repr=False)


def read_chat(body: Json, dialect: Dialect, style: ContentStyle, defaults: Json, tools_follow_choice: bool) -> Chat:
    sent = body.get("messages")
    if not isinstance(sent, list) or not sent:
        raise RenderError('"messages" must be a list of at least one message')
    chat = Chat([], chat_tools(body, dialect, tools_follow_choice), chat_options(body, dialect, defaults))
    chat.messages = [_message(message, dialect, style, chat) for message in sent]
    if dialect.reopens_final_assistant:
        _reopen_final_assistant(chat, dialect, bool(body.get("continue_final_message")))
    return chat


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def text_of(content: str | list[Json], separator: str) -> str:
    return content if isinstance(content, str) else separator.join(part.get("text", "") for part in content)


def is_media(part: Json | str) -> bool:
    return _part_text(part) is MEDIA


def merge_system(messages: list[Json], part_separator: str) -> list[Json]:
    """All system and developer messages become one system message in front."""
    roles = ("system", "developer")
    texts = [text_of(message["content"], part_separator) for message in messages if message["role"] in roles]
    others = [message for message in messages if message["role"] not in roles]
    return [{"role": "system", "content": "\n\n".join(filter(None, texts))}, *others] if texts else others


def _message(sent: Json, dialect: Dialect, style: ContentStyle, chat: Chat) -> Json:
    role, content = sent["role"], sent.get("content")
    if not isinstance(role, str):
        raise RenderError('a message\'s "role" must be a string')
    if dialect.lowercases_roles:
        role = role.lower()
    if dialect.refusal_is_content and role == "assistant" and not content and sent.get("refusal"):
        content = sent["refusal"]
    if not isinstance(content, str) or style.keeps_parts or role == "system":
        content = _content(content, role, dialect, style, chat)
    message: Json = {"role": role, "content": content}
    if role == "developer" and dialect.developer_has_tools:
        message["tools"] = sent.get("tools")
    if len(sent) == 2 and "content" in sent:
        return message

    if role == "assistant":
        if sent.get("tool_calls"):
            message["tool_calls"] = [_tool_call(call, dialect, style, chat) for call in sent["tool_calls"]]
        reasoning = sent.get("reasoning_content")
        short = sent.get("reasoning") if dialect.short_reasoning != "ignored" else None
        if short is not None and (reasoning is None or dialect.short_reasoning == "preferred"):
            reasoning = short
        if reasoning is not None:
            if dialect.short_reasoning == "preferred":
                message["reasoning"] = reasoning
            message["reasoning_content"] = reasoning
        if dialect.reads_phase and sent.get("phase"):
            message["phase"] = sent["phase"]
    elif role == "tool" and "tool_call_id" in sent:
        message["tool_call_id"] = sent["tool_call_id"]
    if isinstance(sent.get("name"), str) and not (role == "user" and dialect.drops_user_name):
        message["name"] = sent["name"]
    return message


def _content(content: Any, role: str, dialect: Dialect, style: ContentStyle, chat: Chat) -> str | list[Json]:
    if not isinstance(content, list):
        if not isinstance(content, str | None):
            raise RenderError('a message\'s "content" must be a string, a list of parts or null')
        if not dialect.content_becomes_parts:
            return content or ""
        content = [] if content is None else [content]

    parts = [read for part in content if (read := _part(part, dialect, style))]
    if role == "system" and dialect.drops_billing_header:
        parts = _without_billing_header(parts)
    texts = [part["text"] for part in parts if "text" in part]
    chat.has_media |= MEDIA in texts
    if style.keeps_parts:
        return style.tool_separator.join(texts) if role == "tool" and len(texts) == len(parts) else parts
    if dialect.content_becomes_parts:
        texts = sorted(filter(None, texts), key=lambda text: text != MEDIA)
    return (style.tool_separator if role == "tool" else style.separator).join(texts)


def _part(sent: Json | str, dialect: Dialect, style: ContentStyle) -> Json | None:
    """A text part, which for media holds MEDIA, or a reference to a tool."""
    if isinstance(sent, str):
        return text_part(sent)
    if sent.get("type") == "tool_reference":
        if style.keeps_parts:
            return {"type": "tool_reference", "name": sent["name"]}
        return text_part(sent["name"]) if dialect.references_are_text else None
    if (text := _part_text(sent)) is None:
        return None
    if style.keeps_parts and dialect.keeps_part_extras and len(sent) > 2 and text is not MEDIA:
        return text_part(text) | {key: value for key, value in sent.items() if key not in _PART_KEYS}
    return text_part(text)


def _part_text(part: Json | str) -> str | None:
    if isinstance(part, str):
        return part
    kind = part.get("type")
    if kind == "tool_reference":
        return None
    if kind not in _TEXT_KEYS:
        return MEDIA
    text = part.get(_TEXT_KEYS[kind])
    if not isinstance(text, str | None):
        raise RenderError("the text of a content part must be a string")
    return text


def _without_billing_header(parts: list[Json]) -> list[Json]:
    kept = []
    for part in parts:
        if not part.get("text", "").startswith(BILLING_HEADER):
            kept.append(part)
        elif rest := part["text"].partition("\n")[2]:
            kept.append(part | {"text": rest})
    return kept


def _tool_call(call: Json, dialect: Dialect, style: ContentStyle, chat: Chat) -> Json:
    name, arguments = call["function"]["name"], _arguments(call["function"].get("arguments"), dialect, style, chat)
    function = (
        {"arguments": arguments, "name": name} if dialect.arguments_first else {"name": name, "arguments": arguments}
    )
    known = {"id": call.get("id"), "index": call.get("index"), "type": "function", "function": function}
    return {key: known[key] for key in dialect.call_keys}


def _arguments(sent: Any, dialect: Dialect, style: ContentStyle, chat: Chat) -> Json:
    parsed = chat.arguments.decode(sent) if sent and isinstance(sent, str) else sent or {}
    if isinstance(parsed, dict):
        return parsed
    if style.keeps_bad_arguments:
        return {"arguments": sent}
    if dialect.forgives_arguments:
        return {}
    raise RenderError("a tool call's arguments are not a JSON object")


def _reopen_final_assistant(chat: Chat, dialect: Dialect, continuing: bool) -> None:
    """SGLang either continues a final assistant message or takes it for the user's."""
    final = chat.messages[-1]
    if final["role"] != "assistant" or not isinstance(final["content"], str):
        return
    if continuing:
        chat.prefill = chat.messages.pop()["content"]
    elif not (dialect.keeps_reasoned_final and "reasoning_content" in final):
        chat.messages[-1] = {"role": "user", "content": final["content"]}
