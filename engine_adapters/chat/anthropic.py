"""A /v1/messages request as the chat request that an engine turns it into."""

import json
from typing import Any

from engine_adapters.chat.conversation import BILLING_HEADER
from engine_adapters.chat.errors import RenderError
from engine_adapters.chat.tools import Json
from engine_adapters.chat.traits import TemplateTraits
from engine_adapters.engines.dialect import Dialect

_IMAGE = {"type": "image_url"}
"""Where an image is matters here, and not what it shows."""


def messages_as_chat(body: Json, dialect: Dialect, traits: TemplateTraits) -> Json:
    if not isinstance(body.get("messages"), list):
        raise RenderError('"messages" must be a list of at least one message')
    system = _system_texts(body.get("system"), dialect)
    messages: list[Json] = []
    for message in body["messages"]:
        if message["role"] == "system":
            texts = _system_texts(message["content"], dialect)
            if traits.inline_system:
                messages += _system(texts, dialect)
            elif not (dialect.tags_late_system and messages):
                system += texts
            elif texts:
                _add_note(messages, "\n".join(text.strip() for text in texts))
        elif isinstance(message["content"], str):
            messages.append({"role": message["role"], "content": message["content"]})
        else:
            messages += _blocks(message["role"], message["content"], dialect)

    tools = [tool for tool in body.get("tools") or () if "input_schema" in tool]
    effort = (body.get("output_config") or {}).get("effort")
    chat = {
        "messages": _system(system, dialect) + messages,
        "tools": [{"type": "function", "function": _function(tool)} for tool in tools],
        "tool_choice": _tool_choice(body.get("tool_choice") or {}),
        "chat_template_kwargs": body.get("chat_template_kwargs"),
    }
    thinking = (body.get("thinking") or {}).get("type")
    if dialect.thinking_sets_effort:
        return chat | {"reasoning_effort": traits.least_effort if thinking == "disabled" else effort}
    # SGLang sets these after validation, so here the effort does not switch thinking on.
    options: Json = {} if thinking is None else dict.fromkeys(("thinking", "enable_thinking"), thinking != "disabled")
    if effort is not None:
        options["reasoning_effort"] = "max" if effort == "xhigh" else effort
    return chat | {"chat_template_kwargs": (chat["chat_template_kwargs"] or {}) | options}


def _system_texts(system: Any, dialect: Dialect) -> list[str]:
    if isinstance(system, str):
        return [system] if (system.strip() if dialect.skips_blank_system else system) else []
    texts = [block["text"] for block in system or () if block.get("text")]
    return [text for text in texts if not (dialect.skips_billing_block and text.startswith(BILLING_HEADER))]


def _system(texts: list[str], dialect: Dialect) -> list[Json]:
    return [{"role": "system", "content": dialect.system_separator.join(texts)}] if texts else []


def _add_note(messages: list[Json], text: str) -> None:
    note, previous = f"<system>{text}</system>", messages[-1]
    if previous["role"] == "assistant":
        messages.append({"role": "user", "content": note})
    elif isinstance(previous["content"], list):
        previous["content"] = [*previous["content"], {"type": "text", "text": note}]
    else:
        previous["content"] = f"{previous['content']}\n\n{note}" if previous["content"] else note


def _blocks(role: str, blocks: list[Json], dialect: Dialect) -> list[Json]:
    """Tool results become messages of their own."""
    messages: list[Json] = []
    parts: list[Json] = []
    calls: list[Json] = []
    thoughts: list[str] = []
    for block in blocks:
        kind = block["type"]
        if kind == "text" and (block["text"] or not dialect.skips_empty_text):
            parts.append({"type": "text", "text": block["text"]})
        elif kind == "image":
            parts.append(_IMAGE)
        elif kind == "thinking":
            thoughts.append(block["thinking"])
        elif kind == "tool_use":
            function = {"name": block["name"], "arguments": json.dumps(block.get("input") or {})}
            calls.append({"id": block.get("id"), "type": "function", "function": function})
        elif kind == "tool_result":
            if parts and not dialect.results_first:
                messages.append({"role": role, "content": _content(parts)})
                parts = []
            messages += _tool_result(block, dialect)

    if role == "user" and not parts:
        return messages
    message: Json = {"role": role, "content": _content(parts) if parts else None}
    if calls:
        message["tool_calls"] = calls
    if thoughts:
        message["reasoning_content"] = dialect.system_separator.join(thoughts)
    return [*messages, message]


def _content(parts: list[Json]) -> Any:
    return parts[0]["text"] if len(parts) == 1 and "text" in parts[0] else parts


def _tool_result(block: Json, dialect: Dialect) -> list[Json]:
    message = {"role": "tool", "tool_call_id": block.get("tool_use_id") or "", "content": block.get("content") or ""}
    if isinstance(message["content"], str):
        return [message]
    items = [item for item in message["content"] if item["type"] in ("text", "image")]
    parts = [{"type": "text", "text": item["text"]} if item["type"] == "text" else _IMAGE for item in items]
    if not dialect.results_first:
        return [message | {"content": _content(parts)}]
    message["content"] = "\n".join(part["text"] for part in parts if part is not _IMAGE)
    images = [part for part in parts if part is _IMAGE]
    return [message, {"role": "user", "content": images}] if images else [message]


def _function(tool: Json) -> Json:
    schema = tool["input_schema"] | {"type": tool["input_schema"].get("type", "object")}
    function = {"name": tool["name"], "description": tool.get("description"), "parameters": schema}
    return {key: value for key, value in (function | {"strict": tool.get("strict")}).items() if value is not None}


def _tool_choice(choice: Json) -> Any:
    if choice.get("type") == "tool":
        return {"type": "function", "function": {"name": choice["name"]}}
    return "none" if choice.get("type") == "none" else None
